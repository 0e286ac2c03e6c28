"""A sweep's runs as remote trials. A worker with its own disk sends back each checkpoint, for another to go on from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparring.core.io import remove
from sparring.core.specs import each_text
from sparring.distributed.files import MIRROR
from sparring.distributed.pool import Task, WorkerPool
from sparring.learn.trainer import Progress, Row
from sparring.play.executor import Executor
from sparring.runs import Checkpoint, Run
from sparring.runs.comparison import ComparedRun, Comparison
from sparring.runs.contents import RECORD
from sparring.runs.folder import CONFIG
from sparring.runs.workspace import INPUTS, merged_into
from sparring.tables import io

Train = Callable[[Run, Any, Progress], None]  # starts or resumes the run, with these settings
Files = Mapping[Path, bytes]  # by their paths in a run's folder
_TEXTS = (".json", ".jsonl", ".toml", ".html")


class _Changes(NamedTuple):
    """What has changed in a run's folder, by parts: a checkpoint, the copy of an input, or any other file."""

    written: Mapping[Path, Files]
    removed: Sequence[Path]


def train_on_workers(
    executor: Executor, train: Train, trials: Sequence[tuple[Run, Any]], progress: Callable[[int, Row], None]
) -> Iterator[int]:
    """Yield the index of each trial that a worker has finished. Those that only the driver can train are left out."""
    pool, runs = cast(WorkerPool, executor), [run for run, _ in trials]
    pool.start()
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})  # it must outlive any other node

    def task(index: int) -> Task:
        run, settings = trials[index]
        files = None
        if pool.uploads:
            files = {file: file.read_bytes() for file in _files_in(run.path)}
            pool.uploads.add_named(settings)
            for file in files:
                pool.uploads.add_named_in(file)
            manifest = Comparison.around(run).path / Comparison.file
            files[manifest] = manifest.read_bytes()  # the run's page takes its variant's name from there
        return partial(_train_on_worker, train, run, settings, files, lambda *report: queue.put((index, *report)))

    def poll() -> None:
        for index, row, changes in queue.get_nowait_batch(queue.size()):
            _apply(changes, runs[index])
            progress(index, row)

    for index, changes in pool.map_unordered(len(trials), task, "runs", poll):
        _apply(changes, runs[index])
        yield index


def _train_on_worker(
    train: Train, run: Run, settings: Any, files: Files | None, send: Callable[..., None], stop_if_cancelled: Progress
) -> _Changes | None:
    """With `files`, the worker has a disk of its own, and trains a copy of the run that is made of those."""
    watcher = None

    def report(row: Row, updates: int) -> None:
        stop_if_cancelled(row, updates)
        send(row, watcher.if_saved() if watcher else None)

    if files is None:
        train(run, settings, report)
        return None
    copy = ComparedRun(MIRROR.path(run.path))
    MIRROR.output = copy.path
    try:
        for file, content in files.items():
            MIRROR.write(file, content)
        watcher = _Watcher(copy)
        train(copy, each_text(settings, MIRROR.relocated), report)
        return watcher.changes()
    finally:
        remove(copy.path)


class _Watcher:
    """Finds what has changed in a worker's copy of a run since it was last sent."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sent, self._saved = self._parts(), run.checkpoints()

    def if_saved(self) -> _Changes | None:
        before, self._saved = self._saved, self._run.checkpoints()
        return None if self._saved == before else self.changes()

    def changes(self) -> _Changes:
        before, self._sent, folder = self._sent, self._parts(), self._run.path
        new = {part: files for part, files in self._sent.items() if files != before.get(part)}
        written = {part: {path: _as_on_driver(folder / path) for path in files} for part, files in new.items()}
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


def _as_on_driver(path: Path) -> bytes:
    """A file without the mirror's root in the paths that it records. A policy's label may be such a path."""
    if path.suffix in _TEXTS:
        return path.read_bytes().replace(MIRROR.root.encode(), b"")
    if path.suffix == ".parquet" and "policy" in pq.read_schema(path).names:
        table = pq.read_table(path)
        labels = pc.replace_substring(table["policy"], MIRROR.root, "")
        if not labels.equals(table["policy"]):
            with TemporaryDirectory() as folder:
                copy = Path(folder, path.name)
                io.write(table.set_column(table.column_names.index("policy"), "policy", labels), copy, force=True)
                return copy.read_bytes()
    return path.read_bytes()


def _apply(changes: _Changes | None, run: Run) -> None:
    """Write them in the order in which a run does, so that the folder can be resumed whenever the driver dies."""
    if changes is None:
        return
    order = {CONFIG: 0, "checkpoints": 2, run.report.name: 3, RECORD: 4}
    with run.locked():
        for part in sorted(changes.written, key=lambda part: order.get(part.parts[0], 1)):
            with merged_into(run.path / part) as scratch:
                for path, content in changes.written[part].items():
                    file = scratch / path.relative_to(part)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
        for path in (run.path / part for part in changes.removed):
            if path.is_dir():
                Checkpoint(path).delete()
            else:
                path.unlink(missing_ok=True)
