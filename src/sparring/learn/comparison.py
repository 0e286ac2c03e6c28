"""One recipe, trained over a grid of settings and seeds."""

import gc
import json
import re
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sparring.errors import Interrupted, SparringError, extras_explained
from sparring.learn.command import train
from sparring.learn.config import read_recipe
from sparring.learn.data_parallel import lead_or_follow
from sparring.learn.far_runs import train_on
from sparring.learn.grid import blamed, config_of, make_grid, settings_of
from sparring.learn.loop import Progress, Row
from sparring.learn.overhearing import overheard_stops
from sparring.learn.preflight import check_variants
from sparring.play.workers.scope import WORKERS, say_kept_here, using_workers
from sparring.report.comparison import write_comparison
from sparring.runs import Run
from sparring.runs.comparison import Cell, Comparison, Grid, Manifest
from sparring.runs.summary import Compared, read_curve, summarise

_IN_MEMORY = re.compile(r'"(memory|__main__):')  # how a recipe names what no file holds


class _Job(NamedTuple):
    cell: Cell
    seed: int
    updates: int
    run: Run

    @property
    def name(self) -> str:
        return f"{self.cell.name}, seed {self.seed}"


def compare(
    recipe: str | Path | Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    out: str | Path | None = None,
    seeds: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    metric: str | None = None,
    resume: str | Path | None = None,
    workers: int = 0,
    cluster: str | None = None,
    force: bool = False,
    progress: Progress = lambda row, updates: None,
) -> Compared:
    """Train every combination of some settings on the same seeds. Ctrl-C and SIGTERM raise `Interrupted`.

    Args:
        recipe: A name such as `kuhn-table`, a TOML file, or the same as a dict.
        vary: Dotted keys with the values to try, such as {"learner.estimator": ["grpo", "mars"]}.
        out: The folder of the new comparison.
        seeds: How many runs each variant gets; 3 by default. A resume may raise it.
        settings: Dotted keys laid over the recipe in every variant.
        seed: The first seed; short for the setting `seed`.
        metric: The key of a run's metrics to compare; `score` by default. A resume may change it.
        resume: The folder of a comparison to go on with.
        workers, cluster: As in `play`. Each worker trains one run at a time.
        force: Replace the comparison that is in `out`.
        progress: Called after each update with its metrics, and the number of updates in all runs together.
            The metrics also hold the `variant`, the `seed`, and how many of those updates are `done`.
    """
    lead_or_follow()
    settings = {**(settings or {}), **({} if seed is None else {"seed": seed})}
    if seeds is not None and not (isinstance(seeds, int) and seeds >= 1):
        raise SparringError(f"--seeds is how many runs each variant gets, so it must be 1 or more; got {seeds!r}.")
    with extras_explained(), using_workers(workers, cluster):
        if resume is not None:
            if recipe is not None or out is not None or vary or settings or force:
                raise SparringError("With --resume, give only --seeds or --metric. Another grid needs a new --out.")
            return _resume(Comparison(resume), seeds, metric, progress)
        if recipe is None or out is None:
            raise SparringError("Give a recipe, --vary and --out to start a comparison, or --resume to go on with one.")
        grid = make_grid(read_recipe(recipe), settings, vary or {})
        return _start(Comparison(out), Manifest(seeds=seeds or 3, metric=metric or "score", grid=grid), force, progress)


def _start(folder: Comparison, manifest: Manifest, force: bool, progress: Progress) -> Compared:
    folder.check_free(force=force)
    check_variants(manifest.grid, manifest.metric, folder.runs)
    with folder.locked():
        folder.check_free(force=force)  # again, as loading a model takes a while
        folder.clear()
        return _finish(folder, manifest, progress)


