"""A command's output file: resolved and tried before the work begins, and never one of its inputs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.io import PARTIAL, writing


@dataclass(eq=False)
class _Replaced:
    """A file that a command is about to replace."""

    path: Path
    status: os.stat_result
    opened: bool = False

    def refusal(self) -> SparringError:
        return SparringError(
            f"{self.path} is an input of this command, so it cannot be its output. Choose another name."
        )


_replaced: list[_Replaced] = []


@contextmanager
def output_file(path: Path, *, force: bool) -> Iterator[Path]:
    """Yield the absolute path of a file that can be written once the block has ended.

    An input is any file that the block opens, under whatever name, in our code or in a user's tool.
    """
    target = path.expanduser().absolute()
    with writing(path):
        exists = target.exists()
        if exists and not force:
            raise SparringError(f"{path} already exists. Choose another name, or pass --force to replace it.")
        _try_writing(target.resolve())
    if not exists:
        yield target
        return
    _watch_opened_files()
    _replaced.append(old := _Replaced(path, target.stat()))
    try:
        yield target
    finally:
        _replaced.remove(old)
        if old.opened:  # a user's code may have caught the first refusal
            raise old.refusal()


def _try_writing(path: Path) -> None:
    """In the nearest folder that exists, so that a command that fails leaves no new one behind."""
    folder = next(parent for parent in path.parents if parent.exists())
    NamedTemporaryFile(dir=folder, prefix=f".{path.name}.", suffix=PARTIAL).close()


@cache
def _watch_opened_files() -> None:
    """Python cannot remove an audit hook, so there is only ever one."""
    sys.addaudithook(_refuse_replaced)


def _refuse_replaced(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _replaced:
        return
    try:
        status = os.stat(arguments[0])  # noqa: PTH116 (it may be bytes or a descriptor)
    except (OSError, ValueError):
        return
    for old in _replaced:
        if os.path.samestat(status, old.status):
            old.opened = True
            raise old.refusal()
