"""A checkpoint's folder, and the retention policy that says which checkpoints a run keeps."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sparring.core.errors import unknown
from sparring.core.io import read_versioned, remove, write_json, writing
from sparring.runs.contents import MANIFEST, contents_of, relocated, written_files
from sparring.runs.workspace import CONTENTS, Damaged, delete, files_in, read_record
from sparring.tables import Steps, io

VERSION = 1
POOL_VERSION = 2  # from 2 on, a large pool's earlier games are in the run's log of them
ROLES = "roles"
_SOURCE_STATE = "lanes.json"


class _Manifest(BaseModel, extra="allow"):
    update: int
    score: float | None
    keep: bool
    policy: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """A folder with the policy after some update, what training needs to go on, and a manifest."""

    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(read_record(self.path / MANIFEST, _Manifest, VERSION))

    @property
    def readable(self) -> bool:
        try:
            return bool(self.manifest)
        except Damaged:
            return False

    @property
    def config(self) -> dict[str, Any]:
        """The settings that it was trained with, each of the user's files named where it is now."""
        home, contents = contents_of(self.path)
        return contents.rebased(self.manifest.get("config", {}), home)

    @property
    def update(self) -> int:
        return self.manifest["update"]

    @property
    def score(self) -> float | None:
        """How well it did in evaluation (higher is better), if it was evaluated."""
        return self.manifest["score"]

    @property
    def regular(self) -> bool:
        """Whether it was due by schedule, and not only saved because it was evaluated or was the last."""
        return self.manifest["keep"]

    @property
    def policy(self) -> dict[str, Any]:
        """The table that builds the saved policy. On disk "." stands for this folder, so it can be moved."""
        table = relocated(self.manifest["policy"], self.path)
        return {key: str(self.path) if value == "." else value for key, value in table.items()}

    @property
    def strategies(self) -> Path:
        """The file with the policy's probabilities in the games that were judged exactly, if there were any."""
        return self.path / "strategies.json"

    @property
    def average(self) -> Path:
        """The table file with the average of the run's policies so far, if its source keeps one."""
        return self.path / "average.json"

    @property
    def pool(self) -> Path:
        return self.path / "pool.json"

    def read_pool(self) -> dict[str, Any]:
        return read_versioned(self.pool, POOL_VERSION)

    def write_pool(self, state: dict[str, Any]) -> None:
        write_json(self.pool, {"version": POOL_VERSION, **state})

    def read_source_state(self) -> dict[str, Any]:
        """What the source carries between batches, such as episodes in progress or a store of past ones."""
        path = self.path / _SOURCE_STATE
        state = read_versioned(path, VERSION) if path.exists() else {}
        tables = state.pop("tables", ())
        return state | {key: Steps(io.load(self.path / f"{key}.parquet").table) for key in tables}

    def write_source_state(self, state: dict[str, Any]) -> None:
        """Each value that is a step table gets a Parquet file, named after its key."""
        tables = [key for key, value in state.items() if isinstance(value, Steps)]
        for key in tables:
            state[key].write(self.path / f"{key}.parquet")
        if state:
            rest = {key: value for key, value in state.items() if key not in tables}
            write_json(
                self.path / _SOURCE_STATE, {"version": VERSION, **rest, **({"tables": tables} if tables else {})}
            )

    def role(self, name: str) -> "Checkpoint":
        """Of a run that trains several roles, the part that holds one."""
        if not (self.path / ROLES / name / MANIFEST).is_file():
            raise unknown(f"role in {self.path},", name, [folder.name for folder in self.path.glob(f"{ROLES}/*")])
        return Checkpoint(self.path / ROLES / name)

    def is_stored(self) -> bool:
        """Whether it is or was its run's, however damaged. A copy that the user keeps under another number is not."""
        if self.readable:
            return self.update == int(self.path.name)
        return any((self.path / name).is_file() for name in (MANIFEST, CONTENTS, "learner.json"))

    def delete(self) -> None:
        """Delete the files that we wrote. A user's own stay, in a folder that is then no checkpoint."""
        own = written_files(self.path)
        if {self.path / file for file in files_in(self.path)} <= set(own):
            remove(self.path)
        else:
            delete(own, self.path.parent)

    def set_aside(self) -> None:
        """Keep a damaged one under another name, as some of it may be of use."""
        aside, own = self.path.with_suffix(".damaged"), written_files(self.path)
        with writing(aside):
            for file in filter(Path.exists, own):
                moved = aside / file.relative_to(self.path)
                moved.parent.mkdir(parents=True, exist_ok=True)
                file.replace(moved)
            delete(own, self.path.parent)

    def write_manifest(self, **content: Any) -> None:
        write_json(self.path / MANIFEST, {"version": VERSION, **content})


class Retention:
    """Deletes the checkpoints that a run need not keep. It is told of each one once, and never lists the folder.

    It keeps the last, the best, those in `always`, and up to `keep` of the regular ones, or with 0 all of those.
    """

    def __init__(self, keep: int, always: Collection[int]) -> None:
        self._keep, self._always = keep, always
        self._deletable: dict[int, Checkpoint] = {}
        self._last = self._best = 0
        self._best_score = -inf

    def add(self, checkpoint: Checkpoint) -> None:
        """Take note of the newest checkpoint."""
        self._last = checkpoint.update
        if checkpoint.score is not None and checkpoint.score > self._best_score:
            self._best, self._best_score = checkpoint.update, checkpoint.score
        if checkpoint.update and (self._keep or not checkpoint.regular):
            self._deletable[checkpoint.update] = checkpoint

    def prune(self, in_use: Collection[int]) -> None:
        regular = [update for update, checkpoint in self._deletable.items() if checkpoint.regular]
        kept = {self._last, self._best, *self._always, *in_use, *thinned(regular, self._keep)}
        for update in self._deletable.keys() - kept:
            self._deletable.pop(update).delete()


def thinned(updates: Iterable[int], most: int) -> set[int]:
    """At most `most` of these updates, spread evenly over the run. With 0, all of them.

    The first to go are those that can be halved least often, and of them the oldest. An update's rank does not depend
    on the others, so thinning after each arrival ends as thinning once would.
    """
    ranked = sorted(updates, key=lambda update: (update & -update or inf, update), reverse=True)
    return set(ranked[: most or None])
