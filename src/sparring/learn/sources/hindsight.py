"""Hindsight relabelling (arXiv:1707.01495): each episode again, as a try at a task whose goal it happened to meet."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.seeding import pick
from sparring.games.base import GameInfo, name_of
from sparring.learn.config import Config
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.rollouts import RolloutBatch, RolloutSource, RolloutWrapper
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.play.executor import without_workers
from sparring.play.replay import check_repeatable
from sparring.play.runner import play_out
from sparring.play.tabulation import tabulate
from sparring.policies import Decision, Request
from sparring.policies.base import Trainable
from sparring.tables import Steps


class Hindsight(RolloutWrapper):
    """Adds a copy of each episode under one of the tasks that the game's hook `achieved` names, if one is for training.

    The copy plays the same actions, so its views and rewards are the game's own, and it ends where the goal is met. No
    metric counts it. Its episode's number is negative, and its rows are `relabelled`.
    """

    def __init__(self, source: RolloutSource, trained: Sequence[TrainedPolicy], config: Config) -> None:
        super().__init__(source)
        self._trained, self._config = {policy.name: policy.policy for policy in trained}, config
        for game in source.games:
            if not GameInfo(game).achieved:
                raise SparringError(
                    f"`hindsight` needs to know which goals an episode met, and {name_of(game)} does not say. Give it "
                    "the method achieved(seed, actions)."
                )
            check_repeatable(game)

    def to_steps(self, batch: RolloutBatch) -> Steps:
        steps = _flagged(self.source.to_steps(batch), relabelled=False)
        scripts = {-1 - x.spec.episode: _actions(x) for x in batch.episodes if not x.failed}
        actors = {name: _Repeater(scripts, policy) for name, policy in self._trained.items()}
        other = _Repeater(scripts, None)
        specs = [
            spec._replace(policies={agent: (x, actors.get(x, other)) for agent, (x, _) in spec.policies.items()})
            for spec in map(self._relabelled, batch.episodes)
            if spec
        ]
        with without_workers():  # nothing is sampled, so there is no work to spread
            copies = [x for x in play_out(specs, batch.plan.rollout_config) if x.outcome in ("finished", "truncated")]
        return Steps.joined([steps, _flagged(tabulate(copies).steps, relabelled=True)]) if copies else steps

    def _relabelled(self, episode: Episode) -> EpisodeSpec | None:
        """A held-out task is never taken, or the run would be trained on what it is judged by."""
        spec, info = episode.spec, GameInfo(episode.spec.game)
        if episode.failed or not info.achieved:
            return None
        seeds = [*info.achieved(spec.group_seed, [row["action"] for row in episode.rows if row["action"] is not None])]
        if tasks := self._config.evaluate.training_tasks(spec.game):
            seeds = [seed for seed in seeds if seed % cast(int, info.task_count) in tasks]
        if not seeds:
            return None
        seed = seeds[pick([1] * len(seeds), spec.group_seed, spec.episode, "hindsight")]
        return spec._replace(group=-1 - spec.episode, episode=-1 - spec.episode, group_seed=seed, opening=())


class _Repeater:
    """Takes each episode's given actions again. A trained policy gives them the columns that it learns from."""

    def __init__(self, scripts: Mapping[int, Mapping[str, Sequence[Any]]], policy: Trainable | None) -> None:
        self._scripts, self._policy = scripts, policy

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return [self._decide(request) for request in requests]

    def _decide(self, request: Request) -> Decision:
        turn, memory = request.memory or (0, None)
        actions = self._scripts[request.episode].get(request.agent, ())
        if turn >= len(actions) or request.view.accepted(actions[turn]) is None:
            return Decision(None, error="The episode's actions do not fit the task that it was said to achieve.")
        own = replace(request, memory=memory)
        decision = self._policy.follow(own, actions[turn]) if self._policy else Decision(actions[turn])
        return replace(decision, memory=(turn + 1, decision.memory))


def _actions(episode: Episode) -> dict[str, list[Any]]:
    taken = [row for row in episode.rows if row["action"] is not None]
    return {agent: [row["action"] for row in taken if row["agent"] == agent] for agent in episode.latest}


def _flagged(steps: Steps, *, relabelled: bool) -> Steps:
    return steps.with_columns({"relabelled": np.full(len(steps), relabelled)})
