"""The training loop: roll out, credit, update, sync, evaluate, save."""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sparring.distributed.ranks import on_first_rank
from sparring.learn.checkpointing import Checkpointer
from sparring.learn.config import Config
from sparring.learn.evaluator import PeriodicEvaluator
from sparring.learn.roles import Roles
from sparring.learn.signals import saved_and_stopped, stop_requests
from sparring.learn.sources.base import Source
from sparring.learn.sources.rollouts import metric_prefix
from sparring.runs import Run

Row = dict[str, Any]  # the metrics of one update
Progress = Callable[[Row, int], None]  # gets each row with the `seconds` it took, and the number of updates in the run


@dataclass
class Trainer:
    """Runs the loop over parts that `build.py` makes from a recipe. Every learner and every source goes through it.

    Under a launcher every rank runs it. Rollouts, evaluation and saving are `on_first_rank`, and the update is sharded.
    """

    config: Config
    source: Source  # where a batch comes from
    roles: Roles  # the policies in training, each with its learner and its sampler's weights
    evaluator: PeriodicEvaluator
    checkpointer: Checkpointer
    next_update: int = 0

    def step(self, run: Run, update: int) -> Row:
        """Make one update, and return its metrics."""
        with self.roles.learning():
            # Roll out: play a batch of episodes with the sampler's weights. With `max_staleness` it was begun earlier.
            with self.roles.exploring(self.source.stage()):
                steps = self.source.next(update)

            # Credit: each learner's estimator turns the rewards into advantages.
            batch = self.roles.credit(steps)

            # Update: each learner computes its loss, and steps its optimiser.
            losses = self.roles.update(batch)

        # Sync: the sampler gets the new weights, every `sync_every` updates.
        self.roles.sync(update)

        # Evaluate: on held-out seeds or tasks, every `evaluate.every` updates. It needs the games to itself.
        with self.source.paused() if self.config.evaluates_after(update) else nullcontext():
            evaluation = self.evaluator.evaluate(update)

        # Save: the metrics, and the steps and a checkpoint when they are due.
        row = {"update": update, **self.source.metrics, **self._mean_return(), **losses, **evaluation.metrics}
        self.checkpointer.save(run, row, evaluation, batch)
        return row

    def run(self, run: Run, progress: Progress, *, until: int | None = None) -> None:
        """Train to the end, or pause after the update `until`. A pause, Ctrl-C and SIGTERM all leave a checkpoint."""
        last = self.config.updates
        self.checkpointer.open(run)
        with stop_requests() as stop_signal, _old_objects_frozen(), self.source.running(min(until or last, last)):
            for update in range(self.next_update, last + 1):
                if self.evaluator.out_of_patience():
                    _warn(f"Stopped early, as the held-out likelihood no longer rises. The best is {run.path}@best.")
                    return
                started = time.monotonic()
                row = self.step(run, update) if update > 0 else self._start(run)
                self.next_update = update + 1

                signal = stop_signal() if update < last else None
                if signal or update == until:
                    self.checkpointer.ensure_checkpoint(run, update)
                self._report(row | {"seconds": time.monotonic() - started}, progress)
                if signal:
                    raise saved_and_stopped(run, update, signal)
                if update == until:
                    return

    def _start(self, run: Run) -> Row:
        """Update 0 only evaluates and saves the untrained policy."""
        evaluation = self.evaluator.evaluate(0)
        row = {"update": 0, **evaluation.metrics}
        self.checkpointer.save(run, row, evaluation)
        return row

    def _mean_return(self) -> Row:
        """The training reward: the mean, over the trained agents, of their returns in the batch, if it has any."""
        roles, metrics = self.roles, self.source.metrics
        trained = {role.name for role in roles.trained}
        names = [
            f"{metric_prefix(game, roles.games)}return/{agent}"
            for game in roles.games
            for agent, (role, _) in roles.policies(game).items()
            if role in trained
        ]
        returns = [metrics[name] for name in names if name in metrics]
        return {"return": fmean(returns)} if returns else {}

    @on_first_rank
    def _report(self, row: Row, progress: Progress) -> None:
        groups = self.config.episodes // self.config.group_size
        if row["update"] == self.config.warm_updates + 1 and row.get("groups_without_signal") == groups:
            _warn(
                "Every advantage in the first batch is 0, so nothing was learnt from it: no episode did better than "
                "those that it was compared with."
            )
        progress(row, self.config.updates)


def _warn(message: str) -> None:
    logging.getLogger("sparring").warning(message)


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Keep the garbage collector off torch's objects, which it would walk each time that episodes set it off."""
    ours = not gc.get_freeze_count()  # a caller's own freeze must outlast the run
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()
