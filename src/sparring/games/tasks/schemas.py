"""From a Python function to what an agent is told about it, and from the agent's arguments to the function's."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema

from sparring.errors import SparringError
from sparring.games.messages import Tool
from sparring.games.tasks.asking import EMPTY, parameters_of

_CONFIG = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
_ARGUMENTS = re.compile(r"^(?:Args|Arguments|Parameters)(?::|\n-+)[ ]*\n((?:.+\n?|\n(?=[ ]))*)", re.MULTILINE)
_ENTRY = r"^( *){}(?: \(.*?\))?(?::| :.*|$)(.*(?:\n\1 +.+)*)"  # as Google's style has it, or NumPy's
_SPHINX_ENTRY = r"^( *):param (?:\S+ )?{}:(.*(?:\n\1 +.+)*)"


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """A function as a `tool`: its description comes from the docstring, and its schema from the type hints."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.parameters = parameters_of(function)
        docstring = inspect.getdoc(function.func if isinstance(function, partial) else function) or ""
        if isinstance(function, partial):  # what is bound is not the agent's to see or to set
            self.parameters = {key: p for key, p in self.parameters.items() if key not in function.keywords}
        # Aliases, since a model's own attributes, such as `schema`, cannot be its fields.
        fields: dict[str, Any] = {
            f"of_{key}": (
                Annotated[p.annotation, Field(alias=key, **_described(key, docstring))],
                ... if p.default is EMPTY else p.default,
            )
            for key, p in self.parameters.items()
        }
        try:
            self._model = create_model(name, __config__=_CONFIG, **fields)
            schema = self._model.model_json_schema(schema_generator=_Untitled)
        except PydanticUserError as error:
            raise SparringError(
                f"The tool {name} has a type hint that JSON cannot express. Use text, numbers, lists, dicts, Literal, "
                "an enum or a dataclass."
            ) from error
        schema = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
        summary = re.sub(r"^:(param|type) .*(\n +.+)*\n?", "", _ARGUMENTS.sub("", docstring), flags=re.MULTILINE)
        self.tool = Tool(name, re.sub(r"\n{3,}", "\n\n", summary).strip(), schema)

    def validated(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Raises pydantic's ValidationError."""
        return {key.removeprefix("of_"): value for key, value in self._model.model_validate(arguments)}


def _described(name: str, docstring: str) -> dict[str, Any]:
    section = "".join(_ARGUMENTS.findall(docstring))
    for pattern, text in ((_ENTRY, section), (_SPHINX_ENTRY, docstring)):
        if (entry := re.search(pattern.format(name), text, re.MULTILINE)) and entry[2].strip():
            return {"description": " ".join(entry[2].split())}
    return {}
