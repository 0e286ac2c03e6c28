"""A training run's folder. Whenever the writing process dies, what is left can be read and resumed."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel, Field

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_text, read_toml, read_versioned, write_json, write_text, writing
from sparring.core.specs import file_in, texts_in
from sparring.runs.checkpoint import Checkpoint, Retention, thinned
from sparring.runs.contents import (
    FIRST_RELEASE,
    MANIFEST,
    RECORD,
    Links,
    check_whole,
    is_stored_policy,
    named_then,
    written_files,
)
from sparring.runs.inputs import Inputs, keep_first_release, pinned, split_run
from sparring.runs.workspace import (
    LOCK,
    SNAPSHOT,
    Damaged,
    Workspace,
    absolute,
    files_in,
    is_report,
    leftovers,
    merged_into,
    numbered,
    read_record,
    refuse_overlap,
    remove_leftovers,
)
from sparring.tables import Steps
from sparring.tables.table import Table

VERSION = 1
CONFIG = "config.toml"
EVALUATIONS = "evaluations"
EVENTS = ".sparring"  # ends the names of our files for TensorBoard
_AVERAGE = "average"
_MARK = "# A Sparring run."


class CodeChange(BaseModel):
    """The updates after this one were trained with another version of these files."""

    after_update: int
    files: list[str]


class RunRecord(Links):
    """A run's record: what it depends on, and whether it has finished.

    Attributes:
        finished: It has written all that it had to.
        kept: The checkpoints that release 0.1.0 wrote. They are never thinned, as other runs may name them by path.
    """

    finished: bool = False
    kept: list[int] = Field(default_factory=list)
    code_changes: list[CodeChange] = Field(default_factory=list)


class Run(Workspace):
    """The folder of a training run."""

    holds = "run"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.data = self.path / "data.parquet"
        self.reward, self._about_reward = self.path / "reward.parquet", self.path / "reward.json"
        self.tensorboard, self.wandb = self.path / "tensorboard", self.path / "wandb"
        self.inputs = Inputs(self.path)
        self._config, self._record = self.path / CONFIG, self.path / RECORD
        self._metrics, self._pool_log = self.path / "metrics.jsonl", self.path / "pool-games.jsonl"
        self._steps, self._evaluations = self.path / "steps", self.path / EVALUATIONS
        self._checkpoints = self.path / "checkpoints"

    def config(self) -> dict[str, Any]:
        """The run's settings, with each of the user's files named where it is now."""
        self.settle()
        if not self._config.is_file():
            raise SparringError(f"There is no run in {self.path}: it has no config.toml. Start one with --out.")
        config = read_toml(self._config)
        check_version(self._config, config, VERSION)
        return self.record().rebased(config, self.path)

    def record(self) -> RunRecord:
        if self._record.exists():
            return read_record(self._record, RunRecord, VERSION)
        kept = [checkpoint.update for checkpoint in self.checkpoints()]
        if not is_report(self.report):
            return RunRecord(kept=kept)
        with self.report.open("rb") as page:  # release 0.1.0 kept no record, and wrote its report last
            return RunRecord(kept=kept, finished=page.read(len(SNAPSHOT)) != SNAPSHOT.encode())

    def is_linked(self) -> bool:
        """Whether it has copies of its inputs, as a run of release 0.1.0 has not until it is resumed."""
        return self._record.exists()

    def copies(self) -> dict[str, str]:
        """Where the stored policies are that its settings name."""
        if self.is_linked():
            return self.record().copies(self.path)
        return {name: str(path) for name, path in named_in_first_release(self.config()).items()}

    def metrics(self) -> list[dict[str, Any]]:
        """One row per update."""
        return _read_log(self._metrics)

    def pool_games(self, checkpoint: Checkpoint) -> list[dict[str, Any]]:
        """The tallies of all games that the run's pool had played by this checkpoint."""
        if checkpoint.read_pool().get("frozen") and not self._pool_log.exists():
            raise SparringError(f"{self._pool_log} is missing. It has most of this pool's games, so restore it.")
        logged = [row for row in _read_log(self._pool_log) if row["update"] <= checkpoint.update]
        return [tally for row in [*logged, checkpoint.read_pool()] for tally in row["games"]]

    def step_files(self) -> list[Path]:
        return numbered(self._steps, ".parquet")

    def evaluation_files(self) -> list[Path]:
        """The steps of its evaluations, each named by the update that it followed."""
        return numbered(self._evaluations, ".parquet")

    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints whose manifests can be read."""
        return [checkpoint for checkpoint in self._stored() if checkpoint.readable]

    def best(self) -> Checkpoint | None:
        """The checkpoint with the highest score; of equals, the earliest."""
        scored = [checkpoint for checkpoint in self.checkpoints() if checkpoint.score is not None]
        return max(scored, key=lambda checkpoint: checkpoint.score or 0.0, default=None)

    def checkpoint(self, which: str = "last") -> Checkpoint:
        """The `last` whole checkpoint, the `best` whole one, or that of a numbered update."""
        if which.isdecimal():  # a pool asks at every update, which must not cost a look at every checkpoint
            self.settle()
            checkpoint = self.checkpoint_at(int(which))
            if checkpoint.is_stored():
                return _first_whole([checkpoint])
        stored = self._stored()
        if not stored:
            raise SparringError(f"{self.path} has no checkpoint. If it holds a language model, write hf:{self.path}.")
        return _chosen(stored, which, self.path)

    def resume_point(self) -> Checkpoint | None:
        """The newest whole checkpoint. None if the run stopped before it had learnt anything."""
        if self._stored():
            return self.checkpoint()
        if self.step_files() or any(row["update"] for row in self.metrics()):
            raise SparringError(
                f"{self.path} has been trained, but no checkpoint is to be found in {self._checkpoints}. "
                "Put them back, or mount their disk. Nothing was changed."
            )
        return None

    def started(self) -> bool:
        """Whether a run has begun here. A copy of a run's config.toml alone is a recipe."""
        marked = self._config.is_file() and _MARK.encode() in self._config.read_bytes()
        worked_in = any(path.exists() for path in (self._record, self._metrics, self.path / LOCK))
        return (marked and worked_in) or self.half_replaced()

    def finished(self, updates: int) -> bool:
        """Whether it has ended after just this many updates, or early."""
        if not self.record().finished:
            return False
        rows, patience = self.metrics(), self.config().get("data", {}).get("patience")
        if rows and rows[-1]["update"] == updates:
            return True
        return bool(patience) and evaluations_since_best([row["score"] for row in rows if "score" in row]) >= patience

    def own_files(self) -> list[Path]:
        config = {}
        with suppress(SparringError):  # a damaged run can be replaced too
            config = read_toml(self._config)
        partial = [path for folder in self._subfolders for path in leftovers(folder)]
        return [
            *super().own_files(),
            *(file for path in partial for file in (path, *path.rglob("*")) if file.is_file()),
            *(self._config, self._record, self._metrics),
            *([self._pool_log] if "pool" in config else []),
            *([self.data] if "data" in config else []),
            *([self.reward, self._about_reward] if "data" in config and self._about_reward.exists() else []),
            *self.step_files(),
            *self.evaluation_files(),
            *(file for checkpoint in self._stored() for file in written_files(checkpoint.path)),
            *self.inputs.own_files(),
            *self._tracker_files(config.get("track", ())),
        ]

    def keep_first_release(self, stage: Path) -> None:
        files = [file for checkpoint in self.first_release() for file in written_files(checkpoint.path)]
        if files:
            keep_first_release([*files, *self.inputs.own_files()], self.path, stage)

    def first_release(self) -> list[Checkpoint]:
        """The checkpoints that release 0.1.0 wrote here."""
        with suppress(SparringError):  # a damaged run can be replaced too
            kept = self.record().kept
            return [checkpoint for checkpoint in self.checkpoints() if checkpoint.update in kept]
        return []

    def commit(self, stage: Self) -> None:
        self.keep_first_release(stage.path)
        super().commit(stage)
        stage.inputs.folder, self.inputs = self.inputs.folder, stage.inputs  # which knows what it has copied

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self._config, f"{_MARK}\n{tomli_w.dumps({'version': VERSION, **config})}")

    def write_record(self, record: RunRecord) -> None:
        write_json(self._record, {"version": VERSION, **record.model_dump()})

    def write_steps(self, update: int, steps: Steps, keep: int) -> None:
        """Store an update's steps if it has any, and thin the earlier ones out to `keep`."""
        if not len(steps):
            return
        steps.write(self._steps / f"{update:06}.parquet", force=True)
        if not keep:
            return
        earlier = {int(path.stem): path for path in self.step_files()[:-1]}
        for dropped in earlier.keys() - thinned(earlier, keep):
            earlier[dropped].unlink()

    def write_evaluation(self, update: int, steps: Steps, every: int, keep: int) -> None:
        """Store an evaluation's steps. Of the earlier ones, the first stays, and up to `keep` that `every` divides."""
        steps.write(self._evaluations / f"{update:06}.parquet", force=True)
        earlier = {int(path.stem): path for path in self.evaluation_files()[:-1]}
        due = [number for number in earlier if number == 0 or (every and number % every == 0)]
        for dropped in earlier.keys() - thinned(due, keep):
            earlier[dropped].unlink()

    def write_reward(self, table: Table, **about: Any) -> None:
        write_json(self._about_reward, {"version": VERSION, **about})
        table.write(self.reward, force=True)

    def read_reward(self) -> tuple[Table, dict[str, Any]]:
        return Table.read(self.reward), read_versioned(self._about_reward, VERSION)

    def log(self, row: Mapping[str, Any]) -> None:
        _append(self._metrics, row)

    def log_pool_games(self, update: int, games: list[dict[str, Any]]) -> None:
        """Keep games that the pool has no more use for, so that no later checkpoint has to repeat them."""
        if games:
            _append(self._pool_log, {"update": update, "games": games})

    @contextmanager
    def write_checkpoint(self, update: int) -> Iterator[Checkpoint]:
        """Yield a draft to fill, which then appears as this update's checkpoint, whole or not at all."""
        checkpoint = self.checkpoint_at(update)
        with merged_into(checkpoint.path) as scratch:
            scratch.mkdir()
            draft = Checkpoint(scratch)
            yield draft
            self.inputs.seal(scratch, files_in(scratch), draft.manifest["config"])
            refuse_overlap(scratch, checkpoint.path)

    def retention(self, keep: int, always: Collection[int]) -> Retention:
        """A retention policy that knows the checkpoints so far."""
        retention = Retention(keep, {*always, *self.record().kept})
        for checkpoint in self.checkpoints():
            retention.add(checkpoint)
        return retention

    def rewind(self, update: int) -> None:
        """Drop what was written after `update`, which a resumed run is about to write again."""
        for folder in (self.path, *self._subfolders):
            remove_leftovers(folder)
        rows, later = self.metrics(), [path for path in self.step_files() if int(path.stem) > update]
        logs = [self._metrics]
        if "pool" in self.config() and self._pool_log.exists():
            logs.append(self._pool_log)
        if self._had_checkpoint([row for row in rows if row["update"] > update]):
            self._keep_history([*logs, *later], rows[-1]["update"])
        for checkpoint in self._stored():
            if int(checkpoint.path.name) > update:
                checkpoint.set_aside()
        for path in (*later, *(path for path in self.evaluation_files() if int(path.stem) > update)):
            path.unlink()
        for log in logs:
            write_text(log, "".join(json.dumps(row) + "\n" for row in _read_log(log) if row["update"] <= update))

    @property
    def _subfolders(self) -> tuple[Path, ...]:
        return self._steps, self._evaluations, self._checkpoints, self.inputs.folder

    def _had_checkpoint(self, rows: list[dict[str, Any]]) -> bool:
        """Whether one of these last updates was saved. A kill may come between the very last and its checkpoint."""
        every = self.config()["checkpoint_every"]
        due = any("score" in row or row["update"] % every == 0 for row in rows[:-1])
        return due or bool(rows and self.record().finished)

    def _keep_history(self, files: list[Path], update: int) -> None:
        """Copy the logs and steps that led to a lost checkpoint, as the resume may never get as far again."""
        folder = self.path / f"history-to-{update:06}"
        with writing(folder):
            folder.mkdir(exist_ok=True)
            for file in files:
                shutil.copyfile(file, folder / file.name)
        logging.getLogger("sparring").warning("The metrics and steps up to update %d are kept in %s.", update, folder)

    def _stored(self) -> list[Checkpoint]:
        """All checkpoints, damaged ones too."""
        self.settle()
        return [checkpoint for checkpoint in map(Checkpoint, numbered(self._checkpoints)) if checkpoint.is_stored()]

    def checkpoint_at(self, update: int) -> Checkpoint:
        return Checkpoint(self._checkpoints / f"{update:06}")

    def _tracker_files(self, tracked: Collection[str]) -> Iterator[Path]:
        unmarked = "tensorboard" in tracked and not self._record.exists()  # as release 0.1.0 left them
        yield from self.tensorboard.glob(f"events.out.tfevents.*{'' if unmarked else EVENTS}")
        id_file = self.wandb / "id"
        if id_file.is_file():
            folders = [*self.wandb.glob(f"*run-*-{read_text(id_file).strip()}")]
            yield from (folder / file for folder in folders for file in files_in(folder))
            links = (self.wandb / name for name in ("latest-run", "debug.log", "debug-internal.log"))
            yield from (id_file, *(link for link in links if link.is_symlink()))


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint meant by `RUN`, `RUN@best`, `RUN@120` or its own path; None if no folder is meant."""
    path = None if _split(name)[1] == _AVERAGE else pinned(name, lambda: _find(name))
    return Checkpoint(path) if path else None


def find_average(name: str) -> Path | None:
    """The table file meant by `RUN@average`, or by a checkpoint's path with `@average`. None for any other name."""

    def find() -> Path | None:
        checkpoint = _find(name.rpartition("@")[0])
        if checkpoint and not Checkpoint(checkpoint).average.exists():
            raise SparringError(
                f"There is no {name}: only a run that plays on its game's graph, or with pool.mode=psro, keeps an "
                "average policy, and only if an observation settles the legal actions. Train with --set graph=true."
            )
        return checkpoint and Checkpoint(checkpoint).average

    return pinned(name, find) if _split(name)[1] == _AVERAGE else None


