"""`Problem`, and the contracts that one answer of a game can break: its types, numbers and flags."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparring.games import Game, Message, Outcome, Tool, View
from sparring.games.base import GameInfo, StateInfo, brief, is_finite, npcs_of

JointAction = dict[str, Any]  # by agent
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Problem:
    """One broken contract.

    Attributes:
        kind: A fixed name for the contract, such as `seed` or `reward`.
        seed, moves: `start(seed)`, and then a `step` with each of the actions, shows it. Without a seed, the fault
            is in the game object itself.
    """

    kind: str
    message: str
    fix: str
    seed: int | None = None
    moves: list[JointAction] = field(default_factory=list)


def of_game(game: Game) -> Iterator[Problem]:
    wrong = [Problem("type", error.fault, error.fix) for error in GameInfo(game).wrong_types()]
    if not _are_names(game.agents):
        fix = 'Give a list of different strings, as in agents = ["player"].'
        yield Problem("type", f"`agents` is {brief(game.agents)}.", fix)
    elif not wrong and not npcs_of(game).keys() < set(game.agents):
        fix = "Map some of the `agents`, but not all, to the policies that play them."
        yield Problem("type", f"`cast` is {brief(npcs_of(game))}.", fix)
    yield from wrong


def of_state(state: Any) -> Iterator[Problem]:
    if missing := [name for name in ("to_act", "view", "step") if not callable(getattr(state, name, None))]:
        fix = "Return an object with the methods to_act(), view(agent) and step(actions)."
        yield Problem("type", f"start() gave a {type(state).__name__}, which has no method `{missing[0]}`.", fix)
    yield from (Problem("type", error.fault, error.fix) for error in StateInfo(state).wrong_types())


def of_acting(acting: Any, agents: Sequence[str]) -> Iterator[Problem]:
    if not (_are_names(acting) and set(acting) <= set(agents)):
        fix = f"Return a list of agents, as in [{agents[0]!r}], with none twice, or [] at the end."
        yield Problem("type", f"to_act() gave {brief(acting)}.", fix)


def of_view(view: Any, agent: str, *, to_act: bool) -> Iterator[Problem]:
    if not isinstance(view, View):
        yield Problem("type", f"view({agent!r}) gave {brief(view)}.", "Return a View(observation=..., actions=...).")
        return
    whose = f"The view of {agent} has"
    for name in ("observation", "rules"):
        text = getattr(view, name)
        if not isinstance(text, str):
            yield Problem("type", f"{whose} {name}={brief(text)}.", f"Give `{name}` as a string.")
    if view.actions is not None and not _are_names(view.actions):
        fix = "Give `actions` as a list of different strings, none of them blank: each action is its name."
        yield Problem("moves", f"{whose} actions={brief(list(view.actions))}.", fix)
    elif to_act and view.actions == ():
        fix = "Leave the agent out of to_act(), offer an action such as 'pass', or give actions=None for free text."
        yield Problem("moves", f"{agent} is to act, but its view lists no actions.", fix)
    if odd := [message for message in view.messages if not _is_message(message)]:
        fix = f"Give each as a sparring.games.Message(role, text), with a role from {', '.join(_ROLES)}."
        yield Problem("type", f"{whose} the message {brief(odd[0])}.", fix)
    if strange := [tool for tool in view.tools if not isinstance(tool, Tool)]:
        yield Problem("type", f"{whose} the tool {brief(strange[0])}.", "Give each as a sparring.games.Tool.")


def of_outcome(outcome: Any, source: str) -> Iterator[Problem]:
    if not isinstance(outcome, Outcome):
        yield Problem("type", f"{source} gave {brief(outcome)}.", "Return an Outcome; Outcome() if nothing happened.")
    elif not (isinstance(outcome.rewards, Mapping) and isinstance(outcome.metrics, Mapping)):
        given = f"rewards={brief(outcome.rewards)} and metrics={brief(outcome.metrics)}"
        yield Problem("type", f"{source} gave {given}.", "Give each as a dict, as in rewards={agent: 1.0}.")


def of_numbers(outcome: Outcome, source: str, agents: Sequence[str]) -> Iterator[Problem]:
    for agent, reward in outcome.rewards.items():
        if agent not in agents:
            fix = f"Pay only the game's agents: {', '.join(agents)}."
            yield Problem("reward", f"{source} paid {brief(agent)}, who is not an agent.", fix)
        elif not is_finite(reward):
            yield Problem("reward", f"{source} paid {agent} {brief(reward)}.", "Make every reward a finite number.")
    for name, value in outcome.metrics.items():
        if not (isinstance(name, str) and is_finite(value)):
            fix = "Make every metric a finite number with a string for its name, or leave it out."
            yield Problem("metric", f"{source} gave the metric {brief(name)} as {brief(value)}.", fix)


def of_flags(outcome: Outcome, acting: Sequence[str]) -> Iterator[Problem]:
    over = outcome.terminated or outcome.truncated
    if over and acting:
        message = f"step() said that the episode was over, but to_act() still gave {brief(acting)}."
        yield Problem("ending", message, "Return [] from to_act() once the episode is terminated or truncated.")
    elif not over and not acting:
        message = "to_act() gave nobody, but the last step() did not say that the episode was over."
        yield Problem("ending", message, "Set terminated=True in the last Outcome, or truncated=True at a time limit.")


def of_messages(earlier: View, view: View, agent: str) -> Iterator[Problem]:
    if view.messages[: len(earlier.messages)] != earlier.messages:
        message = f"The messages of {agent} no longer start with the {len(earlier.messages)} that it saw before."
        yield Problem("messages", message, "Only append to `messages`: a policy reads just those that are new.")


def _is_message(message: Any) -> bool:
    return isinstance(message, Message) and message.role in _ROLES and isinstance(message.content, str)


def _are_names(names: Any) -> bool:
    if isinstance(names, str) or not isinstance(names, Sequence):
        return False
    return all(isinstance(name, str) and name.strip() for name in names) and len(set(names)) == len(names)
