"""A game in which each group of episodes gets a context: a note, more features, or weights for the reward's parts."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass as plain_dataclass
from dataclasses import field, replace
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import pick
from sparring.games.base import Action, GameInfo, Outcome, StateInfo, View, players_of
from sparring.games.wrappers.base import GameWrapper, StateWrapper

_PART = "reward/"  # before its name, in a task's metrics
# The hooks that hold in any context. Those for arrays do not, as they would play the game without one.
_SAME = {
    *("agents", "cast", "bots", "cast_bots", "bot_splits", "teams", "task_count", "task_keys", "splits", "split"),
    *("side_effects", "concurrency", "max_in_progress", "decisions", "rounds", "simultaneous", "moves", "columns"),
    *("for_split", "adapted", "starts", "score_group", "estimate_size"),
}
_SAME_IF_UNWEIGHTED = {"scoring", "return_bounds", "worst_return"}


@dataclass(frozen=True, kw_only=True, config=registry.STRICT)
class Context:
    """What the players of a group are told, and what they are paid for.

    Attributes:
        name: What metrics and `eval --by context` call it.
        note: Joins a conversation's rules, and in any other game the observation, which is all that a table reads.
        features: Appended to the game's own, for a network.
        weights: Every player is paid the weighted sum of these parts of a task's reward, or metrics of a game.
    """

    name: str
    note: str = ""
    features: tuple[float, ...] = ()
    weights: dict[str, float] = field(default_factory=dict)

    def shown(self, view: View) -> View:
        if self.note and view.messages:
            view = with_note(view, self.note)
        elif self.note:
            view = replace(view, observation=f"{self.note}\n{view.observation}")
        if not (self.features and view.features):
            return view
        entities = (*view.entities, ("context", 1, len(self.features))) if view.entities else ()
        return replace(view, features=(*view.features, *self.features), entities=entities)


def with_note(view: View, note: str) -> View:
    return replace(view, rules=f"{view.rules}\n\n{note}".strip()) if note else view


class ContextWrapper(GameWrapper):
    """The base of the games that draw a context from each seed, and so one for each group. A subclass lists them."""

    contexts: Sequence[Context]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._players, self.name = players_of(self.game), f"{self.base_name} in context"
        if GameInfo(self.game).outside_agent:
            raise SparringError("Your own agent writes its own prompts, so it cannot be given a context.")
        _check_alike(self.contexts)
        self.keeps = _SAME if self.contexts[0].weights else _SAME | _SAME_IF_UNWEIGHTED
        if self.contexts[0].weights:
            self.scoring = "team" if len(self._players) > 1 else "solo"
            self.worst_return = None  # asks for the lowest that is seen, as the game's own price is on another scale

    def wrap(self, state: Any, seed: int) -> "ContextState":
        return self._state(state, self.contexts[pick([1] * len(self.contexts), seed, "context")])

    def _state(self, state: Any, context: Context) -> "ContextState":
        return ContextState(state, context, self._players, scored_later=bool(GameInfo(self.game).score_group))

    def around_starts(self, hook: Callable[[], Any]) -> Iterator[tuple[float, "ContextState"]]:
        for context in self.contexts:
            yield from ((chance / len(self.contexts), self._state(state, context)) for chance, state in hook())

    def around_estimate_size(self, hook: Callable[[], float]) -> float:
        return hook() * len(self.contexts)

    def around_score_group(self, hook: Callable[[Any], Any], states: Sequence["ContextState"]) -> list[Outcome]:
        outcomes = zip(states, hook([own.state for own in states]), strict=True)
        return [replace(own, scored_later=False).paid(outcome) for own, outcome in outcomes]


@dataclass(eq=False, config=registry.STRICT)
class InContext(ContextWrapper):
    """Any game, in which each group of episodes draws a note, more features, or weights for the reward's parts.

    Attributes:
        base: The game.
        contexts: Equally likely tables, each with a `name`, and any of `note`, `features` and `weights`.
    """

    base: Any
    contexts: Annotated[tuple[Context, ...], Field(min_length=1)]


@plain_dataclass(eq=False)
class ContextState(StateWrapper):
    """An episode in one context.

    Attributes:
        scored_later: The game's `score_group` may still add parts.
        parts: The latest value of each that has a weight. As with any metric, that is its total so far.
    """

    state: Any
    context: Context
    players: Sequence[str]
    scored_later: bool
    parts: Mapping[str, float] = field(default_factory=dict)
    forfeited: bool = False

    @property
    def task_fields(self) -> dict[str, Any]:
        return {**StateInfo(self.state).task_fields, "context": self.context.name}

    def view(self, agent: str) -> View:
        view = self.state.view(agent)
        return self.context.shown(view) if agent in self.players else view

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        return self.paid(self.state.step(actions))

    def paid(self, outcome: Outcome) -> Outcome:
        """The outcome under the context's weights. Its metrics also have each part under the context's name."""
        weights, before = self.context.weights, self._total()
        if not weights:
            return outcome
        given = {name.removeprefix(_PART): value for name, value in outcome.metrics.items()}
        self.parts = {**self.parts, **{name: given[name] for name in weights if name in given}}
        missing = weights.keys() - self.parts.keys()
        if missing and outcome.terminated and not (self.scored_later or self.forfeited):
            raise unknown("part of the reward, or metric, in a context's weights:", min(missing), given)
        rewards = {**outcome.rewards, **dict.fromkeys(self.players, self._total() - before)}
        named = {f"{self.context.name}/{name}": value for name, value in self.parts.items()}
        return replace(outcome, rewards=rewards, metrics={**outcome.metrics, **named})

    def _total(self) -> float:
        return sum(self.context.weights[name] * value for name, value in self.parts.items())

    def around_forfeit(self, hook: Callable[[Any], Outcome], agents: Sequence[str]) -> Outcome:
        self.forfeited = True
        return self.paid(hook(agents))

    def around_wind_up(self, hook: Callable[[], Outcome]) -> Outcome:
        return self.paid(hook())

    def around_global_features(self, hook: Callable[[], Sequence[float]]) -> Sequence[float]:
        return (*hook(), *self.context.features)

    def around_successors(self, hook: Callable[[Any], Any], actions: Any) -> Iterator[tuple[float, Self, Outcome]]:
        for chance, state, outcome in hook(actions):
            after = replace(self, state=state)
            yield chance, after, after.paid(outcome)

    def around_key(self, hook: Callable[[], Hashable]) -> Hashable:
        return self.context.name, tuple(sorted(self.parts.items())), hook()

    def around_information_key(self, hook: Callable[[str], Hashable], agent: str) -> Hashable:
        told = (self.context.note, self.context.features) if agent in self.players else None
        return told, hook(agent)


def _check_alike(contexts: Sequence[Context]) -> None:
    if len({context.name for context in contexts}) < len(contexts):
        raise SparringError("Two contexts have the same name. Give each its own.")
    if len({(len(context.features), bool(context.weights)) for context in contexts}) > 1:
        raise SparringError("All contexts need equally many `features`, and all or none of them `weights`.")
