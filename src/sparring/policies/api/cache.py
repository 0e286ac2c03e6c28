"""The reply cache: one file for each reply, so that processes share them without locks."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from sparring.core.errors import Fatal, SparringError
from sparring.core.io import PARTIAL, read_json, writing
from sparring.policies.api.budget import user_cache
from sparring.policies.api.wire import ChatCompletion

VERSION = 1


class Cache:
    """A folder of replies. `folder` is True for the one that all of a user's commands can share."""

    def __init__(self, folder: str | Path | bool) -> None:
        self._folder = user_cache() / "api" if isinstance(folder, bool) else Path(folder).expanduser().absolute()

    def prepare(self) -> None:
        """Find out that nothing can be stored before anything is paid for."""
        with _writing(self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            TemporaryFile(dir=self._folder).close()

    def entry(self, url: str, body: Mapping[str, Any], seed: int) -> Path:
        """The file for a request. The seed keeps two samples apart, and the order of a tool's parameters counts."""
        name = sha256(json.dumps([VERSION, url, sorted(body.items()), seed]).encode()).hexdigest()
        return self._folder / f"{name}.json"


def load(entry: Path) -> ChatCompletion | None:
    """The stored reply, or None if it is missing or damaged."""
    try:
        stored = read_json(entry)
        return ChatCompletion.model_validate(stored["reply"]) if stored["version"] == VERSION else None
    except (SparringError, ValueError, TypeError, KeyError):
        return None


def store(entry: Path, completion: ChatCompletion) -> None:
    """Write atomically, but without fsync, for which every other request would wait too."""
    scratch = entry.with_suffix(f".{os.getpid()}{PARTIAL}")
    with _writing(entry):
        scratch.write_text(json.dumps({"version": VERSION, "reply": completion.model_dump(exclude_unset=True)}))
        scratch.replace(entry)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        with writing(path):
            yield
    except SparringError as error:
        raise Fatal(f"{error} Set the API model's `cache` to another folder, or to false.") from error
