"""The statistics of an evaluation: each policy's figures over tasks, and the paired differences between policies."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from math import inf
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from sparring.stats import Figure, holm, mean_of, p_value, padded, paired, pass_hat, wilson
from sparring.tables import Results

_ROUNDING = 1e-9  # ten rewards of 0.1 are a pass at 1
_Tries = dict[int, list[list[float]]]  # the returns by task and seat


@dataclass(frozen=True)
class Score:
    """One policy's figures. A failed episode is in no mean, and each interval allows for it at its worst and best.

    Attributes:
        mean_return: Each task counts equally, and within it each seat. None if no task was completed.
        pass_k: For each k, the chance that k tries at a task all pass.
        outcomes: How many episodes were finished, forfeit, truncated and failed.
        failures: How many failed for each cause.
        forfeits: How many were forfeited for each cause other than an invalid action, such as a full context.
        cut_replies: How many replies reached a token limit, by the setting that holds it.
        usage, others_usage: Tokens and cost: its own, and those of the opponent and non-player agents.
    """

    policy: str
    mean_return: Figure | None
    pass_k: dict[int, Figure]
    metrics: dict[str, float]
    outcomes: dict[str, int]
    failures: dict[str, int]
    invalid_rate: float
    usage: dict[str, float]
    others_usage: dict[str, float]
    forfeits: dict[str, int] = field(default_factory=dict)
    cut_replies: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    """The return of `first` minus that of `second`, on the tasks that both completed.

    Attributes:
        better: The one that is ahead beyond chance, if either is. That allows for the number of pairs, and must hold
            however the failed episodes would have ended.
    """

    first: str
    second: str
    difference: Figure | None
    better: str | None
    verdict: str


class TaskMeans(NamedTuple):
    """A policy's mean return on each task: of its completed episodes, and of all at their worst and at their best."""

    completed: dict[int, float]
    worst: dict[int, float]
    best: dict[int, float]


class _Gaps(NamedTuple):
    """One policy's return minus another's, on each task that both completed, and on all at their worst and best."""

    completed: list[float]
    worst: list[float]
    best: list[float]


