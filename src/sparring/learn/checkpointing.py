"""When a run is saved, and what goes into its checkpoint."""

from dataclasses import dataclass
from typing import Any

from sparring.arena.matches import Evaluation
from sparring.arena.pool import Pool
from sparring.core.io import write_json
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources.base import Source
from sparring.policies.tabular import VERSION as TABLE_VERSION
from sparring.runs import Checkpoint, Run


@dataclass(frozen=True)
class Saver:
    """Holds all the parts of a run that have state."""

    config: Config
    resolved: dict[str, Any]
    lineup: Roles
    source: Source
    pool: Pool | None

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the lineup, which is built from its checkpoint."""
        self.source.load_state_dict(checkpoint.read_lanes())
        if self.pool:
            self.pool.load_state_dict(checkpoint.read_pool())

    def save_if_due(self, run: Run, update: int, evaluation: Evaluation, *, stopping: bool) -> None:
        """Every evaluated update is saved, since it may be the best; pruning drops it once it is not."""
        keep = update % self.config.checkpoint_every == 0 or update == self.config.warm_updates
        if self.pool and self.pool.admits(update):
            self.pool.admit(update)
            keep = True
        if keep or stopping or evaluation.metrics or update == self.config.updates:
            with run.new_checkpoint(update) as checkpoint:
                self._write(checkpoint, evaluation, update=update, score=evaluation.metrics.get("score"), keep=keep)
            self.prune(run)

    def prune(self, run: Run) -> None:
        run.prune(self.config.keep_checkpoints, also=[self.config.warm_updates])

    def _write(self, checkpoint: Checkpoint, evaluation: Evaluation, **about: Any) -> None:
        policy = self.lineup.save(checkpoint, **about)
        checkpoint.write_lanes(self.source.state_dict())
        if self.pool:
            checkpoint.write_pool(self.pool.state_dict())
        if evaluation.strategies:
            write_json(checkpoint.strategies, {"version": TABLE_VERSION, "games": evaluation.strategies})
        checkpoint.write_manifest(**about, policy=policy, config=self.resolved)
