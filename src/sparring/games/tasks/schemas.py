"""Tools that come with a schema, as OpenAI's APIs take them."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from sparring.core.errors import SparringError, unknown
from sparring.games.messages import Tool
from sparring.games.tasks.functions import EMPTY, parameters_of


class GivenTool(Tool):
    """A tool whose `schema` keeps all that was written, such as `strict`, for the server of an API model."""

    _function: dict[str, Any]

    def schema(self) -> dict[str, Any]:
        return {"type": "function", "function": deepcopy(self._function)}


def read_schema(schema: Any) -> Tool:
    """The tool that a schema describes, in the form of Chat Completions or in the flat one of Responses."""
    if not isinstance(schema, Mapping) or schema.get("type") != "function":
        raise SparringError(f'A tool\'s schema is an object with "type": "function", not {schema!r:.80}.')
    function = schema.get("function", {key: value for key, value in schema.items() if key != "type"})
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (name and isinstance(name, str)):
        raise SparringError(f'A tool\'s schema has no "name": {schema!r:.80}.')
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not (
        isinstance(parameters, Mapping)
        and isinstance(parameters.get("properties", {}), Mapping)
        and isinstance(parameters.get("required", []), list)
    ):
        raise SparringError(f'The "parameters" of the tool {name} are not the JSON Schema of an object.')
    tool = GivenTool(name, function.get("description") or "", deepcopy(dict(parameters)))
    object.__setattr__(tool, "_function", deepcopy(dict(function)))
    return tool


class GivenSignature:
    """A function behind a schema. It gets the arguments as they were written, as in a loop that calls `f(**json)`."""

    def __init__(self, tool: Tool, function: Callable[..., Any]) -> None:
        self.tool = tool
        listed = parameters_of(function).values()
        self.parameters = {p.name: p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._offered = tool.parameters.get("properties", {})
        takes_any = any(p.kind == inspect.Parameter.VAR_KEYWORD for p in listed)
        for name in self._offered:
            if name not in self.parameters and not takes_any:
                raise SparringError(f"The schema of {tool.name} has the parameter {name!r}, but its function has not.")
        for name, parameter in self.parameters.items():
            if parameter.default is EMPTY and name not in self._offered:
                raise SparringError(f"The function of {tool.name} needs {name!r}, which its schema does not offer.")

    def validated(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A parameter of the function that the schema leaves out is not the agent's to set."""
        is_open = self.tool.parameters.get("additionalProperties", False) is not False
        for name in arguments:
            if name not in self._offered and (name in self.parameters or not is_open):
                raise unknown(f"argument of {self.tool.name},", name, self._offered)
        for name in self.tool.parameters.get("required", ()):
            if name not in arguments:
                raise SparringError(f"{self.tool.name} needs the argument {name!r}.")
        return deepcopy(dict(arguments))  # the transcript keeps the call as it was made
