"""The function `train`: lock a run's folder, start or resume its trainer, and write the report.

Under a launcher every rank runs this, and what touches the folder is `on_first_rank`.
"""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError, extras_explained, listed
from sparring.core.specs import file_in, files_named, texts_in
from sparring.distributed.ranks import first_rank_context, on_first_rank, rank, together
from sparring.distributed.sharding import unshard
from sparring.learn.build import build_trainer
from sparring.learn.config import Config, check_unchanged, configure, read_recipe, upgraded
from sparring.learn.evaluator import logging_as_before
from sparring.learn.logging import check_installed, tracking
from sparring.learn.signals import old_work_stands, resume_explained
from sparring.learn.trainer import Progress, Trainer
from sparring.play.executor import using_workers
from sparring.policies import Policy
from sparring.policies.api.address import refuse_keys
from sparring.policies.api.budget import spending_limit
from sparring.report.run import write_report
from sparring.results import Chart, Curves, Result, Rows
from sparring.runs import Checkpoint, Run
from sparring.runs.contents import IF_MOVED, RECORD, named_then
from sparring.runs.folder import CONFIG, CodeChange, RunRecord
from sparring.runs.inputs import Pins, pinning, source_files
from sparring.runs.workspace import absolute
from sparring.stats import Figure

# What `plot` draws unless it is told: the first of these that the run has logged.
_HEADLINES = ("exploitability", r"(eval|vs_[^/]+)/return", "score", r"return/.+", "loss")


@dataclass(frozen=True)
class Trained(Result):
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

    def _facts(self) -> dict[str, Any]:
        last = {name: [row[name] for row in self.history if name in row][-1] for name in self._logged()[:1]}
        return {"path": self.path, "updates": self.metrics["update"], **last}

    def _rows(self) -> Rows:
        return self.history

    def _charts(self) -> dict[str, Chart]:
        return {name: self._curve(name) for name in self._logged()}

    def _logged(self) -> list[str]:
        """The metrics that are numbers, with the headline first."""
        names = {name: None for row in self.history for name, x in row.items() if isinstance(x, int | float)}
        headlines = (name for pattern in _HEADLINES for name in names if re.fullmatch(pattern, name))
        return [name for name in dict.fromkeys([*headlines, *names]) if name != "update"]

    def _curve(self, name: str) -> Curves:
        """A match's return is logged with the ends of its interval."""
        match, rows = name.removesuffix("return"), [row for row in self.history if name in row]
        line = {row["update"]: Figure(row[name], row.get(f"{match}low"), row.get(f"{match}high")) for row in rows}
        title = "Training" + (", with 95% intervals" if any(x.low is not None for x in line.values()) else "")
        return Curves(title=title, x_label="update", y_label=name, lines={self.path.name: line})


def start_run(
    recipe: Any, run: Run, settings: Mapping[str, Any], progress: Progress, *, force: bool, settled: bool = False
) -> Trained:
    """Train a new run. One that is in the folder is replaced only once the new one has made its first update."""
    config = configure(read_recipe(recipe), settings, "The recipe" if isinstance(recipe, Mapping) else str(recipe))
    check_installed(config.track)
    with first_rank_context(run.claimed(force=force)), first_rank_context(run.staged()) as stage:
        replacing = on_first_rank(run.started)()
        with spending_limit(config.max_cost, run.ledger_of_new_work()), pinning() as pins:
            trainer = build_trainer(config, settled=settled)
            inputs = [*pins.used.values(), *files_read(config, trainer.checkpointer.resolved)]
            on_first_rank(run.refuse_to_replace)(inputs)
            _begin(trainer, stage, pins)
            if replacing:
                with old_work_stands(run):
                    trainer.run(stage, progress, until=1)
        on_first_rank(run.commit)(stage)
        with spending_limit(config.max_cost, run.ledger), pinning(on_first_rank(run.copies)()):
            return _finish(trainer, run, progress)


def try_first_update(config: Config, run: Run, progress: Progress) -> None:
    """Start a run in a new folder, and leave it to be resumed after its first update."""
    with pinning() as pins:
        trainer = build_trainer(config)
        _begin(trainer, run, pins)
        trainer.run(run, progress, until=1)


def resume_run(run: Run, settings: Mapping[str, Any], progress: Progress) -> Trained:
    """Go on from a run's last whole checkpoint."""
    config = configure(migrated(on_first_rank(run.config)(), run), settings, str(run.path / CONFIG))
    if not run.started():
        raise SparringError(f"{run.path} holds only a recipe. Start a run from it, with --out.")
    check_installed(config.track)
    with first_rank_context(run.locked()):
        last = on_first_rank(run.resume_point)()
        if last:
            _check_resumable(config, run, last)
        with spending_limit(config.max_cost, run.ledger), pinning(run.copies()) as pins:
            trainer = build_trainer(config, last) if run.is_linked() else _trainer_of_first_release(config, last, pins)
            _reopen(trainer, run, pins, last)
            return _finish(trainer, run, progress)


