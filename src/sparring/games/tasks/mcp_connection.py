"""A connection to an MCP server, for callers on any thread. For a command, it is the life of the server's process."""

import asyncio
import atexit
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import anyio

from sparring.core.event_loops import BackgroundLoop, result_of

T = TypeVar("T")
_LOOP = BackgroundLoop("mcp")  # not that of a user's async tools, which may block theirs
_SECONDS_TO_CONNECT = 120  # `npx` and `uvx` first download the server
_SECONDS_TO_END = 10  # the client kills a process well within that
_OPEN: set["Connection"] = set()


class Connection:
    """It starts to connect at once. One task holds the client, which must be left by the task that entered it."""

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self._client: futures.Future[Any] = futures.Future()
        self._leave = asyncio.Event()
        _OPEN.add(self)
        self._held = _LOOP.start(self._hold(connect))
        self._held.add_done_callback(lambda _: _OPEN.discard(self))

    def wait(self) -> None:
        """Return once it is connected, or raise why it is not."""
        result_of(self._client)

    def ask(self, request: Callable[[Any], Awaitable[T]]) -> T:
        """The result of `request(client)`. A time limit that breaks off the wait cancels the request."""

        async def work() -> T:
            return await request(self._client.result())

        self.wait()
        if self._held.done():
            raise ConnectionError("The connection has ended.")
        with _LOOP.tasks() as start:
            return result_of(start(work()))

    def end(self) -> None:
        """Begin to disconnect. It does not wait, so a finalizer may call it on any thread."""
        _LOOP.start(self._end())

    def close(self) -> None:
        self.end()
        futures.wait([self._held], _SECONDS_TO_END)

    async def _hold(self, connect: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        cause: BaseException = TimeoutError(f"no answer in {_SECONDS_TO_CONNECT} s")
        try:
            with anyio.move_on_after(_SECONDS_TO_CONNECT) as self._connecting:
                async with connect() as client:
                    self._connecting.deadline = float("inf")
                    self._client.set_result(client)
                    await self._leave.wait()
        except Exception as error:
            cause = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if not self._client.done():
            self._client.set_exception(cause)

    async def _end(self) -> None:
        self._leave.set()
        if not self._client.done():
            self._connecting.cancel()


@atexit.register
def _close_all() -> None:
    """A server that is busy does not notice that its input has ended, and would outlive us."""
    connections = _OPEN.copy()
    for connection in connections:
        connection.end()
    futures.wait([connection._held for connection in connections], _SECONDS_TO_END)
