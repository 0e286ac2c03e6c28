"""The function `compare`: a sweep of one recipe over a grid of settings and seeds."""

import gc
import inspect
import json
import re
import shlex
import signal
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError, create_model

from sparring.core import registry
from sparring.core.errors import Interrupted, SparringError, extras_explained, listed, unknown
from sparring.core.user_code import is_ours
from sparring.credit.turn.bipace import BiPACE
from sparring.distributed.ranks import first_rank_context, on_first_rank, together
from sparring.games import load_game
from sparring.games.base import npcs_of
from sparring.learn.algorithms.base import build_learner
from sparring.learn.api import files_read, migrated, names_lost_file, resume_run, start_run, try_first_update
from sparring.learn.build import build_trainer, with_group_size
from sparring.learn.config import Config, configure, read_recipe
from sparring.learn.evaluator import logging_as_before
from sparring.learn.signals import old_work_stands, stop_requests
from sparring.learn.trainer import Progress, Row
from sparring.play.executor import EXECUTOR, say_kept_here, using_workers
from sparring.policies.api.address import refuse_keys
from sparring.policies.api.budget import spending_limit
from sparring.policies.loading import expand
from sparring.report.comparison import begin_comparison, write_comparison
from sparring.runs import Run
from sparring.runs.comparison import Cell, Compared, Comparison, ComparisonManifest, Grid, read_curve, summarise
from sparring.runs.inputs import Inputs, Pins, pinning

_IN_MEMORY = re.compile(r'"(memory|__main__):')  # how a recipe names what no file holds
# A policy is not among these: every run needs a fresh one, and an object would come with its weights.
_REBUILT = ("game", "learner", "estimator", "loss")
_FOLDER_LENGTH = 60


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
        grid = _make_grid(read_recipe(recipe), settings, vary or {})
        manifest = ComparisonManifest(seeds=seeds or 3, metric=metric or "score", grid=grid)
        return _start(Comparison(out), manifest, force, progress)


def _start(folder: Comparison, manifest: ComparisonManifest, force: bool, progress: Progress) -> Compared:
    _trials(folder, manifest)  # a bad setting is refused before the folder is touched
    with first_rank_context(folder.claimed(force=force)), first_rank_context(folder.staged()) as stage:
        replacing = on_first_rank(folder.started)()
        with spending_limit(_max_cost(manifest), folder.ledger_of_new_work()), pinning({}) as pins:
            manifest = _begin(folder, stage, manifest, pins)
            if replacing:
                first = _trials(stage, manifest)[0]
                spec = _trial_spec(first, stage, manifest)
                with old_work_stands(folder), _blamed(first.name):
                    config = configure(spec["recipe"], spec["settings"], "The recipe")
                    try_first_update(config, first.run, lambda row, updates: None)
        on_first_rank(folder.commit)(stage)
        with pinning(manifest.copies(folder.path)):
            return _finish(folder, manifest, progress)


@on_first_rank
def _begin(folder: Comparison, stage: Comparison, manifest: ComparisonManifest, pins: Pins) -> ComparisonManifest:
    """Check the variants, and stage the manifest with copies of its inputs."""
    grid = manifest.grid
    _check_variants(grid, manifest.metric)
    read = [path for cell in grid.variants for path in files_read(_config_of(grid, cell), grid.model_dump())]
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
    variants = [(cell, _config_of(manifest.grid, cell)) for cell in manifest.grid.variants]
    return [
        _Trial(cell, config.seed + offset, config.updates, folder.run(cell, config.seed + offset))
        for offset in range(manifest.seeds)
        for cell, config in variants
    ]


def _max_cost(manifest: ComparisonManifest) -> float | None:
    given = _config_of(manifest.grid, manifest.grid.variants[0]).max_cost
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
        with _blamed(pending[index].name):
            read_curve(pending[index].run, manifest.metric)  # find a wrong name now, and not after the last run
        done[index] = pending[index].updates
        begin_comparison(folder)
        if number := stop():
            raise Interrupted("Stopped.", number)

    runs = [(trial.run, _trial_spec(trial, folder, manifest)) for trial in pending]
    for index in _train_on_workers(runs, report, finish):
        _refuse_changed_files(folder, manifest, trials)
        _train(*runs[index], lambda row, updates: report(index, row))  # noqa: B023
        finish(index)


