"""Tools: their schemas, and running an agent's calls. An error is the call's result, unless it is an outage."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, partialmethod, singledispatchmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from sparring.core.errors import CRASH, Fatal, Outage, SparringError, extras_explained, unknown
from sparring.core.io import read_json
from sparring.core.redaction import redact
from sparring.core.specs import MCP
from sparring.core.user_code import refuse_if_bound_to_thread
from sparring.games.messages import Tool, ToolCall
from sparring.games.tasks.functions import EMPTY, RowFunction, call_with, is_async, parameters_of, run_sync
from sparring.games.tasks.references import called, is_code, is_function, resolve
from sparring.games.tasks.rows import Row
from sparring.games.tasks.schemas import GivenSignature, read_schema

if TYPE_CHECKING:
    from sparring.games.tasks.mcp_server import McpServer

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
        """The arguments, converted by their type hints. Raises pydantic's ValidationError."""
        further = {}
        if self._rest:
            unlisted = {key: x for key, x in arguments.items() if key not in self.parameters and key not in self._bound}
            further = self._rest.validate_python(unlisted)
        named = self._model.model_validate({key: x for key, x in arguments.items() if key not in further})
        return {key.removeprefix("of_"): value for key, value in named} | further


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    """A pydantic field for the parameter. It has an alias, since names such as `schema` are taken."""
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


class ToolResult(NamedTuple):
    """What the agent is shown of a call. It is not `whole` if an iterator was left unfinished."""

    text: str
    failed: bool = False
    whole: bool = True


class _NoState:
    """Stands for an episode that has no instance, so that a server can tell it from the others."""


