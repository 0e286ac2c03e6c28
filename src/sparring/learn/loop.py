"""The one training loop: play, learn, evaluate, save."""

import gc
import logging
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sparring import catalogue
from sparring.arena.evaluation import Evaluation, Evaluator
from sparring.errors import Interrupted, SparringError
from sparring.files import write_json
from sparring.games import Game, load_game
from sparring.learn.config import Config
from sparring.learn.learner import Learner, load_state, save_state
from sparring.learn.self_play import SelfPlay
from sparring.learn.stopping import stop_requests
from sparring.policies import load_policy
from sparring.policies.interface import Trainable
from sparring.policies.loading import expand, label
from sparring.policies.table import VERSION as TABLE_VERSION
from sparring.runs import Checkpoint, Run
from sparring.seeds import derive

Progress = Callable[[dict[str, Any], int], None]


class Loop:
    """Builds every part of a run without touching the disk, so bad settings cost nothing.

    Attributes:
        resolved: The configuration with every default written out.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint | None = None) -> None:
        self._config, self._first = config, checkpoint.update + 1 if checkpoint else 0
        games, held_out = ([load_game(spec) for spec in specs] for specs in (config.game, config.evaluate.held_out))
        self._learner: Learner = catalogue.build("learner", config.learner)
        policy = load_policy(checkpoint.policy if checkpoint else config.policy, games[0])
        if not isinstance(policy, Trainable):
            raise SparringError(f"The policy {label(config.policy)} cannot be trained. Use hf:NAME or trainable-table.")
        self.policy, self.games = policy, games
        policy.start_training(derive(config.seed, "weights"))
        self._learner.attach(policy, config.updates)
        self._source = SelfPlay(games, policy, self._learner, config)
        self._evaluator = Evaluator(policy, games, held_out, config.evaluate, config, config.seed)
        if checkpoint:
            self._learner.load_state_dict(load_state(checkpoint.path))
        self.resolved = config.model_dump() if checkpoint else self._resolve(games, held_out)

    def run(self, run: Run, progress: Progress) -> None:
        """Train up to `updates`. Update 0 only evaluates and saves the starting policy."""
        resume = f"resume with: sparring train --resume {shlex.quote(str(run.path))}"
        try:
            with stop_requests() as stops, _old_objects_frozen():
                for update in range(self._first, self._config.updates + 1):
                    row, evaluation = self._step(run, update)
                    run.log(row)
                    stopping = bool(stops) and update < self._config.updates
                    self._save_if_due(run, update, evaluation, stopping=stopping)
                    progress(row, self._config.updates)
                    if stopping:
                        raise Interrupted(f"Saved update {update}; {resume}", stops[0])
        except Interrupted:
            raise
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. The last checkpoint stands; {resume}", signal.SIGINT) from None
        except SparringError as error:
            raise SparringError(f"{error} What was saved stands; {resume}") from error

    def _step(self, run: Run, update: int) -> tuple[dict[str, Any], Evaluation]:
        config, row = self._config, dict[str, Any](update=update)
        if update:
            with self.policy.learning():
                steps, played = self._source.next(update)
                steps, learnt = self._learner.update(steps)
            row |= played | learnt
            if update == config.updates or (config.steps_every and update % config.steps_every == 0):
                run.write_steps(update, steps)
            if update == 1 and learnt.get("groups_without_signal") == config.episodes // config.group_size:
                logging.getLogger("sparring").warning(
                    "Every advantage in the first batch is 0, so nothing was learnt from it. Either all returns "
                    "were equal, or the estimator compares within groups and needs group_size of 2 or more."
                )
        every = config.evaluate.every
        evaluation = self._evaluator() if every and (update % every == 0 or update == config.updates) else Evaluation()
        return row | evaluation.metrics, evaluation

    def _save_if_due(self, run: Run, update: int, evaluation: Evaluation, *, stopping: bool) -> None:
        """Every evaluated update is saved, since it may be the best; pruning drops it once it is not."""
        keep = update % self._config.checkpoint_every == 0
        if not (keep or stopping or evaluation.metrics or update == self._config.updates):
            return
        with run.new_checkpoint(update) as checkpoint:
            policy = self.policy.save(checkpoint.path)
            save_state(self._learner.state_dict(), checkpoint.path)
            if evaluation.strategies:
                write_json(checkpoint.strategies, {"version": TABLE_VERSION, "games": evaluation.strategies})
            score = evaluation.metrics.get("score")
            checkpoint.write_manifest(update=update, score=score, keep=keep, policy=policy, config=self.resolved)
        run.prune()

    def _resolve(self, games: list[Game], held_out: list[Game]) -> dict[str, Any]:
        config = self._config
        names, others = _describe(games, config.game), _describe(held_out, config.evaluate.held_out)
        return config.model_dump(exclude={"game", "policy", "learner", "evaluate"}) | {
            "game": names[0] if len(names) == 1 else names,
            "policy": catalogue.describe("policy", self.policy, expand(config.policy)),
            "learner": catalogue.describe("learner", self._learner, config.learner),
            "evaluate": config.evaluate.model_dump(exclude={"held_out"}) | {"held_out": others},
        }


@contextmanager
def _old_objects_frozen() -> Iterator[None]:
    """Episodes make many small objects, and each collection that they set off would walk all of torch's."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _describe(games: list[Game], specs: list[Any]) -> list[Any]:
    tables = [catalogue.describe("game", game, spec) for game, spec in zip(games, specs, strict=True)]
    return [table["kind"] if len(table) == 1 else table for table in tables]