@on_first_rank
def _trial_spec(trial: _Trial, folder: Comparison, manifest: ComparisonManifest) -> dict[str, Any]:
    """All that a trial is trained from. All runs of a comparison have the defaults of the release that began it."""
    recipe, settings = manifest.rebased([manifest.grid.recipe, _settings_of(manifest.grid, trial.cell)], folder.path)
    copies = manifest.copies(folder.path)
    of_first_release = any(run.record().kept and _has_learnt(run) for run in folder.own_runs())
    learnt = (run for run in folder.started_runs(trial.cell).values() if _has_learnt(run))
    if earlier := next((run for run in learnt if run.is_linked() or not names_lost_file(run.config())), None):
        recipe, settings = migrated(earlier.config(), earlier), {}
        copies |= earlier.copies()
    elif of_first_release:
        config = configure(recipe, settings, f"The variant {trial.cell.name}")
        settings |= _first_release_defaults(config, manifest.metric)
    limit = {} if manifest.max_cost is None else {"max_cost": manifest.max_cost}
    resumed = {"updates": trial.updates, **limit}
    settings |= {"seed": trial.seed, **resumed}
    return {
        "name": trial.name,
        "recipe": recipe,
        "settings": settings,
        "resumed": resumed,
        "copies": [*copies.items()],
        "settled": of_first_release,
    }


def _first_release_defaults(config: Config, metric: str) -> dict[str, Any]:
    """What release 0.1.0 gave the settings that `config` leaves open, where that has changed since."""
    learner = build_learner(config.learner)
    defaults: dict[str, Any] = {"graph": False, "evaluate.hold_out": 0.0, "group_size": config.group_size}
    evaluate = logging_as_before({"evaluate": config.evaluate.model_dump()}, [metric])["evaluate"]
    defaults["evaluate.opponents"] = evaluate["opponents"]
    has_rate = is_ours(type(learner)) and "learning_rate" in inspect.signature(type(learner)).parameters
    if has_rate and learner.learning_rate is None:
        defaults["learner.learning_rate"] = 1e-4 if learner.name == "policy-gradient" else 1e-3
    if isinstance(learner.estimator, BiPACE) and learner.estimator.radius is None:
        defaults["learner.estimator.radius"] = 0.1
    return defaults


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
    with _blamed(spec["name"]), extras_explained(), pinning(dict(spec["copies"])):
        if _has_learnt(run):
            resume_run(run, spec["resumed"], progress)
        else:
            start_run(spec["recipe"], run, spec["settings"], progress, force=True, settled=spec["settled"])
    gc.collect()  # a model holds cycles, and would still be in memory when the next one loads


def _make_grid(recipe: Mapping[str, Any], settings: Mapping[str, Any], vary: Mapping[str, Iterable[Any]]) -> Grid:
    """Every combination of the varied values. The last key changes fastest."""
    if not vary:
        raise SparringError("Say what to compare, as in --vary learner.estimator=grpo,mars.")
    if both := vary.keys() & settings.keys():
        raise SparringError(f"{min(both)} is both set and varied. Keep one.")
    stored = {"recipe": _storable("", recipe), "settings": _storable("", settings)}
    refuse_keys(stored)
    choices = {key: _choices(key, values) for key, values in vary.items()}
    leaves = [key.rpartition(".")[2] for key in vary]
    titles = leaves if len(set(leaves)) == len(leaves) else list(vary)
    cells = []
    for number, values in enumerate(product(*choices.values()), 1):
        name = ", ".join(f"{title}={_spell(value)}" for title, value in zip(titles, values, strict=True))
        folder = re.sub(r"[^a-z0-9_.]+", "-", f"{number}-{name.lower()}")[:_FOLDER_LENGTH].rstrip("-.")
        cells.append(Cell(name=name, folder=folder, settings=dict(zip(vary, values, strict=True))))
    return Grid(**stored, variants=cells)


def _settings_of(grid: Grid, cell: Cell) -> dict[str, Any]:
    """A variant's settings. Shorter keys come first, or `learner.estimator` would wipe out its own `.gamma`."""
    return dict(sorted((grid.settings | cell.settings).items(), key=lambda item: item[0].count(".")))


def _config_of(grid: Grid, cell: Cell) -> Config:
    return configure(grid.recipe, _settings_of(grid, cell), f"The variant {cell.name}")


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    """Say which variant an error came from."""
    try:
        yield
    except SparringError as error:
        # The loop wraps an error in advice on resuming the one run, which would mislead here.
        cause = error.__cause__ if isinstance(error.__cause__, SparringError) else error
        raise SparringError(f"The variant {name}: {cause}") from error


