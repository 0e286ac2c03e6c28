"""The source of training data where one network plays all seats of games that have lanes."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import name_of
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources.dataset import Data
from sparring.learn.sources.metrics import stretch_metrics
from sparring.play.config import EpisodeSpec, episode_specs
from sparring.play.vector import Collector, Rollout, can_vectorise, play_vectorised
from sparring.tables import Steps


def trains_in_lanes(games: Sequence[Game], roles: Roles, config: Config) -> bool:
    plain = roles.plays and not (
        config.pool or config.rewards or config.warm_start or config.resample or config.horizon
    )
    plain = plain and all(role.learner.estimator is None for role in roles.trained)
    suits = plain and all(can_vectorise(game, roles.seats(game)) for game in games)
    if config.segment and not (suits and len(games) == 1 == config.group_size):
        raise SparringError(
            "`segment` needs one network in all seats of one game that runs as arrays, a learner for networks, and "
            "none of pool, rewards, warm_start, resample, horizon and group_size. Set segment=0 for whole episodes."
        )
    if config.resets and not (suits and len(games) == 1):
        raise SparringError(
            "data.resets needs one network in all seats of one game that runs as arrays, a learner for networks that "
            "plays, and none of pool, rewards, warm_start, resample and horizon. Set data.resets=0."
        )
    return suits


class InLanes:
    """Whole episodes, or with `segment` so many steps of each episode in progress."""

    def __init__(self, games: Sequence[Game], lineup: Roles, config: Config, data: Data | None) -> None:
        self._seated, self._config = [(game, lineup.seats(game)) for game in games], config
        if data and config.resets:
            from sparring.learn.sources.resets import WithResets  # needs torch

            self._seated = [(cast(Game, WithResets(games[0], data.training, config.resets)), self._seated[0][1])]
        self._learner, self._seed, self._begun = lineup.trained[0].learner, derive(config.seed, "train"), 0
        limits = config.max_turns, config.timeout
        self._driver = Collector(*self._seated[0], config.episodes, *limits) if config.segment else None

    def next(self, update: int, last: Mapping[str, float] | None = None) -> tuple[Steps, dict[str, float]]:
        with self._learner.sampling():
            stretches = {0: self._segment(self._driver)} if self._driver else self._whole(update)
        steps, games = Steps.joined([stretch.steps for stretch in stretches.values()]), [g for g, _ in self._seated]
        metrics = stretch_metrics(steps, [(games[i], stretch.returns) for i, stretch in stretches.items()], games)
        return steps.with_columns({"update": np.full(len(steps), update)}), metrics

    def state_dict(self) -> dict[str, Any]:
        return {"begun": self._begun, **self._driver.state_dict()} if self._driver and self._begun else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._driver and state:
            self._begun, specs = state["begun"], [self._spec(number) for number in state["episodes"]]
            self._driver.begin(np.arange(len(specs)), specs)
            if not self._driver.replay(state):
                logging.getLogger("sparring").warning(
                    "%s did not repeat its episodes in progress, so this run differs from an unbroken one.",
                    name_of(self._seated[0][0]),
                )

    def _whole(self, update: int) -> dict[int, Rollout]:
        config, first = self._config, (update - 1) * self._config.episodes
        tasks = config.evaluate.training_tasks
        specs = episode_specs(self._seated, config.episodes, config.group_size, self._seed, first, tasks=tasks)
        by_game = {index: [p for p in specs if p.game is game] for index, (game, _) in enumerate(self._seated)}
        return {index: play_vectorised(own, config.max_turns, config.timeout) for index, own in by_game.items() if own}

    def _segment(self, driver: Collector) -> Rollout:
        later = self._later()
        if not self._begun:
            driver.begin(np.arange(self._config.episodes), [next(later) for _ in range(self._config.episodes)])
        return driver.drive(self._config.segment, later)

    def _later(self) -> Iterator[EpisodeSpec]:
        while True:
            self._begun += 1
            yield self._spec(self._begun - 1)

    def _spec(self, number: int) -> EpisodeSpec:
        return episode_specs(self._seated, 1, 1, self._seed, number, tasks=self._config.evaluate.training_tasks)[0]
