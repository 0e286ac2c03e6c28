"""R3's reflection: a task that keeps failing is also posed with a stored failure, and a request to find its mistake."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import Any

import numpy as np

from sparring.learn.replay_settings import ReplaySettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.hinted_play import Try, play_hinted, returns_of
from sparring.learn.sources.replay import Trajectory, trajectories_of
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper, with_spending
from sparring.learn.sources.store import EpisodeStore
from sparring.play.runner import report_failures
from sparring.play.tabulation import tabulate
from sparring.policies.hinted import Hint
from sparring.tables import Steps

_REQUEST = "An earlier try at this task failed. These were its replies:\n{replies}\nFind its mistake, and do better."


class Reflection(RolloutWrapper):
    """Adds a group for each hard task, whose rows are `reflected` and keep the prompt that they were sampled with."""

    def __init__(
        self, source: RolloutSource, store: EpisodeStore, settings: ReplaySettings, trained: Sequence[TrainedPolicy]
    ) -> None:
        super().__init__(source)
        self._store, self._settings, self._trained = store, settings, trained
        self._tallies: dict[str, list[float]] = {}  # the sum and number of an agent's returns at a task

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        batch = self.source.play(plan)
        steps, hints = batch.steps, self._hints(self._own(batch.steps))
        groups = dict(zip(hints, count(steps["group"].max().item() + 1)))
        numbers = count(steps["episode"].max().item() + 1)
        tries: list[Try] = [
            (spec._replace(group=groups[spec.group], episode=next(numbers)), hints[spec.group])
            for spec in (episode.spec for episode in batch.episodes)
            if spec.group in hints
        ]
        episodes = play_hinted(tries, plan, self._trained)
        report_failures(episodes, len(batch.episodes) + len(episodes))
        metrics = with_spending(batch.metrics, episodes) | {"replay/reflections": len(episodes)}
        if returns := returns_of(episodes, self._trained):
            metrics["replay/reflection_return"] = fmean(returns)
            added = tabulate(episodes).steps
            steps = Steps.joined([steps, added.with_columns({"reflected": np.ones(len(added), bool)})])
            batch = replace(batch, episodes=[*batch.episodes, *episodes], steps=steps)
        return replace(batch, metrics=metrics)

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        batch = self.source.observe(batch)
        own = self._own(batch.steps)
        rewards = own["reward"]
        for each in trajectories_of(own, self._settings.success_above):
            total, number = self._tallies.get(_key(each), (0.0, 0))
            self._tallies[_key(each)] = [total + float(rewards[each.rows].sum()), number + 1]
        return batch

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reflection": self._tallies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._tallies = state["reflection"]

    def _own(self, steps: Steps) -> Steps:
        trained = np.isin(steps["policy"], [student.name for student in self._trained])
        return steps.take(trained & ~steps.in_failed_episode() & ~steps.flag("reflected"))

    def _hints(self, own: Steps) -> dict[int, dict[str, Hint]]:
        """By group and agent, where the mean return so far is low and a failure is in the store."""
        above, stored = self._settings.success_above, self._store.steps
        failures = {_key(past): past for past in trajectories_of(stored, above) if not past.succeeded}
        hints: dict[int, dict[str, Hint]] = defaultdict(dict)
        for each in trajectories_of(own, above):
            key = _key(each)
            if key in failures and self._is_hard(key) and each.agent not in hints[each.group]:
                replies = "\n".join(stored.take(failures[key].rows)["response"])
                hints[each.group][each.agent] = Hint(text=_REQUEST.format(replies=replies))
        return hints

    def _is_hard(self, key: str) -> bool:
        total, number = self._tallies[key]
        return self._settings.reflect_below is not None and total / number < self._settings.reflect_below


def _key(trajectory: Trajectory) -> str:
    return f"{trajectory.game}/{trajectory.task}/{trajectory.agent}"
