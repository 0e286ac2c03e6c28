"""The monitor behind `Timeout`: a small process that watches this one's deadlines.

No thread could do that, as C code may hold the interpreter's lock, and the interval timer belongs to the user's code.
The process runs this file as a script, so it imports only the standard library.
"""

import atexit
import faulthandler
import gc
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

AVAILABLE = hasattr(signal, "SIGURG")  # not on Windows
_SLOTS = 1024  # time limits that can be in force at once
_POLL = 0.1  # seconds. Lateness is counted in polls, so that time in which the job was suspended does not count.
_POLLS_BETWEEN_SIGNALS = 10
_POLLS_TO_QUERIES = 5
_POLLS_TO_KILL = 50
_STUCK = """Error: A call is past its time limit (the setting `timeout`), inside C code that cannot be broken off:
{stack}
Put @sparring.isolated on that function. Each call then runs in a worker process, and a hang costs only its episode.
"""
_ENDED = """The process ended during a call of a game, a tool, a reward or a policy.
If that call crashed inside C or used os._exit, put @sparring.isolated on it."""


class Monitor:
    """The handle of that process. While a deadline is past, it sends SIGURG, and if that is of no use, it kills.

    Attributes:
        deadlines: By `time.monotonic`, in memory that both processes share.
        free: The slots in it that nobody has taken.
    """

    def __init__(self, libraries: Sequence[str]) -> None:
        self.free, self._owner = list(range(_SLOTS)), os.getpid()
        with tempfile.TemporaryFile(buffering=0) as shared:
            shared.write(array("d", [inf] * _SLOTS))
            self.deadlines = memoryview(mmap.mmap(shared.fileno(), 0)).cast("d")
            may_kill = not hasattr(sys, "ps1") and "pydevd" not in sys.modules  # not a notebook, nor a debugger
            arguments = map(str, (self._owner, shared.fileno(), int(may_kill), *libraries))
            # It inherits the mask, and so outlasts a Ctrl-C that this process outlasts.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", __file__, *arguments],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pass_fds=[shared.fileno()],
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._process.stdin
        faulthandler.register(_stack_signal(), self._process.stdin)
        threading.Thread(target=self._listen, name="sparring-monitor", daemon=True).start()
        atexit.register(self._stop)

    @property
    def running(self) -> bool:
        """Whether it is alive and watches this process. A fork needs one of its own."""
        return self._owner == os.getpid() and self._process.poll() is None

    def _listen(self) -> None:
        assert self._process.stdout
        while self._process.stdout.read(1):
            interrupt_queries()

    def _stop(self) -> None:
        if self.running:
            self._process.kill()
            self._process.wait()


def interrupt_queries() -> None:
    """End SQLite's running queries. It heeds no signal, and a model easily writes a query that never ends."""
    if sqlite3 := sys.modules.get("sqlite3"):
        for thing in gc.get_objects():
            if issubclass(type(thing), sqlite3.Connection):
                with suppress(sqlite3.Error):  # it is closed
                    thing.interrupt()


def _stack_signal() -> int:
    """The signal that asks for a stack dump: one that nobody else uses."""
    return int(getattr(signal, "SIGRTMAX", None) or signal.Signals["SIGEMT"])


def _watch(process: int, deadlines: "memoryview[float]", may_kill: bool, libraries: tuple[str, ...]) -> None:
    earliest, late = inf, 0
    while not select.select([sys.stdin], [], [], _POLL)[0] and os.getppid() == process:
        deadline = min(deadlines)
        if deadline != earliest:
            earliest, late = deadline, 0
        if time.monotonic() < earliest or _is_suspended(process):
            continue
        if late % _POLLS_BETWEEN_SIGNALS == 0:
            os.kill(process, signal.SIGURG)
        if late % _POLLS_BETWEEN_SIGNALS == _POLLS_TO_QUERIES:
            os.write(sys.stdout.fileno(), b".")
        if late == _POLLS_TO_KILL:
            show_cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""  # a progress bar hides it
            print(show_cursor + _STUCK.format(stack=_stack_of(process, libraries)), end="", file=sys.stderr, flush=True)
            if may_kill:
                os.kill(process, signal.SIGKILL)
                return
        late += 1
    if min(deadlines) < inf:
        print(_ENDED, file=sys.stderr)


def _is_suspended(process: int) -> bool:
    """Whether it is stopped, as by `kill -STOP`. Only Linux tells."""
    status = Path(f"/proc/{process}/stat")
    return status.exists() and status.read_bytes().rpartition(b")")[2].split()[0].upper() == b"T"


def _stack_of(process: int, libraries: tuple[str, ...]) -> str:
    """The frames of the user's own code, or else all. `faulthandler` writes them without the interpreter's lock."""
    os.kill(process, _stack_signal())
    dump = b""
    while select.select([sys.stdin], [], [], 5 * _POLL)[0] and (more := os.read(sys.stdin.fileno(), 2**16)):
        dump += more
    frames = [line for line in dump.decode("unicode_escape").splitlines() if line.startswith('  File "')]
    return "\n".join([line for line in frames if not line.partition('"')[2].startswith(libraries)] or frames)


if __name__ == "__main__":
    watched, descriptor, kills = map(int, sys.argv[1:4])
    with suppress(ProcessLookupError, BrokenPipeError, FileNotFoundError):  # it has just ended
        _watch(watched, memoryview(mmap.mmap(descriptor, 0)).cast("d"), bool(kills), tuple(sys.argv[4:]))
