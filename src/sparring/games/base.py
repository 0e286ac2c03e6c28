"""The game interface: `Game`, `State`, `View` and `Outcome`, and the optional hooks of a game and of a state."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import isfinite
from types import MappingProxyType
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from sparring.core import registry
from sparring.core.errors import SparringError, definition_of, listed, place_of, unknown
from sparring.core.seeding import pick, uniform
from sparring.games.hooks import (
    BOUNDS,
    COUNT,
    FLAG,
    MAPPING,
    METHOD,
    NAMES,
    NUMBER,
    TEXT,
    CachedInfo,
    HookType,
    Info,
    hook,
)
from sparring.games.messages import Message, Tool

Scoring = Literal["win-loss", "margin", "solo", "team"]
Action = Any  # text, or a tuple of floats where the view has a box
Entities = Sequence[tuple[str, int, int]]  # for each kind: its name, how many there are, and how many features each has

AGENT = "player_0"  # of a game that has only one

_LISTED_ACTIONS = 30  # in an error
_EMPTY: Mapping[str, Any] = MappingProxyType({})
_SCORINGS = get_args(Scoring)
_SCORING = HookType(f"one of {', '.join(_SCORINGS)}", lambda x: isinstance(x, str) and x in _SCORINGS, str)
_LIST = HookType("a list", lambda x: isinstance(x, list | tuple))
_LABEL = HookType("a string or a whole number", lambda x: isinstance(x, str | int))
_INDEX = HookType("a whole number", lambda x: type(x) is int)
_ANYTHING = HookType("anything", lambda x: True)


@dataclass(frozen=True)
class Box:
    """A continuous action space: lists of numbers, each between its `low` and its `high`."""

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
        """Rescale points from between -1 and 1 into the box."""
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


class GameCrash(SparringError):
    """A game or a reward raised, or gave no number. After a reply in free text that is an invalid action."""


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """An observation: all that one agent may know.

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
                raise SparringError(f"A view's actions are a list, as in [{self.actions!r}], not one string.")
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
    """The result of one step. An agent that `rewards` leaves out gets 0; `metrics` join the results.

    `columns` has, by agent, values for the row of its latest decision. The game lists their names in its `columns`.
    """

    rewards: Mapping[str, float] = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class State(Protocol):
    """One episode in progress. `StateInfo` lists what else it may have."""

    def to_act(self) -> Sequence[str]:
        """One agent, several that act at once, or none at the end."""

    def view(self, agent: str) -> View:
        """What this agent may know, also after the end."""

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        """Take an action for each agent that is to act."""


class Game(Protocol):
    """An environment for one or more agents, which starts episodes. `GameInfo` lists what else it may have."""

    @property
    def agents(self) -> Sequence[str]: ...

    def start(self, seed: int) -> State:
        """A new episode, whose randomness depends on `seed` alone."""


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


