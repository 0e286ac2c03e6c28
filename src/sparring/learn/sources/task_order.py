"""Which tasks a run with replay poses: a fixed number of seeds in a cycle, and none that has been solved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import GameInfo, name_of
from sparring.learn.config import Config
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, Rollouts, RolloutSource, RolloutWrapper
from sparring.play.config import EpisodeSpec, seed_of_group
from sparring.play.episode import Episode


class FixedTasks(RolloutWrapper):
    """Has each game without a list of tasks cycle through `count` seeds, whose numbers become its rows' `task`."""

    def __init__(self, source: RolloutSource, count: int, seed: int) -> None:
        super().__init__(source)
        self._seeds = [derive(seed, "task", number) for number in range(count)]
        self._numbers = {seed: str(number) for number, seed in enumerate(self._seeds)}

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        return replace(plan, specs=[self._on_a_fixed_seed(spec) for spec in plan.specs])

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        batch = self.source.play(plan)
        steps, by_group = batch.steps, {spec.group: self._numbers.get(spec.group_seed) for spec in plan.specs}
        numbers = pa.array(map(by_group.get, steps["group"].tolist()), pa.string())
        tasks = pc.coalesce(steps.arrow["task"], numbers) if "task" in steps else numbers
        return replace(batch, steps=steps.with_columns({"task": tasks}))

    def seed_at(self, lap: int) -> int:
        return self._seeds[lap % len(self._seeds)]

    def _on_a_fixed_seed(self, spec: EpisodeSpec) -> EpisodeSpec:
        if GameInfo(spec.game).task_count:
            return spec
        return spec._replace(group_seed=self.seed_at(spec.group // len(self.games)))


class Pruning(RolloutWrapper):
    """RAPO's pruning: each pass through a game's tasks skips those that a group has solved.

    Batches may be planned ahead, so a checkpoint holds where in the order of tasks the last observed one ended.
    """

    def __init__(self, source: RolloutSource, config: Config, trained: Sequence[str], fixed: FixedTasks | None) -> None:
        super().__init__(source)
        assert config.replay
        self._settings, self._trained, self._fixed = config.replay, trained, fixed
        self._seed = derive(config.seed, Rollouts.seed_path)
        self._tasks = {name_of(game): config.evaluate.training_tasks(game) for game in self.games}
        self._counts = {name_of(game): task_count(game, config) for game in self.games}
        self._solved = {name: set[int]() for name in self._tasks}
        self._planned = self._observed = dict.fromkeys(self._tasks, 0)  # places in each game's order of tasks
        self._ends: dict[int, dict[str, int]] = {}  # by update, until it is observed

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        self._ends[update] = self._planned = dict(self._planned)
        seeds = {group: self._next_seed(spec) for group, spec in {spec.group: spec for spec in plan.specs}.items()}
        return replace(plan, specs=[spec._replace(group_seed=seeds[spec.group]) for spec in plan.specs])

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        batch = self.source.observe(batch)
        self._observed = self._ends.pop(batch.plan.update)
        outcomes = defaultdict[tuple[str, int], list[bool]](list)
        for episode in batch.first_tries:
            task = name_of(episode.spec.game), task_of(episode.spec)
            outcomes[task] += successes(episode, self._trained, self._settings.success_above)
        for (name, number), own in outcomes.items():
            if own and fmean(own) >= (self._settings.prune or 1):
                self._solved[name].add(number)
        for name, solved in self._solved.items():
            if len(solved) >= self._counts[name]:
                solved.clear()
        return replace(batch, metrics={**batch.metrics, "replay/pruned": sum(map(len, self._solved.values()))})

    def state_dict(self) -> dict[str, Any]:
        solved = {name: sorted(tasks) for name, tasks in self._solved.items()}
        return super().state_dict() | {"pruning": {"places": self._observed, "solved": solved}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._planned = self._observed = state["pruning"]["places"]
        self._solved = {name: set(tasks) for name, tasks in state["pruning"]["solved"].items()}

    def _next_seed(self, spec: EpisodeSpec) -> int:
        name = name_of(spec.game)
        while True:
            lap = self._planned[name]
            self._planned[name] += 1
            if self._fixed and not GameInfo(spec.game).task_count:
                seed = self._fixed.seed_at(lap)
            else:
                seed = seed_of_group(spec.game, self._seed, spec.group, lap, self._tasks[name])
            if task_of(spec._replace(group_seed=seed)) not in self._solved[name]:
                return seed


def task_count(game: Game, config: Config) -> int:
    """How many tasks come again and again in training. 0 if none does."""
    assert config.replay
    return len(config.evaluate.training_tasks(game) or ()) or GameInfo(game).task_count or config.replay.tasks


def task_of(spec: EpisodeSpec) -> int:
    """The task's place in its game's list, or else its seed."""
    count = GameInfo(spec.game).task_count
    return spec.group_seed % count if count else spec.group_seed


def successes(episode: Episode, trained: Sequence[str], success_above: float) -> list[bool]:
    """Whether each trained agent succeeded. After an outage nothing is known."""
    agents = [] if episode.failed else [agent for agent in episode.latest if episode.spec.label_of(agent) in trained]
    return [round(episode.earned[agent], 9) > success_above for agent in agents]
