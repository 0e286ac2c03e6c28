"""Agents with a mean score on each task, and a true ranking. The samplers are standard; the score model is ours."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sparring.arena.schedulers import Scheduler, Tally, batch_size
from sparring.core.seeding import derive
from sparring.rate import readers
from sparring.rate.data import Evidence, Matches, TaskScores
from sparring.rate.methods.voting import Kemeny
from sparring.tables.table import Floats, Ints


def top_k_error(ranking: Ints, truth: Ints, k: int) -> float:
    """The generalised top-k ranking error, from 0 to 1. The formula is our reading of the paper.

        alpha * (the share of the true top k that is missed) + (1 - alpha) * (the share of their pairs in wrong order)

    alpha = (agents - k) / (agents - 1), so k = 1 asks only for the best, and k = agents is Kendall's distance.
    """
    places = np.argsort(ranking)[truth[:k]].tolist()
    swapped = [first > second for first, second in combinations(places, 2)]
    alpha = (len(truth) - k) / (len(truth) - 1)
    return alpha * sum(place >= k for place in places) / k + (1 - alpha) * sum(swapped) / max(len(swapped), 1)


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
        evidence = readers.read(path, {}, {}).evidence
        means, tasks = evidence.table()
        spreads, noise = readers.read(path, {"score": "spread"}, {}).evidence, np.zeros(means.shape)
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


# The protocol: each round takes one task and two agents, and gets a noisy score for each. The higher wins.


class Rounds(NamedTuple):
    """The rounds so far. `evidence` takes each round as a task of its own; `tasks` has the real ones."""

    evidence: Evidence
    tasks: Ints
    agents: Ints  # [rounds, 2]
    scores: Floats  # [rounds, 2]


def trial(
    world: World, schedule: Scheduler, stops: Collection[int], seed: int, *, in_turn: bool = False
) -> Iterator[Rounds]:
    """Yields after each batch, of the size that an arena's has, and after each number of rounds in `stops`.

    Tasks are drawn at random. With `in_turn`, each pair goes through them all before any comes again, as in an arena.
    """
    draw, (size, width), last = np.random.default_rng(seed), world.means.shape, max(stops)
    names, met = [str(agent) for agent in range(size)], np.zeros((size, size), np.int64)
    turns = draw.permuted(np.broadcast_to(np.arange(width), (size, size, width)), axis=2)
    agents, tasks, scores = np.zeros((last, 2), np.int64), draw.integers(width, size=last), np.zeros((last, 2))
    done, evidence = 0, None
    while done < last:
        end = min(done + batch_size(done), *(stop for stop in stops if stop > done))
        chosen = schedule(Tally.of(evidence, names, met), derive(seed, done))
        for index, (a, b) in zip(range(done, end), chosen, strict=False):
            agents[index] = a, b
            if in_turn:
                tasks[index] = turns[min(a, b), max(a, b), met[a, b] % width]
            met[a, b] = met[b, a] = met[a, b] + 1
        scores[done:end] = world.sample(agents[done:end], tasks[done:end, None], draw)
        done, won = end, (1 + np.sign(scores[:end, 0] - scores[:end, 1])) / 2
        played = Matches(size, agents[:end, 0], agents[:end, 1], won, np.ones(end))
        scored = TaskScores(agents[:end].ravel(), np.repeat(np.arange(end), 2), scores[:end].ravel())
        evidence = Evidence(kind="matches", names=names, played=played, scored=scored)
        yield Rounds(evidence, tasks[:end], agents[:end], scores[:end])
