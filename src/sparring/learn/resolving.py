"""A run's configuration with every default written out, as its parts have understood it."""

from collections.abc import Sequence
from typing import Any

from sparring.core import registry
from sparring.games import Game
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources.dataset import Data
from sparring.learn.sources.rollouts import SelfPlay
from sparring.policies.loading import describe_policy

_BY_THE_PARTS = {"game", "data", "policy", "learner", "roles", "pool", "warm_start", "evaluate"}


def resolve(
    config: Config,
    games: Sequence[Game],
    held_out: Sequence[Game],
    roles: Roles,
    data: Data | None,
    self_play: SelfPlay,
) -> dict[str, Any]:
    resolved = config.model_dump(exclude=_BY_THE_PARTS, exclude_none=True) | roles.resolved()
    if self_play.opponents:
        resolved["pool"] = self_play.opponents.resolved
    if config.warm_start and self_play.teacher:
        resolved["warm_start"] = config.warm_start.model_dump(exclude={"teacher"}, exclude_none=True)
        resolved["warm_start"]["teacher"] = describe_policy(self_play.teacher, config.warm_start.teacher)
    if data:
        resolved["data"] = data.resolved()
    if names := _describe(games, config.game or []):
        resolved["game"] = names[0] if len(names) == 1 else names
    resolved["evaluate"] = config.evaluate.model_dump(exclude={"held_out"})
    resolved["evaluate"]["held_out"] = _describe(held_out, config.evaluate.held_out)
    return resolved


def _describe(games: Sequence[Game], specs: Sequence[Any]) -> list[Any]:
    tables = [registry.describe("game", game, spec) for game, spec in zip(games, specs, strict=True)]
    return [table["kind"] if len(table) == 1 else table for table in tables]
