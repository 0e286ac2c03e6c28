"""The protocol: each round takes one task and two agents, and gets a noisy score for each. The higher wins."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from sparring.arena.schedules.tally import Schedule, Tally, batch_size
from sparring.arena.simulation.worlds import World
from sparring.rate.evidence import Evidence, Scores
from sparring.rate.matches import Matches
from sparring.seeds import derive
from sparring.tables.table import Floats, Ints


class Rounds(NamedTuple):
    """The rounds so far. `evidence` takes each round as a task of its own; `tasks` has the real ones."""

    evidence: Evidence
    tasks: Ints
    agents: Ints  # [rounds, 2]
    scores: Floats  # [rounds, 2]


def trial(
    world: World, schedule: Schedule, stops: Collection[int], seed: int, *, in_turn: bool = False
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
        scored = Scores(agents[:end].ravel(), np.repeat(np.arange(end), 2), scores[:end].ravel())
        evidence = Evidence(kind="matches", names=names, played=played, scored=scored)
        yield Rounds(evidence, tasks[:end], agents[:end], scores[:end])
