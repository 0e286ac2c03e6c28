"""Where an update's batch comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sparring.core.errors import SparringError
from sparring.games import Game
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources.dataset import Data
from sparring.learn.sources.rollouts import SelfPlay
from sparring.learn.sources.vector import InLanes, trains_in_lanes
from sparring.play.tabulation import NO_STEPS
from sparring.tables import Steps

Batch = tuple[Steps, dict[str, float]]  # with its metrics


class Source(Protocol):
    def next(self, update: int, last: Mapping[str, float]) -> Batch:
        """`last` is what the update before logged."""

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress, as JSON data."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class _Afresh:
    """A source that leaves no episode in progress."""

    draw: Callable[[int, Mapping[str, float]], Batch]

    def next(self, update: int, last: Mapping[str, float]) -> Batch:
        return self.draw(update, last)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def choose_source(
    config: Config, games: Sequence[Game], roles: Roles, data: Data | None, self_play: SelfPlay
) -> Source:
    if roles.plays and not games:
        raise SparringError("This learner has to play, so the recipe needs a `game` beside its `data`.")
    if trains_in_lanes(games, roles, config):
        return InLanes(games, roles, config, data)
    return _Afresh(self_play.next if roles.plays else lambda update, last: (Steps(NO_STEPS), {}))
