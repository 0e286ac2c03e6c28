"""Checks the types and forms of what a game hands over."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sparring.arena.checks.findings import Fault
from sparring.games import Game, Message, Outcome, Tool, View
from sparring.games.base import GameInfo, StateInfo, brief, is_finite, npcs_of

_ROLES = ("system", "user", "assistant", "tool")


def of_game(game: Game) -> Iterator[Fault]:
    wrong = [Fault("type", error.fault, error.fix) for error in GameInfo(game).wrong_types()]
    if not _are_names(game.agents):
        fix = 'Give a list of different strings, as in agents = ["player"].'
        yield Fault("type", f"`agents` is {brief(game.agents)}.", fix)
    elif not wrong and not npcs_of(game).keys() < set(game.agents):
        fix = "Map some of the `agents`, but not all, to the policies that play them."
        yield Fault("type", f"`cast` is {brief(npcs_of(game))}.", fix)
    yield from wrong


def of_state(state: Any) -> Iterator[Fault]:
    if missing := [name for name in ("to_act", "view", "step") if not callable(getattr(state, name, None))]:
        fix = "Return an object with the methods to_act(), view(agent) and step(actions)."
        yield Fault("type", f"start() gave a {type(state).__name__}, which has no method `{missing[0]}`.", fix)
    yield from (Fault("type", error.fault, error.fix) for error in StateInfo(state).wrong_types())


def of_movers(movers: Any, agents: Sequence[str]) -> Iterator[Fault]:
    if not (_are_names(movers) and set(movers) <= set(agents)):
        fix = f"Return a list of agents, as in [{agents[0]!r}], with none twice, or [] at the end."
        yield Fault("type", f"to_act() gave {brief(movers)}.", fix)


def of_view(view: Any, agent: str, *, to_act: bool) -> Iterator[Fault]:
    if not isinstance(view, View):
        yield Fault("type", f"view({agent!r}) gave {brief(view)}.", "Return a View(observation=..., actions=...).")
        return
    whose = f"The view of {agent} has"
    for name in ("observation", "rules"):
        text = getattr(view, name)
        if not isinstance(text, str):
            yield Fault("type", f"{whose} {name}={brief(text)}.", f"Give `{name}` as a string.")
    if view.actions is not None and not _are_names(view.actions):
        fix = "Give `actions` as a list of different strings, none of them blank: each action is its name."
        yield Fault("moves", f"{whose} actions={brief(list(view.actions))}.", fix)
    elif to_act and view.actions == ():
        fix = "Leave the agent out of to_act(), offer an action such as 'pass', or give actions=None for free text."
        yield Fault("moves", f"{agent} is to act, but its view lists no actions.", fix)
    if odd := [
        m for m in view.messages if not (isinstance(m, Message) and m.role in _ROLES and isinstance(m.content, str))
    ]:
        fix = f"Give each as a sparring.games.Message(role, text), with a role from {', '.join(_ROLES)}."
        yield Fault("type", f"{whose} the message {brief(odd[0])}.", fix)
    if strange := [tool for tool in view.tools if not isinstance(tool, Tool)]:
        yield Fault("type", f"{whose} the tool {brief(strange[0])}.", "Give each as a sparring.games.Tool.")


def of_outcome(outcome: Any, source: str) -> Iterator[Fault]:
    if not isinstance(outcome, Outcome):
        yield Fault("type", f"{source} gave {brief(outcome)}.", "Return an Outcome; Outcome() if nothing happened.")
    elif not (isinstance(outcome.rewards, Mapping) and isinstance(outcome.metrics, Mapping)):
        given = f"rewards={brief(outcome.rewards)} and metrics={brief(outcome.metrics)}"
        yield Fault("type", f"{source} gave {given}.", "Give each as a dict, as in rewards={agent: 1.0}.")


def of_numbers(outcome: Outcome, source: str, agents: Sequence[str]) -> Iterator[Fault]:
    for agent, reward in outcome.rewards.items():
        if agent not in agents:
            fix = f"Pay only the game's agents: {', '.join(agents)}."
            yield Fault("reward", f"{source} paid {brief(agent)}, who is not an agent.", fix)
        elif not is_finite(reward):
            yield Fault("reward", f"{source} paid {agent} {brief(reward)}.", "Make every reward a finite number.")
    for name, value in outcome.metrics.items():
        if not (isinstance(name, str) and is_finite(value)):
            fix = "Make every metric a finite number with a string for its name, or leave it out."
            yield Fault("metric", f"{source} gave the metric {brief(name)} as {brief(value)}.", fix)


def of_flags(outcome: Outcome, movers: Sequence[str]) -> Iterator[Fault]:
    over = outcome.terminated or outcome.truncated
    if over and movers:
        message = f"step() said that the episode was over, but to_act() still gave {brief(movers)}."
        yield Fault("ending", message, "Return [] from to_act() once the episode is terminated or truncated.")
    elif not over and not movers:
        message = "to_act() gave nobody, but the last step() did not say that the episode was over."
        yield Fault("ending", message, "Set terminated=True in the last Outcome, or truncated=True at a time limit.")


def of_messages(earlier: View, view: View, agent: str) -> Iterator[Fault]:
    if view.messages[: len(earlier.messages)] != earlier.messages:
        message = f"The messages of {agent} no longer start with the {len(earlier.messages)} that it saw before."
        yield Fault("messages", message, "Only append to `messages`: a policy reads just those that are new.")


def _are_names(names: Any) -> bool:
    if isinstance(names, str) or not isinstance(names, Sequence):
        return False
    return all(isinstance(name, str) and name.strip() for name in names) and len(set(names)) == len(names)
