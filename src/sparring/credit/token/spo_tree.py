from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.estimator import Formula, Scale, with_settings
from sparring.credit.forks import Fork, Move, episode_name, point, token_points
from sparring.credit.groups import Groups
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


class _Node(NamedTuple):
    """A fork: a trajectory, and the `point` before which it forks."""

    line: int
    at: float


class _Segment(NamedTuple):
    """The part of one trajectory between two nodes."""

    line: int
    parent: _Node
    child: _Node


_ROOT = _Node(-1, 0)


@with_settings
class SPOTree(Formula):
    """Tree-based Monte Carlo advantage: each segment of a rollout tree gets its value minus its parent's.

        A = V(child) - V(parent),  V = the plain mean over a node's children, and R at a leaf

    A branch repeats the rows of its `parent_episode` before `parent_turn`. Those get 0, and `token_mask` keeps them
    out of the loss. In training each line forks into `width` before turns `interval`, 2 * `interval`, ..., `depth`
    times. With `unit` set to `token` it counts the policy's own tokens instead, so it forks inside a reply, before
    `parent_token`. With `scale` set to `group`, A is divided by the std among the parent's children.

    Paper: "Segment Policy Optimization", arXiv:2505.23564.
    Follows: the authors' code, which forks by tokens. Forking between turns is our own.
    """

    width: Annotated[int, Field(ge=2)] = 2
    depth: NonNegativeInt = 2
    interval: PositiveInt = 1
    scale: Scale = "none"
    unit: Literal["turn", "token"] = "turn"

    @property
    def needs(self) -> Collection[str]:
        return ("parent_episode", "parent_turn", *(["parent_token"] if self.unit == "token" else []))

    def forks(self, moves: Sequence[Move]) -> list[Fork]:
        starts = list(accumulate((move.tokens if self.unit == "token" else 1 for move in moves), initial=0))
        places = range(self.interval, min(self.interval * self.depth + 1, starts[-1]), self.interval)
        turns = [bisect_right(starts, place) - 1 for place in places]
        return [Fork(turn, place - starts[turn], self.width) for turn, place in zip(turns, places, strict=True)]

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups = Groups(steps)
        origins = _origins(groups)
        forks: list[set[float]] = [set() for _ in origins]
        for parent, start in set(origins) - {_ROOT}:
            forks[parent].add(start)
        segments = []
        for line, origin in enumerate(origins):
            root = _Node(-1 - groups.group[line], -np.inf)  # each group has its own
            first = root if origin == _ROOT else origin
            nodes = [first, *(_Node(line, start) for start in (*sorted(forks[line]), np.inf))]
            segments += [_Segment(line, parent, child) for parent, child in pairwise(nodes)]
        segments.sort(key=lambda segment: -segment.parent.at)  # so that a child's value is known before its parent's
        children = {_Node(line, np.inf): [x] for line, x in enumerate(groups.returns)}
        for segment in segments:
            children.setdefault(segment.parent, []).append(fmean(children[segment.child]))
        numbers = {node: number for number, node in enumerate(children)}
        values = np.array([fmean(children[segment.child]) for segment in segments])
        compare = maths.standardise if self.scale == "group" else maths.centre
        credit = compare(values, np.array([numbers[segment.parent] for segment in segments]))
        tokens, (row, points) = Tokens(steps, "tokens"), token_points(steps)
        line_of = groups.trajectory[row]
        by_line = np.split(np.argsort(line_of, kind="stable"), np.cumsum(np.bincount(line_of, minlength=len(origins))))
        advantage, own = np.zeros(len(row)), np.zeros(len(row), bool)
        for segment, gain in zip(segments, credit, strict=True):
            on_line = by_line[segment.line]
            inside = on_line[(points[on_line] >= segment.parent.at) & (points[on_line] < segment.child.at)]
            advantage[inside], own[inside] = gain, True
        mask = {"token_mask": tokens.lists(own)}
        if "parent_token" in steps:
            return tokens.columns(advantage) | mask
        by_row = np.zeros(len(steps))
        by_row[row] = advantage
        return {"advantage": by_row} | mask


def _origins(groups: Groups) -> list[_Node]:
    """The node that each trajectory starts from, named by the oldest line that runs through it.

    A line whose parent is not in the table for this agent, or that is played afresh from its start, is a root.
    """
    names = [name for name in ("episode", "parent_episode", "parent_turn", "parent_token") if name in groups.steps]
    table = groups.steps.arrow.select(names).take(groups.first).to_pylist()
    lines = {(groups.group[line], episode_name(row["episode"])): line for line, row in enumerate(table)}
    parents = [lines.get((groups.group[line], episode_name(row["parent_episode"]))) for line, row in enumerate(table)]
    starts = [0.0 if parent is None else _start(row) for parent, row in zip(parents, table, strict=True)]
    origins = []
    for line, row in enumerate(table):
        parent, start, seen = parents[line], starts[line], {line}
        while parent is not None and parents[parent] is not None and start <= starts[parent]:
            if parent in seen:
                raise SparringError(f"Episode {row['episode']} descends from itself.")
            seen.add(parent)
            parent = parents[parent]
        origins.append(_ROOT if parent is None or start <= 0 else _Node(parent, start))
    return origins


def _start(row: dict[str, Any]) -> float:
    """The point from which a branch was played afresh."""
    turn, token = row["parent_turn"], row.get("parent_token") or 0
    if not all(isinstance(x, int | float) and np.isfinite(x) for x in (turn, token)):
        which = "parent_token" if token else "parent_turn"
        raise SparringError(f"Episode {row['episode']} has a parent_episode but no number as its {which}.")
    return float(point(turn, token))
