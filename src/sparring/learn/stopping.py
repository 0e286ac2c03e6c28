"""Ctrl-C and SIGTERM ask the loop to stop where it can save."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that holds the signal once one has come. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        logging.getLogger("sparring").warning("Stopping after this update. Press Ctrl-C again to stop now.")

    allowed = threading.current_thread() is threading.main_thread()  # Python's rule for signal handlers
    previous = {number: signal.signal(number, note) for number in _SIGNALS if allowed}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
