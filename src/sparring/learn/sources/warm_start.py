"""A warm start: SFT on a teacher's rollouts before RL begins, and which demonstrations are worth imitating."""

import logging
from collections.abc import Sequence

import numpy as np

from sparring.core.errors import SparringError
from sparring.games import Game
from sparring.games.base import players_of, scoring_of
from sparring.learn.config import Config, WarmStartSettings
from sparring.learn.sources.base import Source, SourceWrapper, TrainedPolicy
from sparring.learn.sources.rollouts import RolloutBatch, Rollouts
from sparring.play.config import PolicyMapping
from sparring.play.tabulation import Played
from sparring.policies import load_policy
from sparring.policies.loading import describe_policy
from sparring.policies.wrappers import Taught
from sparring.tables import Steps
from sparring.tables.table import Floats, sum_by


class WarmStart(SourceWrapper):
    """Takes the batches of the first `updates` from another source."""

    def __init__(self, source: Source, demonstrations: Source, updates: int) -> None:
        super().__init__(source)
        self._demonstrations, self._updates = demonstrations, updates

    def next(self, update: int) -> Steps:
        source = self._demonstrations if update <= self._updates else self.source
        steps = source.next(update)
        self.metrics = source.metrics
        return steps


class TeacherRollouts(Rollouts):
    """Rollouts in which a teacher acts for the trained policies. The rows record its actions as theirs.

    Attributes:
        resolved: Its settings, with the teacher written out.
    """

    seed_path = "warm"

    def __init__(
        self,
        games: Sequence[Game],
        policies: Sequence[PolicyMapping],
        trained: Sequence[TrainedPolicy],
        config: Config,
        settings: WarmStartSettings,
    ) -> None:
        teachers = [load_policy(settings.teacher, game) for game in games]
        self.resolved = settings.model_dump(exclude={"teacher"}, exclude_none=True)
        self.resolved["teacher"] = describe_policy(teachers[0], settings.teacher)
        self._min_return = settings.min_return
        with_teacher = []
        for teacher, mapping in zip(teachers, policies, strict=True):
            taught = {student.name: Taught(teacher, student.policy, settings.epsilon) for student in trained}
            with_teacher.append({agent: (name, taught.get(name, own)) for agent, (name, own) in mapping.items()})
        ungrouped = config.model_copy(update={"group_size": 1})  # in a group, a teacher would only repeat itself
        super().__init__(games, with_teacher, trained, ungrouped)

    def to_steps(self, batch: RolloutBatch) -> Steps:
        """Without the teacher's rows where it fell short of `min_return`."""
        steps = batch.steps
        taught = np.isin(steps["policy"], self._names) & ~steps.in_failed_episode()
        if not taught.any():
            return steps
        own = steps.take(taught)
        returns = returns_of(own)
        if batch.plan.update == 1:
            self._report(returns)
        if self._min_return is None:
            return steps
        kept = ~taught
        kept[taught] = (returns >= self._min_return)[own.trajectories()]
        return steps.take(kept)

    def _metrics(self, played: Played) -> dict[str, float]:
        return self._counts(played) | self._game_metrics(played.results, "teacher_")

    def _report(self, returns: Floats) -> None:
        """The first batch speaks for all."""
        if self._min_return is None:
            report_failures(returns, self.games, "warm_start.min_return")
        elif returns.max() >= self._min_return:
            report_left_out(returns, self._min_return)
        else:
            raise SparringError(
                f"None of the teacher's first {len(returns):,} episodes reaches "
                f"warm_start.min_return={self._min_return:g}. The best has {returns.max():g}."
            )


def returns_of(steps: Steps) -> Floats:
    """The return of each trajectory."""
    return sum_by(steps.trajectories(), steps["reward"]).round(9)  # ten rewards of 0.1 reach 1


def report_left_out(returns: Floats, min_return: float) -> None:
    if failed := int((returns < min_return).sum()):
        logging.getLogger(__name__).warning(
            f"{failed:,} of {len(returns):,} demonstrations have a return below {min_return:g}, and are left out."
        )


def report_failures(returns: Floats, games: Sequence[Game], setting: str) -> None:
    """Warn of failed demonstrations. Between rivals only a lost game counts, as the best play often ends behind."""
    if any(len(players_of(game)) > 1 and scoring_of(game) != "team" for game in games):
        decisive = all(scoring_of(game) == "win-loss" for game in games)
        failed, fault = decisive & (returns < 0), "lost their game"
    elif returns.max() < 0:  # all are costs, so nothing says which failed
        failed, fault = returns < returns.max(), f"fall short of the best, with returns down to {returns.min():g}"
    else:
        failed, fault = returns <= 0, "failed, with a return of 0 or less"
    if failed.any():
        fix = "" if failed.all() else f" To leave them out, set {setting}={returns[~failed].min()}."
        logging.getLogger(__name__).warning(
            f"{failed.sum():,} of {len(returns):,} demonstrations {fault}, and are imitated.{fix}"
        )