def _choices(key: str, values: Iterable[Any]) -> list[Any]:
    if key == "seed":
        raise SparringError("Every variant gets the same seeds. Give their number with --seeds, the first with --seed.")
    if key == "max_cost":
        raise SparringError("max_cost is for all runs of a comparison together, so it cannot be varied.")
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    choices = [_storable(key, value) for value in values] if is_list else []
    if not choices:
        raise SparringError(f"To vary {key}, give a list of values; got {values!r}.")
    refuse_keys(choices)
    for index, value in enumerate(choices):
        if _spell(value) in map(_spell, choices[:index]):
            raise SparringError(f"{key} is given the value {_spell(value)} twice. Keep one.")
    return choices


def _storable(key: str, value: Any) -> Any:
    """The value as JSON data. A first start trains from this too, so it does just what a resume would."""
    if isinstance(value, Mapping):
        return {name: _storable(name, inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(key, inner) for inner in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    _, _, kind = key.rpartition(".")
    if kind in _REBUILT:
        return _storable(key, registry.describe(kind, registry.build(kind, value), value))
    raise SparringError(f"A comparison cannot store {key} = {value!r} for a later resume. Give a name or a table.")


def _spell(value: Any) -> str:
    """A value as text, much as it is typed after --vary."""
    if isinstance(value, dict):
        inner = ",".join(f"{key}={_spell(x)}" for key, x in value.items() if key != "kind")
        if "kind" not in value:
            return f"{{{inner}}}"
        return _spell(value["kind"]) + (f"({inner})" if inner else "")
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _check_variants(grid: Grid, metric: str) -> None:
    """Find bad settings in any variant. Variants that share a model share one test build of it."""
    builds: dict[Hashable, Cell] = {}
    for cell in grid.variants:
        config = _config_of(grid, cell)
        with _blamed(cell.name):
            builds.setdefault(_check(config, metric), cell)
    for cell in builds.values():
        with _blamed(cell.name):
            build_trainer(_config_of(grid, cell))
        gc.collect()


def _check(config: Config, metric: str) -> Hashable:
    """Build all that is cheap to build. Returns what tells this variant's model from another's."""
    if metric == "score" and not config.evaluate.every:
        raise SparringError("evaluate.every is 0, so there is no score to compare. Raise it, or choose a --metric.")
    games = [load_game(game) for game in [*(config.game or ()), *config.evaluate.held_out]]
    learner = build_learner(config.learner)
    with_group_size(config, [] if config.roles else [learner])  # with roles, the build tells which learners are used
    opponents = config.evaluate.opponents
    for names in [opponents] if isinstance(opponents, list) else opponents.values():
        for opponent in set(names) - {"self"}:
            _check_policy(opponent)
    of_roles = [role.policy for role in config.roles.values()]
    named = [policy for policy in of_roles if isinstance(policy, str) or "kind" in (policy or ())]
    specs = [config.policy, *named, *(config.pool.fixed if config.pool else ())]
    specs += [config.warm_start.teacher] if config.warm_start else []
    specs += [config.teacher.policy] if config.teacher else []
    specs += [config.hints.demonstrator] if config.hints and config.hints.field is None else []
    specs += [spec for game in games for spec in npcs_of(game).values() if isinstance(spec, str | Mapping)]
    models = [_check_policy(spec) for spec in specs if spec is not None]
    return *models, repr((config.roles, config.pool and config.pool.mode, config.rewards))


def _check_policy(spec: Any) -> Hashable:
    """Check a policy's settings without building it. Returns its class, its source and its scorer."""
    cls, settings = registry.parse("policy", expand(spec))
    name, parameters = registry.name_of("policy", cls), inspect.signature(cls).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in settings:
            if key not in parameters:
                raise unknown(f"{name} setting", key, parameters)
    declared = getattr(cls, "__pydantic_fields__", {})
    fields: dict[str, Any] = {key: (field.annotation, field) for key, field in declared.items() if key in settings}
    try:
        create_model("Settings", __config__=registry.STRICT, **fields)(**{key: settings[key] for key in fields})
    except ValidationError as error:
        raise SparringError(f"Bad {name} setting: {registry.explain(error)}") from error
    return cls, str(settings.get(next(iter(parameters), ""), "")), str(settings.get("scorer"))
