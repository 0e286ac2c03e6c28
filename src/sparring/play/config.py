"""Rollout configuration and episode specs: which episodes to play, with which seeds, and under what rules."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import GameInfo
from sparring.policies import Decision, Policy
from sparring.policies.base import PolicyInfo
from sparring.policies.loading import NamedPolicy

PolicyMapping = Mapping[str, NamedPolicy]


class RolloutConfig(BaseModel):
    """The settings of a rollout that hold in every game.

    Attributes:
        retries: How often an agent may try again after an invalid action. Each try is a row.
        invalid: What follows when no try is left: `forfeit` at the game's worst payoff, or a `random` action.
        max_turns: An episode is truncated after this many decisions. Those of non-player agents do not count.
        timeout: A step of the game is given up after so many seconds. 0 waits for ever.
        at_once: The most episodes in progress. A group is never split.
    """

    model_config = registry.STRICT
    retries: NonNegativeInt = 0
    invalid: Literal["forfeit", "random"] = "forfeit"
    max_turns: PositiveInt = 10_000
    timeout: NonNegativeFloat = 300.0
    at_once: PositiveInt = 4096

    @classmethod
    def of(cls, **settings: Any) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise SparringError(registry.explain(error)) from error

    def alone(self) -> "RolloutConfig":
        """A copy without what a subclass adds, such as the rest of a run's settings."""
        return RolloutConfig.model_construct(**{name: getattr(self, name) for name in RolloutConfig.model_fields})


@cache
def turn_limit_reached(game: str, max_turns: int) -> str:
    """The reason for a truncation at `max_turns`. It is also logged once, unless the limit was lowered on purpose."""
    reason = f"An episode of {game} was truncated at the limit of {max_turns:,} turns."
    if max_turns >= RolloutConfig().max_turns:
        logging.getLogger("sparring").warning("%s Raise it with --max-turns, or in a recipe with max_turns.", reason)
    return reason


class EpisodeSpec(NamedTuple):
    """An episode to play. The episodes of a group share `group_seed`, and with it the task.

    `policies` has the label and the policy of each agent.

    A branch first replays its `opening` of agents, observations and decisions. Then `prefix` names an agent, and the
    tokens that its next reply starts with. An agent in `rewards` gets on its rows a weighted sum of agents' rewards and
    the game's metrics, in place of its own reward. With `features`, rows also hold what another policy learns from.

    For a search: a `traced` episode keeps its requests. It stops at `pause`, when that agent is to act and there are
    at least so many rows. Its agents start with these `memories`.
    """

    game: Game
    policies: PolicyMapping
    group: int
    episode: int
    group_seed: int
    opening: Sequence[tuple[str, str, Decision]] = ()
    prefix: tuple[str, Sequence[int]] | None = None
    rewards: Mapping[str, Mapping[str, float]] = {}
    features: bool = False
    traced: bool = False
    pause: tuple[str, int] | None = None
    memories: Mapping[str, Any] = {}

    def policy_of(self, agent: str) -> Policy:
        _, policy = self.policies[agent]
        return policy

    def label_of(self, agent: str) -> str:
        label, _ = self.policies[agent]
        return label


def policies_of(specs: Iterable[EpisodeSpec]) -> list[Policy]:
    """Each distinct policy that plays in these episodes."""
    mappings = {id(spec.policies): spec.policies for spec in specs}.values()
    return list({id(policy): policy for mapping in mappings for _, policy in mapping.values()}.values())


def check_groups(episodes: int, group_size: int) -> None:
    if episodes < 1 or group_size < 1 or episodes % group_size:
        raise SparringError(f"episodes ({episodes}) must be a positive multiple of group_size ({group_size}).")


def episode_specs(
    games: Sequence[tuple[Game, PolicyMapping]],
    episodes: int,
    group_size: int,
    seed: int,
    first: int = 0,
    *,
    tasks: Callable[[Game], Sequence[int] | None] = lambda game: None,
) -> list[EpisodeSpec]:
    """Specs for episodes numbered from `first`, in groups that take the games in turn.

    A game with a fixed list of tasks poses each once, in a shuffled order, before any comes again. `tasks` may give
    the numbers of the only ones to pose.
    """
    check_groups(episodes, group_size)
    specs, chosen = [], [tasks(game) for game, _ in games]
    for group, numbers in groupby(range(first, first + episodes), lambda episode: episode // group_size):
        lap, index = divmod(group, len(games))
        game, policies = games[index]
        group_seed = seed_of_group(game, seed, group, lap, chosen[index])
        specs += [EpisodeSpec(game, policies, group, episode, group_seed) for episode in numbers]
    return specs


def seed_of_group(game: Game, seed: int, group: int, lap: int, tasks: Sequence[int] | None = None) -> int:
    """The seed of a group that is this game's `lap`-th. Modulo the game's `task_count`, it is the task's number."""
    drawn, size = derive(seed, group), GameInfo(game).task_count
    if not size:
        return drawn
    tasks = tasks or range(size)
    epoch, index = divmod(lap, len(tasks))
    order = _shuffled(len(tasks), derive(seed, "tasks", epoch))
    return drawn // 2 // size * size + tasks[order[index]]


def each_seating(own: PolicyMapping, others: PolicyMapping, sides: Iterable[Iterable[str]]) -> list[PolicyMapping]:
    """A policy mapping for each side: that side's agents as in `own`, and all the rest as in `others`."""
    return [{**others, **{agent: own[agent] for agent in side}} for side in sides]


def repeat_for_seatings(specs: Sequence[EpisodeSpec], seatings: Iterable[PolicyMapping]) -> list[EpisodeSpec]:
    """The same episodes on the same seeds once for each seating, numbered on from the last.

    Each seating gets groups of its own, or a game that scores a group would set the seatings against each other.
    """
    groups = specs[-1].group - specs[0].group + 1
    return [
        spec._replace(policies=policies, group=spec.group + lap * groups, episode=spec.episode + lap * len(specs))
        for lap, policies in enumerate(seatings)
        for spec in specs
    ]


def batches(specs: Sequence[EpisodeSpec], at_once: int) -> Iterator[list[EpisodeSpec]]:
    """Whole groups, of up to `at_once` episodes where they are no larger. A person plays one group at a time."""
    if any(PolicyInfo(policy).ended for policy in policies_of(specs)):
        at_once = 1
    for game in {id(spec.game): spec.game for spec in specs}.values():
        at_once = min(at_once, GameInfo(game).max_in_progress or at_once)
    batch: list[EpisodeSpec] = []
    for _, members in groupby(specs, lambda spec: spec.group):
        group = list(members)
        if batch and len(batch) + len(group) > at_once:
            yield batch
            batch = []
        batch += group
    if batch:
        yield batch


@lru_cache(8)
def _shuffled(size: int, seed: int) -> list[int]:
    return sorted(range(size), key=lambda task: derive(seed, task))
