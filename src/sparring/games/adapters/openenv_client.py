"""The client's side of OpenEnv's protocol. OpenEnv's own package is not used, as it conflicts with mcp 2."""

import json
import weakref
from contextlib import ExitStack, suppress
from http.client import HTTPException
from typing import Any
from urllib.request import urlopen

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

from sparring.core.errors import Fatal, Outage, SparringError
from sparring.core.limits import MB, RECORD_MB

_SECONDS_TO_CONNECT = 30
_POLL = 0.2  # seconds. A thread can be told to stop only between waits.


class _Invalid(Exception):
    """The server found that a message does not fit its schema."""


def action_schema(url: str) -> dict[str, Any]:
    try:
        with urlopen(f"{url}/schema", timeout=_SECONDS_TO_CONNECT) as response:
            return dict(json.load(response)["action"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise SparringError(f"No OpenEnv server answers at {url}/schema: {getattr(error, 'reason', error)}.") from error


class Session:
    """A WebSocket, for which the server makes an environment of its own. Its plain HTTP keeps no state."""

    def __init__(self, url: str) -> None:
        self._url, stack = url, ExitStack()
        address, most = f"ws{url.removeprefix('http')}/ws", RECORD_MB.value * MB
        try:
            # Without pings, since a server whose step blocks its event loop is slow, and not down.
            opening = connect(address, open_timeout=_SECONDS_TO_CONNECT, max_size=most, ping_interval=None)
            self._socket = stack.enter_context(opening)
        except (OSError, WebSocketException) as error:
            raise Outage(f"The OpenEnv server at {url} is down: {error}") from error
        self._disconnect = weakref.finalize(self, stack.close)  # the branch of a search is dropped without a `close`
        self._disconnect.atexit = False

    def ask(self, kind: str, data: Any) -> dict[str, Any]:
        """The data of the server's reply to one message."""
        try:
            with suppress(ConnectionClosed):  # a server that is full says so, and closes
                self._socket.send(json.dumps({"type": kind, "data": data}))
            reply = json.loads(self._receive())
        except (OSError, WebSocketException) as error:
            raise Outage(f"The OpenEnv server at {self._url} is down: {error}") from error
        if reply["type"] == "error":
            raise self._error(reply["data"])
        return reply["data"]

    def step(self, action: dict[str, Any]) -> dict[str, Any] | None:
        """The `observation`, the `reward` and `done`. None if the action does not fit the schema."""
        try:
            return self.ask("step", action)
        except _Invalid:
            return None

    def close(self) -> None:
        """The server closes once it has freed the session, so that the next episode finds room."""
        with suppress(OSError, WebSocketException):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(timeout=2)
        self._disconnect()

    def _receive(self) -> str | bytes:
        while True:
            with suppress(TimeoutError):
                return self._socket.recv(timeout=_POLL)

    def _error(self, error: dict[str, Any]) -> Exception:
        if error.get("code") == "CAPACITY_REACHED":
            most = error.get("max_sessions")
            return Fatal(
                f"The OpenEnv server at {self._url} is full: each episode in progress needs a session, and it allows "
                f"{most}. Raise its max_concurrent_envs, or play fewer, with --at-once {most} or a recipe's at_once."
            )
        if error.get("code") == "VALIDATION_ERROR":
            problems = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.get("errors", ()))
            return _Invalid("; ".join(problems))
        return RuntimeError(f"the environment raised: {error.get('message')}")