def _resume(folder: Comparison, seeds: int | None, metric: str | None, progress: Progress) -> Compared:
    folder.manifest()  # taking the lock would make a folder where there is none
    with folder.locked():
        saved = folder.manifest()
        if seeds and seeds < saved.seeds:
            raise SparringError(f"{folder.path} has {saved.seeds} seeds. A resume may raise --seeds, but not lower it.")
        manifest = Manifest(seeds=seeds or saved.seeds, metric=metric or saved.metric, grid=saved.grid)
        for job in _jobs(folder, manifest):
            if job.run.finished(job.updates):
                read_curve(job.run, manifest.metric)  # a misspelt metric must not be saved
        return _finish(folder, manifest, progress)


def _finish(folder: Comparison, manifest: Manifest, progress: Progress) -> Compared:
    resume = f"resume with: sparring compare --resume {shlex.quote(str(folder.path))}"
    jobs = _jobs(folder, manifest)
    folder.write_manifest(manifest)
    with overheard_stops() as stop:
        try:
            _train_all(jobs, manifest, progress, stop)
            compared = summarise(folder, manifest, list(dict.fromkeys(job.seed for job in jobs)))
            write_comparison(folder, compared)
        except KeyboardInterrupt:
            count = sum(job.run.finished(job.updates) for job in jobs)
            raise Interrupted(f"Finished {count} of {len(jobs)} runs; {resume}", stop() or signal.SIGINT) from None
        except SparringError as error:
            raise SparringError(f"{error} What was saved stands; {resume}") from error
    return compared


def _jobs(folder: Comparison, manifest: Manifest) -> list[_Job]:
    """Seed by seed, so that a stopped comparison has treated its variants alike."""
    variants = [(cell, config_of(manifest.grid, cell)) for cell in manifest.grid.variants]
    return [
        _Job(cell, config.seed + offset, config.updates, folder.run(cell, config.seed + offset))
        for offset in range(manifest.seeds)
        for cell, config in variants
    ]


def _train_all(jobs: list[_Job], manifest: Manifest, progress: Progress, stop: Callable[[], int | None]) -> None:
    pending = [job for job in jobs if not job.run.finished(job.updates)]
    total, done = sum(job.updates for job in jobs), [0] * len(pending)
    before = total - sum(job.updates for job in pending)

    def report(number: int, row: Row) -> None:
        job, done[number] = pending[number], row["update"]
        progress(row | {"variant": job.cell.name, "seed": job.seed, "done": before + sum(done)}, total)

    for number in _train_each([(job.run, _orders(job, manifest.grid)) for job in pending], report):
        with blamed(pending[number].name):
            read_curve(pending[number].run, manifest.metric)  # find a wrong name now, and not after the last run
        done[number] = pending[number].updates
        if stop():
            raise KeyboardInterrupt


def _orders(job: _Job, grid: Grid) -> dict[str, Any]:
    settings = settings_of(grid, job.cell) | {"seed": job.seed}
    return {"name": job.name, "updates": job.updates, "recipe": grid.recipe, "settings": settings}


def _train_each(runs: list[tuple[Run, dict[str, Any]]], report: Callable[[int, Row], None]) -> Iterator[int]:
    """Yields the number of each that is finished: first by the workers, and then here."""
    left, workers = list(range(len(runs))), WORKERS.get()
    if workers and _IN_MEMORY.search(json.dumps([orders for _, orders in runs])):
        say_kept_here("their recipe has parts that were made in Python, and are in no file", "runs")
    elif workers and runs:
        for number in train_on(workers, _train, runs, report):
            left.remove(number)
            yield number
    for number in left:
        _train(*runs[number], lambda row, updates: report(number, row))  # noqa: B023
        yield number


def _train(run: Run, orders: Mapping[str, Any], progress: Progress) -> None:
    with blamed(orders["name"]):
        if run.started():
            train(resume=run.path, settings={"updates": orders["updates"]}, progress=progress)
        else:
            train(orders["recipe"], out=run.path, settings=orders["settings"], progress=progress)
    gc.collect()  # a model holds cycles, and would still be in memory when the next one loads
