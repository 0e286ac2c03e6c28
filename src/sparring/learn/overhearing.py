"""Hearing of Ctrl-C and SIGTERM while another handler is in charge of them."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def overheard_stops() -> Iterator[Callable[[], int | None]]:
    """Yields a function that gives the first such signal so far. Meanwhile SIGTERM acts as Ctrl-C does.

    A run that gets a signal in its last update ends as if it had got none, yet the next run must not start.
    Python writes each signal to the wake-up socket, whichever handler takes it.
    """
    if threading.current_thread() is not threading.main_thread():  # Python's rule for signal handlers
        yield lambda: None
        return
    reader, writer = socket.socketpair()
    heard: list[int] = []

    def first() -> int | None:
        with suppress(BlockingIOError):
            heard.extend(number for number in reader.recv(2**16) if number in (signal.SIGINT, signal.SIGTERM))
        return heard[0] if heard else None

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield first
        finally:
            signal.signal(signal.SIGTERM, handler)
            signal.set_wakeup_fd(wakeup)
