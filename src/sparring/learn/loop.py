"""The one training loop: play, learn, evaluate, save."""

import gc
import logging
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from sparring import catalogue
from sparring.arena.evaluation import Evaluation, Evaluator
from sparring.errors import Interrupted, SparringError
from sparring.files import write_json
from sparring.games import Game, load_game
from sparring.games.logged import LoggedGame
from sparring.learn.config import Config
from sparring.learn.data import Data
from sparring.learn.in_lanes import InLanes, trains_in_lanes
from sparring.learn.lineup import Lineup
from sparring.learn.recovered import write_recovered
from sparring.learn.self_play import SelfPlay
from sparring.learn.stopping import stop_requests
from sparring.play.tabulation import NO_STEPS
from sparring.policies.budget import spending_limit
from sparring.policies.loading import describe_policy
from sparring.policies.table import VERSION as TABLE_VERSION
from sparring.runs import Checkpoint, Run
from sparring.tables import Steps
from sparring.tables.steps import BadRow
from sparring.tables.storage import naming

Progress = Callable[[dict[str, Any], int], None]


class Loop:
    """Builds every part of a run without touching the disk, so bad settings cost nothing.

    Attributes:
        resolved: The configuration with every default written out.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint | None = None) -> None:
        self._config, self._first = config, checkpoint.update + 1 if checkpoint else 0
        games, held_out = ([load_game(spec) for spec in x] for x in (config.game or [], config.evaluate.held_out))
        copy = Run(checkpoint.path.parent.parent).data if checkpoint else None
        self.data = Data(config, games, copy) if config.data else None
        self.games = games or [LoggedGame(cast(Data, self.data).steps)]
        with naming(config.data and config.data.path, only=BadRow):
            self._lineup = Lineup(config, self.games, checkpoint, self.data)
        if self._lineup.plays and not games:
            raise SparringError("This learner has to play, so the recipe needs a `game` beside its `data`.")
        self.policy, self._self_play = self._lineup.policy, SelfPlay(self.games, self._lineup, config)
        in_lanes = trains_in_lanes(games, self._lineup, config)
        self._lanes = InLanes(games, self._lineup, config, self.data) if in_lanes else None
        if checkpoint and self._lanes:
            self._lanes.load_state_dict(checkpoint.read_lanes())
        seated, unseen = ([(game, self._lineup.seats(game)) for game in some] for some in (games, held_out))
        judged = [trainee.name for trainee in self._lineup.trained]
        self._evaluator = (
            Evaluator(seated, unseen, judged, config.evaluate, config, config.seed) if games else Evaluation
        )
        self._pool = self._self_play.opponents.pool if self._self_play.opponents else None
        if checkpoint and self._pool:
            self._pool.load_state_dict(checkpoint.read_pool())
        self.resolved = config.model_dump(exclude_none=True) if checkpoint else self._resolve(games, held_out)

    def run(self, run: Run, progress: Progress) -> None:
        """Train up to `updates`. Update 0 only evaluates and saves the starting policy."""
        resume = f"resume with: sparring train --resume {shlex.quote(str(run.path))}"
        if self._self_play.opponents:
            self._self_play.opponents.run = run
        # The log is never behind a checkpoint, so a curriculum needs no state of its own.
        row = [{}, *run.metrics()][-1]
        try:
            with stop_requests() as stops, _old_objects_frozen(), spending_limit(self._config.max_cost):
                for update in range(self._first, self._config.updates + 1):
                    if "score" in row and self._config.patience and run.out_of_patience(self._config.patience):
                        logging.getLogger("sparring").warning(
                            "Stopped early, as the held-out likelihood no longer rises. The best is %s@best.", run.path
                        )
                        return
                    row, evaluation = self._step(run, update, row)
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

    def write_reward(self, run: Run) -> None:
        """If a learner recovers one. With `patience` it is the best checkpoint's."""
        if self.data and any(hasattr(trainee.learner, "recovered") for trainee in self._lineup.trained):
            checkpoint = run.checkpoint("best" if self._config.patience else "last")
            lineup = Lineup(self._config, self.games, checkpoint, self.data) if self._config.patience else self._lineup
            learners = [trainee.learner for trainee in lineup.trained]
            write_recovered(run, learners, self.games, checkpoint.update, rewarded=self.data.rewarded)

    def _step(self, run: Run, update: int, last: dict[str, Any]) -> tuple[dict[str, Any], Evaluation]:
        config, row = self._config, dict[str, Any](update=update)
        if update:
            with self._lineup.learning():
                source = self._lanes or self._self_play
                steps, played = source.next(update, last) if self._lineup.plays else (Steps(NO_STEPS), {})
                steps, learnt = self._lineup.update(steps, imitate=update <= config.warm_updates)
            row |= played | learnt
            if len(steps) and (update == config.updates or (config.steps_every and update % config.steps_every == 0)):
                run.write_steps(update, steps)
            if (
                update == config.warm_updates + 1
                and learnt.get("groups_without_signal") == config.episodes // config.group_size
            ):
                logging.getLogger("sparring").warning(
                    "Every advantage in the first batch is 0, so nothing was learnt from it. Either all returns "
                    "were equal, or the estimator compares within groups and needs group_size of 2 or more."
                )
        due = (every := config.evaluate.every) and (
            update % every == 0 or update in (config.warm_updates, config.updates)
        )
        evaluation = self._evaluate() if due else Evaluation()
        return row | evaluation.metrics, evaluation

    def _evaluate(self) -> Evaluation:
        evaluation, held_out = self._evaluator(), self._lineup.held_out_metrics()
        evaluation.metrics |= held_out
        if held_out and (self._config.patience or "score" not in evaluation.metrics):
            evaluation.metrics["score"] = held_out["held_out_logprob"]
        return evaluation

    def _save_if_due(self, run: Run, update: int, evaluation: Evaluation, *, stopping: bool) -> None:
        """Every evaluated update is saved, since it may be the best; pruning drops it once it is not."""
        keep = update % self._config.checkpoint_every == 0 or update == self._config.warm_updates
        if self._pool and self._pool.admits(update):
            self._pool.admit(update)
            keep = True
        if not (keep or stopping or evaluation.metrics or update == self._config.updates):
            return
        with run.new_checkpoint(update) as checkpoint:
            about = {"update": update, "score": evaluation.metrics.get("score"), "keep": keep}
            policy = self._lineup.save(checkpoint, **about)
            if self._pool:
                checkpoint.write_pool(self._pool.state_dict())
            if self._lanes:
                checkpoint.write_lanes(self._lanes.state_dict())
            if evaluation.strategies:
                write_json(checkpoint.strategies, {"version": TABLE_VERSION, "games": evaluation.strategies})
            checkpoint.write_manifest(**about, policy=policy, config=self.resolved)
        run.prune()

    def _resolve(self, games: list[Game], held_out: list[Game]) -> dict[str, Any]:
        config = self._config
        names, others = _describe(games, config.game or []), _describe(held_out, config.evaluate.held_out)
        ours = {"game", "data", "policy", "learner", "roles", "pool", "warm_start", "evaluate"}
        resolved = config.model_dump(exclude=ours, exclude_none=True) | self._lineup.resolved()
        if self._self_play.opponents:
            resolved["pool"] = self._self_play.opponents.resolved
        if config.warm_start and self._self_play.teacher:
            teacher = describe_policy(self._self_play.teacher, config.warm_start.teacher)
            resolved["warm_start"] = config.warm_start.model_dump(exclude={"teacher"}, exclude_none=True) | {
                "teacher": teacher
            }
        evaluate = config.evaluate.model_dump(exclude={"held_out"}) | {"held_out": others}
        resolved |= {"data": self.data.resolved()} if self.data else {}
        resolved |= {"game": names[0] if len(names) == 1 else names} if names else {}
        return resolved | {"evaluate": evaluate}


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


def _describe(games: list[Game], specs: list[Any]) -> list[Any]:
    tables = [catalogue.describe("game", game, spec) for game, spec in zip(games, specs, strict=True)]
    return [table["kind"] if len(table) == 1 else table for table in tables]
