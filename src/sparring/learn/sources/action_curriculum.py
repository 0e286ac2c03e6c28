"""The source of a run whose moves are unlocked in stages."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from sparring.games import Game
from sparring.games.wrappers.allowed import Allowed
from sparring.learn.config import Config
from sparring.learn.sources.base import SourceWrapper
from sparring.learn.sources.rollouts import metric_prefix
from sparring.tables import Steps


class ActionCurriculum(SourceWrapper):
    """Has a source play its `games` with the current stage's moves. `agents` are the trained ones of each."""

    source: Any

    def __init__(self, source: Any, agents: Sequence[tuple[str, ...]], config: Config) -> None:
        super().__init__(source)
        self._stages, self._config = config.action_curriculum, config
        each: list[tuple[Game, tuple[str, ...]]] = [*zip(source.games, agents, strict=True)]
        self._games = [
            [Allowed(game, (*x.moves,), own) if x.moves else game for game, own in each] for x in self._stages
        ]
        self._returns = [f"{metric_prefix(game, source.games)}return/{agent}" for game, own in each for agent in own]
        self._index, self._first = 0, 1  # the stage, and its first update, counted from the end of a warm start

    def stage(self) -> range:
        updates, config = self._stages[self._index].updates, self._config
        return range(self._first, self._first + updates if updates else config.updates - config.warm_updates + 1)

    def next(self, update: int) -> Steps:
        self.source.games = self._games[self._index]
        steps = self.source.next(update)
        self.metrics = {"stage": self._index + 1, **self.source.metrics}
        stage, done = self._stages[self._index], update - self._config.warm_updates
        returns = [self.metrics[name] for name in self._returns if name in self.metrics]
        mastered = stage.min_return is not None and returns and fmean(returns) >= stage.min_return
        if mastered or done - self._first + 1 == stage.updates:
            self._index, self._first = self._index + 1, done + 1
        return steps

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stage": [self._index, self._first]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._index, self._first = state["stage"]
