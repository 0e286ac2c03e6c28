"""Whole runs on workers. One with a disk of its own sends each checkpoint home, so another can go on from there."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparring.core.io import remove
from sparring.core.specs import each_text
from sparring.distributed import shelf
from sparring.distributed.mirror import ROOT, Luggage
from sparring.distributed.scope import Workers, say_kept_here
from sparring.learn.trainer import Progress, Row
from sparring.policies.wrappers import DriverOnly
from sparring.runs import Checkpoint, Run
from sparring.runs.contents import RECORD
from sparring.runs.folder import CONFIG
from sparring.runs.workspace import INPUTS, merged_into

Train = Callable[[Run, Any, Progress], None]  # starts or resumes the run, with these settings
Files = Mapping[Path, bytes]  # by their paths in a run's folder
_TEXTS = (".json", ".jsonl", ".toml", ".html")


class _Changes(NamedTuple):
    """By parts: a part is a checkpoint, the copy of an input, or any other file."""

    written: Mapping[Path, Files]
    removed: Sequence[Path]


def train_on(
    workers: Workers, train: Train, jobs: Sequence[tuple[Run, Any]], progress: Callable[[int, Row], None]
) -> Iterator[int]:
    """Yields the number of each job that a worker has finished. Those that have to stay here are left out."""
    packer, held = workers.packer, set[Any]()

    def order(number: int) -> Any:
        (run, settings), luggage, own = jobs[number], Luggage(), dict[Path, bytes]()
        if not workers.apart:
            return packer.order(partial(_on_shared_disk, train, run), settings)
        folder = run.path
        for path in _files_in(folder):
            luggage.add(path)
            own[path.relative_to(folder)] = luggage.files.pop(path) or path.read_bytes()
        settings = luggage.settings(settings)
        held.update(files := packer.parcels_of(luggage))  # for the next run too
        return packer.order(partial(_on_own_disk, train, f"{ROOT}{folder}", own), settings, files)

    def hear(number: int, message: tuple[Row, _Changes | None]) -> None:
        _apply(message[1], jobs[number][0])
        progress(number, message[0])

    for number, answer in workers.crew.work(len(jobs), order, hear):
        if isinstance(answer, DriverOnly):
            say_kept_here(str(answer), "runs")
        else:
            _apply(answer, jobs[number][0])
            yield number


def _on_shared_disk(train: Train, run: Run, settings: Any, tell: Callable[[Any], None]) -> None:
    train(run, settings, lambda row, updates: tell((row, None)))


def _on_own_disk(train: Train, folder: str, files: Files, settings: Any, tell: Callable[[Any], None]) -> _Changes:
    run = Run(shelf.located(folder))
    try:
        for path, content in files.items():
            shelf.write(run.path / path, content, names_others=path.suffix in _TEXTS)
        outbox = _Outbox(run)
        train(run, each_text(settings, shelf.located), lambda row, updates: tell((row, outbox.if_saved())))
        return outbox.changes()
    finally:
        remove(run.path)


class _Outbox:
    """What has changed in a worker's copy of a run since it was last sent."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sent, self._saved = self._parts(), run.checkpoints()

    def if_saved(self) -> _Changes | None:
        before, self._saved = self._saved, self._run.checkpoints()
        return None if self._saved == before else self.changes()

    def changes(self) -> _Changes:
        before, self._sent, folder = self._sent, self._parts(), self._run.path
        new = {part: files for part, files in self._sent.items() if files != before.get(part)}
        written = {part: {path: _as_at_home(folder / path) for path in files} for part, files in new.items()}
        return _Changes(written, [part for part in before if part not in self._sent])

    def _parts(self) -> dict[Path, dict[Path, tuple[int, int]]]:
        parts: dict[Path, dict[Path, tuple[int, int]]] = {}
        for file in _files_in(self._run.path):
            path, status = file.relative_to(self._run.path), file.stat()
            part = Path(*path.parts[:2]) if path.parts[0] in ("checkpoints", INPUTS) else path
            parts.setdefault(part, {})[path] = status.st_mtime_ns, status.st_size
        return parts


def _files_in(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink())
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _as_at_home(path: Path) -> bytes:
    """Without the worker's root folder in the paths that it records. A policy's label may be such a path."""
    if path.suffix in _TEXTS:
        return path.read_bytes().replace(shelf.root.encode(), b"")
    if path.suffix == ".parquet" and "policy" in (table := pq.read_table(path)).column_names:
        labels = pc.replace_substring(table["policy"], shelf.root, "")
        if not labels.equals(table["policy"]):
            table = table.set_column(table.column_names.index("policy"), "policy", labels)
            pq.write_table(table, file := io.BytesIO(), compression="zstd")
            return file.getvalue()
    return path.read_bytes()


def _apply(changes: _Changes | None, run: Run) -> None:
    """In the order in which a run writes, so that the folder can be resumed whenever this process dies."""
    if changes is None:
        return
    ranks = {CONFIG: 0, "checkpoints": 2, run.report.name: 3, RECORD: 4}
    with run.locked():
        for part in sorted(changes.written, key=lambda part: ranks.get(part.parts[0], 1)):
            _write(run.path, part, changes.written[part])
        for part in changes.removed:
            if (path := run.path / part).is_dir():
                Checkpoint(path).delete()
            else:
                path.unlink(missing_ok=True)


def _write(folder: Path, part: Path, files: Files) -> None:
    with merged_into(folder / part) as scratch:
        for path, content in files.items():
            (file := scratch / path.relative_to(part)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
