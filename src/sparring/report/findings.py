"""What a page says of an evaluation: its scores, its weakest slices and tasks, and episodes that show each of those."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np

from sparring.arena.costs import Costs, costs_of
from sparring.arena.scoreboard import Scoreboard, is_pass
from sparring.arena.slices import Slice, categories, expected_answer, fields_of_tasks, slices_of, spelt, tasks_by_value
from sparring.arena.stored import Stored
from sparring.report.charts import axis_of
from sparring.report.episodes import Episodes
from sparring.report.viewer import viewer_link
from sparring.tables import Results, first_rows

_MOST_POLICIES, _BESIDE_A_TASK = 24, 4
_SLICES, _LINKED_SLICES, _TASKS = 60, 12, 10


class Example(NamedTuple):
    """A link to an episode, perhaps beside another. A page that had no room for one of the `keys` leaves it out."""

    href: str
    keys: list[str]
    label: str


class Findings:
    """The findings of an evaluation whose steps are in `episodes`.

    Args:
        by: The fields to slice by. By default those that `eval` was given, or else all that look like categories.
        latest: The policies are checkpoints of one run, in order. Only the last is sliced, and set beside the first.

    Attributes:
        pinned: The episodes that its links open, the most important first.
    """

    def __init__(self, stored: Stored, episodes: Episodes, by: Sequence[str] = (), *, latest: bool = False) -> None:
        self._episodes, self._settings, self._latest = episodes, stored.settings, latest
        self._results = dict(list(stored.results.split("evaluated").items())[:_MOST_POLICIES])
        self._own = stored.results.take(stored.results["policy"] == stored.results["evaluated"])
        self._played = _played(self._own)
        self._scoreboard = self._scoreboard_of(list(self._results))
        steps = episodes.steps
        fields = fields_of_tasks(steps.with_columns({"group": steps.ids("group")}), columns=by)
        self._fields = {task: fields.get(task, {}) for task in dict.fromkeys(stored.results["group"].tolist())}
        self._by = spelt(by, self._fields.values()) or stored.settings.by or categories(self._fields)
        sliced = self._scoreboard_of(list(self._results)[-1:]) if latest else self._scoreboard
        self.slices = slices_of(sliced, self._fields, self._by)
        self.weakest = self.slices[0] if self.slices and self.slices[0].stands_out else None
        self.pinned: list[int] = []
        self.content = self._content()

    def costs(self) -> Costs | None:
        return costs_of(self._scoreboard, self._settings.pass_at)

    def _scoreboard_of(self, names: Sequence[str]) -> Scoreboard:
        return Scoreboard({x: self._results[x] for x in names}, self._settings.seatings, self._settings.repeats)

    def _content(self) -> dict[str, Any]:
        board, settings = self._scoreboard, self._settings
        policy = self.weakest.policy if self.weakest else board.policies[-1 if self._latest else 0]
        example = self._example_of(self.weakest) if self.weakest else self._example(policy, self._fields, whole=True)
        returns = self._played["return"][self._played["policy"] == policy]
        ks = sorted({1, settings.repeats}) if not self._latest else []
        scores: list[dict[str, Any]] = [
            {"policy": name, "return": board.mean_return(name), "pass_k": board.pass_k(name, ks, settings.pass_at)}
            for name in board.policies
        ]
        slices = [
            (own, self._example_of(own) if place < _LINKED_SLICES else None)
            for place, own in enumerate(self.slices[:_SLICES])
        ]
        figures = [*(score["return"] for score in scores), *(own.mean_return for own, _ in slices)]
        return {
            "weakest": self.weakest,
            "example": example,
            "not_passed": (np.count_nonzero(~is_pass(returns, settings.pass_at)), len(returns)),
            "scores": scores,
            "ks": ks,
            "pass_at": settings.pass_at,
            "differences": (self._scoreboard_of(board.policies[::-1]) if self._latest else board).differences(),
            "by": self._by,
            "slices": slices,
            "all_slices": len(self.slices),
            "several": len({own.policy for own in self.slices}) > 1,
            "axis": axis_of(filter(None, figures), 0),
            "policy": policy,
            "tasks": self._weakest_tasks(policy) if "task" in self._episodes.steps else [],
        }

    def _weakest_tasks(self, policy: str) -> list[dict[str, Any]]:
        """Those with an episode that is no pass. Of a run, where few such are left, also those that it has learnt."""
        names = [policy, *(name for name in self._scoreboard.policies if name != policy)][:_BESIDE_A_TASK]
        means = {name: self._scoreboard.task_means(name).completed for name in names}
        own, other = means[policy], means[names[-1]]
        weak = set(self._tasks_of(self.weakest)) if self.weakest else set()
        played = self._played
        failed = set(played["group"][(played["policy"] == policy) & ~is_pass(played["return"], self._settings.pass_at)])
        tasks = [task for task in own if self._latest or task in failed]
        tasks.sort(key=lambda task: (own[task], task not in weak, other.get(task, np.inf) if self._latest else 0))
        rows = []
        for task in tasks[:_TASKS]:
            worst = self._worst(policy, [task])
            if worst is not None:
                rows.append(
                    {
                        **_last_turn(self._episodes, worst["episode"], policy),
                        "expected": expected_answer(self._fields[task]),
                        "returns": {name: of_tasks.get(task) for name, of_tasks in means.items()},
                        "example": self._beside_the_first(worst) or self._beside_a_better(worst, [task]),
                    }
                )
        return rows

    def _tasks_of(self, own: Slice) -> list[int]:
        return tasks_by_value(self._fields, own.field)[own.value]

    def _example_of(self, own: Slice) -> Example | None:
        """The viewer then lists that slice, unless a column makes it, which the viewer cannot filter by."""
        example = self._example(own.policy, self._tasks_of(own))
        if example is None or own.field in self._episodes.steps:
            return example
        narrowed = urlencode({"field": own.field, "value": own.value}, errors="replace")
        return example._replace(href=f"{example.href}&{narrowed}")

    def _example(self, policy: str, tasks: Collection[int], *, whole: bool = False) -> Example | None:
        """Its worst episode on these tasks, unless even that is a pass. `whole`: they are all tasks, and no slice."""
        worst = self._worst(policy, tasks)
        if worst is None or is_pass(worst["return"], self._settings.pass_at):
            return None
        return (self._beside_the_first(worst) if whole else None) or self._beside_a_better(worst, tasks)

    def _worst(self, policy: str, tasks: Collection[int]) -> dict[str, Any] | None:
        """Of equals, one with a reply to read, on a task that some other episode does well on."""
        played = self._played
        [rows] = ((played["policy"] == policy) & np.isin(played["group"], list(tasks))).nonzero()
        order = np.lexsort((-played["best"][rows], played["outcome"][rows] == "forfeit", played["return"][rows]))
        return {name: column[rows[order[0]]] for name, column in played.items()} if len(rows) else None

    def _beside_a_better(self, worst: dict[str, Any], tasks: Collection[int]) -> Example:
        """A pass if there is any: on the same task, or else on one of these, or else by the same policy."""
        played = self._played
        passed, same_task = is_pass(played["return"], self._settings.pass_at), played["group"] == worst["group"]
        alike = np.isin(played["group"], list(tasks))
        better = played["return"] > worst["return"]
        best = np.lexsort((played["return"], played["policy"] == worst["policy"], alike, same_task, passed, better))[-1]
        if not better[best]:
            return self._link("its lowest episode", worst["episode"])
        label = "a failure beside a success" if passed[best] else "its lowest episode beside a higher one"
        return self._link(label, worst["episode"], played["episode"][best])

    def _beside_the_first(self, worst: dict[str, Any]) -> Example | None:
        played, first = self._played, self._scoreboard.policies[0]
        if not self._latest or first == worst["policy"]:
            return None
        [rows] = ((played["policy"] == first) & (played["group"] == worst["group"])).nonzero()
        if not len(rows):
            return None
        same_seat = np.argmax(played["agent"][rows] == worst["agent"])
        return self._link(f"its lowest episode beside {first}", worst["episode"], played["episode"][rows[same_seat]])

    def _link(self, label: str, *episodes: int) -> Example:
        numbers = [int(number) for number in episodes]
        self.pinned += numbers
        # A run's viewer has training's episodes too, and puts no failures first by itself.
        view = {"policy": self._scoreboard.policies[-1], "order": "lowest"} if self._latest else {}
        href = viewer_link(self._episodes, numbers[0], numbers[1] if numbers[1:] else None, **view)
        return Example(href, [*map(self._episodes.key, numbers)], label)


def _played(own: Results) -> dict[str, Any]:
    """Columns with a row for each policy in each episode that has steps and a return. `best` is its task's highest."""
    own = own.sound()
    own = own.take(own["episode"] >= 0)
    seat = own.ids("episode", "policy")
    played = {name: own[name][first_rows(seat)] for name in ("episode", "group", "policy", "agent", "outcome")}
    played["return"] = np.bincount(seat, own["return"].astype(float)) / np.bincount(seat)
    best = np.full(played["group"].max(initial=0) + 1, -np.inf)
    np.maximum.at(best, played["group"], played["return"])
    return played | {"best": best[played["group"]]}


def _last_turn(episodes: Episodes, episode: int, policy: str) -> dict[str, str]:
    """The episode's task, and the policy's last reply in it."""
    steps = episodes.steps
    columns = [name for name in ("task", "policy", "action", "response") if name in steps]
    turns = steps.arrow.select(columns).take(episodes.rows(episode)).to_pylist()
    last = ([turn for turn in turns if turn.get("policy") == policy] or turns)[-1]
    return {"task": str(last["task"]), "reply": str(last.get("action") or last.get("response") or "")}
