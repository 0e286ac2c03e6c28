"""Agents with a mean score on each task, and a true ranking. The samplers are standard; the score model is ours."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sparring.rate import layouts
from sparring.rate.methods.kemeny import Kemeny
from sparring.tables.table import Floats, Ints

AGENTS, TASKS, NOISE = 8, 50, 20.0


@dataclass(frozen=True, eq=False)
class World:
    """`means` and `noise` are [agents, tasks]. `truth` lists the agents, best first."""

    means: Floats
    noise: Floats
    truth: Ints

    @classmethod
    def of_rankings(cls, rankings: Ints, draw: np.random.Generator) -> Self:
        """Each task hands out means from [0, 100] in the order of its ranking. The truth is 0, 1, 2, ..."""
        ladders = -np.sort(-draw.uniform(0, 100, rankings.shape))
        means = np.take_along_axis(ladders, np.argsort(rankings), axis=1).T
        return cls(means, np.full(means.shape, NOISE), np.arange(len(means)))

    @classmethod
    def of_table(cls, path: Path) -> Self:
        """From agent, task, score and spread. Each task is scaled to [0, 100], and the truth is Kemeny's ranking."""
        evidence = layouts.read(path, {}, {}).evidence
        means, tasks = evidence.table()
        spreads, noise = layouts.read(path, {"score": "spread"}, {}).evidence, np.zeros(means.shape)
        rows = np.array([evidence.names.index(name) for name in spreads.names])[spreads.scores.agent]
        noise[rows, np.array([tasks.index(task) for task in spreads.tasks])[spreads.scores.task]] = spreads.scores.score
        scale = 100 / np.maximum(np.ptp(means, axis=0), 1e-12)
        return cls((means - means.min(0)) * scale, noise * scale, np.argsort(-Kemeny()(evidence).values))

    def shuffled(self, draw: np.random.Generator) -> Self:
        """With the agents numbered anew, so that breaking ties by number gives nothing away."""
        order = draw.permutation(len(self.truth))
        return type(self)(self.means[order], self.noise[order], np.argsort(order)[self.truth])

    def sample(self, agents: Ints, tasks: Ints, draw: np.random.Generator) -> Floats:
        return draw.normal(self.means[agents, tasks], self.noise[agents, tasks])


def mallows(phi: float, draw: np.random.Generator, agents: int = AGENTS, tasks: int = TASKS) -> Ints:
    """[tasks, agents] rankings, each with a chance in proportion to phi^(its Kendall distance from 0, 1, 2, ...)."""
    rankings: list[list[int]] = [[] for _ in range(tasks)]
    for agent in range(agents):
        odds = phi ** np.arange(agent + 1.0)
        for ranking, jump in zip(rankings, draw.choice(agent + 1, tasks, p=odds / odds.sum()), strict=True):
            ranking.insert(agent - jump, agent)
    return np.array(rankings)


def plackett_luce(strengths: Floats, draw: np.random.Generator, tasks: int = TASKS) -> Ints:
    """[tasks, agents] rankings, in which each place goes to an agent in proportion to exp(its strength)."""
    return np.argsort(-strengths - draw.gumbel(size=(tasks, len(strengths))))
