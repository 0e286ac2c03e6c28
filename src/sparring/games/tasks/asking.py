"""Functions that say by the names of their parameters what they need."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from sparring.errors import SparringError, definition_of, place_of, unknown
from sparring.games.tasks.references import called
from sparring.games.tasks.rows import Row, spelling
from sparring.tables import cells

EMPTY = inspect.Parameter.empty


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A type hint is evaluated, or dropped if it names something that is not there."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise SparringError(f"Cannot see the parameters of {called(function)}. Wrap it in a function.") from error
    inner = inspect.unwrap(getattr(function, "func", function))
    names = getattr(inner, "__globals__", None) or getattr(inspect.getmodule(inner), "__dict__", {})
    return {p.name: p.replace(annotation=_evaluated(p.annotation, names)) for p in listed}


def call_with(function: Callable[..., Any], parameters: Mapping[str, inspect.Parameter], values: Row) -> Any:
    """Call it with values that are all given by name. That of `*args` is a list."""
    starred = [name for name, p in parameters.items() if p.kind == p.VAR_POSITIONAL]
    last = inspect.Parameter.POSITIONAL_OR_KEYWORD if starred else inspect.Parameter.POSITIONAL_ONLY
    by_place = [name for name, p in parameters.items() if p.kind <= last]
    places = [values.get(name, parameters[name].default) for name in by_place]
    places += [value for name in starred for value in values.get(name, ())]
    return function(*places, **{name: value for name, value in values.items() if name not in by_place + starred})


class Asker:
    """A function whose parameters are fields of the row, or among `ours`. A type hint converts a field.

    With `plural`, each argument is a list with an entry for each episode, and type hints are not used.
    """

    def __init__(self, function: Callable[..., Any], ours: Collection[str], *, plural: bool = False) -> None:
        self.function, self.name, self._ours = function, called(function), ours
        listed = parameters_of(function).values()
        self.parameters = {p.name: p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in listed)
        self.fields = [name for name in self.parameters if name not in ours]
        hints = {} if plural else {name: self.parameters[name].annotation for name in self.fields}
        self._types = {name: adapter for name, hint in hints.items() if (adapter := _adapter(hint))}

    @property
    def place(self) -> str:
        """Its file and line in brackets, if it has them."""
        definition = definition_of(getattr(self.function, "func", self.function))
        return f" ({place_of(definition)})" if definition else ""

    def check(self, row: Row, prompt: str) -> None:
        """Raise unless this row can supply it."""
        for name in self._ours:
            if self._asks_for(name) and name in row and name != prompt:
                raise SparringError(
                    f"{self.name} asks for {name!r}, which is both a field of the row and a name that the task "
                    "supplies. Rename the field."
                )
        self._from(row)

    def arguments(self, row: Row, ours: Mapping[str, Any]) -> dict[str, Any]:
        rest = {str(key): value for key, value in row.items()} if self._takes_all else {}
        return rest | self._from(row) | {name: ours[name] for name in self._ours if self._asks_for(name)}

    def __call__(self, arguments: Row) -> Any:
        return call_with(self.function, self.parameters, arguments)

    def _asks_for(self, name: str) -> bool:
        return self._takes_all or name in self.parameters

    def _from(self, row: Row) -> dict[str, Any]:
        values = {}
        for name in self.fields:
            key, default = spelling(row, name), self.parameters[name].default
            if default is not EMPTY and (key is None or row[key] is None):
                values[name] = default
            elif key is None:
                hint = " Only a task with a class of tools has a state." if name == "state" else ""
                missing = unknown("name", name, [*self._ours, *map(str, row)])
                raise SparringError(f"{self.name} asks for something that is not there. {missing}{hint}")
            else:
                values[name] = self._converted(name, row[key]) if name in self._types else row[key]
        return values

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python(value)
        except ValidationError as error:
            if isinstance(value, str):  # all that a CSV file has
                with suppress(ValueError):
                    return self._types[name].validate_python(cells.structure(value) if value else None)
            problem = error.errors()[0]["msg"]
            raise SparringError(
                f"The field {name!r} is {value!r:.60}, which does not fit its type hint in {self.name}. {problem}."
            ) from error


def _evaluated(hint: Any, names: dict[str, Any]) -> Any:
    try:
        holder = type("Holder", (), {"__annotations__": {"hint": hint}})
        return Any if hint is EMPTY else get_type_hints(holder, {}, names, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _adapter(hint: Any) -> TypeAdapter[Any] | None:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return None if hint is Any else TypeAdapter(hint, config=config)
    except PydanticUserError:  # a model or dataclass has a config of its own
        with suppress(PydanticUserError):
            return TypeAdapter(hint)
    return None
