"""A game in which each group of episodes gets a context: a note, more features, or weights for the reward's parts."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass as plain_dataclass
from dataclasses import field, replace
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import pick
from sparring.games.base import Action, GameInfo, Outcome, StateInfo, View, load_game, name_of, players_of

_PART = "reward/"  # before its name, in a task's metrics
# The hooks that hold in any context. Those for arrays do not, as they would play the game without one.
_SAME = {
    *("agents", "cast", "bots", "cast_bots", "bot_splits", "teams", "task_count", "task_keys", "splits", "split"),
    *("side_effects", "concurrency", "max_in_progress", "decisions", "rounds", "simultaneous", "moves", "columns"),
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


class ContextWrapper:
    """The base of the games that draw a context from each seed, and so one for each group. A subclass lists them."""

    base: Any
    contexts: Sequence[Context]

    def __post_init__(self) -> None:
        self.__wrapped__ = game = load_game(self.base)  # so that a user's game is still verified and timed
        info, self._players, self.name = GameInfo(game), players_of(game), f"{name_of(game)} in context"
        if info.outside_agent:
            raise SparringError("Your own agent writes its own prompts, so it cannot be given a context.")
        _check_alike(self.contexts)
        self._weighted = bool(self.contexts[0].weights)
        if self._weighted:
            self.scoring = "team" if len(self._players) > 1 else "solo"
            self.worst_return = None  # asks for the lowest that is seen, as the game's own price is on another scale

    def __getattr__(self, name: str) -> Any:
        """A hook is there only if the game has it."""
        if name in _SAME or (name in _SAME_IF_UNWEIGHTED and not self._weighted):
            return getattr(self.__wrapped__, name)
        if name in ("for_split", "adapted", "starts", "score_group", "estimate_size"):
            return partial(getattr(self, f"_{name}"), getattr(self.__wrapped__, name))
        raise AttributeError(name)

    def start(self, seed: int) -> "ContextState":
        return self._state(self.__wrapped__.start(seed), self.contexts[pick([1] * len(self.contexts), seed, "context")])

    def as_table(self) -> dict[str, Any]:
        settings = TypeAdapter(type(self)).dump_python(self, mode="json", exclude={"base"})
        return {"base": registry.describe("game", self.__wrapped__, self.base), **settings}

    def _state(self, state: Any, context: Context) -> "ContextState":
        return ContextState(state, context, self._players, scored_later=bool(GameInfo(self.__wrapped__).score_group))

    def _for_split(self, hook: Callable[[Any], Any], argument: Any) -> Self:
        return replace(self, base=hook(argument))  # type: ignore[type-var]

    _adapted = _for_split

    def _starts(self, hook: Callable[[], Any]) -> Iterator[tuple[float, "ContextState"]]:
        for context in self.contexts:
            yield from ((chance / len(self.contexts), self._state(state, context)) for chance, state in hook())

    def _estimate_size(self, hook: Callable[[], float]) -> float:
        return hook() * len(self.contexts)

    def _score_group(self, hook: Callable[[Any], Any], states: Sequence["ContextState"]) -> list[Outcome]:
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
class ContextState:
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

    def __getattr__(self, name: str) -> Any:
        """A hook is there only if the game's state has it, and is ours if we have one of that name."""
        if name == "state" or name.startswith("_"):
            raise AttributeError(name)
        hook, ours = getattr(self.state, name), getattr(self, f"_{name}", None)
        return partial(ours, hook) if ours and hook else hook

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

    def _forfeit(self, hook: Callable[[Any], Outcome], agents: Sequence[str]) -> Outcome:
        self.forfeited = True
        return self.paid(hook(agents))

    def _wind_up(self, hook: Callable[[], Outcome]) -> Outcome:
        return self.paid(hook())

    def _branch(self, hook: Callable[[str, int], Any], agent: str, seed: int) -> Self:
        return replace(self, state=hook(agent, seed))

    def _global_features(self, hook: Callable[[], Sequence[float]]) -> Sequence[float]:
        return (*hook(), *self.context.features)

    def _successors(self, hook: Callable[[Any], Any], actions: Any) -> Iterator[tuple[float, Self, Outcome]]:
        for chance, state, outcome in hook(actions):
            after = replace(self, state=state)
            yield chance, after, after.paid(outcome)

    def _key(self, hook: Callable[[], Hashable]) -> Hashable:
        return self.context.name, tuple(sorted(self.parts.items())), hook()

    def _information_key(self, hook: Callable[[str], Hashable], agent: str) -> Hashable:
        told = (self.context.note, self.context.features) if agent in self.players else None
        return told, hook(agent)


def _check_alike(contexts: Sequence[Context]) -> None:
    if len({context.name for context in contexts}) < len(contexts):
        raise SparringError("Two contexts have the same name. Give each its own.")
    if len({(len(context.features), bool(context.weights)) for context in contexts}) > 1:
        raise SparringError("All contexts need equally many `features`, and all or none of them `weights`.")
