from itertools import pairwise
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.estimator import Formula, Scale, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import as_lists, token_counts
from sparring.tables import Steps


class _Node(NamedTuple):
    """A fork: a trajectory, and the turn before which it forks."""

    line: int
    turn: float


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
    times. With `scale` set to `group`, A is divided by the std among the parent's children.

    Paper: "Segment Policy Optimization", arXiv:2505.23564.
    Follows: the authors' code, but forks between turns.
    """

    needs = ("parent_episode", "parent_turn")
    width: Annotated[int, Field(ge=2)] = 2
    depth: NonNegativeInt = 2
    interval: PositiveInt = 1
    scale: Scale = "none"

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups, turn = Groups(steps), steps.turns()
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
        segments.sort(key=lambda segment: -segment.parent.turn)  # so that a child's value is known before its parent's
        children = {_Node(line, np.inf): [x] for line, x in enumerate(groups.returns)}
        for segment in segments:
            children.setdefault(segment.parent, []).append(fmean(children[segment.child]))
        numbers = {node: number for number, node in enumerate(children)}
        values = np.array([fmean(children[segment.child]) for segment in segments])
        compare = maths.standardise if self.scale == "group" else maths.centre
        credit = compare(values, np.array([numbers[segment.parent] for segment in segments]))
        rows = np.split(np.argsort(groups.trajectory, kind="stable"), np.cumsum(np.bincount(groups.trajectory)))
        advantage, own = np.zeros(len(steps)), np.zeros(len(steps), bool)
        for segment, gain in zip(segments, credit, strict=True):
            on_line = rows[segment.line]
            inside = on_line[(turn[on_line] >= segment.parent.turn) & (turn[on_line] < segment.child.turn)]
            advantage[inside], own[inside] = gain, True
        counts = token_counts(steps)
        return {"advantage": advantage, "token_mask": as_lists(np.repeat(own, counts), counts)}


def _name(episode: Any) -> str:
    """The two columns may differ in type. With nulls, pandas makes whole numbers into floats."""
    return str(int(episode) if isinstance(episode, float) and episode.is_integer() else episode)


def _origins(groups: Groups) -> list[_Node]:
    """The node that each trajectory starts from, named by the oldest line that runs through it.

    A line whose parent is not in the table for this agent, or that is played afresh from its start, is a root.
    """
    table = groups.steps.arrow.select(["episode", "parent_episode", "parent_turn"]).take(groups.first).to_pylist()
    lines = {(groups.group[line], _name(row["episode"])): line for line, row in enumerate(table)}
    parents = [lines.get((groups.group[line], _name(row["parent_episode"]))) for line, row in enumerate(table)]
    origins = []
    for line, row in enumerate(table):
        parent, start, seen = parents[line], row["parent_turn"], {line}
        if parent is not None and not (isinstance(start, int | float) and np.isfinite(start)):
            raise SparringError(f"Episode {row['episode']} has a parent_episode but no number as its parent_turn.")
        while parent is not None and parents[parent] is not None and start <= (table[parent]["parent_turn"] or 0):
            if parent in seen:
                raise SparringError(f"Episode {row['episode']} descends from itself.")
            seen.add(parent)
            parent = parents[parent]
        origins.append(_ROOT if parent is None or start <= 0 else _Node(parent, start))
    return origins
