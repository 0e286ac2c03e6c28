"""Ctrl-C for a thread other than the main one. It is raised only where the thread asks, so never inside a lock."""

import threading
from weakref import WeakSet

_interrupted: WeakSet[threading.Thread] = WeakSet()


def interrupt(thread: threading.Thread) -> None:
    _interrupted.add(thread)


def check_interrupted() -> None:
    """Raise `KeyboardInterrupt` once after `interrupt`. Each wait and each long loop of a rollout calls this."""
    thread = threading.current_thread()
    if thread in _interrupted:
        _interrupted.discard(thread)
        raise KeyboardInterrupt
