"""One recipe, trained over a grid of settings and seeds."""

import gc
import json
import re
import shlex
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from sparring.core.errors import Interrupted, SparringError, extras_explained, listed
from sparring.learn.api import files_read, resume_run, start_run, try_first_update
from sparring.learn.config import Config, configure, read_recipe, upgraded
from sparring.learn.data_parallel import lead_or_follow
from sparring.learn.grid import blamed, check_variants, config_of, make_grid, settings_of
from sparring.learn.signals import old_work_stands, overheard_stops
from sparring.learn.trainer import Progress, Row
from sparring.play.executor import EXECUTOR, say_kept_here, using_workers
from sparring.policies.api.budget import spending_limit
from sparring.report.comparison import write_comparison
from sparring.runs import Run
from sparring.runs.comparison import Cell, Compared, ComparedRun, Comparison, Manifest, read_curve, summarise
from sparring.runs.inputs import Inputs, pinning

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
    max_cost: float | None = None,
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
        max_cost: The most that API policies may spend over all runs and resumes. A resume may change it.
        workers, cluster: As in `play`. Each worker trains one run at a time.
        force: Replace the comparison that is in `out`, once the first new run has made its first update.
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
                raise SparringError(
                    "With --resume, give only --seeds, --metric or --max-cost. Another grid needs a new --out."
                )
            return _resume(Comparison(resume), seeds, metric, max_cost, progress)
        if recipe is None or out is None:
            raise SparringError("Give a recipe, --vary and --out to start a comparison, or --resume to go on with one.")
        settings |= {} if max_cost is None else {"max_cost": max_cost}
        grid = make_grid(read_recipe(recipe), settings, vary or {})
        return _start(Comparison(out), Manifest(seeds=seeds or 3, metric=metric or "score", grid=grid), force, progress)


def _start(folder: Comparison, manifest: Manifest, force: bool, progress: Progress) -> Compared:
    grid, jobs = manifest.grid, _jobs(folder, manifest)
    with folder.claimed(force=force), folder.staged() as stage:
        replacing = folder.started()
        with spending_limit(_max_cost(manifest), folder.ledger_of_new_work()), pinning({}) as pins:
            check_variants(grid, manifest.metric)
            read = [path for cell in grid.variants for path in files_read(config_of(grid, cell), grid.model_dump())]
            folder.refuse_to_replace([*pins.used.values(), *read])
            _refuse_strangers(folder, jobs)
            links = Inputs(stage.path).links(stage.path, pins.used, grid.model_dump())
            stage.write_manifest(manifest := manifest.model_copy(update=dict(links)))
            if replacing:
                first = _jobs(stage, manifest)[0]
                with old_work_stands(folder), blamed(first.name):
                    try_first_update(_config(_orders(first, stage, manifest)), first.run, lambda row, updates: None)
        folder.commit(stage)
        with pinning(manifest.copies(folder.path)):
            return _finish(folder, manifest, progress)


def _resume(
    folder: Comparison, seeds: int | None, metric: str | None, max_cost: float | None, progress: Progress
) -> Compared:
    copies = folder.manifest().copies(folder.path)  # first, as taking the lock would make a folder where there is none
    with folder.locked(), pinning(copies):
        saved = folder.manifest()
        if seeds and seeds < saved.seeds:
            raise SparringError(f"{folder.path} has {saved.seeds} seeds. A resume may raise --seeds, but not lower it.")
        changes = {"seeds": seeds, "metric": metric, "max_cost": max_cost}
        manifest = saved.model_copy(update={key: value for key, value in changes.items() if value is not None})
        jobs = _jobs(folder, manifest)
        _refuse_strangers(folder, jobs)
        for job in jobs:
            if job.run.finished(job.updates):
                read_curve(job.run, manifest.metric)  # a misspelt metric must not be saved
        if not all(job.run.finished(job.updates) for job in jobs):
            _refuse_changed_files(folder, manifest, jobs)
            folder.link_first_release(manifest)
        return _finish(folder, manifest, progress)


def _finish(folder: Comparison, manifest: Manifest, progress: Progress) -> Compared:
    resume = f"resume with: sparring compare --resume {shlex.quote(str(folder.path))}"
    jobs = _jobs(folder, manifest)
    with spending_limit(_max_cost(manifest), folder.ledger), overheard_stops() as stop:
        folder.write_manifest(manifest)
        try:
            _train_all(folder, jobs, manifest, progress, stop)
            _refuse_mixed_code(jobs)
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


def _max_cost(manifest: Manifest) -> float | None:
    given = config_of(manifest.grid, manifest.grid.variants[0]).max_cost
    return given if manifest.max_cost is None else manifest.max_cost


