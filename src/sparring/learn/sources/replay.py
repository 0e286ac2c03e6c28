"""Experience replay: a wrapper that stores the trained policies' episodes by task, and adds them to later batches."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.seeding import derive
from sparring.credit.groups import Groups
from sparring.learn.config import Config
from sparring.learn.sources.base import Source, SourceWrapper
from sparring.learn.sources.store import EpisodeStore, episode_count, with_replayed
from sparring.tables import Ints, Steps, first_rows


class Trajectory(NamedTuple):
    """One agent's rows in one episode."""

    game: str
    task: str
    agent: str
    group: int
    succeeded: bool
    rows: Ints

    def kind(self, *, succeeded: bool) -> tuple[str, str, str, bool]:
        """What the successes, or the failures, of its agent at its task have in common."""
        return self.game, self.task, self.agent, succeeded


class Replay(SourceWrapper):
    """Adds stored episodes to each batch, and then stores the batch's own. The logged returns stay the source's.

    It wraps a source whose rows have their `policy_version`, by which a learner knows a replayed row to be stale.
    """

    def __init__(self, source: Source, store: EpisodeStore, trained: Collection[str], config: Config) -> None:
        super().__init__(source)
        assert config.replay
        self._store, self._trained, self._config, self._settings = store, list(trained), config, config.replay

    def next(self, update: int) -> Steps:
        steps = self.source.next(update)
        self.metrics = self.source.metrics
        if update <= self._config.warm_updates:
            return steps
        own = np.isin(steps["policy"], self._trained) & ~steps.in_failed_episode()
        own &= ~steps.flag("reflected")  # their prompt is not the task's
        if self._settings.fills_groups:
            batch = self._with_filled_groups(steps, np.flatnonzero(own))
        else:
            batch = _grouped_by_task(with_replayed(steps, self._store.steps))
        self._store.add(steps.take(own))
        self._store.trim(self._of_use() if self._settings.fills_groups else None)
        replayed = episode_count(batch.take(batch.flag("replayed")))
        self.metrics = {**self.metrics, "replay/episodes": replayed, "replay/stored": len(self._store)}
        return batch.with_columns({"update": np.full(len(batch), update)})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._store.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._store.load_state_dict(state)

    def _with_filled_groups(self, steps: Steps, own: Ints) -> Steps:
        """Where an agent's episodes in a group all ended alike, it gains its stored ones that ended otherwise."""
        stored, groups = defaultdict(list), defaultdict(list)
        for past in self._trajectories(self._store.steps):
            stored[past.kind(succeeded=past.succeeded)].append(past)
        for member in self._trajectories(steps.take(own)):
            groups[member.group, member.agent].append(member)
        gained: list[Trajectory] = []
        kept = np.ones(len(steps), bool)
        for (group, agent), members in groups.items():
            if len({member.succeeded for member in members}) > 1:
                continue
            opposite = stored[members[0].kind(succeeded=not members[0].succeeded)]
            gained += [past._replace(group=group) for past in opposite]
            if opposite and self._settings.replace:
                rng = np.random.default_rng(derive(self._config.seed, "replace", group, agent))
                for index in rng.permutation(len(members))[: len(opposite)]:
                    kept[own[members[index].rows]] = False
        replayed = with_replayed(steps, _copies(self._store.steps, gained))
        return replayed.take(np.append(kept, np.ones(len(replayed) - len(steps), bool)))

    def _of_use(self) -> np.ndarray:
        """The stored rows that a group may yet gain: each task's latest successes, and in the mode `tied` failures."""
        wanted, newer = np.zeros(len(self._store.steps), bool), Counter[Any]()
        for past in reversed(self._trajectories(self._store.steps)):
            kind = past.kind(succeeded=past.succeeded)
            wanted[past.rows] = newer[kind] < self._settings.count and (past.succeeded or self._settings.mode == "tied")
            newer[kind] += 1
        return wanted

    def _trajectories(self, steps: Steps) -> list[Trajectory]:
        return trajectories_of(steps, self._settings.success_above)


def trajectories_of(steps: Steps, success_above: float) -> list[Trajectory]:
    """In the order of their first rows."""
    if not len(steps):
        return []
    groups = Groups(steps)
    rows = np.split(np.argsort(groups.trajectory, kind="stable"), np.cumsum(np.bincount(groups.trajectory))[:-1])
    about = steps.arrow.select(["game", "task", "agent", "group"]).take(groups.first).to_pylist()
    each = zip(about, groups.succeeded(success_above).tolist(), rows, strict=True)
    return [Trajectory(**labels, succeeded=succeeded, rows=own) for labels, succeeded, own in each]


def _copies(store: Steps, gained: Sequence[Trajectory]) -> Steps:
    """Each as an episode of its own, since two groups of a batch may gain the same."""
    if not gained:
        return store.slice(0, 0)
    which = np.repeat(np.arange(len(gained)), [len(past.rows) for past in gained])
    columns = {"episode": which, "group": np.array([past.group for past in gained])[which]}
    return store.take(np.concatenate([past.rows for past in gained])).with_columns(columns)


def _grouped_by_task(steps: Steps) -> Steps:
    """The episodes of a task take the group of its first. Those without a task keep theirs."""
    if "task" not in steps:
        return steps
    task, group = steps.ids("game", "task"), steps["group"]
    named = pc.is_valid(steps.arrow["task"]).to_numpy()
    return steps.with_columns({"group": pa.array(np.where(named, group[first_rows(task)][task], group))})
