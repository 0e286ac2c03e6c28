"""Replies on disk, one file each, so that processes share them without locks."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from sparring.errors import SparringError
from sparring.files import read_json, write_json, writing
from sparring.policies.api.wire import Completion

VERSION = 1


class Cache:
    """`folder` is True for the user's own cache folder."""

    def __init__(self, folder: str | Path | bool) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sparring", "api")
        self._folder = (usual if isinstance(folder, bool) else Path(folder)).expanduser().absolute()
        with _explained(), writing(self._folder):  # before anything is paid for
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def entry(self, url: str, body: Mapping[str, Any], seed: int) -> Path:
        """With the seed in its name, two samples for one prompt stay two. The order of a tool's parameters counts."""
        name = sha256(json.dumps([VERSION, url, sorted(body.items()), seed]).encode()).hexdigest()
        return self._folder / name[:2] / f"{name[2:]}.json"


def load(entry: Path) -> Completion | None:
    """A damaged entry counts as missing."""
    try:
        stored = read_json(entry)
        return Completion.model_validate(stored["reply"]) if stored["version"] == VERSION else None
    except (SparringError, ValueError, TypeError, KeyError):
        return None


def store(entry: Path, completion: Completion) -> None:
    with _explained():
        write_json(entry, {"version": VERSION, "reply": completion.model_dump(exclude_unset=True)})


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except SparringError as error:
        raise SparringError(f"{error} Set the API model's `cache` to another folder, or to false.") from error