def _has_learnt(run: Run) -> bool:
    return run.started() and any(row["update"] for row in run.metrics())


def _refuse_strangers(folder: Comparison, jobs: list[_Job]) -> None:
    ours = {run.path for run in folder.own_runs()}
    for job in jobs:
        if job.run.started() and job.run.path not in ours:
            raise SparringError(f"{job.run.path} holds a run that is not this comparison's. Move it elsewhere.")


def _refuse_changed_files(folder: Comparison, manifest: Manifest, jobs: list[_Job]) -> None:
    """Code that no run has learnt with may still be mended."""
    shared = [path for path in manifest.changed_sources(folder.path) if path.suffix.lower() != ".py"]
    for job in jobs:
        if (changed := {*shared, *job.run.record().changed_sources(job.run.path)}) and _has_learnt(job.run):
            raise SparringError(
                f"{listed(sorted(map(str, changed)))} has changed since the variant {job.name} was trained, so further "
                "runs could not be compared with it. Undo the change, or start a new comparison."
            )


def _refuse_mixed_code(jobs: list[_Job]) -> None:
    """As after a `train --resume` of one run by itself."""
    for job in jobs:
        for change in job.run.record().code_changes:
            raise SparringError(
                f"The variant {job.name} was trained with two versions of {listed(change.files)}. To train it anew, "
                f"move {job.run.path} away."
            )


def _train_all(
    folder: Comparison, jobs: list[_Job], manifest: Manifest, progress: Progress, stop: Callable[[], int | None]
) -> None:
    pending = [job for job in jobs if not job.run.finished(job.updates)]
    total, done = sum(job.updates for job in jobs), [0] * len(pending)
    before = total - sum(job.updates for job in pending)

    def report(number: int, row: Row) -> None:
        job, done[number] = pending[number], row["update"]
        progress(row | {"variant": job.cell.name, "seed": job.seed, "done": before + sum(done)}, total)

    runs = [(job.run, _orders(job, folder, manifest)) for job in pending]
    for number in _train_each(runs, report, lambda: _refuse_changed_files(folder, manifest, jobs)):
        with blamed(pending[number].name):
            read_curve(pending[number].run, manifest.metric)  # find a wrong name now, and not after the last run
        done[number] = pending[number].updates
        if stop():
            raise KeyboardInterrupt


def _orders(job: _Job, folder: Comparison, manifest: Manifest) -> dict[str, Any]:
    """A further seed repeats a run of its variant, whose settings have the defaults of the release that began it."""
    recipe, settings = manifest.rebased([manifest.grid.recipe, settings_of(manifest.grid, job.cell)], folder.path)
    copies = manifest.copies(folder.path)
    if earlier := next((run for run in folder.started_runs(job.cell).values() if _has_learnt(run)), None):
        recipe, settings = upgraded(earlier.config()), {}
        copies |= earlier.copies()
    limit = {} if manifest.max_cost is None else {"max_cost": manifest.max_cost}
    resumed = {"updates": job.updates, **limit}
    settings |= {"seed": job.seed, **resumed}
    return {"name": job.name, "recipe": recipe, "settings": settings, "resumed": resumed, "copies": [*copies.items()]}


def _config(orders: Mapping[str, Any]) -> Config:
    return configure(orders["recipe"], orders["settings"], "The recipe")


def _train_each(
    runs: list[tuple[Run, dict[str, Any]]], report: Callable[[int, Row], None], check: Callable[[], None]
) -> Iterator[int]:
    """Yields the number of each that is finished: first by the workers, and then here, each after a `check`."""
    left, workers = list(range(len(runs))), EXECUTOR.get()
    if workers and _IN_MEMORY.search(json.dumps([orders for _, orders in runs])):
        say_kept_here("their recipe has parts that were made in Python, and are in no file", "runs")
    elif workers and runs:
        from sparring.learn.remote_trials import train_on_workers  # which imports Ray

        for number in train_on_workers(cast(Any, workers), _train, runs, report):
            left.remove(number)
            yield number
    for number in left:
        check()
        _train(*runs[number], lambda row, updates: report(number, row))  # noqa: B023
        yield number


def _train(run: Run, orders: Mapping[str, Any], progress: Progress) -> None:
    """A run that has learnt nothing starts again, as its code may have been mended since it was first evaluated."""
    with blamed(orders["name"]), extras_explained(), pinning(dict(orders["copies"])):
        if _has_learnt(run):
            resume_run(run, orders["resumed"], progress)
        else:
            start_run(orders["recipe"], ComparedRun(run.path), orders["settings"], progress, force=True)
    gc.collect()  # a model holds cycles, and would still be in memory when the next one loads
