"""The examiner of pi-play (arXiv:2604.14054), which learns to pose the tasks that the student only sometimes solves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import pick
from sparring.core.specs import written
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, players_of
from sparring.learn.config import Config, ExaminerSettings
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper


def examiner_reward(solved: int, tries: int) -> float:
    """Most for a task that one try solved, and nothing if none or all did."""
    return (tries - solved) / (tries - 1) if solved else 0.0


class Examiner(RolloutWrapper):
    """Picks one of the game's settings for each group, by a softmax over the mean reward that each value has earned it.

    That is its best policy under an entropy bonus. Unlike logits that a gradient has driven apart, it turns to other
    values as soon as the student masters one.
    """

    def __init__(self, source: RolloutSource, settings: ExaminerSettings, config: Config) -> None:
        super().__init__(source)
        game, *others = source.games
        if others or len(players_of(game)) > 1 or GameInfo(game).adapted:
            raise SparringError("An `examiner` needs one game, with one player and no curriculum of its own.")
        if config.group_size < 2:
            raise SparringError("An `examiner` is paid by how many of a group succeed. Set group_size to 2 or more.")
        [spec] = config.game or []
        self._settings, self._seed = settings, config.seed
        self._variants = [load_game(registry.changed("game", spec, {settings.setting: x})) for x in settings.values]
        self._names = [f"examiner/{settings.setting}={written(value)}" for value in settings.values]
        self._means = np.ones(len(self._names))  # the most that it can earn, so each gets a try

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plans, shares = [self.source.plan(update, [variant]) for variant in self._variants], self._shares()
        picks = {spec.group: pick(shares, self._seed, "examiner", spec.group) for spec in plans[0].specs}
        specs = [plans[picks[spec.group]].specs[index] for index, spec in enumerate(plans[0].specs)]
        return replace(plans[0], specs=specs)

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        batch = self.source.observe(batch)
        for _, group in groupby((x for x in batch.first_tries if not x.failed), lambda episode: episode.spec.group):
            tries = list(group)
            if len(tries) > 1:
                game = tries[0].spec.game
                solved = sum(x.returns[players_of(game)[0]] >= self._settings.min_return for x in tries)
                value = [variant is game for variant in self._variants].index(True)
                self._means[value] += self._settings.rate * (examiner_reward(solved, len(tries)) - self._means[value])
        metrics = dict(batch.metrics)
        for name, mean, share in zip(self._names, self._means.tolist(), self._shares(), strict=True):
            metrics |= {f"{name}/reward": mean, f"{name}/share": share}
        return replace(batch, metrics=metrics)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"examiner": self._means.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._means = np.array(state["examiner"])

    def _shares(self) -> list[float]:
        odds = np.exp((self._means - self._means.max()) / self._settings.temperature)
        return (odds / odds.sum()).tolist()
