"""A run from beginning to end: take its folder, train, and write what is left to write."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring.errors import SparringError
from sparring.learn.config import Config, check_unchanged, configure, read_recipe
from sparring.learn.data_parallel import data_parallel
from sparring.learn.loop import Loop, Progress
from sparring.learn.trackers import check_installed, tracking
from sparring.policies import Policy
from sparring.policies.api.address import refuse_keys
from sparring.report.run import write_report
from sparring.runs import Checkpoint, Run


@dataclass(frozen=True)
class Trained:
    """A finished run.

    Attributes:
        path: Its folder, which names its policy wherever one is accepted.
        history: One row of metrics for each update, from update 0 on.
        policy: The trained policy, still in memory.
    """

    path: Path
    history: list[dict[str, Any]]
    policy: Policy

    @property
    def metrics(self) -> dict[str, Any]:
        """The last row."""
        return self.history[-1]

    def __repr__(self) -> str:
        return f"Trained(path={str(self.path)!r}, metrics={self.metrics})"


def start_run(recipe: Any, run: Run, settings: Mapping[str, Any], progress: Progress, *, force: bool) -> Trained:
    config = configure(read_recipe(recipe), settings, "The recipe" if isinstance(recipe, Mapping) else str(recipe))
    run.check_free(force=force)
    check_installed(config.track)
    loop = Loop(config)
    refuse_keys(loop.resolved)  # this also has what the games' own files say
    with data_parallel(loop.trained), run.locked():
        run.check_free(force=force)  # again, as loading a model takes a while
        run.clear()
        return _finish(loop, run, progress)


def resume_run(run: Run, settings: Mapping[str, Any], progress: Progress) -> Trained:
    config = configure(run.config(), settings, str(run.path / "config.toml"))
    check_installed(config.track)
    with run.locked():
        last = run.checkpoint() if run.checkpoints() else None
        if last:
            _check_resumable(config, run, last)
        loop = Loop(config, last)
        with data_parallel(loop.trained):
            run.rewind(last.update if last else -1)
            return _finish(loop, run, progress)


def _check_resumable(config: Config, run: Run, last: Checkpoint) -> None:
    check_unchanged(config, last.manifest["config"], run.path)
    if config.updates < last.update:
        raise SparringError(f"{run.path} has done {last.update} updates, so updates cannot be {config.updates}.")


def _finish(loop: Loop, run: Run, progress: Progress) -> Trained:
    run.write_config(loop.resolved)
    if loop.data and not run.checkpoints():
        loop.data.write(run.data)
    with tracking(run, loop.resolved["track"], progress) as tracked:
        loop.run(run, tracked)
    loop.write_reward(run)
    write_report(run, loop.games)
    return Trained(run.path, run.metrics(), loop.policy)
