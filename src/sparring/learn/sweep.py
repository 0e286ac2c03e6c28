"""The function `compare`: a sweep of one recipe over a grid of settings and seeds."""

import gc
import json
import re
import shlex
import signal
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sparring.core.errors import Interrupted, SparringError, extras_explained, listed
from sparring.distributed.ranks import first_rank_context, on_first_rank, together
from sparring.learn.api import files_read, resume_run, start_run, try_first_update
from sparring.learn.config import Config, configure, read_recipe, upgraded
from sparring.learn.grid import blamed, check_variants, config_of, make_grid, settings_of
from sparring.learn.signals import old_work_stands, stop_requests
from sparring.learn.trainer import Progress, Row
from sparring.play.executor import EXECUTOR, say_kept_here, using_workers
from sparring.policies.api.budget import spending_limit
from sparring.report.comparison import write_comparison
from sparring.runs import Run
from sparring.runs.comparison import Cell, Compared, ComparedRun, Comparison, ComparisonManifest, read_curve, summarise
from sparring.runs.inputs import Inputs, Pins, pinning

_IN_MEMORY = re.compile(r'"(memory|__main__):')  # how a recipe names what no file holds


class _Trial(NamedTuple):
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
        settings: Dotted keys that override the recipe in every variant.
        seed: The first seed; short for the setting `seed`.
        metric: The key of a run's metrics to compare; `score` by default. A resume may change it.
        resume: The folder of a comparison to go on with.
        max_cost: The most that API policies may spend over all runs and resumes. A resume may change it.
        workers, cluster: As in `play`. Each worker trains one run at a time.
        force: Replace the comparison that is in `out`, once the first new run has made its first update.
        progress: Called after each update with its metrics, and the number of updates in all runs together.
            The metrics also hold the `variant`, the `seed`, and how many of those updates are `done`.
    """
    settings = {**(settings or {}), **({} if seed is None else {"seed": seed})}
    with together(), extras_explained(), first_rank_context(using_workers(workers, cluster)):
        if seeds is not None and not (isinstance(seeds, int) and seeds >= 1):
            raise SparringError(f"--seeds is how many runs each variant gets, so it must be 1 or more; got {seeds!r}.")
        if resume is not None:
            if recipe is not None or out is not None or vary or settings or force:
                raise SparringError(
                    "With --resume, give only --seeds, --metric or --max-cost. Another grid needs a new --out."
                )
            return _resume(Comparison(resume), seeds, metric, max_cost, progress)
        if recipe is None or out is None:
            raise SparringError("Give a recipe, --vary and --out to start a comparison, or --resume to go on with one.")
        if max_cost is not None:
            settings["max_cost"] = max_cost
        grid = make_grid(read_recipe(recipe), settings, vary or {})
        return _start(
            Comparison(out), ComparisonManifest(seeds=seeds or 3, metric=metric or "score", grid=grid), force, progress
        )


def _start(folder: Comparison, manifest: ComparisonManifest, force: bool, progress: Progress) -> Compared:
    _trials(folder, manifest)  # a bad setting is refused before the folder is touched
    with first_rank_context(folder.claimed(force=force)), first_rank_context(folder.staged()) as stage:
        replacing = on_first_rank(folder.started)()
        with spending_limit(_max_cost(manifest), folder.ledger_of_new_work()), pinning({}) as pins:
            manifest = _begin(folder, stage, manifest, pins)
            if replacing:
                first = _trials(stage, manifest)[0]
                with old_work_stands(folder), blamed(first.name):
                    try_first_update(_config(_trial_spec(first, stage, manifest)), first.run, lambda row, updates: None)
        on_first_rank(folder.commit)(stage)
        with pinning(manifest.copies(folder.path)):
            return _finish(folder, manifest, progress)


@on_first_rank
def _begin(folder: Comparison, stage: Comparison, manifest: ComparisonManifest, pins: Pins) -> ComparisonManifest:
    """Check the variants, and stage the manifest with copies of its inputs."""
    grid = manifest.grid
    check_variants(grid, manifest.metric)
    read = [path for cell in grid.variants for path in files_read(config_of(grid, cell), grid.model_dump())]
    folder.refuse_to_replace([*pins.used.values(), *read])
    _refuse_foreign_runs(folder, _trials(folder, manifest))
    links = Inputs(stage.path).links(stage.path, pins.used, grid.model_dump())
    manifest = manifest.model_copy(update=dict(links))
    stage.write_manifest(manifest)
    return manifest


def _resume(
    folder: Comparison, seeds: int | None, metric: str | None, max_cost: float | None, progress: Progress
) -> Compared:
    saved = on_first_rank(folder.manifest)()  # first, as taking the lock would make a folder where there is none
    with first_rank_context(folder.locked()), pinning(saved.copies(folder.path)):
        return _finish(folder, _reopen(folder, seeds, metric, max_cost), progress)


@on_first_rank
def _reopen(folder: Comparison, seeds: int | None, metric: str | None, max_cost: float | None) -> ComparisonManifest:
    """The stored manifest with what a resume changes."""
    saved = folder.manifest()
    if seeds and seeds < saved.seeds:
        raise SparringError(f"{folder.path} has {saved.seeds} seeds. A resume may raise --seeds, but not lower it.")
    changes = {"seeds": seeds, "metric": metric, "max_cost": max_cost}
    manifest = saved.model_copy(update={key: value for key, value in changes.items() if value is not None})
    trials = _trials(folder, manifest)
    _refuse_foreign_runs(folder, trials)
    for trial in trials:
        if trial.run.finished(trial.updates):
            read_curve(trial.run, manifest.metric)  # a misspelt metric must not be saved
    if _unfinished(trials):
        _refuse_changed_files(folder, manifest, trials)
        folder.link_first_release(manifest)
    return manifest


def _finish(folder: Comparison, manifest: ComparisonManifest, progress: Progress) -> Compared:
    resume = f"resume with: sparring compare --resume {shlex.quote(str(folder.path))}"
    trials = _trials(folder, manifest)
    with spending_limit(_max_cost(manifest), folder.ledger), stop_requests(defer=False) as stop:
        on_first_rank(folder.write_manifest)(manifest)
        try:
            _train_all(folder, trials, manifest, progress, stop)
            return _write_results(folder, trials, manifest)
        except KeyboardInterrupt as error:
            count = sum(trial.run.finished(trial.updates) for trial in trials)
            number = getattr(error, "signal", signal.SIGINT)
            raise Interrupted(f"Finished {count} of {len(trials)} runs; {resume}", number) from None
        except SparringError as error:
            raise SparringError(f"{error} What was saved stands; {resume}") from error


@on_first_rank
def _write_results(folder: Comparison, trials: list[_Trial], manifest: ComparisonManifest) -> Compared:
    _refuse_mixed_code(trials)
    compared = summarise(folder, manifest, list(dict.fromkeys(trial.seed for trial in trials)))
    write_comparison(folder, compared)
    return compared


def _trials(folder: Comparison, manifest: ComparisonManifest) -> list[_Trial]:
    """The trials seed by seed, so that a stopped comparison has treated its variants alike."""
    variants = [(cell, config_of(manifest.grid, cell)) for cell in manifest.grid.variants]
    return [
        _Trial(cell, config.seed + offset, config.updates, folder.run(cell, config.seed + offset))
        for offset in range(manifest.seeds)
        for cell, config in variants
    ]


def _max_cost(manifest: ComparisonManifest) -> float | None:
    given = config_of(manifest.grid, manifest.grid.variants[0]).max_cost
    return given if manifest.max_cost is None else manifest.max_cost


@on_first_rank
def _unfinished(trials: list[_Trial]) -> list[_Trial]:
    return [trial for trial in trials if not trial.run.finished(trial.updates)]


@on_first_rank
def _has_learnt(run: Run) -> bool:
    return run.started() and any(row["update"] for row in run.metrics())


def _refuse_foreign_runs(folder: Comparison, trials: list[_Trial]) -> None:
    ours = {run.path for run in folder.own_runs()}
    for trial in trials:
        if trial.run.started() and trial.run.path not in ours:
            raise SparringError(f"{trial.run.path} holds a run that is not this comparison's. Move it elsewhere.")


@on_first_rank
def _refuse_changed_files(folder: Comparison, manifest: ComparisonManifest, trials: list[_Trial]) -> None:
    """Code that no run has learnt with may still be mended."""
    shared = [path for path in manifest.changed_sources(folder.path) if path.suffix.lower() != ".py"]
    for trial in trials:
        changed = {*shared, *trial.run.record().changed_sources(trial.run.path)}
        if changed and _has_learnt(trial.run):
            raise SparringError(
                f"{listed(sorted(map(str, changed)))} has changed since the variant {trial.name} was trained, so "
                "further runs could not be compared with it. Undo the change, or start a new comparison."
            )


def _refuse_mixed_code(trials: list[_Trial]) -> None:
    """Refuse a run that was trained with two versions of its code, as after a `train --resume` of it alone."""
    for trial in trials:
        if changes := trial.run.record().code_changes:
            raise SparringError(
                f"The variant {trial.name} was trained with two versions of {listed(changes[0].files)}. "
                f"To train it anew, move {trial.run.path} away."
            )


def _train_all(
    folder: Comparison,
    trials: list[_Trial],
    manifest: ComparisonManifest,
    progress: Progress,
    stop: Callable[[], int | None],
) -> None:
    pending = _unfinished(trials)
    total, done = sum(trial.updates for trial in trials), [0] * len(pending)
    before = total - sum(trial.updates for trial in pending)

    def report(index: int, row: Row) -> None:
        trial, done[index] = pending[index], row["update"]
        progress(row | {"variant": trial.cell.name, "seed": trial.seed, "done": before + sum(done)}, total)

    @on_first_rank
    def finish(index: int) -> None:
        with blamed(pending[index].name):
            read_curve(pending[index].run, manifest.metric)  # find a wrong name now, and not after the last run
        done[index] = pending[index].updates
        if number := stop():
            raise Interrupted("Stopped.", number)

    runs = [(trial.run, _trial_spec(trial, folder, manifest)) for trial in pending]
    for index in _train_on_workers(runs, report, finish):
        _refuse_changed_files(folder, manifest, trials)
        _train(*runs[index], lambda row, updates: report(index, row))  # noqa: B023
        finish(index)


@on_first_rank
def _trial_spec(trial: _Trial, folder: Comparison, manifest: ComparisonManifest) -> dict[str, Any]:
    """All that a trial is trained from. A further seed repeats a run of its variant, with that release's defaults."""
    recipe, settings = manifest.rebased([manifest.grid.recipe, settings_of(manifest.grid, trial.cell)], folder.path)
    copies = manifest.copies(folder.path)
    if earlier := next((run for run in folder.started_runs(trial.cell).values() if _has_learnt(run)), None):
        recipe, settings = upgraded(earlier.config()), {}
        copies |= earlier.copies()
    limit = {} if manifest.max_cost is None else {"max_cost": manifest.max_cost}
    resumed = {"updates": trial.updates, **limit}
    settings |= {"seed": trial.seed, **resumed}
    return {"name": trial.name, "recipe": recipe, "settings": settings, "resumed": resumed, "copies": [*copies.items()]}


