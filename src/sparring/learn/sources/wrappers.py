"""Wrappers of a rollout source: a game's curriculum, a growing turn limit, and resampling of tied groups."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import GameInfo
from sparring.learn.config import Config, HorizonSettings
from sparring.learn.sources.base import Metrics
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper, metric_prefix
from sparring.play.config import EpisodeSpec, seed_of_group
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.play.tabulation import tabulate


class Curriculum(RolloutWrapper):
    """Lets each game that has the hook `adapted` set its difficulty from its own metrics in the previous batch.

    A resumed run has those `previous` metrics in its log, so there is no state to save.
    """

    def __init__(self, source: RolloutSource, previous: Metrics) -> None:
        super().__init__(source)
        self._previous = previous

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        return self.source.plan(update, [self._adapted(game) for game in games])

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        batch = self.source.observe(batch)
        self._previous = batch.metrics
        return batch

    def _adapted(self, game: Game) -> Game:
        adapted = GameInfo(game).adapted
        if not adapted:
            return game
        prefix = f"{metric_prefix(game, self.games)}game/"
        own = {key.removeprefix(prefix): value for key, value in self._previous.items() if key.startswith(prefix)}
        return adapted(own)


class GrowingHorizon(RolloutWrapper):
    """Truncates episodes at a turn limit that follows a schedule, from the update `first` on."""

    def __init__(self, source: RolloutSource, settings: HorizonSettings, first: int = 1) -> None:
        super().__init__(source)
        self._settings, self._first = settings, first

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        limit = min(self._settings.limit_at(update - self._first), plan.rollout_config.max_turns)
        return replace(plan, rollout_config=plan.rollout_config.model_copy(update={"max_turns": limit}))

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        batch = self.source.play(plan)
        return replace(batch, metrics={"max_turns": plan.rollout_config.max_turns, **batch.metrics})


class Resampling(RolloutWrapper):
    """Dynamic sampling, as in DAPO: a group whose returns are all equal is played again with a new seed.

    The metrics stay those of each group's first try, which no filter has touched.
    """

    def __init__(self, source: RolloutSource, config: Config) -> None:
        super().__init__(source)
        self._config = config

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        batch, size = self.source.play(plan), self._config.group_size
        groups = [batch.episodes[start : start + size] for start in range(0, len(batch.episodes), size)]
        for _ in range(self._config.resample):
            tied = [group for group in groups if _is_tied(group)]
            specs = [self._reseeded(episode.spec) for group in tied for episode in group]
            again = iter(play_out(specs, plan.rollout_config, forkable=plan.forkable))
            for group in tied:
                group[:] = islice(again, size)
        episodes = [episode for group in groups for episode in group]
        return replace(batch, episodes=episodes, steps=tabulate(episodes).steps)

    def _reseeded(self, spec: EpisodeSpec) -> EpisodeSpec:
        seed, tasks = derive(spec.group_seed, "again"), self._config.evaluate.training_tasks(spec.game)
        return spec._replace(group_seed=seed_of_group(spec.game, seed, spec.group, 0, tasks) if tasks else seed)


def _is_tied(group: Sequence[Episode]) -> bool:
    return len({tuple(episode.earned.values()) for episode in group if not episode.failed}) <= 1
