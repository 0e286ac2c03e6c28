"""From a Python function to what an agent is told about it, and from the agent's arguments to the function's."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from sparring.errors import SparringError
from sparring.games.messages import Tool
from sparring.games.tasks.asking import EMPTY, parameters_of

_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """A function as a `tool`: its description comes from the docstring, and its schema from the type hints.

    `*args` is a parameter that takes a list, and `**kwargs` allows further ones.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        # What a partial has bound is not the agent's to see or to set.
        self._bound = function.keywords.keys() if isinstance(function, partial) else set()
        listed = [p for p in parameters_of(function).values() if p.name not in self._bound]
        self.parameters = {p.name: p for p in listed if p.kind != p.VAR_KEYWORD}
        rest = next((p for p in listed if p.kind == p.VAR_KEYWORD), None)
        summary, described = _read_docstring(function.func if isinstance(function, partial) else function)
        fields: dict[str, Any] = {f"of_{key}": _field(p, described.get(key)) for key, p in self.parameters.items()}
        try:
            self._model = create_model(name, __config__=_CONFIG, **fields)
            self._rest = rest and TypeAdapter(dict[str, rest.annotation], config=_CONFIG)  # type: ignore[name-defined]
            schema = self._model.model_json_schema(schema_generator=_Untitled)
            further = self._rest.json_schema(schema_generator=_Untitled) if self._rest else {}
        except PydanticUserError as error:
            raise SparringError(
                f"The tool {name} has a type hint that JSON cannot express. Use text, numbers, lists, dicts, Literal, "
                "an enum or a dataclass."
            ) from error
        schema = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        if rest:
            schema["additionalProperties"] = further["additionalProperties"]
            if "$defs" in further:
                schema["$defs"] = schema.get("$defs", {}) | further["$defs"]
            if rest.name in described:
                summary += f"\n\nFurther arguments: {described[rest.name]}"
        self.tool = Tool(name, summary, schema)

    def validated(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises pydantic's ValidationError."""
        further = {}
        if self._rest:
            unlisted = {key: x for key, x in arguments.items() if key not in self.parameters and key not in self._bound}
            further = self._rest.validate_python(unlisted)
        named = self._model.model_validate({key: x for key, x in arguments.items() if key not in further})
        return {key.removeprefix("of_"): value for key, value in named} | further


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    """It has an alias, since a model's own attributes, such as `schema`, cannot be its fields."""
    hint, default = parameter.annotation, ... if parameter.default is EMPTY else parameter.default
    if parameter.kind == parameter.VAR_POSITIONAL:
        hint, default = list[hint], []  # type: ignore[valid-type]
    described: dict[str, Any] = {"description": description} if description else {}
    return Annotated[hint, Field(alias=parameter.name, **described)], default


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The docstring without its section on parameters, and what that says of each.

    The parser drops text that it does not expect, such as a last line of warning. So the rest is cut from the
    docstring itself, which stays whole where that section is not the first, or is not in one piece.
    """
    docstring = inspect.getdoc(function) or ""
    parsed = docstring_parser.parse(docstring)
    entries = [entry for entry in parsed.params if entry.description]
    described = {
        name.strip(" *\\"): " ".join((entry.description or "").split())
        for entry in entries
        for name in entry.arg_name.split(",")
    }
    if not entries or parsed.meta[: len(entries)] != entries:
        return docstring, described
    before, after = (parsed.description or "").strip(), docstring
    for line in "\n".join([before, *(f"{entry.arg_name}\n{entry.description}" for entry in entries)]).splitlines():
        if line.strip():
            after = after.partition(line.strip())[2]
    return f"{before}\n\n{after.strip()}".strip(), described
