from collections.abc import Collection
from itertools import pairwise
from statistics import fmean
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.estimator import Formula, Scale
from sparring.credit.groups import Cohorts
from sparring.credit.tokens import as_lists, token_counts
from sparring.tables import Steps

_Node = tuple[int, float]  # an episode, and the turn before which its line forks
_ROOT: _Node = (-1, 0)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class SPOTree(Formula):
    """Plays a tree of episodes, and credits each stretch between two forks with the change in value.

        A = V(child) - V(parent),  V = the plain mean over a node's children, and R at a leaf

    A branch repeats the rows of its `parent_episode` before `parent_turn`. Those get 0, and `token_mask` keeps them
    out of the loss. In training each line forks into `width` before turns `interval`, 2 * `interval`, ..., `depth`
    times. With `scale` set to `group`, A is divided by the std among the parent's children.

    Paper: "Segment Policy Optimization", arXiv:2505.23564.
    Follows: the authors' code, but forks between turns.
    """

    width: Annotated[int, Field(ge=2)] = 2
    depth: NonNegativeInt = 2
    interval: PositiveInt = 1
    scale: Scale = "none"

    @property
    def needs(self) -> Collection[str]:
        return ("parent_episode", "parent_turn")

    def advantages(self, steps: Steps) -> dict[str, Any]:
        cohorts, turn = Cohorts(steps), steps.turns()
        origins = _origins(cohorts)
        forks: list[set[float]] = [set() for _ in origins]
        for parent, start in set(origins) - {_ROOT}:
            forks[parent].add(start)
        # A stretch is (start, trajectory, the node it leaves, the node it reaches); later ones are settled first.
        stretches = []
        for line, origin in enumerate(origins):
            nodes = [(-1 - cohorts.cohort[line], 0) if origin == _ROOT else origin]
            nodes += [(line, start) for start in (*sorted(forks[line]), np.inf)]
            stretches += [(left[1] if left[0] >= 0 else -np.inf, line, left, to) for left, to in pairwise(nodes)]
        stretches.sort(key=lambda stretch: -stretch[0])
        children: dict[_Node, list[float]] = {(line, np.inf): [x] for line, x in enumerate(cohorts.returns)}
        for _, _, left, to in stretches:
            children.setdefault(left, []).append(fmean(children[to]))
        numbers = {node: number for number, node in enumerate(children)}
        values = np.array([fmean(children[to]) for *_, to in stretches])
        compare = maths.standardise if self.scale == "group" else maths.centre
        credit = compare(values, np.array([numbers[left] for _, _, left, _ in stretches]))
        rows = np.split(np.argsort(cohorts.trajectory, kind="stable"), np.cumsum(np.bincount(cohorts.trajectory)))
        advantage, own = np.zeros(len(steps)), np.zeros(len(steps), bool)
        for (start, line, _, (_, end)), gain in zip(stretches, credit, strict=True):
            inside = rows[line][(turn[rows[line]] >= start) & (turn[rows[line]] < end)]
            advantage[inside], own[inside] = gain, True
        counts = token_counts(steps)
        return {"advantage": advantage, "token_mask": as_lists(np.repeat(own, counts), counts)}


def _name(episode: Any) -> str:
    """The two columns may differ in type. With nulls, pandas makes whole numbers into floats."""
    return str(int(episode) if isinstance(episode, float) and episode.is_integer() else episode)


def _origins(cohorts: Cohorts) -> list[_Node]:
    """The node that each trajectory starts from, named by the oldest line that runs through it.

    A line whose parent is not in the table for this agent, or that is played afresh from its start, is a root.
    """
    table = cohorts.steps.arrow.select(["episode", "parent_episode", "parent_turn"]).take(cohorts.first).to_pylist()
    lines = {(cohorts.cohort[line], _name(row["episode"])): line for line, row in enumerate(table)}
    parents = [lines.get((cohorts.cohort[line], _name(row["parent_episode"]))) for line, row in enumerate(table)]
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
        origins.append(_ROOT if parent is None or start <= 0 else (parent, start))
    return origins
