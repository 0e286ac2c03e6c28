"""What a game must offer, and what it may."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import isfinite
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sparring.core import registry
from sparring.core.errors import SparringError, definition_of, place_of, unknown
from sparring.core.seeding import pick, uniform
from sparring.games.messages import Message, Tool

# Continuous actions.


@dataclass(frozen=True)
class Box:
    """The actions that are lists of numbers, each between its `low` and its `high`."""

    low: Sequence[float]
    high: Sequence[float]

    def __post_init__(self) -> None:
        low, high = tuple(map(float, self.low)), tuple(map(float, self.high))
        if not 0 < len(low) == len(high) or not all(isfinite(b - a) and a < b for a, b in zip(low, high, strict=True)):
            raise SparringError(f"A Box needs a finite `low` below each `high`, but got {[*low]} and {[*high]}.")
        object.__setattr__(self, "low", low)
        object.__setattr__(self, "high", high)

    def __len__(self) -> int:
        return len(self.low)

    def __str__(self) -> str:
        return f"[{', '.join(f'{low:g} to {high:g}' for low, high in zip(self.low, self.high, strict=True))}]"

    def stretched(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From between -1 and 1 into the box."""
        low, high = np.array(self.low), np.array(self.high)
        return (low + (points + 1) / 2 * (high - low)).clip(low, high)

    def read(self, action: Any) -> tuple[float, ...] | None:
        """The numbers of an action, which may also be written out as text. None unless it is in the box."""
        if isinstance(action, str):
            action = re.split(r"[,\s]+", action.strip("[]() \n"))
        try:
            numbers = tuple(map(float, action)) if hasattr(action, "__iter__") else (float(action),)
            inside = all(low <= x <= high for low, x, high in zip(self.low, numbers, self.high, strict=True))
        except (TypeError, ValueError):
            return None
        return numbers if inside else None


Scoring = Literal["win-loss", "margin", "solo", "team"]
Action = Any  # text, or a tuple of floats where the view has a box
Entities = Sequence[tuple[str, int, int]]  # for each kind: its name, how many there are, and how many features each has


class GameCrash(SparringError):
    """A game or a reward raised, or gave no number. After a reply in free text that is an invalid action."""


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """All that one agent may know.

    Attributes:
        observation: The current state as this agent knows it, without the rules.
        actions: The names of the legal actions, or None where any text is an action.
        box: In place of `actions`: an action is a list of numbers within these bounds.
        rules: How the game is played. Text that is the same in every view is computed only once.
        messages: In a game that is a conversation, all of it so far. It only ever grows. A language model then
            reads this in place of `observation`, which holds what is new.
        tools: What an action in such a game may call.
        features: The same knowledge as numbers, for a network. A game always gives equally many.
        entities: How `features` fall into runs of like things, for `relational-network`. The first is the agent itself.
    """

    observation: str
    actions: Sequence[str] | None = None
    rules: str = ""
    messages: Sequence[Message] = ()
    tools: Sequence[Tool] = ()
    features: Sequence[float] = field(default=(), hash=False)
    box: Box | None = None
    entities: Entities = field(default=(), hash=False, repr=False)

    def __post_init__(self) -> None:
        if self.actions is not None and not isinstance(self.actions, tuple):
            if isinstance(self.actions, str):
                raise SparringError(f"A view's actions are a list of moves, as in [{self.actions!r}], not one string.")
            object.__setattr__(self, "actions", tuple(self.actions))  # views are cache keys
        if self.box and self.actions is not None:
            raise SparringError("A view has `actions` or a `box`, not both.")
        if not isinstance(self.features, tuple):
            object.__setattr__(self, "features", tuple(map(float, self.features)))
        if self.messages != () or self.tools != ():
            object.__setattr__(self, "messages", tuple(self.messages))
            object.__setattr__(self, "tools", tuple(self.tools))
            if self.tools and not self.messages:
                raise SparringError("A view with `tools` needs `messages`, in which their results come back.")

    def accepted(self, action: Any) -> Action | None:
        """The action as the game takes it, or None if it is not legal."""
        if self.box:
            return self.box.read(action)
        return action if isinstance(action, str) and (self.actions is None or action in self.actions) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What one step brought. An agent that `rewards` leaves out gets 0; `metrics` join the results."""

    rewards: Mapping[str, float] = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


class State(Protocol):
    """One episode in progress.

    It may also have:
        forfeit(agents) -> Outcome: Ends the episode after their invalid actions.
        branch(agent, seed) -> State: A copy in which all that the agent cannot see is drawn afresh.
        wind_up() -> Outcome: The episode is being truncated, so score it as it stands. The cast may still move.
        global_features(): Numbers for a critic, which may hold what no agent sees.
        task: The name of the task that it poses.
        round: In a repeated game, the number of the round, from 0. Its rows get it as a column.
        close(): Called once, however the episode ends.
    """

    def to_act(self) -> Sequence[str]:
        """One agent, several that move at once, or none at the end."""

    def view(self, agent: str) -> View:
        """What this agent may know, also after the end."""

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        """Make an action for each agent that is to act."""


class Game(Protocol):
    """Starts episodes.

    It may also have:
        name, scoring: What it is called, and how it is scored.
        cast: For agents that are part of the game, such as a simulated user, the policy that plays each.
        cast_bots: Which of its bots can play only its cast.
        bots: Scripted players by name, for `bot:NAME`. Each is a policy, its table, or a function of a view.
        bot_splits: Named lists of those bots, for `population`.
        decisions: How many a long episode has, so that `population` keeps fewer in progress.
        task_count: If its tasks are a fixed list, how many. `start(seed)` then poses task `seed % task_count`.
        task_keys: What each of those tasks first shows, by which training tells that it is a held-out one.
        splits, for_split(name) -> Game: The names of its sets of tasks, and the same game on one of them.
        return_bounds: The lowest and the highest return that a player can get. Ratings scale margins by them.
        side_effects: True if playing it changes the outside world, so that no search may branch it.
        worst_return: The lowest return, which a forfeit gets. If it is None, the lowest that is seen in play stands in.
        score_group(states) -> outcomes: Final rewards for the ended episodes of one group, seen together. If it raises,
            it is called again on parts of the group.
        adapted(metrics) -> Game: For a curriculum: the game to train on next, from its mean metrics in the last batch.
        teams: The agents of each team, by its name. `probe` gives each to one policy.
        simultaneous: Tells `check` that moves which it asks for one by one are made at once.
        moves: For a network, the names of all actions that there can ever be. Without them, random play finds them.
        exact_metrics(probabilities): Judges a policy in training. `probabilities(agent, views)` gives the chance of
            each legal action in each view. Of the metrics that it returns, `score` picks the best checkpoint.
        concurrency: How many of its episodes may take a step at once, each on a thread. By default 1.
    """

    @property
    def agents(self) -> Sequence[str]: ...

    def start(self, seed: int) -> State:
        """A new episode, whose luck depends on `seed` alone."""


class EnumerableState(State, Protocol):
    def successors(self, actions: Mapping[str, str]) -> Iterable[tuple[float, "EnumerableState", Outcome]]:
        """Every way that `step(actions)` could go, with its probability. This state stays as it is."""

    def key(self) -> Hashable:
        """Equal for states with the same future, in which every agent knows the same."""

    def information_key(self, agent: str) -> Hashable:
        """Equal for states that the agent cannot tell apart, even if it forgets nothing."""


@runtime_checkable
class EnumerableGame(Game, Protocol):
    """A game that can be solved exactly. An `estimate_size()` lets a huge one be refused at once."""

    def starts(self) -> Iterable[tuple[float, EnumerableState]]:
        """Every way that an episode can start, with its probability."""


def load_game(spec: Any) -> Game:
    """The game that `spec` names, such as `kuhn` or `openspiel:liars_dice`. A game is returned as it is."""
    game = registry.build("game", spec)
    if not (getattr(game, "agents", None) and hasattr(game, "start")):
        raise SparringError(f"{spec} is not a game: a game has `agents` and `start(seed)`.")
    return game


def name_of(game: Game) -> str:
    return getattr(game, "name", type(game).__name__)


def npcs_of(game: Game) -> Mapping[str, Any]:
    return getattr(game, "cast", None) or {}


def players_of(game: Game) -> list[str]:
    """The agents whose policies are the user's to give."""
    return [agent for agent in game.agents if agent not in npcs_of(game)]