class Scoreboard:
    """Statistics of each policy's `results`, whose `group` is the task. Each is played from `seatings` seatings."""

    def __init__(self, results: Mapping[str, Results], seatings: int, repeats: int) -> None:
        self.policies = list(results)
        self._results, self._seatings, self._repeats = results, seatings, repeats
        self._episodes = seatings * repeats
        self._own = {name: rows.take(rows["policy"] == name) for name, rows in results.items()}
        self._span = Results.joined(list(self._own.values())).span()
        # A policy that leaves all its losses unresolved shows what losing costs only in its opponent's rows.
        self._worst, self._best = Results.joined(list(results.values())).limits()
        self._means = {
            (name, missing): self._task_means(name, missing)
            for name in results
            for missing in (None, self._worst, self._best)
        }

    def score(self, name: str, pass_at: float) -> Score:
        results, own = self._results[name], self._own[name]
        return Score(
            policy=name,
            mean_return=self.mean_return(name),
            pass_k=self.pass_k(name, range(1, self._repeats + 1), pass_at),
            metrics=own.metrics(),
            outcomes=dict.fromkeys(("finished", "forfeit", "truncated", "failed"), 0) | own.outcomes(),
            failures=own.reasons("failed"),
            invalid_rate=own.invalid_rate(),
            usage=own.usage(),
            others_usage=results.take(results["policy"] != name).usage(),
            forfeits=own.reasons("forfeit"),
            cut_replies=own.cut_replies(),
        )

    def mean_return(self, name: str, tasks: Collection[int] | None = None) -> Figure | None:
        """Over all tasks, or over only these. None if it completed none of them."""
        return _widened(*(self._mean(name, missing, tasks) for missing in (None, self._worst, self._best)))

    def pass_k(self, name: str, ks: Iterable[int], pass_at: float) -> dict[int, Figure]:
        tries = [self._returns(name, missing) for missing in (None, -inf, inf)]
        figures = {k: _widened(*(self._passes(x, k, pass_at) for x in tries)) for k in ks}
        return {k: figure for k, figure in figures.items() if figure}

    def task_means(self, name: str) -> TaskMeans:
        return TaskMeans(*(self._means[name, missing] for missing in (None, self._worst, self._best)))

    def completed(self, name: str) -> Results:
        """Its own rows that its means are over."""
        own = self._own[name].sound()
        return own.take(np.isin(own["group"], [*self._means[name, None]]))

    def differences(self) -> list[Difference]:
        gaps = {pair: self._gaps(*pair) for pair in combinations(self._results, 2)}
        clear = holm([self._p_value(pair.worst, pair.best) for pair in gaps.values()])
        return [self._difference(*pair, gaps[pair], clear=own) for pair, own in zip(gaps, clear, strict=True)]

    def _returns(self, name: str, missing: float | None) -> _Tries:
        """Its returns, with `missing` for each failed episode. With None, a task that lacks a seat is left out."""
        own = self._own[name].sound() if missing is None else self._own[name]
        episodes: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        columns = (own["group"], own["episode"], own["agent"], own.filled(missing or 0.0))
        for task, episode, agent, total in zip(*(column.tolist() for column in columns), strict=True):
            episodes[task, episode][agent] = total
        tasks: dict[int, dict[tuple[str, ...], list[float]]] = defaultdict(lambda: defaultdict(list))
        for (task, _), returns in episodes.items():
            tasks[task][tuple(returns)].append(fmean(returns.values()))
        return {task: list(seats.values()) for task, seats in tasks.items() if len(seats) == self._seatings}

    def _task_means(self, name: str, missing: float | None) -> dict[int, float]:
        return {task: fmean(map(fmean, seats)) for task, seats in self._returns(name, missing).items()}

    def _mean(self, name: str, missing: float | None, tasks: Collection[int] | None) -> Figure | None:
        known = self._means[name, missing]
        means = list(known.values()) if tasks is None else [known[task] for task in tasks if task in known]
        low, high = self._span or (-inf, inf)
        within = all(low <= mean <= high for mean in means)
        return mean_of(means, self._episodes, self._span if within else None) if means else None

    def _passes(self, returns: _Tries, k: int, pass_at: float) -> Figure | None:
        chances = [
            fmean(pass_hat(sum(is_pass(x, pass_at) for x in tries), len(tries), k) for tries in seats)
            for seats in returns.values()
            if min(map(len, seats)) >= k
        ]
        return wilson(chances, self._episodes) if chances else None

    def _gaps(self, first: str, second: str) -> _Gaps:
        def between(own: float | None, other: float | None) -> list[float]:
            ours, theirs = self._means[first, own], self._means[second, other]
            return [ours[task] - theirs[task] for task in ours if task in theirs]

        return _Gaps(between(None, None), between(self._worst, self._best), between(self._best, self._worst))

    def _p_value(self, worst: list[float], best: list[float]) -> float:
        """The p-value with the failed episodes at whichever extreme brings the two policies closer."""
        if len(worst) < 2 or fmean(worst) <= 0 <= fmean(best):
            return 1.0
        return p_value(padded(worst if fmean(worst) > 0 else best, self._episodes, self._span))

    def _difference(self, first: str, second: str, gaps: _Gaps, *, clear: bool) -> Difference:
        gap = _widened(*(paired(own, self._episodes, self._span) if own else None for own in gaps))
        if gap is None:
            return Difference(first, second, None, None, f"{first} and {second} completed no task in common.")
        if not any(gaps.worst + gaps.best):
            return Difference(first, second, gap, None, f"{first} and {second} earned the same on every task.")
        if clear:
            ahead, behind = (first, second) if fmean(gaps.worst) > 0 else (second, first)
            return Difference(first, second, gap, ahead, f"{ahead} is better than {behind}.")
        return Difference(first, second, gap, None, f"These tasks cannot tell {first} from {second}.")


def is_pass(total: Any, pass_at: float) -> Any:
    """Whether a return is a pass, or which of an array's are."""
    return total >= pass_at - _ROUNDING


def _widened(*figures: Figure | None) -> Figure | None:
    """The completed episodes' figure, widened to cover those with the failed ones at their worst and their best."""
    completed, worst, best = figures
    return completed.widened(worst, best) if completed and worst and best else completed