def named_in_first_release(settings: Any) -> dict[str, Path]:
    """The stored policies that settings of release 0.1.0 meant, though their runs may have gone on or been replaced."""
    found = {}
    for text in texts_in(settings):
        with suppress(SparringError, OSError, ValueError):  # it may be any text, and need not be used
            name, _ = split_run(text)
            run, which = _split(name)
            kept = Run(run.path / FIRST_RELEASE).checkpoints() or run.first_release()
            if kept:
                found[name] = _chosen(kept, which, run.path).path
                continue
            name = file_in(name) or name.removeprefix("hf:")
            path = Path(named_then(str(absolute(name))))
            if name and is_stored_policy(path):
                found[name] = path
    return found


def evaluations_since_best(scores: Sequence[float]) -> int:
    return len(scores) - 1 - scores.index(max(scores)) if scores else 0


def _read_log(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines log. A last line that was cut off by a crash is left out."""
    lines = read_text(path).split("\n")[:-1] if path.exists() else []
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise SparringError(f"{path} has a damaged line: {error.doc[:60]!r}.") from error
    if not all(isinstance(row, dict) and "update" in row for row in rows):
        raise SparringError(f"{path} has a damaged line, which names no update.")
    return rows


def _append(path: Path, row: Mapping[str, Any]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of a log


def _split(name: str) -> tuple[Run, str]:
    folder, _, which = name.rpartition("@")
    return (Run(folder), which) if folder and not os.path.isdir(absolute(name)) else (Run(name), "last")  # noqa: PTH112


def _find(name: str) -> Path | None:
    run, which = _split(name)
    if (run.path / MANIFEST).is_file() and which == "last":
        return _first_whole([Checkpoint(run.path)]).path
    return run.checkpoint(which).path if run.path.is_dir() else None


def _chosen(stored: list[Checkpoint], which: str, run: Path) -> Checkpoint:
    named = {str(int(checkpoint.path.name)): [checkpoint] for checkpoint in stored} | {"last": stored[::-1]}
    scored = [checkpoint for checkpoint in stored if checkpoint.readable and checkpoint.score is not None]
    if scored:
        unknown = [checkpoint for checkpoint in stored if not checkpoint.readable]  # one may have been the best
        named["best"] = unknown + sorted(scored, key=lambda checkpoint: -(checkpoint.score or 0.0))
    which = str(int(which)) if which.isdecimal() else which
    if which not in named:
        raise SparringError(f"{run} has no checkpoint {which!r}. It has: {', '.join(named)}.")
    return _first_whole(named[which])


def _first_whole(checkpoints: list[Checkpoint]) -> Checkpoint:
    damage = []
    for checkpoint in checkpoints:
        try:
            update = checkpoint.update
            check_whole(checkpoint.path)
        except Damaged as error:
            damage.append(error)
            continue
        if damage:
            logging.getLogger("sparring").warning("%s Using the checkpoint of update %d.", damage[0], update)
        return checkpoint
    raise Damaged(f"{damage[0]} Restore it, or name another checkpoint.")
