from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, extras_explained
from sparring.learn.data_parallel import lead_or_follow
from sparring.learn.job import Trained, resume_run, start_run
from sparring.learn.loop import Progress
from sparring.play.workers.scope import using_workers
from sparring.runs import Run


def train(
    recipe: str | Path | Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int | None = None,
    resume: str | Path | None = None,
    workers: int = 0,
    cluster: str | None = None,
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
        workers, cluster: As in `play`. They are no settings of the run, so a resume may have others.
        force: Replace the run that is in `out`, once the new one has made its first update.
        progress: Called after each update with its metrics and the number of updates.
    """
    lead_or_follow()
    settings = {**(settings or {}), **({} if seed is None else {"seed": seed})}
    settings |= {f"data.columns.{ours}": theirs for ours, theirs in (columns or {}).items()}
    with extras_explained(), using_workers(workers, cluster):
        if resume is not None and recipe is None and out is None and not force:
            return resume_run(Run(resume), settings, progress)
        if resume is None and recipe is not None and out is not None:
            return start_run(recipe, Run(out), settings, progress, force=force)
    raise SparringError("Give a recipe and --out to start a run, or --resume alone to go on with one.")
