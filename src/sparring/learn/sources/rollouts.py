"""The source of training data: the run's roles against each other, or against a pool."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import islice

import numpy as np

from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources import warm_start as teacher_returns
from sparring.learn.sources.metrics import batch_metrics, game_metrics
from sparring.learn.sources.pool import Opponents
from sparring.play.config import EpisodeSpec, PolicyMapping, RolloutConfig, deal, episode_specs
from sparring.play.episode import Episode
from sparring.play.providers import Supplier
from sparring.play.runner import play_out, report_failures
from sparring.play.tabulation import Played, merged, rows_of, tabulate
from sparring.policies import load_policy
from sparring.policies.base import ArrayPolicy
from sparring.policies.wrappers import Taught
from sparring.tables import Steps


class SelfPlay:
    """An update's episodes depend only on the seed, the update's number, the weights, the pool and the last metrics.

    Attributes:
        teacher: Of a warm start, as it plays the first game.
    """

    def __init__(self, games: Sequence[Game], lineup: Roles, config: Config) -> None:
        self._games, self._roles, self._config = games, lineup, config
        self.opponents = config.pool and Opponents(config.pool, lineup, games)
        self._teachers = [load_policy(config.warm_start.teacher, game) for game in games] if config.warm_start else []
        self.teacher = next(iter(self._teachers), None)

    def next(self, update: int, last: Mapping[str, float] | None = None) -> tuple[Steps, dict[str, float]]:
        """The metrics are those of the first deal of each group, which no filter has touched.

        `last` is what the update before logged. A game with a curriculum adapts to it.
        """
        config, warm = self._config, update <= self._config.warm_updates
        rollout_config, metrics = config, dict[str, float]()
        if config.horizon and not warm:
            metrics["max_turns"] = limit = min(config.horizon(update - config.warm_updates - 1), config.max_turns)
            rollout_config = config.model_copy(update={"max_turns": limit})
        with ExitStack() as stack:
            for role in self._roles.trained:
                stack.enter_context(role.learner.sampling())
            episodes = self._play(self._specs(update, last or {}, warm=warm), rollout_config)
            report_failures(episodes, len(episodes))
            played = tabulate(episodes)
            self._check(played, episodes, first=update == 1)
            metrics |= batch_metrics(played, self._games, self._roles, warm=warm)
            if self.opponents and not warm:
                metrics |= self.opponents.record(episodes)
            if config.resample and not warm:
                played = tabulate(episodes := self._resampled(episodes, rollout_config))
            steps = (
                self._worth_imitating(played.steps, first=update == 1)
                if warm
                else self._supplied(episodes, played.steps, rollout_config)
            )
        return steps.with_columns({"update": np.full(len(steps), update)}), metrics

    def _play(self, specs: Sequence[EpisodeSpec], rollout_config: RolloutConfig) -> list[Episode]:
        return play_out(
            specs, rollout_config, forkable=any(Supplier.forks(t.learner.estimator) for t in self._roles.trained)
        )

    def _specs(self, update: int, last: Mapping[str, float], *, warm: bool) -> list[EpisodeSpec]:
        config, first = self._config, (update - 1) * self._config.episodes
        seated = [(game, self._taught(i) if warm else self._roles.seats(game)) for i, game in enumerate(self._games)]
        seated = [(self._adapted(game, last), seats) for game, seats in seated]
        size = 1 if warm else config.group_size  # a teacher would only repeat itself
        seed = derive(config.seed, "warm" if warm else "train")
        specs = episode_specs(seated, config.episodes, size, seed, first, tasks=config.evaluate.training_tasks)
        features = any(isinstance(role.policy, ArrayPolicy) for role in self._roles.trained)
        if config.rewards or features:
            specs = [spec._replace(rewards=config.rewards, features=features) for spec in specs]
        return self.opponents.seat(specs) if self.opponents and not warm else specs

    def _adapted(self, game: Game, last: Mapping[str, float]) -> Game:
        return game.adapted(game_metrics(last, game, self._games)) if hasattr(game, "adapted") else game

    def _taught(self, index: int) -> PolicyMapping:
        epsilon = self._config.warm_start.epsilon if self._config.warm_start else 0.0
        taught = {t.name: (t.name, Taught(self._teachers[index], t.policy, epsilon)) for t in self._roles.trained}
        return {agent: taught.get(seat[0], seat) for agent, seat in self._roles.seats(self._games[index]).items()}

    def _worth_imitating(self, steps: Steps, *, first: bool) -> Steps:
        """Without the teacher's rows where it fell short of `min_return`. The first batch speaks for all."""
        assert self._config.warm_start
        taught = np.isin(steps["policy"], [t.name for t in self._roles.trained]) & ~steps.in_failed_episode()
        if not taught.any():
            return steps
        own, min_return = steps.take(taught), self._config.warm_start.min_return
        returns = teacher_returns.returns_of(own)
        if min_return is None:
            if first:
                teacher_returns.report_failures(returns, self._games, "warm_start.min_return")
            return steps
        if first and returns.max() < min_return:
            raise SparringError(
                f"None of the teacher's first {len(returns):,} episodes reaches warm_start.min_return={min_return:g}. "
                f"The best has {returns.max():g}."
            )
        if first:
            teacher_returns.report_left_out(returns, min_return)
        kept = ~taught
        kept[taught] = (returns >= min_return)[own.trajectories()]
        return steps.take(kept)

    def _check(self, played: Played, episodes: list[Episode], *, first: bool) -> None:
        if not len(played.steps):
            cause = next((episode.reason for episode in episodes if episode.reason), "They ended as they began.")
            raise SparringError(f"No episode had a single move to learn from. {cause}")
        known = {name for episode in episodes for name in [*episode.returns, *episode.metrics]} if first else set()
        for agent, weights in self._config.rewards.items() if first else ():
            for name in weights.keys() - known:
                raise unknown(f"agent or metric in rewards.{agent}:", name, known)

    def _resampled(self, episodes: list[Episode], rollout_config: RolloutConfig) -> list[Episode]:
        size = self._config.group_size
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        for _ in range(self._config.resample):
            constant = [group for group in groups if len({(*e.earned.values(),) for e in group if not e.failed}) <= 1]
            specs = [self._dealt_again(episode.spec) for group in constant for episode in group]
            again = iter(self._play(specs, rollout_config))
            for group in constant:
                group[:] = islice(again, size)
        return [episode for group in groups for episode in group]

    def _dealt_again(self, old: EpisodeSpec) -> EpisodeSpec:
        seed, tasks = derive(old.group_seed, "again"), self._config.evaluate.training_tasks(old.game)
        return old._replace(group_seed=deal(old.game, seed, old.group, 0, tasks) if tasks else seed)

    def _supplied(self, episodes: list[Episode], steps: Steps, rollout_config: RolloutConfig) -> Steps:
        parts, left = [], np.ones(len(steps), bool)
        for role in self._roles.trained:
            own, rows = rows_of(steps, role.name)
            if rows.any():
                learner, seat = role.learner, (role.name, role.policy)
                parts.append(Supplier(learner.estimator, seat, rollout_config, learner.reference)(episodes, own))
                left &= ~rows
        return merged([*parts, steps.take(left)] if left.any() or not parts else parts)
