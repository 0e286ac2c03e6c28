"""Puts a recipe's `[replay]` and targeted acquisition round its source, and refuses what cannot work with them."""

import logging
from collections.abc import Iterator

from sparring.core.errors import SparringError
from sparring.games import Game
from sparring.games.base import GameInfo, name_of
from sparring.learn.config import Config
from sparring.learn.replay_settings import ReplaySettings
from sparring.learn.roles import Roles, TrainedRole
from sparring.learn.sources.acquisition import Acquisition
from sparring.learn.sources.base import Source
from sparring.learn.sources.providers import needs_forks
from sparring.learn.sources.reflection import Reflection
from sparring.learn.sources.replay import Replay
from sparring.learn.sources.retries import Retries
from sparring.learn.sources.rollouts import RolloutSource
from sparring.learn.sources.store import EpisodeStore
from sparring.learn.sources.task_order import FixedTasks, Pruning, task_count
from sparring.policies.base import HasPrompts


class Replaying:
    """The wrappers that share a run's store of past episodes. A recipe that asks for none gets its source back."""

    def __init__(self, config: Config, roles: Roles) -> None:
        self._config, self._roles, self._names = config, roles, [role.name for role in roles.trained]
        self._partners = [role for role in roles.trained if role.learner.models_every_player]
        for obstacle in self._obstacles():
            raise SparringError(obstacle)
        self._store = EpisodeStore((config.replay or ReplaySettings()).capacity, "replay")

    def round_rollouts(self, rollouts: RolloutSource) -> RolloutSource:
        """Those that change what is played."""
        for role in self._partners:
            rollouts = Acquisition(rollouts, role.for_source(), role.learner)
        config, settings, fixed = self._config, self._config.replay, None
        if not settings:
            return rollouts
        trained = [role.for_source() for role in self._roles.trained]
        if settings.tries:
            rollouts = Retries(rollouts, settings, trained)
        if settings.tasks:
            rollouts = fixed = FixedTasks(rollouts, settings.tasks, config.seed)
        if settings.reflect_below is not None:
            rollouts = Reflection(rollouts, self._store, settings, trained)
        return Pruning(rollouts, config, self._names, fixed) if settings.prune else rollouts

    def round_batches(self, source: Source) -> Source:
        """The one that adds stored episodes."""
        settings = self._config.replay
        if not settings or settings.mode == "off":
            return source
        self._warn_if_too_small(settings)
        return Replay(source, self._store, self._names, self._config)

    def _warn_if_too_small(self, settings: ReplaySettings) -> None:
        tasks = sum(task_count(game, self._config) for game in self._roles.games)
        wanted = tasks * settings.count * (2 if settings.mode == "tied" else 1)
        if settings.fills_groups and wanted > settings.capacity:
            logging.getLogger(__name__).warning(
                f"replay.capacity={settings.capacity} may drop a task's episodes before it is posed again. All "
                f"{tasks:,} tasks take up to {wanted:,}."
            )

    def _obstacles(self) -> Iterator[str]:
        config, settings = self._config, self._config.replay
        if self._partners:
            yield from _obstacles_to_acquisition(config, self._roles, len(self._partners))
        if settings:
            for role in self._roles.trained:
                yield from _obstacles_in_role(settings, role)
            yield from _obstacles_in_run(settings, config, self._roles)


def _obstacles_to_acquisition(config: Config, roles: Roles, partners: int) -> Iterator[str]:
    if partners > 1 or not roles.plays:
        yield (
            "targeted-acquisition is the learner of one role, the partner, beside another whose learner plays. "
            "`sparring recipe targeted-acquisition` shows how."
        )
    if config.warm_start or config.resample:
        yield "targeted-acquisition cannot go with warm_start or resample. To start from a clone, set policy=RUN."
    if config.data and config.data.held_out:
        yield "targeted-acquisition judges no held-out data. Set data.held_out=0, and evaluate against the oracle."


def _plays_again(settings: ReplaySettings) -> str | None:
    """The key under which a hard task is played once more within its batch."""
    if settings.tries:
        return "replay.tries"
    return None if settings.reflect_below is None else "replay.reflect_below"


def _obstacles_in_game(settings: ReplaySettings, config: Config, game: Game) -> Iterator[str]:
    by_task, plays_again, info = settings.fills_groups or settings.prune, _plays_again(settings), GameInfo(game)
    if by_task and not task_count(game, config):
        yield f"{name_of(game)} has no list of tasks, so none would come again. Set replay.tasks, as to 64."
    if by_task and info.adapted:
        yield f"{name_of(game)} has a curriculum, which changes what a task is. Only replay.mode=all suits it."
    if plays_again and info.outside_agent:
        yield f"An outside agent writes its own prompts and makes its own moves, so {plays_again} cannot reach it."
    if settings.tries and info.score_group:
        yield f"{name_of(game)} scores a group as a whole, and a try is played alone. Set replay.tries=0."


def _obstacles_in_run(settings: ReplaySettings, config: Config, roles: Roles) -> Iterator[str]:
    plays_again = _plays_again(settings)
    for game in roles.games:
        yield from _obstacles_in_game(settings, config, game)
    if settings.tasks and all(GameInfo(game).task_count for game in roles.games):
        yield "replay.tasks is for a game without a list of tasks, and here each has one. Set replay.tasks=0."
    if config.resample and (settings.tasks or settings.prune or settings.tries):
        yield "resample draws new tasks, so it cannot go with replay.tasks, replay.prune or replay.tries."
    if plays_again and config.max_staleness:
        yield f"What {plays_again} plays cannot overlap the update. Set max_staleness=0."
    if plays_again and config.hints:
        yield f"`hints` and {plays_again} both play a hard task again. Leave out one of the two."
    if settings.replace and settings.count >= config.group_size:
        yield f"replay.replace would leave a group no fresh episode. Set group_size above {settings.count}."


def _obstacles_in_role(settings: ReplaySettings, role: TrainedRole) -> Iterator[str]:
    from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient  # needs torch
    from sparring.learn.losses.policy import Reinforce

    learner = role.learner
    if not isinstance(learner, PolicyGradient):
        yield f"[replay] is for the learner policy-gradient, not {learner.name}. Leave it out."
        return
    takes_ratio = not isinstance(learner.loss, Reinforce) or learner.importance is not None
    if settings.tries and (takes_ratio or not learner.clones):
        yield (
            "replay.tries keeps only successes, with actions that the policy did not draw, so they can only be cloned. "
            "Set learner.estimator=signed and learner.loss=reinforce, without learner.importance."
        )
    if settings.mode != "off" and not (takes_ratio or learner.clones):
        yield (
            "Replayed rows are stale, and the loss reinforce takes no ratio to the policy that sampled them. Set "
            "learner.loss=ppo-clip, or learner.importance.level=token."
        )
    if needs_forks(role.for_source()):
        yield "[replay] cannot go with an estimator whose rollouts branch off from the episodes. Use another."
    if (own := getattr(learner.estimator, "success_above", settings.success_above)) != settings.success_above:
        yield f"The estimator's success_above is {own:g}, and replay's {settings.success_above:g}. Make them equal."
    if settings.reflect_below is not None and not isinstance(role.policy, HasPrompts):
        yield "replay.reflect_below shows a failure as text, so the policy must be a language model."
    if settings.reasons and getattr(role.policy, "mode", None) != "reason":
        yield "replay.reasons needs a language model that writes its reasons. Set policy.mode=reason."
