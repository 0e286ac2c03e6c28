from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, extras_explained
from sparring.learn.config import check_unchanged, configure, read_recipe
from sparring.learn.loop import Loop, Progress
from sparring.policies import Policy
from sparring.policies.api.address import refuse_keys
from sparring.report.page import write_report
from sparring.runs import Run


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


def train(
    recipe: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int | None = None,
    resume: str | Path | None = None,
    force: bool = False,
    progress: Progress = lambda row, updates: None,
) -> Trained:
    """Train a policy by self-play, or from data. Ctrl-C and SIGTERM save the run and raise `Interrupted`.

    Args:
        recipe: A name such as `kuhn-lm`, a TOML file, or the same as a dict.
        out: The folder of the new run.
        settings: Dotted keys laid over the recipe, such as {"learner.estimator": "grpo"}.
        columns: Short for the setting `data.columns`: our names to those in the data.
        seed: Short for the setting `seed`.
        resume: The folder of a run to go on with, in place of `recipe` and `out`.
        force: Replace the run that is in `out`.
        progress: Called after each update with its metrics and the number of updates.
    """
    settings = {**(settings or {}), **({} if seed is None else {"seed": seed})}
    settings |= {f"data.columns.{ours}": theirs for ours, theirs in (columns or {}).items()}
    with extras_explained():
        if resume is not None and recipe is None and out is None and not force:
            return _resume(Run(resume), settings, progress)
        if resume is None and recipe is not None and out is not None:
            return _start(recipe, Run(out), settings, progress, force=force)
    raise SparringError("Give a recipe and --out to start a run, or --resume alone to go on with one.")


def _start(recipe: Any, run: Run, settings: Mapping[str, Any], progress: Progress, *, force: bool) -> Trained:
    config = configure(read_recipe(recipe), settings, "The recipe" if isinstance(recipe, Mapping) else str(recipe))
    run.check_free(force=force)
    loop = Loop(config)
    refuse_keys(loop.resolved)  # this also has what the games' own files say
    with run.locked():
        run.check_free(force=force)  # again, as loading a model takes a while
        run.clear()
        return _finish(loop, run, progress)


def _resume(run: Run, settings: Mapping[str, Any], progress: Progress) -> Trained:
    config = configure(run.config(), settings, str(run.path / "config.toml"))
    with run.locked():
        last = run.checkpoint() if run.checkpoints() else None
        if last:
            check_unchanged(config, last.manifest["config"], run.path)
            if config.updates < last.update:
                raise SparringError(
                    f"{run.path} has done {last.update} updates, so updates cannot be {config.updates}."
                )
        loop = Loop(config, last)
        run.rewind(last.update if last else -1)
        return _finish(loop, run, progress)


def _finish(loop: Loop, run: Run, progress: Progress) -> Trained:
    run.write_config(loop.resolved)
    if loop.data and not run.checkpoints():
        loop.data.write(run.data)
    loop.run(run, progress)
    loop.write_reward(run)
    write_report(run, loop.games)
    return Trained(run.path, run.metrics(), loop.policy)
