"""Async tools and rewards, which all run on one event loop."""

import inspect
from collections.abc import Callable
from typing import Any

from sparring.background import Background

_LOOP = Background("tools")


def is_async(function: Any) -> bool:
    """Whether it is an async function, or an object whose call is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def finish(work: Callable[[], Any], *, on_loop: bool = False) -> Any:
    """The result of `work()`, awaited if need be. With `on_loop`, even its start is on the loop's thread."""
    started = None if on_loop else work()
    if not on_loop and not inspect.isawaitable(started):
        return started

    async def attempt() -> tuple[Any, BaseException | None]:
        try:
            result = work() if on_loop else started
            return await result if inspect.isawaitable(result) else result, None
        except SystemExit as error:  # it would end the loop
            return None, error

    result, error = _LOOP.finish(attempt())
    if error:
        raise error
    return result
