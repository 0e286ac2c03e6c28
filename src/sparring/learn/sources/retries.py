"""A3T's exploration: a failed task is played again with some random actions, which the model may give reasons for."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from sparring.core.seeding import derive, uniform
from sparring.games import Message
from sparring.games.base import Action, any_action
from sparring.learn.replay_settings import ReplaySettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.hinted_play import score_forced
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper, with_spending
from sparring.learn.sources.task_order import successes
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.play.tabulation import tabulate
from sparring.policies.base import Decision, ReplyOptions, Request
from sparring.tables import Steps

_WHY = "The move to make now is {action}. Say in one sentence why, without naming it in brackets."


class Retries(RolloutWrapper):
    """Plays the task of each group that has no success again, until a try succeeds. Only that try joins the batch."""

    def __init__(self, source: RolloutSource, settings: ReplaySettings, trained: Sequence[TrainedPolicy]) -> None:
        super().__init__(source)
        self._settings, self._trained, self._names = settings, trained, [student.name for student in trained]

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        batch, outcomes = self.source.play(plan), defaultdict[int, list[bool]](list)
        for episode in batch.episodes:
            outcomes[episode.spec.group] += self._successes(episode)
        groups = {spec.group: spec for spec in plan.specs if outcomes[spec.group] and not any(outcomes[spec.group])}
        unsolved, numbers = self._exploring([*groups.values()], plan), count(batch.steps["episode"].max().item() + 1)
        tried: list[Episode] = []
        found: list[Episode] = []
        for _ in range(self._settings.tries):
            episodes = play_out([spec._replace(episode=next(numbers)) for spec in unsolved], plan.rollout_config)
            tried += episodes
            found += [episode for episode in episodes if any(self._successes(episode))]
            unsolved = [episode.spec for episode in episodes if not any(self._successes(episode))]
        for episode in found:  # a provider that plays it again must not explore
            episode.spec = episode.spec._replace(policies=groups[episode.spec.group].policies)
        for student in self._trained:
            score_forced(found, student)
        steps = Steps.joined([batch.steps, tabulate(found).steps]) if found else batch.steps
        metrics = with_spending(batch.metrics, tried) | {"replay/tries": len(tried), "replay/found": len(found)}
        return replace(batch, episodes=[*batch.episodes, *found], steps=steps, metrics=metrics)

    def _successes(self, episode: Episode) -> list[bool]:
        return successes(episode, self._names, self._settings.success_above)

    def _exploring(self, specs: Sequence[EpisodeSpec], plan: RolloutPlan) -> list[EpisodeSpec]:
        """One explorer for each trained policy, so that all of its requests are still one batch."""
        own = {name: policy for spec in specs for name, policy in spec.policies.values() if name in self._names}
        explorers = {name: Exploring(policy, self._settings, plan.update) for name, policy in own.items()}
        return [
            spec._replace(
                policies={agent: (name, explorers.get(name, x)) for agent, (name, x) in spec.policies.items()}
            )
            for spec in specs
        ]


@dataclass(frozen=True)
class Exploring:
    """Takes a random listed action with probability `epsilon`, and records it as the policy's own, but `forced`.

    Attributes:
        update: Enters every seed, as the tries of two updates may have the same task and number.
    """

    policy: Any
    settings: ReplaySettings
    update: int

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        requests = [replace(request, seed=derive(request.seed, "try", self.update)) for request in requests]
        drawn = [(request, self._draw(request)) for request in requests]
        free = [request for request, action in drawn if action is None]
        own = iter(self.policy.act(free) if free else ())
        forced = iter(self._forced([(request, action) for request, action in drawn if action is not None]))
        return [next(own if action is None else forced) for _, action in drawn]

    def _draw(self, request: Request) -> Action | None:
        explores = uniform(request.seed, "explore") < self.settings.epsilon
        return any_action(request.view, request.seed, "to") if explores else None

    def _forced(self, drawn: Sequence[tuple[Request, Action]]) -> list[Decision]:
        if not (self.settings.reasons and drawn):
            return [_marked(self.policy.follow(request, action)) for request, action in drawn]
        answers = self.policy.act([self._why(request, action) for request, action in drawn])
        decisions = []
        for (request, action), answer in zip(drawn, answers, strict=True):
            reason = (answer.columns.get("response") or "").strip()
            row = {"action": action, "response": f"{reason} [{action}]"}
            decisions.append(_marked(self.policy.repeat(request, row, request.memory)))
        return decisions

    def _why(self, request: Request, action: Action) -> Request:
        """A side request, which leaves no memory. The reason gets half of a reply's length, so the action fits too."""
        view, question = request.view, _WHY.format(action=action)
        messages = (*view.messages, Message("user", question)) if view.messages else ()
        asked = replace(view, observation=f"{view.observation}\n{question}", actions=None, messages=messages)
        return replace(request, view=asked, options=ReplyOptions(max_tokens=max(self.policy.max_new_tokens // 2, 1)))


def _marked(decision: Decision) -> Decision:
    return replace(decision, columns={**decision.columns, "forced": len(decision.columns.get("tokens", ())) or 1})
