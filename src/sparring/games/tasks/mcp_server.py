"""The tools of an MCP server, which a task names as `mcp:COMMAND` or `mcp:URL`."""

import json
import os
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from mcp import Client, MCPError, StdioServerParameters
from mcp.client.oauth import BearerAuth, OAuthError
from mcp.client.stdio import stdio_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp.types import METHOD_NOT_FOUND
from pydantic import BaseModel, PositiveInt, ValidationError

from sparring.core import registry
from sparring.core.errors import Fatal, Outage, Overdue, SparringError, unknown
from sparring.core.redaction import holds_secret, mark_secret
from sparring.core.specs import MCP, program_of, split_call, split_command
from sparring.games.messages import Tool
from sparring.games.tasks.mcp_connection import Connection

_HTTP_ERROR = "Server returned an error response"  # all that the client says of a status such as 503
_SHARED = 0  # the key of the connection that all episodes use
_LOCK = threading.RLock()  # a finalizer may run while it is held


class Settings(BaseModel):
    """What may follow the command or the URL, in brackets.

    Attributes:
        only: The tools to offer. By default all.
        shared: All episodes use one process or connection, and so see each other's changes.
        processes: The most that may run at once, as each episode has its own.
        env: The environment variables that a command gets, beside PATH, HOME and the like.
        api_key_env: The environment variable that holds a URL's bearer token.
    """

    model_config = registry.STRICT
    only: list[str] | None = None
    shared: bool = False
    processes: PositiveInt = 32
    env: list[str] = []
    api_key_env: str | None = None


