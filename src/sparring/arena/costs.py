"""What an evaluation's policies spend: the cost of a pass, and the frontier of cost against score.

    cost-of-pass = mean cost of an episode / pass^1

Paper: "Cost-of-Pass", arXiv:2504.13359.
Follows: a summary of the paper. It takes the ratio on each task, which is infinite if one is never passed. Only
`cheapest_pass` does so here. A policy's own figure is the ratio of its means.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import floor, log10
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from sparring.arena.scoreboard import Scoreboard, is_pass
from sparring.stats import Figure, student
from sparring.tables import Results, first_rows, sum_by
from sparring.tables.table import Floats

Unit = Literal["money", "tokens", "calls"]


@dataclass(frozen=True)
class PolicyCost:
    """One policy's own spending in its completed episodes. Each task counts equally.

    Attributes:
        cost: Of an episode.
        cost_of_pass: What is spent for each pass. None if there was none.
        on_frontier: No other policy's means are as good in both cost and return, and better in one.
    """

    policy: str
    cost: Figure
    mean_return: Figure
    cost_of_pass: Figure | None
    on_frontier: bool


@dataclass(frozen=True)
class Costs:
    """Cost against score.

    Attributes:
        unit: `money` if every model has prices and no reply came from a cache. Else `tokens`, in and out, or where
            there are none, the `calls` of the policy or of its base.
        policies: The cheapest first.
        cheapest_pass: The frontier cost-of-pass: the lowest of any policy on a task, as a mean over the tasks that
            were passed. It is chosen in hindsight, so it is too low with few repeats. None for a single policy.
    """

    unit: Unit
    policies: list[PolicyCost]
    cheapest_pass: Figure | None

    @property
    def decimals(self) -> int:
        """So many show three digits of the lowest cost above 0."""
        least = min((own.cost.mean for own in self.policies if own.cost.mean), default=1)
        return max(0, 2 - floor(log10(least)))


class _Task(NamedTuple):
    cost: float
    pass_rate: float


def costs_of(scoreboard: Scoreboard, pass_at: float) -> Costs | None:
    """None if no policy has spent anything that is counted."""
    returns = {name: mean for name in scoreboard.policies if (mean := scoreboard.mean_return(name))}
    completed = {name: scoreboard.completed(name) for name in returns}
    unit = _unit(completed)
    if unit is None:
        return None
    tasks = {name: _by_task(own, unit, pass_at) for name, own in completed.items()}
    costs = {name: _positive_mean([task.cost for task in own.values()]) for name, own in tasks.items()}
    points = {name: (costs[name].mean, returns[name].mean) for name in returns}
    policies = [
        PolicyCost(
            policy=name,
            cost=costs[name],
            mean_return=returns[name],
            cost_of_pass=_ratio(costs[name], scoreboard.pass_k(name, [1], pass_at)[1]),
            on_frontier=not any(_dominates(other, points[name]) for other in points.values()),
        )
        for name in sorted(points, key=points.__getitem__)
    ]
    return Costs(unit, policies, _cheapest_pass(tasks) if len(tasks) > 1 else None)


def _column(results: Results, name: str) -> Floats:
    """NaN where it has no value."""
    return results[name].astype(float) if name in results else np.full(len(results), np.nan)


def _spent(results: Results, unit: Unit) -> Floats:
    if unit == "tokens":
        return np.nan_to_num(_column(results, "input_tokens") + _column(results, "output_tokens"))
    if unit == "calls":
        calls = _column(results, "calls")
        return np.nan_to_num(np.where(np.isnan(calls), _column(results, "decisions"), calls))
    return np.nan_to_num(_column(results, "cost"))


def _unit(completed: Mapping[str, Results]) -> Unit | None:
    """A model without prices, or a reply from a cache, would pass for free."""
    everyone = completed.values()
    unpriced = any((np.isnan(_column(own, "cost")) & (_spent(own, "tokens") > 0)).any() for own in everyone)
    cached = any((_column(own, "cached_replies") > 0).any() for own in everyone)
    if not (unpriced or cached) and any(_spent(own, "money").any() for own in everyone):
        return "money"
    if any(_spent(own, "tokens").any() for own in everyone):
        return "tokens"
    return "calls" if any((_column(own, "calls") > 0).any() for own in everyone) else None


def _by_task(own: Results, unit: Unit, pass_at: float) -> dict[int, _Task]:
    """A policy that plays a whole team pays for all its agents."""
    episode, task = own.ids("episode"), own.ids("group")
    passed = is_pass(sum_by(episode, own["return"].astype(float)) / np.bincount(episode), pass_at)
    of_episode = task[first_rows(episode)]
    tries = np.bincount(of_episode)
    costs, rates = sum_by(task, _spent(own, unit)) / tries, np.bincount(of_episode, passed) / tries
    return dict(zip(own["group"][first_rows(task)].tolist(), map(_Task, costs.tolist(), rates.tolist()), strict=True))


def _positive_mean(costs: list[float]) -> Figure:
    """With Student's interval. It is taken in units of the mean, as a price can be too small to show a spread."""
    mean = fmean(costs)
    relative = student([cost / (mean or 1) for cost in costs])
    if relative.low is None or relative.high is None:
        return Figure(mean, samples=len(costs))
    return Figure(mean, max(relative.low, 0) * mean, relative.high * mean, len(costs))


def _ratio(cost: Figure, rate: Figure) -> Figure | None:
    """Its interval takes both parts at their ends, so it holds however they are correlated."""
    if not rate.mean:
        return None
    mean = cost.mean / rate.mean
    if not (rate.low and rate.high and mean):
        return Figure(mean, samples=cost.samples)
    low, high = (cost.mean if end is None else end for end in (cost.low, cost.high))
    return Figure(mean, low / rate.high, high / rate.low, cost.samples)


def _dominates(point: tuple[float, float], other: tuple[float, float]) -> bool:
    (cost, score), (other_cost, other_score) = point, other
    return cost <= other_cost and score >= other_score and point != other


def _cheapest_pass(tasks: Mapping[str, Mapping[int, _Task]]) -> Figure | None:
    passes = defaultdict(list)
    for own in tasks.values():
        for number, task in own.items():
            if task.pass_rate:
                passes[number].append(task.cost / task.pass_rate)
    return _positive_mean([*map(min, passes.values())]) if passes else None