@on_first_rank
def migrated(stored: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """A run's stored settings, as this release must have them to go on as the run's own did."""
    of_first_release = run.metrics() if run.record().kept else []
    return logging_as_before(upgraded(stored), dict.fromkeys(name for row in of_first_release for name in row))


def files_read(config: Config, settings: Any) -> list[Path]:
    """The user's code and data."""
    named = config.data and config.data.path
    data = [absolute(x) for x in (named if isinstance(named, list) else [named]) if isinstance(x, str | Path)]
    return [file for path in (*source_files(settings).values(), *data) for file in files_named(path)]


def names_lost_file(settings: Any) -> bool:
    """Whether an absolute path in them leads nowhere, as once a project of release 0.1.0 has moved."""
    named = (Path(file_in(text) or text) for text in texts_in(settings))
    return any(path.is_absolute() and not os.path.exists(path) for path in named)  # noqa: PTH110


def _check_resumable(config: Config, run: Run, last: Checkpoint) -> None:
    check_unchanged(config, migrated(last.config, run), run.path)
    if config.updates < last.update:
        raise SparringError(f"{run.path} has done {last.update} updates, so updates cannot be {config.updates}.")


def _trainer_of_first_release(config: Config, last: Checkpoint | None, pins: Pins) -> Trainer:
    """The trainer of a run of release 0.1.0, which has no hashes to show that its inputs are what they were."""
    try:
        trainer = build_trainer(config, last)
    except SparringError as error:
        if IF_MOVED not in str(error) and names_lost_file(config.model_dump()):
            raise SparringError(f"{error} {IF_MOVED}") from error
        raise
    for path in pins.used.values():
        named_then(str(path))  # raises if it was replaced
    return trainer


@on_first_rank
def _begin(trainer: Trainer, run: Run, pins: Pins) -> None:
    refuse_keys(trainer.checkpointer.resolved)  # this also has what the games' own files say
    links = run.inputs.links(run.path, pins.used, trainer.checkpointer.resolved)
    run.write_config(trainer.checkpointer.resolved)
    run.write_record(RunRecord(inputs=links.inputs, sources=links.sources))
    if trainer.roles.data:
        trainer.roles.data.write(run.data)


@on_first_rank
def _reopen(trainer: Trainer, run: Run, pins: Pins, last: Checkpoint | None) -> None:
    """Rewind to the checkpoint, record a change of code, and copy the inputs, which release 0.1.0 did not."""
    run.rewind(last.update if last else -1)
    record = run.record()
    changed = [str(path) for path in record.changed_sources(run.path) if path.suffix.lower() == ".py"]
    if changed and last:
        record.code_changes.append(CodeChange(after_update=last.update, files=changed))
        logging.getLogger("sparring").warning(
            "The code of %s has changed. The updates after %d use the new version, as %s records.",
            listed(changed),
            last.update,
            RECORD,
        )
    outside = {name: path for name, path in pins.used.items() if not path.is_relative_to(run.inputs.folder)}
    links = run.inputs.links(run.path, outside, trainer.checkpointer.resolved)
    for checkpoint in run.checkpoints():
        run.inputs.seal_unlisted(checkpoint.path)
    inputs = [link for link in record.inputs if link.name not in outside] + links.inputs
    run.write_config(trainer.checkpointer.resolved)
    run.write_record(record.model_copy(update={"inputs": inputs, "sources": links.sources, "finished": False}))
    if trainer.roles.data and not last:
        trainer.roles.data.write(run.data)


def _finish(trainer: Trainer, run: Run, progress: Progress) -> Trained:
    trackers = trainer.checkpointer.resolved["track"] if rank() == 0 else []
    with tracking(run, trackers, progress) as tracked, resume_explained(run):
        trainer.run(run, tracked)
    _write_results(trainer, run)
    for role in trainer.roles.trained:
        unshard(role.policy)
    return Trained(run.path, on_first_rank(run.metrics)(), trainer.roles.policy)


@on_first_rank
def _write_results(trainer: Trainer, run: Run) -> None:
    trainer.checkpointer.write_reward(run)
    write_report(run, trainer.roles.games)
    run.write_record(run.record().model_copy(update={"finished": True}))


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
    """Train a policy on a task or a game, or from data. Ctrl-C and SIGTERM save the run and raise `Interrupted`.

    Under `accelerate launch` or `torchrun`, call it on every rank. Each gets the same result, with its own policy.

    Args:
        recipe: A name such as `kuhn-lm`, a TOML file, or the same as a dict.
        out: The folder of the new run.
        settings: Dotted keys that override the recipe, such as {"learner.estimator": "grpo"}.
        columns: Short for the setting `data.columns`: our names to those in the data.
        seed: Short for the setting `seed`.
        resume: The folder of a run to go on with, in place of `recipe` and `out`.
        workers, cluster: As in `play`. They are no settings of the run, so a resume may have others.
        force: Replace the run that is in `out`, once the new one has made its first update.
        progress: Called after each update with its metrics and the number of updates. The metrics also hold the
            `seconds` that it took.
    """
    settings = {**(settings or {}), **({} if seed is None else {"seed": seed})}
    settings |= {f"data.columns.{ours}": theirs for ours, theirs in (columns or {}).items()}
    with together(), extras_explained(), first_rank_context(using_workers(workers, cluster)):
        if resume is not None and recipe is None and out is None and not force:
            return resume_run(Run(resume), settings, progress)
        if resume is None and recipe is not None and out is not None:
            return start_run(recipe, Run(out), settings, progress, force=force)
        raise SparringError("Give a recipe and --out to start a run, or --resume alone to go on with one.")