class McpServer:
    """One server. An episode connects at its first call, so one that calls nothing starts no process.

    Attributes:
        at_once: The most episodes that may be in progress, if there is such a limit.
    """

    def __init__(self, spec: str) -> None:
        self.name, settings = split_call(spec)
        self._target = self.name.removeprefix(MCP).strip()
        self._is_url = "://" in self._target.partition(" ")[0]
        self._settings = self._checked(settings)
        self._own_process = not (self._is_url or self._settings.shared)
        self.at_once = self._settings.processes if self._own_process else None
        self._forget_connections()
        self.tools = self._list_tools()

    def __getstate__(self) -> dict[str, Any]:
        """A copy on a worker makes its own connections."""
        return {key: value for key, value in vars(self).items() if key != "_connections"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_connections()

    def open(self, episode: object) -> None:
        """Note a new episode, which may be any object. The branch of a search is dropped without a `close`."""
        _end(self._connections, id(episode))  # that of an earlier object at the same address
        with suppress(TypeError):
            weakref.finalize(episode, _end, self._connections, id(episode))

    def close(self, episode: object) -> None:
        if connection := self._connections.pop(id(episode), None):
            connection.close()

    def call(self, name: str, arguments: Mapping[str, Any], episode: object) -> tuple[str, bool]:
        """The tool's result as text, and whether it is an error."""
        key = _SHARED if self._settings.shared else id(episode)
        connection = self._connected(key)
        try:
            result = connection.ask(lambda client: client.call_tool(name, dict(arguments)))
        except (MCPError, OAuthError, ConnectionError) as error:
            if not _is_down(error):
                return f"Error: {error}", True
            if self._own_process:  # it served only this agent, who must not escape a loss by crashing it
                return "Error: The server of this tool has crashed.", True
            if self._connections.get(key) is connection:  # so that the next episode connects again
                _end(self._connections, key)
            raise Outage(f"{self.name} is down: {error}") from error
        return _text_of(result), bool(result.is_error)

    def _checked(self, given: dict[str, Any]) -> Settings:
        if stray := given.keys() - Settings.model_fields.keys():
            raise unknown("mcp setting", min(stray), Settings.model_fields)
        try:
            settings = Settings.model_validate(given)
        except ValidationError as error:
            raise SparringError(f"Bad mcp setting: {registry.explain(error)}") from error
        if settings.api_key_env:
            mark_secret(settings.api_key_env)
        if holds_secret(self._target):
            raise SparringError(
                "An MCP server's command or URL holds a secret, and a run would record it. Name its environment "
                "variable instead, as in mcp:COMMAND(env=[NAME]) or mcp:URL(api_key_env=NAME)."
            )
        if settings.env if self._is_url else settings.api_key_env:
            raise SparringError(f"{self.name}: `env` is for a command, and `api_key_env` is for a URL.")
        for variable in filter(None, [*settings.env, settings.api_key_env]):
            if not variable.isidentifier():  # it may be the secret itself, so it is not repeated
                raise SparringError(f"{self.name}: `env` and `api_key_env` take names of variables, not values.")
            if variable not in os.environ:
                raise SparringError(f"{self.name} needs the environment variable {variable}, which is not set.")
        if not (self._is_url or self._command()):
            raise SparringError("Give an MCP server's command or URL, as in 'mcp:python server.py'.")
        return settings

    def _command(self) -> list[str]:
        return program_of(split_command(self._target))

    def _forget_connections(self) -> None:
        self._connections: dict[int, Connection] = {}
        weakref.finalize(self, _end, self._connections, _SHARED)

    def _list_tools(self) -> list[Tool]:
        try:
            listed = self._connected(_SHARED).ask(_all_tools)
        except Outage as error:
            raise SparringError(str(error)) from error
        except (MCPError, OAuthError, ValidationError) as error:
            raise SparringError(f"{self.name} does not list its tools: {error}") from error
        finally:
            if not self._settings.shared and (connection := self._connections.pop(_SHARED, None)):
                connection.close()
        tools = {tool.name: Tool(tool.name, tool.description or "", tool.input_schema) for tool in listed}
        if not tools:
            raise SparringError(f"{self.name} has no tools.")
        wanted = tools if self._settings.only is None else self._settings.only
        for name in wanted:
            if name not in tools:
                raise unknown(f"tool of {self.name},", name, tools)
        return [tools[name] for name in wanted]

    def _connected(self, key: int) -> Connection:
        with _LOCK:
            if key not in self._connections:
                self._check_room()
                self._connections[key] = self._connect()
            connection = self._connections[key]
        try:
            connection.wait()
        except (Exception, Overdue) as error:  # a slow start is not the fault of the agent that called first
            _end(self._connections, key)
            cause = "it took too long" if isinstance(error, Overdue) else str(error) or type(error).__name__
            raise Outage(f"Cannot connect to {self.name}: {cause.rstrip('.')}.") from error
        return connection

    def _check_room(self) -> None:
        if self.at_once and len(self._connections) >= self.at_once:
            raise Fatal(
                f"Each episode has its own process of {self.name}, and {self.at_once} are running. Lower group_size, "
                "or add (processes=N) to allow more, or (shared=true) if the server keeps no state."
            )

    def _connect(self) -> Connection:
        """It holds no reference to this server, so that a shared process ends once its task is dropped."""
        if self._is_url:
            return Connection(partial(_over_http, self._target, self._settings.api_key_env))
        return Connection(partial(_over_stdio, self._command(), self._settings.env))


def _over_http(url: str, variable: str | None) -> Client:
    auth = BearerAuth(os.environ[variable].strip()) if variable else None
    return Client(url, auth=auth, keep_open_on_network_error=True, validate_tool_results=False)


@asynccontextmanager
async def _over_stdio(command: list[str], variables: list[str]) -> AsyncIterator[Client]:
    """What the server logs is shown only if it fails, as there is one for each episode."""
    server = StdioServerParameters(command=command[0], args=command[1:], env={x: os.environ[x] for x in variables})
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            async with Client(stdio_client(server, log), validate_tool_results=False) as client:
                yield client
        except Exception as error:
            log.seek(0)
            if said := log.read().strip():
                raise ConnectionError(f"its last words were: {said.splitlines()[-1]}") from error
            raise


def _end(connections: dict[int, Connection], key: int) -> None:
    if connection := connections.pop(key, None):
        connection.end()


async def _all_tools(client: Client) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _is_down(error: MCPError | OAuthError | ConnectionError) -> bool:
    """Whether the call never got to its tool, or its answer never came back."""
    if isinstance(error, ConnectionClosedError | SessionNotFoundError | OAuthError | ConnectionError):
        return True
    return error.code == METHOD_NOT_FOUND or error.message == _HTTP_ERROR


def _text_of(result: Any) -> str:
    """What is not text, such as an image, is only named."""
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(getattr(getattr(block, "resource", block), "text", f"[{block.type}]") for block in result.content)