class GameInfo(CachedInfo):
    """The optional hooks of a game, read once: `GameInfo(game).splits`. A missing method is None."""

    # What tables and messages call it.
    name: str | None = hook(TEXT, if_wrong="ignore")
    # How it is scored. A game that does not say is rated as `solo`.
    scoring: Scoring | None = hook(_SCORING)
    # The lowest and the highest return of a player. Ratings scale margins by them.
    return_bounds: tuple[float, float] | None = hook(BOUNDS)
    # The lowest return, which a forfeit gets. Without it, the lowest that is seen in play stands in.
    worst_return: float | None = hook(NUMBER)
    # Final rewards for the ended episodes of one group. If it raises, it is called again on parts of the group.
    score_group: Callable[[Sequence[State]], Iterable[Outcome]] | None = hook(METHOD)
    # The columns that its outcomes add to the step table, for an estimator that needs them.
    columns: Sequence[str] = hook(NAMES, (), "refuse on use")

    # The policy of each non-player agent, such as a simulated user.
    cast: Mapping[str, Any] = hook(MAPPING, _EMPTY)
    # Scripted players by name, for `bot:NAME`. Each is a policy, its spec, or a function of a view.
    bots: Mapping[str, Any] = hook(MAPPING, _EMPTY, "refuse on use")
    # Which of those bots can play only non-player agents.
    cast_bots: Sequence[str] = hook(NAMES, ())
    # Named lists of those bots, for `population`.
    bot_splits: Mapping[str, Sequence[str]] = hook(MAPPING, _EMPTY)
    # The agents of each team, by its name. `probe` gives each team to one policy.
    teams: Mapping[str, Sequence[str]] = hook(MAPPING, _EMPTY, "refuse on use")

    # If its tasks are a fixed list, how many. `start(seed)` then poses task `seed % task_count`.
    task_count: int | None = hook(COUNT)
    # What each of those tasks first shows, by which training tells that it is a held-out one.
    task_keys: Sequence[str] = hook(NAMES, (), "refuse on use")
    # The names of its sets of tasks.
    splits: Sequence[str] = hook(NAMES, (), "refuse on use")
    # The one of those that it poses.
    split: str | None = hook(TEXT, if_wrong="ignore")
    # The same game on one of those sets.
    for_split: Callable[[str], Game] | None = hook(METHOD)
    # A curriculum: the game to train on next, from its mean metrics in the last batch.
    adapted: Callable[[Mapping[str, float]], Game] | None = hook(METHOD, if_wrong="refuse on use")
    # For `hindsight`: from an episode's seed and actions, the seeds of the tasks whose goal those actions would meet.
    achieved: Callable[[int, Sequence[Action]], Iterable[int]] | None = hook(METHOD, if_wrong="refuse on use")

    # Playing it changes the outside world, so no search may branch or replay it.
    side_effects: bool = hook(FLAG, False)
    # Of a task: the user's own agent, whose calls of a model are the decisions.
    outside_agent: Any = hook(_ANYTHING, if_wrong="ignore")
    # How many of its episodes may take a step at once, each on a thread.
    concurrency: int = hook(COUNT, 1)
    # The most of its episodes that may be in progress, where each holds something scarce. A group is never split.
    max_in_progress: int | None = hook(COUNT, if_wrong="ignore")
    # How many decisions a long episode has, so that `population` keeps fewer in progress.
    decisions: int = hook(COUNT, 1, "refuse on use")
    # How many rounds a repeated game has, for `probe`.
    rounds: int = hook(COUNT, 1, "ignore")
    # Tells `check` whether actions that it asks for one by one are made at once.
    simultaneous: bool | None = hook(FLAG, if_wrong="refuse on use")

    # Every way that an episode can start, with its probability: see `EnumerableGame`.
    starts: Callable[[], Iterable[tuple[float, EnumerableState]]] | None = hook(METHOD, if_wrong="ignore")
    # About how many states it has, so that a huge game is refused before it is enumerated.
    estimate_size: Callable[[], float] | None = hook(METHOD)
    # Evaluates a policy in training, given `probabilities(agent, views)`. Its `score` picks the best checkpoint.
    exact_metrics: Callable[[Callable[[str, Sequence[View]], Any]], Mapping[str, float]] | None = hook(METHOD)

    # For a network, the names of all actions that there can ever be. Without them, random play finds them.
    moves: Sequence[str] = hook(_LIST, (), "ignore")
    # The sizes that a network needs, if this is a `Layout`. Read it through `layout_of`.
    layout: Any = hook(_ANYTHING, if_wrong="ignore")
    # Makes a `VectorEnv` with that many environments.
    vector_env: Callable[[int], Any] | None = hook(METHOD, if_wrong="ignore")
    # Of an `ArrayGame`, for `data.resets`: the states that have these features and global features.
    restore: Callable[[Any, Any], Any] | None = hook(METHOD, if_wrong="ignore")
    # Of an `ArrayGame`, for the equilibrium fit: every state.
    all_states: Callable[[], Any] | None = hook(METHOD, if_wrong="ignore")
    # With that: for states and actions, the [episodes, agents] terms of which the reward may be a weighted sum.
    reward_terms: Callable[[Any, Any], Mapping[str, Any]] | None = hook(METHOD, if_wrong="ignore")


class StateInfo(Info):
    """The optional hooks of a state. A state changes, so each is read when it is asked for."""

    # Ends the episode after the invalid actions of these agents.
    forfeit: Callable[[Collection[str]], Outcome] | None = hook(METHOD)
    # Scores an episode that is being truncated, as it stands. Non-player agents may still act.
    wind_up: Callable[[], Outcome] | None = hook(METHOD)
    # For an agent and a seed: a copy in which all that the agent cannot see is drawn afresh.
    branch: Callable[[str, int], State] | None = hook(METHOD, if_wrong="ignore")
    # Numbers for a critic, which may hold what no agent sees.
    global_features: Callable[[], Sequence[float]] | None = hook(METHOD)
    # Called once, however the episode ends.
    close: Callable[[], None] | None = hook(METHOD, if_wrong="ignore")
    # The name of the task that it poses.
    task: str | int | None = hook(_LABEL, if_wrong="ignore")
    # That task's fields, such as its answer and category, for reports and `eval --by`. No policy is shown them.
    task_fields: Mapping[str, Any] = hook(MAPPING, _EMPTY, "ignore")
    # In a repeated game, the number of the round, from 0. Its rows get it as a column.
    round: int | None = hook(_INDEX, if_wrong="ignore")
    # These three make it an `EnumerableState`.
    successors: Callable[..., Any] | None = hook(METHOD, if_wrong="ignore")
    key: Callable[[], Hashable] | None = hook(METHOD, if_wrong="ignore")
    information_key: Callable[[str], Hashable] | None = hook(METHOD, if_wrong="ignore")


