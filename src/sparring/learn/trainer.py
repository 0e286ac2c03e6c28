"""The one training loop: play, learn, evaluate, save."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from sparring.arena.matches import Evaluation, Evaluator
from sparring.games import Game, load_game
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.imitation.recovered import write_recovered
from sparring.learn.checkpointing import Saver
from sparring.learn.config import Config
from sparring.learn.grouping import with_group_size
from sparring.learn.resolving import resolve
from sparring.learn.roles import Roles
from sparring.learn.signals import saved_and_stopped, stop_requests
from sparring.learn.sources.base import choose_source
from sparring.learn.sources.dataset import Data
from sparring.learn.sources.rollouts import SelfPlay
from sparring.learn.standstill import check_learns
from sparring.runs import Checkpoint, Run
from sparring.tables.io import naming
from sparring.tables.steps import BadRow

Row = dict[str, Any]  # the metrics of one update
Progress = Callable[[Row, int], None]


class Trainer:
    """Builds every part of a run without touching the disk, so bad settings cost nothing.

    Attributes:
        resolved: The configuration with every default written out.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint | None = None) -> None:
        self._next = checkpoint.update + 1 if checkpoint else 0
        games, held_out = ([load_game(spec) for spec in x] for x in (config.game or [], config.evaluate.held_out))
        copy = Run(checkpoint.path.parent.parent).data if checkpoint else None
        self.data = Data(config, games, copy) if config.data else None
        self.games = games or [LoggedGame(cast(Data, self.data).steps)]
        with naming(config.data and config.data.path, only=BadRow):
            self._roles = roles = Roles(config, self.games, checkpoint, self.data)
        if not checkpoint:
            config = with_group_size(config, [role.learner for role in roles.trained])
        for role in roles.trained:
            check_learns(role.learner, config.updates - config.warm_updates, resumed=bool(checkpoint))
        self._config = config
        self_play = SelfPlay(self.games, roles, config)
        self.policy, self.trained, self._opponents = roles.policy, roles.trained, self_play.opponents
        self._source = choose_source(config, games, roles, self.data, self_play)
        self._evaluator = _evaluator(config, games, held_out, roles)
        self.resolved = (
            config.model_dump(exclude_none=True)
            if checkpoint
            else resolve(config, games, held_out, roles, self.data, self_play)
        )
        pool = self._opponents.pool if self._opponents else None
        self._saver = Saver(config, self.resolved, roles, self._source, pool)
        if checkpoint:
            self._saver.restore(checkpoint)

    def run(self, run: Run, progress: Progress, *, until: int | None = None) -> None:
        """Train up to `updates`, or save and pause after the update `until`.

        Update 0 only evaluates and saves the starting policy.
        """
        config = self._config
        if self._opponents:
            self._opponents.attach(run)
        self._saver.prune(run)
        row = [{}, *run.metrics()][-1]  # the log is never behind a checkpoint, so a curriculum needs no state
        with stop_requests() as stops, _old_objects_frozen():
            for update in range(self._next, config.updates + 1):
                if self._out_of_patience(run, row):
                    return
                learnt = self._learn(run, update, row) if update else {}
                evaluation = self._evaluate_if_due(update)
                run.log(row := {"update": update, **learnt, **evaluation.metrics})
                stopping = bool(stops) and update < config.updates
                self._saver.save_if_due(run, update, evaluation, stopping=stopping or update == until)
                self._next = update + 1
                progress(row, config.updates)
                if stopping:
                    raise saved_and_stopped(run, update, stops[0])
                if update == until:
                    return

    def write_reward(self, run: Run) -> None:
        """If a learner recovers one. With `patience` it is the best checkpoint's."""
        if self.data and any(hasattr(role.learner, "recovered") for role in self._roles.trained):
            checkpoint = run.checkpoint("best" if self._config.patience else "last")
            roles = Roles(self._config, self.games, checkpoint, self.data) if self._config.patience else self._roles
            learners = [role.learner for role in roles.trained]
            write_recovered(run, learners, self.games, checkpoint.update, rewarded=self.data.rewarded)

    def _learn(self, run: Run, update: int, last: Row) -> Row:
        config = self._config
        with self._roles.learning():
            steps, played = self._source.next(update, last)
            steps, learnt = self._roles.update(steps, imitate=update <= config.warm_updates)
        if len(steps) and (update == config.updates or (config.steps_every and update % config.steps_every == 0)):
            run.write_steps(update, steps, config.keep_steps)
        if update == config.warm_updates + 1:
            _warn_if_without_signal(learnt, config.episodes // config.group_size)
        return played | learnt

    def _evaluate_if_due(self, update: int) -> Evaluation:
        config, every = self._config, self._config.evaluate.every
        if not every or (update % every and update not in (config.warm_updates, config.updates)):
            return Evaluation()
        evaluation, held_out = self._evaluator(), self._roles.held_out_metrics()
        evaluation.metrics |= held_out
        if held_out and (config.patience or "score" not in evaluation.metrics):
            evaluation.metrics["score"] = held_out["held_out_logprob"]
        return evaluation

    def _out_of_patience(self, run: Run, last: Row) -> bool:
        if not ("score" in last and self._config.patience and run.out_of_patience(self._config.patience)):
            return False
        logging.getLogger("sparring").warning(
            "Stopped early, as the held-out likelihood no longer rises. The best is %s@best.", run.path
        )
        return True


def _evaluator(config: Config, games: list[Game], held_out: list[Game], roles: Roles) -> Callable[[], Evaluation]:
    seated, unseen = ([(game, roles.seats(game)) for game in some] for some in (games, held_out))
    judged = [role.name for role in roles.trained]
    return Evaluator(seated, unseen, judged, config.evaluate, config, config.seed) if games else Evaluation


def _warn_if_without_signal(learnt: Row, groups: int) -> None:
    if learnt.get("groups_without_signal") == groups:
        logging.getLogger("sparring").warning(
            "Every advantage in the first batch is 0, so nothing was learnt from it: no episode did better than those "
            "that it was compared with."
        )


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Episodes make many small objects, and each collection that they set off would walk all of torch's."""
    ours = not gc.get_freeze_count()  # a caller's own freeze must outlast the run
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()