def _config(spec: Mapping[str, Any]) -> Config:
    return configure(spec["recipe"], spec["settings"], "The recipe")


@on_first_rank
def _train_on_workers(
    runs: list[tuple[Run, dict[str, Any]]], report: Callable[[int, Row], None], finish: Callable[[int], None]
) -> list[int]:
    """Train what the workers can, if there are any. Returns the indices of the runs that are left."""
    left, workers = list(range(len(runs))), EXECUTOR.get()
    if workers and _IN_MEMORY.search(json.dumps([spec for _, spec in runs])):
        say_kept_here("their recipe has parts that were made in Python, and are in no file", "runs")
    elif workers and runs:
        from sparring.learn.remote_trials import train_on_workers  # which imports Ray

        for index in train_on_workers(workers, _train, runs, report):
            left.remove(index)
            finish(index)
    return left


def _train(run: Run, spec: Mapping[str, Any], progress: Progress) -> None:
    """Start or resume a trial. One that has learnt nothing starts again, as its code may have been mended since."""
    with blamed(spec["name"]), extras_explained(), pinning(dict(spec["copies"])):
        if _has_learnt(run):
            resume_run(run, spec["resumed"], progress)
        else:
            start_run(spec["recipe"], ComparedRun(run.path), spec["settings"], progress, force=True)
    gc.collect()  # a model holds cycles, and would still be in memory when the next one loads
