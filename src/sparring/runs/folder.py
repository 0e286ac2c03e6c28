"""One run's folder. Whenever the writing process dies, what is left can be read and resumed."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from sparring.errors import SparringError
from sparring.files import (
    atomic,
    check_version,
    read_json,
    read_text,
    read_toml,
    remove,
    write_json,
    write_text,
    writing,
)
from sparring.runs.checkpoint import MANIFEST, Checkpoint
from sparring.runs.thinning import thinned
from sparring.runs.workspace import SNAPSHOT, Workspace, remove_leftovers
from sparring.tables import Steps
from sparring.tables.table import Table

VERSION = 1
_MARK = "# A Sparring run."


class Run(Workspace):
    """The folder of a training run."""

    holds = "run"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.data = self.path / "data.parquet"
        self.reward, self._about_reward = self._reward_files = self.path / "reward.parquet", self.path / "reward.json"
        self.tensorboard, self.wandb = self.path / "tensorboard", self.path / "wandb"
        self._config = self.path / "config.toml"
        self._metrics = self.path / "metrics.jsonl"
        self._steps = self.path / "steps"
        self._checkpoints = self.path / "checkpoints"

    def config(self) -> dict[str, Any]:
        if not self._config.is_file():
            raise SparringError(f"There is no run in {self.path}: it has no config.toml. Start one with --out.")
        config = read_toml(self._config)
        check_version(self._config, config, VERSION)
        return config

    def metrics(self) -> list[dict[str, Any]]:
        """One row per update. A last line that was cut off by a crash is left out."""
        lines = read_text(self._metrics).split("\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise SparringError(f"{self._metrics} has a damaged line: {error.doc[:60]!r}.") from error

    def step_files(self) -> list[Path]:
        return _numbered(self._steps)

    def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint(path) for path in _numbered(self._checkpoints)]

    def best(self) -> Checkpoint | None:
        """The checkpoint with the highest score; of equals, the earliest."""
        scored = [checkpoint for checkpoint in self.checkpoints() if checkpoint.score is not None]
        return max(scored, key=lambda checkpoint: checkpoint.score or 0.0, default=None)

    def checkpoint(self, which: str = "last") -> Checkpoint:
        """The `last` checkpoint, the `best` one, or that of a numbered update."""
        kept = self.checkpoints()
        if not kept:
            raise SparringError(f"{self.path} has no checkpoint. If it holds a language model, write hf:{self.path}.")
        named = {str(checkpoint.update): checkpoint for checkpoint in kept} | {"last": kept[-1]}
        if best := self.best():
            named["best"] = best
        which = str(int(which)) if which.isdecimal() else which
        if which not in named:
            raise SparringError(f"{self.path} has no checkpoint {which!r}. It has: {', '.join(named)}.")
        return named[which]

    def started(self) -> bool:
        return self._config.is_file() and _MARK.encode() in self._config.read_bytes()

    def finished(self, updates: int) -> bool:
        """Whether it has ended after just this many updates, or early. The report is the last thing that it writes."""
        if not self.report.is_file() or self.report.read_bytes().startswith(SNAPSHOT.encode()):
            return False
        done, patience = [row["update"] for row in self.metrics()[-1:]], self.config().get("data", {}).get("patience")
        return done == [updates] or bool(patience and self.out_of_patience(patience))

    def out_of_patience(self, evaluations: int) -> bool:
        """Whether so many have gone by since the best score."""
        scores = [row["score"] for row in self.metrics() if "score" in row]
        return bool(scores) and len(scores) - 1 - scores.index(max(scores)) >= evaluations

    def clear(self) -> None:
        tables = (self._steps, self._metrics, self.data, *self._reward_files)
        for path in (self._checkpoints, *tables, self.report, self.tensorboard, self.wandb):
            remove(path)

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self._config, f"{_MARK}\n{tomli_w.dumps({'version': VERSION, **config})}")

    def write_steps(self, update: int, steps: Steps) -> None:
        """Store an update's steps, and thin out the earlier ones to `keep_steps`."""
        steps.write(self._steps / f"{update:06}.parquet", force=True)
        earlier = {int(path.stem): path for path in self.step_files()[:-1]}
        for dropped in earlier.keys() - thinned(earlier, self.config().get("keep_steps", 0)):
            remove(earlier[dropped])

    def write_reward(self, table: Table, **about: Any) -> None:
        write_json(self._about_reward, {"version": VERSION, **about})
        table.write(self.reward, force=True)

    def read_reward(self) -> tuple[Table, dict[str, Any]]:
        check_version(self._about_reward, about := read_json(self._about_reward), VERSION)
        return Table.read(self.reward), about

    def log(self, row: Mapping[str, Any]) -> None:
        with writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    @contextmanager
    def new_checkpoint(self, update: int) -> Iterator[Checkpoint]:
        with atomic(self._checkpoints / f"{update:06}") as scratch:
            scratch.mkdir()
            yield Checkpoint(scratch)

    def prune(self) -> None:
        """Thin the regular checkpoints out to `keep_checkpoints`, and drop the others unless they have a use."""
        saved, config = self.checkpoints(), self.config()
        if not saved:
            return
        last, regular = saved[-1], [c.update for c in saved if c.manifest["keep"] and c.update]
        kept = thinned(regular, config.get("keep_checkpoints", 0))
        kept |= {0, config.get("warm_start", {}).get("updates", 0), (self.best() or last).update, last.update}
        kept |= set(last.read_pool()["candidates"] if last.pool.exists() else ())
        for checkpoint in saved:
            if checkpoint.update not in kept:
                remove(checkpoint.path)

    def rewind(self, update: int) -> None:
        """Drop what was written after `update`, which a resumed run is about to write again."""
        for folder in (self.path, self._steps, self._checkpoints):
            remove_leftovers(folder)
        for path in self.step_files():
            if int(path.stem) > update:
                remove(path)
        write_text(self._metrics, "".join(json.dumps(r) + "\n" for r in self.metrics() if r["update"] <= update))
        self.prune()


def find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint meant by `RUN`, `RUN@best`, `RUN@120` or its own path; None if no folder is meant."""
    folder, _, which = name.rpartition("@")
    if not folder or Path(name).expanduser().is_dir():
        folder, which = name, "last"
    run = Run(folder)
    if (run.path / MANIFEST).is_file() and which == "last":
        return Checkpoint(run.path)
    return run.checkpoint(which) if run.path.is_dir() else None


def _numbered(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*") if path.stem.isdecimal()), key=lambda path: int(path.stem))