class Toolbox:
    """Functions, MCP servers, and the public methods of at most one class, of which each episode gets an instance.

    A function or a method is offered under the schema of its name, if one is given.

    Attributes:
        maker: That class.
        functions: Each tool by name, except those of the servers.
        at_once: The most episodes in progress that the servers allow, if they have a limit.
    """

    def __init__(self, specs: Any, max_result: int) -> None:
        self.maker: RowFunction | None = None
        self.functions: dict[str, Callable[..., Any]] = {}
        self._methods: set[str] = set()
        self._max_result = max_result
        self._servers: list[McpServer] = []
        self._served: dict[str, McpServer] = {}
        self._given: dict[str, tuple[Tool, str | None]] = {}  # each schema, and the file or module that holds it
        self._add(specs)
        self._signatures: dict[str, Signature | GivenSignature] = {name: self._paired(name) for name in self._given}
        self._signatures |= {name: Signature(name, x) for name, x in self.functions.items() if name not in self._given}
        served = [tool for server in self._servers for tool in server.tools]
        self.tools = (*(signature.tool for signature in self._signatures.values()), *served)
        self.at_once = min((server.at_once for server in self._servers if server.at_once), default=None)
        # A connection may belong to the thread that opened it, so an instance with async methods stays on theirs.
        self._on_loop = any(is_async(self.functions[name]) for name in self._methods)

    def open(self, row: Row) -> Any:
        """The state of a new episode."""
        state: Any = _NoState() if self._servers else None
        if self.maker:
            state = run_sync(partial(self.maker, self.maker.arguments(row, {"row": row})), on_loop=self._on_loop)
        for server in self._servers:
            server.open(state)
        return state

    def close(self, state: Any) -> None:
        with ExitStack() as stack:
            for server in self._servers:
                stack.callback(server.close, state)
            if hasattr(state, "close"):
                run_sync(state.close, on_loop=self._on_loop)

    def run(self, calls: Sequence[ToolCall], state: Any) -> list[ToolResult]:
        """An answer to each call, in order."""
        return [self._cut(self._call(call, state)) for call in calls]

    def _call(self, call: ToolCall, state: Any) -> ToolResult:
        try:
            arguments, method = self._read(call), call.name in self._methods
            if call.name in self._served:
                return ToolResult(*self._served[call.name].call(call.name, arguments, state))
            function = getattr(state, call.name) if method else self.functions[call.name]
            work = partial(call_with, function, self._signatures[call.name].parameters, arguments)
            return _as_result(run_sync(work, on_loop=method and self._on_loop), self._max_result)
        except (Outage, Fatal):
            raise
        except SparringError as error:
            return ToolResult(f"Error: {error}", failed=True)
        except CRASH as error:
            refuse_if_bound_to_thread(error)
            return ToolResult(f"{type(error).__name__}: {error}".removesuffix(": "), failed=True)

    def _read(self, call: ToolCall) -> dict[str, Any]:
        if not call.name:
            raise SparringError('Cannot read that call. Write JSON: {"name": ..., "arguments": {...}}.')
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if not tool:
            raise unknown("tool", call.name, [tool.name for tool in self.tools])
        usage = f"{call.name}({', '.join(tool.parameters.get('properties', ()))})"
        if isinstance(call.arguments, str):
            raise SparringError(f"Cannot read the arguments for {usage}.")
        if call.name in self._served:  # the server checks them
            return dict(call.arguments)
        try:
            return self._signatures[call.name].validated(call.arguments)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors())
            raise SparringError(f"Bad arguments for {usage}. {problems}.") from error

    def _cut(self, answer: ToolResult) -> ToolResult:
        masked = redact(answer.text)  # first, as half a secret would not be found
        text = masked[: self._max_result].encode(errors="replace").decode()  # half an emoji cannot be stored
        extra = len(masked) - self._max_result
        if extra > 0:
            text += f"\n[cut: {'' if answer.whole else 'at least '}{extra} more characters]"
        return answer._replace(text=text)

    def _add(self, spec: Any, source: str | None = None) -> None:
        tool, source = resolve(spec), spec.rpartition(":")[0] if is_code(spec) else source
        if isinstance(tool, list | tuple):
            for inner in tool:
                self._add(inner, source)
        elif isinstance(tool, str) and tool.startswith(MCP):
            self._add_server(tool)
        elif isinstance(tool, Mapping) and all(map(is_function, tool.values())):
            for name, function in tool.items():
                self._name(name, resolve(function))
        elif (schemas := _schemas_in(tool)) is not None:
            self._add_schemas(schemas, source)
        elif inspect.isclass(tool):
            self._add_class(tool)
        elif callable(tool) and called(tool) != "lambda":
            self._name(called(tool), tool)
        else:
            raise SparringError(
                "A tool is a function with a name, a class, 'file.py:name', 'mcp:COMMAND', 'mcp:URL', a schema or a "
                f".json file of schemas, not {spec!r:.80}."
            )

    def _add_server(self, spec: str) -> None:
        with extras_explained():
            from sparring.games.tasks.mcp_server import McpServer
        server = McpServer(spec)
        self._servers.append(server)
        for tool in server.tools:
            self._check_free(tool.name, server)
            self._served[tool.name] = server

    def _add_schemas(self, schemas: Sequence[Any], source: str | None) -> None:
        for tool in map(read_schema, schemas):
            if tool.name in self._given:
                raise SparringError(f"Two schemas are called {tool.name!r}. Rename one.")
            self._given[tool.name] = tool, source

    def _paired(self, name: str) -> GivenSignature:
        """The function of a schema is among the tools, or else it stands in the same file as the schema."""
        tool, source = self._given[name]
        if name not in self.functions:
            beside = None
            with suppress(SparringError):
                beside = source and resolve(f"{source}:{name}")
            if not callable(beside):
                raise SparringError(
                    f"The schema {name!r} has no function. Add one of that name to `tools`, or a table of functions "
                    "by name."
                )
            self._name(name, beside)
        return GivenSignature(tool, self.functions[name])

    def _add_class(self, cls: type) -> None:
        if self.maker:
            raise SparringError(f"Only one class can hold an episode's state, not {self.maker.name} and {called(cls)}.")
        self.maker = RowFunction(cls, ["row"])
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        for name, member in members.items():
            if name.startswith("_") or name == "close":
                continue
            if isinstance(member, staticmethod | classmethod):
                self._name(name, getattr(cls, name))
            elif _is_method(member):
                self._name(name, member.__get__(cls, cls))  # bound, so that `self` is not among its parameters
                self._methods.add(name)

    def _name(self, name: str, function: Callable[..., Any]) -> None:
        self._check_free(name)
        if not callable(function):
            raise SparringError(f"The tool {name} is {function!r:.80}, which is not a function.")
        if inspect.isasyncgenfunction(function):
            raise SparringError(f"The tool {name} is an async generator. Let it return a list.")
        self.functions[name] = function

    def _check_free(self, name: str, server: "McpServer | None" = None) -> None:
        if name in self.functions or name in self._served:
            server = server or self._served.get(name)
            fix = f"Leave out that of {server.name}, by adding (only=[...])." if server else "Rename one."
            raise SparringError(f"Two tools are called {name!r}. {fix}")


def _schemas_in(spec: Any) -> Sequence[Any] | None:
    """The schemas that it stands for, if it is one, a file of them, or the JSON text that a run records of one."""
    if isinstance(spec, str | Path) and str(spec).lower().endswith(".json"):
        content = read_json(Path(spec).expanduser())
        return content if isinstance(content, list) else [content]
    if isinstance(spec, str) and spec.startswith("{"):
        with suppress(ValueError):
            return [json.loads(spec)]
    return [spec] if isinstance(spec, Mapping) else None


def _is_method(member: Any) -> bool:
    """Whether it is a method, also a decorated one. Those of built-in types, such as a dict's, do not count."""
    if isinstance(member, partialmethod | singledispatchmethod):
        return True
    return callable(member) and hasattr(type(member), "__get__") and not hasattr(member, "__objclass__")


def _as_result(result: Any, most: int) -> ToolResult:
    """The value as text. An iterator may never end, so no more items are drawn than there is room for."""
    if isinstance(result, str):
        return ToolResult(result)
    drawn = 0

    def bounded(value: Any) -> Any:
        nonlocal drawn
        if isinstance(value, Iterator):
            items = []
            for item in value:
                items.append(bounded(item))
                drawn += 1
                if drawn > most:
                    break
            return items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: bounded(inner) for key, inner in value.items()}
        return [bounded(inner) for inner in value] if isinstance(value, list | tuple) else value

    text = json.dumps(to_jsonable_python(bounded(result), fallback=_plainer), ensure_ascii=False)
    return ToolResult(text, whole=drawn <= most)


def _plainer(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
