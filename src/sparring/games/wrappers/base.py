"""The base classes of a game that changes another, and of its states."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, cast

from pydantic import TypeAdapter

from sparring.core import registry
from sparring.core.user_code import is_ours
from sparring.games.base import load_game, name_of

Hook = Callable[..., Any]


class _Wrapper:
    keeps: Collection[str] | None = ()
    _inner: str  # the attribute that has what it wraps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == self._inner or not (self.keeps is None or name in self.keeps):
            raise AttributeError(name)
        hook, around = getattr(getattr(self, self._inner), name), getattr(type(self), f"around_{name}", None)
        return partial(around, self, hook) if around and hook else hook


class GameWrapper(_Wrapper):
    """Base class of a game that changes another. A subclass is a pydantic dataclass with a `base`, and writes `wrap`.

    Attributes:
        keeps: The [hooks](hooks.md) of the base that still hold. It has each only if the base does. A method
            `around_NAME(hook, ...)` changes one, as is done here for those that give games or states.
        game, base_name: The base as a game, and its name.
    """

    base: Any
    _inner = "game"

    def __post_init__(self) -> None:
        self.game: Any = load_game(self.base)
        self.base_name = name_of(self.game)
        if is_ours(type(self)):  # the base then decides whether it is verified and timed, as a user's code always is
            self.__wrapped__ = self.game

    def wrap(self, state: Any, seed: int) -> Any:
        """Its own state for one of the base's, which it keeps as `state`."""
        raise NotImplementedError

    def start(self, seed: int) -> Any:
        return self.wrap(self.game.start(seed), seed)

    def as_table(self) -> dict[str, Any]:
        given = {field.name: getattr(self, field.name) for field in fields(cast(Any, self)) if field.name != "base"}
        parts = {name: registry.describe("policy", x) for name, x in given.items() if hasattr(x, "act") or callable(x)}
        parts["base"] = registry.describe("game", self.game, self.base)
        return parts | TypeAdapter(type(self)).dump_python(self, mode="json", exclude={*parts}, exclude_none=True)

    def around_for_split(self, hook: Hook, argument: Any) -> Self:
        return replace(self, base=hook(argument))  # type: ignore[type-var]

    around_adapted = around_for_split

    def around_starts(self, hook: Hook) -> Iterator[tuple[float, Any]]:
        return ((chance, self.wrap(state, 0)) for chance, state in hook())

    def around_score_group(self, hook: Hook, states: Sequence[Any]) -> Any:
        return hook([own.state for own in states])


class StateWrapper(_Wrapper):
    """Base class of a `GameWrapper`'s states. A subclass is a dataclass with the base's `state`.

    Attributes:
        keeps: As for the game. By default None, for all that the base's state has.
    """

    keeps: Collection[str] | None = None
    state: Any
    _inner = "state"

    def around_branch(self, hook: Hook, agent: str, seed: int) -> Self:
        return replace(self, state=hook(agent, seed))  # type: ignore[type-var]