def sides_of(game: Game) -> list[list[str]]:
    """The players, with those that act as one team together."""
    players = players_of(game)
    teams = getattr(game, "teams", {}).values() or [[agent] for agent in players]
    return [own for team in teams if (own := [agent for agent in team if agent in players])]


def on_split(game: Game, split: str | None = None) -> Game:
    """The game on one set of its tasks: by default `test`, if it has such a set."""
    splits = getattr(game, "splits", ())
    if split is not None and split not in splits:
        raise unknown(f"split of {name_of(game)},", split, splits)
    return game.for_split(split or "test") if (split or "test") in splits else game  # type: ignore[attr-defined]


def scoring_of(game: Game) -> Scoring:
    return getattr(game, "scoring", "solo")


def any_action(view: View, *path: int | str) -> Action | None:
    """A legal action, drawn uniformly for this path of seeds. None where an action is free text."""
    if view.box:
        bounds = enumerate(zip(view.box.low, view.box.high, strict=True))
        return tuple(low + uniform(*path, place) * (high - low) for place, (low, high) in bounds)
    return view.actions[pick([1] * len(view.actions), *path)] if view.actions else None


def forfeit_at(
    worst: float | None, offenders: Collection[str], paid: Mapping[str, float], scoring: Scoring, game: str
) -> Outcome:
    """The offenders end on the worst return. So does their team, while opponents share what they lose."""
    if worst is None:
        raise SparringError(
            f"{next(iter(offenders))} made an invalid move, and nothing says what that costs in {game}. Give the "
            "game its lowest possible return as the setting worst_return, or set invalid=random."
        )
    losers = paid if scoring == "team" else offenders
    totals = {agent: min(worst, paid[agent]) for agent in losers}
    if scoring in ("win-loss", "margin") and (others := [agent for agent in paid if agent not in losers]):
        totals |= dict.fromkeys(others, -sum(totals.values()) / len(others))
    return Outcome(rewards={agent: total - paid[agent] for agent, total in totals.items()}, terminated=True)


def is_finite(value: Any) -> bool:
    """Whether it can be a reward or a metric."""
    try:
        return isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


# A game's values, views and methods, as a message about a fault in it names them.


def brief(value: object, width: int = 80) -> str:
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def contrast(agent: str, first: View, second: View) -> str:
    """Where two views part, or "" if they do not."""
    for name in (part.name for part in fields(View)):
        if (one := getattr(first, name)) != (other := getattr(second, name)):
            texts = [x if isinstance(x, str) else repr(x) for x in (one, other)]
            same = next((i for i, (x, y) in enumerate(zip(*texts, strict=False)) if x != y), min(map(len, texts)))
            start = max(0, same - 30)
            one, other = (brief(("..." if start else "") + text[start:]) for text in texts)
            return f"{agent} saw the {name} {one}, and then {other}"
    return ""


def located(owner: object, method: str) -> str:
    """A method's name with its file and line, as in `key() (nim.py, line 31)`."""
    definition = definition_of(getattr(owner, method))
    return f"{method}() ({place_of(definition)})" if definition else f"{method}()"
