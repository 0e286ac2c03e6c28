"""Checkpointing: what training writes to its run's folder and when, and how a resume reads it back."""

from collections.abc import Mapping
from typing import Any

from sparring.arena.matches import Evaluation
from sparring.core.io import write_json
from sparring.distributed.ranks import first_rank_context, on_first_rank
from sparring.distributed.sharding import gathered, shards_of
from sparring.games.base import name_of
from sparring.learn.algorithms.imitation.recovered import write_recovered
from sparring.learn.algorithms.state import save_shards
from sparring.learn.config import Config
from sparring.learn.roles import CreditedBatch, Roles
from sparring.learn.sources.base import Source
from sparring.learn.sources.pool import AgainstPool
from sparring.policies.tabular import VERSION as TABLE_VERSION
from sparring.policies.tabular import write_table
from sparring.runs import Checkpoint, Run
from sparring.runs.checkpoint import ROLES, Retention


class Checkpointer:
    """Saves a run's metrics and steps, and checkpoints of all its parts that have state.

    Attributes:
        resolved: The configuration with every default written out, which each checkpoint holds.
    """

    _retention: Retention

    def __init__(
        self, config: Config, resolved: dict[str, Any], roles: Roles, source: Source, opponents: AgainstPool | None
    ) -> None:
        self.resolved = resolved
        self._config, self._roles, self._source, self._opponents = config, roles, source, opponents
        self._pool = opponents.pool if opponents else None
        self._saved: int | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restore the source and the pool. The roles are built from their checkpoint."""
        self._source.load_state_dict(checkpoint.read_source_state())
        if self._pool:
            self._pool.load_state_dict(checkpoint.read_pool())

    @on_first_rank
    def open(self, run: Run) -> None:
        """Get ready to write to this folder, and finish any pruning that a kill has cut short."""
        if self._opponents:
            self._opponents.attach(run)
        self._retention = run.retention(self._config.keep_checkpoints, always=[self._config.warm_updates])
        self._prune()

    def save(
        self, run: Run, row: Mapping[str, Any], evaluation: Evaluation, batch: CreditedBatch | None = None
    ) -> None:
        """Log an update's row, and write its steps and a checkpoint if they are due.

        Every evaluated update gets a checkpoint, since it may be the best. Pruning drops that once it is not.
        """
        config, update = self._config, row["update"]
        self._log(run, row, evaluation, batch)
        joins_pool = self._pool is not None and self._pool.admits(update)
        regular = update % config.checkpoint_every == 0 or update == config.warm_updates or joins_pool
        if regular or update == config.updates or evaluation.metrics:
            self._checkpoint(run, update, evaluation, regular=regular)

    def ensure_checkpoint(self, run: Run, update: int) -> None:
        """Write a checkpoint of the latest update, unless it has one."""
        if self._saved != update:
            self._checkpoint(run, update, Evaluation(), regular=False)

    def write_reward(self, run: Run) -> None:
        """Write the reward that the learners have recovered, if they do. With `patience` it is that of the best."""
        roles, data = self._roles, self._roles.data
        if not (data and any(role.learner.recovers_reward for role in roles.trained)):
            return
        checkpoint = run.checkpoint("best" if self._config.patience else "last")
        if self._config.patience:
            roles = Roles(self._config, roles.games, checkpoint, data)
        learners = [role.learner for role in roles.trained]
        write_recovered(run, learners, roles.games, checkpoint.update, rewarded=data.rewarded)

    @on_first_rank
    def _log(self, run: Run, row: Mapping[str, Any], evaluation: Evaluation, batch: CreditedBatch | None) -> None:
        config, update = self._config, row["update"]
        due = update == config.updates or (config.steps_every and update % config.steps_every == 0)
        if batch and due and not config.exact_gradient:  # whose rows are no episodes
            run.write_steps(update, batch.table(), config.keep_steps)
        if evaluation.steps:
            run.write_evaluation(update, evaluation.steps, config.steps_every, config.keep_steps)
        run.log(row)
        if self._pool and self._pool.admits(update):
            run.log_pool_games(update, self._pool.admit(update))

    def _checkpoint(self, run: Run, update: int, evaluation: Evaluation, *, regular: bool) -> None:
        """The first rank writes all that is whole, and then each its own shards."""
        trained = self._roles.trained
        with first_rank_context(run.write_checkpoint(update)) as draft:
            with gathered(*(role.policy for role in trained), saving=True):
                self._write(draft, evaluation, update=update, score=evaluation.metrics.get("score"), keep=regular)
            for role in trained:
                if shards_of(role.policy):
                    folder = draft.path / ROLES / role.name if len(trained) > 1 else draft.path
                    save_shards(role.weights.state_dict() | role.learner.state_dict(), folder)
        self._saved = update
        self._retain(run.checkpoint_at(update))

    @on_first_rank
    def _write(self, draft: Checkpoint, evaluation: Evaluation, **about: Any) -> None:
        policy = self._roles.save(draft, **about)
        draft.write_source_state(self._source.state_dict())
        if average := self._source.average():
            write_table(draft.average, average, games=[name_of(game) for game in self._roles.games])
        if self._pool:
            draft.write_pool(self._pool.state_dict())
        if evaluation.strategies:
            write_json(draft.strategies, {"version": TABLE_VERSION, "games": evaluation.strategies})
        draft.write_manifest(**about, policy=policy, config=self.resolved)

    @on_first_rank
    def _retain(self, checkpoint: Checkpoint) -> None:
        self._retention.add(checkpoint)
        self._prune()

    def _prune(self) -> None:
        self._retention.prune(in_use=self._pool.candidates() if self._pool else ())
