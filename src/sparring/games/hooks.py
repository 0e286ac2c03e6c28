"""Reads the optional attributes and methods (hooks) of a user's object into a typed record.

`GameInfo`, `StateInfo` and `PolicyInfo` list the hooks. This module checks their types and their spelling.
"""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache, cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.user_code import is_ours

IfWrong = Literal["refuse", "refuse on use", "ignore"]

_SHORT = 5  # a hook of so few letters is one letter away from many ordinary words
_SIMILAR = 0.85  # one slip in seven letters


@dataclass(frozen=True)
class HookType:
    """What a hook's value must be.

    Attributes:
        wanted: The type in words, for the error.
        to_plain: Gives the value as plain data, which is cached. Any other value may refer to its object, which a
            cache would then keep alive, so it is fetched from the object when it is used.
    """

    wanted: str
    fits: Callable[[Any], bool]
    to_plain: Callable[[Any], Any] | None = None


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_pair(value: Any) -> bool:
    return _is_list(value) and [isinstance(x, Real) for x in value] == [True, True]


TEXT = HookType("a string", lambda x: isinstance(x, str), str)
FLAG = HookType("True or False", lambda x: isinstance(x, Integral | np.bool_), bool)
COUNT = HookType("a whole number above 0", lambda x: isinstance(x, Integral) and int(x) > 0, int)
NUMBER = HookType("a number", lambda x: isinstance(x, Real), lambda x: x)
BOUNDS = HookType("two numbers, the lowest and the highest", _is_pair, tuple)
NAMES = HookType("a list of names", _is_list, tuple)
MAPPING = HookType("a dict", lambda x: isinstance(x, Mapping))
METHOD = HookType("a method", callable)


class BrokenContract(SparringError):
    """A user's object does not keep to its interface. `check` shows the fault and the fix apart."""

    def __init__(self, fault: str, fix: str) -> None:
        super().__init__(fault, fix)
        self.fault, self.fix = fault, fix

    def __str__(self) -> str:
        return f"{self.fault} {self.fix}"


@dataclass
class _Hook:
    """A descriptor without `__set__`, so a value in the record's `__dict__` is found without calling it."""

    type: HookType
    default: Any
    if_wrong: IfWrong
    name: str = field(init=False)

    def __set_name__(self, record: Any, name: str) -> None:
        self.name = name

    def __get__(self, info: "Info | None", record: Any = None) -> Any:
        if info is None:
            return self
        value = getattr(info.owner, self.name, None)
        if value is None:
            value = self.default
        elif not self.type.fits(value):
            if self.if_wrong != "ignore":
                fault = f"In {type(info.owner).__name__}, `{self.name}` is {value!r:.80}."
                raise BrokenContract(fault, f"Make `{self.name}` {self.type.wanted}, or give it another name.")
            value = self.default
        elif self.type.to_plain:
            value = self.type.to_plain(value)
        else:
            return value
        if info.caches:
            info.__dict__[self.name] = value
        return value


def hook(type: HookType, default: Any = None, if_wrong: IfWrong = "refuse") -> Any:
    """Declare a field of an `Info`. An object that lacks the attribute, or sets it to None, gets the default.

    Args:
        if_wrong: What a value of another type brings. An object may well use a common word for something else, so
            such a hook is refused only by the commands that use it, or is ignored.
    """
    return _Hook(type, default, if_wrong)


class Info:
    """The hooks of one object, its `owner`. Nothing is stored on that object."""

    __slots__ = ("__dict__", "owner")
    caches: ClassVar[bool] = False

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner,)

    @classmethod
    def hooks(cls) -> dict[str, _Hook]:
        return {name: member for name, member in vars(cls).items() if isinstance(member, _Hook)}

    def wrong_types(self) -> Iterator[BrokenContract]:
        """The error for each hook of the wrong type. This reads them afresh, and evaluates properties too."""
        self.__dict__.clear()
        for name, declared in self.hooks().items():
            try:
                if declared.if_wrong != "ignore":
                    getattr(self, name)
            except BrokenContract as error:
                yield error

    def misspellings(self) -> Iterator[str]:
        """A sentence for each attribute that has nearly the name, and the type, of a hook that the owner lacks."""
        hooks = self.hooks()
        names = tuple(hooks)
        for name in dir(self.owner):
            meant = _nearest(name, names)
            if meant is None or self._is_property(meant) or getattr(self.owner, meant, None) is not None:
                continue
            if self._is_property(name) or hooks[meant].type.fits(getattr(self.owner, name, None)):
                yield f"{type(self.owner).__name__} has `{name}`, which Sparring does not read. Did you mean `{meant}`?"

    def _is_property(self, name: str) -> bool:
        return isinstance(getattr(type(self.owner), name, None), property | cached_property)


class CachedInfo(Info):
    """An `Info` whose values are read once. All records of one object share them, for as long as that object lives."""

    caches = True
    _values: ClassVar[dict[int, dict[str, Any]]]  # by the owner's id, as it need not be hashable

    def __init_subclass__(cls) -> None:
        cls._values = {}

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        values = self._values.get(id(owner))
        if values is not None:
            self.__dict__ = values
        elif type(owner).__weakrefoffset__:  # without weak references, as with `__slots__`, each record reads anew
            self._values[id(owner)] = self.__dict__
            weakref.finalize(owner, self._values.pop, id(owner), None)

    def load(self) -> None:
        """Read the hooks afresh, refuse a wrong type, and warn of a misspelling. A property waits until it is used."""
        self.__dict__.clear()
        own = set(dir(self.owner))
        for name, declared in self.hooks().items():
            if declared.if_wrong == "refuse" and name in own and not self._is_property(name):
                getattr(self, name)
        if not is_ours(self.owner):
            for sentence in self.misspellings():
                _warn_once(sentence)


@cache
def _warn_once(sentence: str) -> None:
    logging.getLogger("sparring").warning("%s", sentence)


@cache
def _nearest(name: str, hooks: tuple[str, ...]) -> str | None:
    if name in hooks:
        return None
    return next((meant for meant in hooks if _is_slip(name, meant)), None)


def _is_slip(name: str, meant: str) -> bool:
    """Whether `name` looks like a typing error for `meant`, rather than like a word of its own."""
    typed, right = name.replace("_", "").lower(), meant.replace("_", "")
    other_ending = "_" not in meant and not typed.endswith(right[-1])  # `closed`, `adapter` and `decision` are words
    if name[0] != meant[0] or other_ending or abs(len(typed) - len(right)) > 1:
        return False
    if sorted(typed) == sorted(right):
        return True
    return len(right) > _SHORT and SequenceMatcher(None, typed, right).ratio() >= _SIMILAR
