"""Our exceptions, and the helpers that word an error and find the line to blame."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from inspect import unwrap
from pathlib import Path
from traceback import FrameSummary, extract_tb

from sparring.core.redaction import redact

CRASH = (Exception, SystemExit)  # what to catch around a user's code, whose `sys.exit` is not ours
_OURS = f"{Path(__file__).parents[1]}{os.sep}"
LIBRARIES = (_OURS, f"{sys.prefix}{os.sep}", f"{sys.base_prefix}{os.sep}", "<")  # how the names of their files start

_EXTRAS = {
    **dict.fromkeys(("accelerate", "peft", "safetensors", "torch", "transformers"), "train"),
    **dict.fromkeys(("gymnasium", "mpe2", "pettingzoo", "pygame", "textarena"), "envs"),
    "openai": "api",
    **dict.fromkeys(("matplotlib", "pandas"), "plots"),
    **dict.fromkeys(("fastapi", "uvicorn"), "serve"),
    "reasoning_gym": "reasoning-gym",
    "websockets": "openenv",
    **{name: name for name in ("gem", "mcp", "ray", "tensorboard", "trl", "wandb")},
}


class SparringError(Exception):
    """Bad input or a broken environment. The message names the cause and the fix."""

    def __str__(self) -> str:
        return redact(super().__str__())


class Outage(Exception):
    """Something that an episode depends on is down. Raise it in a tool, a reward, a game or a policy.

    The episode becomes missing data: it is counted and shown, and never scored.
    """


class Fatal(SparringError):
    """No episode can go on, as when the budget is spent. It stops the command, also from inside a tool or a reward."""


class Overdue(BaseException):
    """Interrupts a call that has passed its time limit. No `except Exception` in that call swallows it."""


class Quit(SparringError):
    """A human player has quit. The episodes that were finished are kept."""


class Interrupted(KeyboardInterrupt):
    """Training or an arena was stopped by a signal. The message says how to resume."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def unknown(what: str, name: str, known: Iterable[str]) -> SparringError:
    """The error for a name that does not exist: it offers the nearest one, or else lists them."""
    names = sorted(known)
    same_leaf = [other for other in names if _leaf(other) == _leaf(name)]
    nearest = same_leaf or get_close_matches(name, names, n=1, cutoff=0.7)
    if nearest:
        return SparringError(f"Unknown {what} {name!r}. Did you mean {nearest[0]!r}?")
    return SparringError(
        f"Unknown {what} {name!r}. " + (f"Known: {listed(names, 50)}." if names else "There are none.")
    )


def listed(names: Sequence[str], most: int = 6) -> str:
    """Some names for a sentence, with the number of those that are left out."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def cause_of(error: BaseException) -> str:
    """An exception in one line. A crash also gets the deepest place in the user's code, or else a library's."""
    text = " ".join(redact(str(error)).split())
    if isinstance(error, Outage):
        return text or "An outage."
    frames = frames_of(error)
    blamed = users_frames(frames) or [frame for frame in frames[-1:] if not is_our_file(frame.filename)]
    place = f" ({place_of(blamed[-1])})" if blamed else ""
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}"


def frames_of(error: BaseException) -> list[FrameSummary]:
    return [*extract_tb(error.__traceback__), *vars(error).get("_frames_elsewhere", ())]


def add_frames(error: BaseException, frames: Sequence[FrameSummary]) -> BaseException:
    """Continue its traceback with frames of another thread or process."""
    vars(error)["_frames_elsewhere"] = frames
    return error


def users_frames(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    """Those that are neither ours nor a library's."""
    return [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]


def is_our_file(name: str) -> bool:
    return name.startswith(_OURS)


def definition_of(function: Callable[..., object]) -> FrameSummary | None:
    """Where it begins, beneath any decorators. None if it is not written in Python."""
    code = getattr(unwrap(function), "__code__", None)
    return FrameSummary(code.co_filename, code.co_firstlineno, code.co_name, lookup_line=False) if code else None


def place_of(frame: FrameSummary) -> str:
    return f"{Path(frame.filename).name}, line {frame.lineno}"


def printable(text: str) -> str:
    """Without secrets, and with control characters spelt out, as they could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], redact(text))


def _leaf(name: str) -> str:
    return name.rpartition(".")[2].casefold()


@contextmanager
def crashes_explained(opening: str) -> Iterator[None]:
    """Turn a crash in a user's or a library's code into one line, which starts with these words."""
    try:
        yield
    except SparringError:
        raise
    except CRASH as error:
        raise SparringError(f"{opening} {cause_of(error).rstrip('.')}.") from error


@contextmanager
def crashes_ignored() -> Iterator[None]:
    """Go on after a crash in a user's code. What must stop the command still does."""
    try:
        yield
    except Fatal:
        raise
    except CRASH:
        pass


@contextmanager
def extras_explained() -> Iterator[None]:
    """Turn the import error of an optional dependency into the line that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        if not extra:
            raise
        raise SparringError(
            f"This needs {error.name}, from the extra sparring[{extra}]. In the checkout, run: pip install '.[{extra}]'"
        ) from error