def load_game(spec: Any) -> Game:
    """The game that `spec` names, such as `kuhn` or `openspiel:liars_dice`. A game is returned as it is."""
    game = build_game(spec)
    GameInfo(game).load()
    return game


def build_game(spec: Any) -> Game:
    """As `load_game`, without checking its hooks."""
    game = registry.build("game", spec)
    if not (getattr(game, "agents", None) and hasattr(game, "start")):
        raise SparringError(f"{spec} is not a game: a game has `agents` and `start(seed)`.")
    return game


def close_state(state: State) -> None:
    if close := StateInfo(state).close:
        close()


def name_of(game: Game) -> str:
    return GameInfo(game).name or type(game).__name__


def npcs_of(game: Game) -> Mapping[str, Any]:
    """The policy of each non-player agent."""
    return GameInfo(game).cast


def players_of(game: Game) -> list[str]:
    """The agents whose policies are the user's to give."""
    npcs = npcs_of(game)
    return [agent for agent in game.agents if agent not in npcs]


def sides_of(game: Game) -> list[list[str]]:
    """The players, with those that act as one team together."""
    players = players_of(game)
    teams = GameInfo(game).teams.values() or [[agent] for agent in players]
    sides = [[agent for agent in team if agent in players] for team in teams]
    return [side for side in sides if side]


def on_split(game: Game, split: str | None = None) -> Game:
    """The game on one set of its tasks: by default `test`, if it has such a set."""
    info, wanted = GameInfo(game), split or "test"
    if split is not None and split not in info.splits:
        raise unknown(f"split of {name_of(game)},", split, info.splits)
    if wanted not in info.splits:
        return game
    if info.for_split is None:
        raise SparringError(f"{name_of(game)} has `splits`, so it needs `for_split(name)`, the game on one of them.")
    return info.for_split(wanted)


def scoring_of(game: Game) -> Scoring:
    return GameInfo(game).scoring or "solo"


def any_action(view: View, *path: int | str) -> Action | None:
    """A legal action, drawn uniformly for this path of seeds. None where an action is free text."""
    if view.box:
        bounds = enumerate(zip(view.box.low, view.box.high, strict=True))
        return tuple(low + uniform(*path, axis) * (high - low) for axis, (low, high) in bounds)
    return view.actions[pick([1] * len(view.actions), *path)] if view.actions else None


def check_actions(actions: Mapping[str, Action], legal: Mapping[str, Collection[str] | Box | None]) -> None:
    """Refuse an illegal step. `legal` has the actions of each agent that is to act, or None where any text is one."""
    if not legal:
        raise SparringError("The episode is over, so no action can be taken.")
    for agent, allowed in legal.items():
        action = actions.get(agent)
        if isinstance(allowed, Box):
            if allowed.read(action) is None:
                raise SparringError(f"{agent} cannot play {action!r}. Legal: {allowed}.")
        elif not isinstance(action, str) or (allowed is not None and action not in allowed):
            shown = "any text" if allowed is None else listed([*allowed], _LISTED_ACTIONS)
            raise SparringError(f"{agent} cannot play {action!r}. Legal: {shown}.")


def forfeit_at(
    worst: float | None, offenders: Collection[str], paid: Mapping[str, float], scoring: Scoring, game: str
) -> Outcome:
    """The outcome of a forfeit. The offenders and their team end on the worst return, and opponents share the loss."""
    if worst is None:
        raise SparringError(
            f"{next(iter(offenders))} took an invalid action, and nothing says what that costs in {game}. Give the "
            "game its lowest possible return as the setting worst_return, or set invalid=random."
        )
    losers = paid if scoring == "team" else offenders
    totals = {agent: min(worst, paid[agent]) for agent in losers}
    others = [agent for agent in paid if agent not in losers]
    if scoring in ("win-loss", "margin") and others:
        totals |= dict.fromkeys(others, -sum(totals.values()) / len(others))
    return Outcome(rewards={agent: total - paid[agent] for agent, total in totals.items()}, terminated=True)


def is_finite(value: Any) -> bool:
    """Whether it can be a reward or a metric."""
    try:
        return isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def brief(value: object, width: int = 80) -> str:
    """A short `repr`, for a message."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def contrast(agent: str, first: View, second: View) -> str:
    """The first difference between two views, in words, or "" if they are equal."""
    for name in (part.name for part in fields(View)):
        one, other = getattr(first, name), getattr(second, name)
        if one != other:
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
