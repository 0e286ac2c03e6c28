"""RNG isolation. Environments that use the global generators would change each other's draws, and the caller's."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from typing import Any, NamedTuple, Self

import numpy as np

_PATIENCE = 2.0  # seconds, after which a call is taken to be stuck, so that it does not hold up every other episode


class _Globals(NamedTuple):
    python: Any
    numpy: Any
    stdout: Any

    @classmethod
    def current(cls) -> Self:
        numpy: Any = np.random.get_state(legacy=False)
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = numpy["state"]["key"].tolist()  # which is several times faster to put back
        return cls(random.getstate(), numpy, sys.stdout)

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        sys.stdout = self.stdout


class _Turn:
    """The right to the generators. `outside` has what its holders found there, as one game may call another."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.outside: list[_Globals] = []


_turn = _Turn()


class RngIsolation:
    """One episode's own states of `random` and `numpy.random`. With `quiet`, what it prints is dropped."""

    def __init__(self, seed: int, *, quiet: bool = False) -> None:
        self._seed, self._quiet = seed, quiet
        self._own: _Globals | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        turn = _take_turn()
        try:
            turn.outside.append(_Globals.current())
            stdout = StringIO() if self._quiet else sys.stdout
            if self._own:
                self._own._replace(stdout=stdout).install()
            else:
                random.seed(self._seed)
                np.random.seed(self._seed)
                sys.stdout = stdout
            yield
        finally:
            if turn is _turn:
                self._own = _Globals.current()
                turn.outside.pop().install()
            turn.lock.release()

    def drawn_from(self) -> bool:
        """Whether anything inside has used the generators."""
        fresh = RngIsolation(self._seed)
        with fresh.entered():
            pass
        if self._own is None or fresh._own is None:
            return False
        return (self._own.python, self._own.numpy) != (fresh._own.python, fresh._own.numpy)


def _take_turn() -> _Turn:
    global _turn
    while not (turn := _turn).lock.acquire(timeout=_PATIENCE):
        if turn is _turn:
            _turn = _Turn()
            if turn.outside:
                turn.outside[0].install()
    return turn
