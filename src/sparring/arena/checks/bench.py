"""A game under test, and what has been found so far."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from sparring.arena.checks.findings import Moves, Problem
from sparring.core.seeding import derive
from sparring.games import Game, View
from sparring.play.timeout import Timeout
from sparring.policies import Request
from sparring.policies.baselines import Uniform


class Stuck(Exception):
    """The game hangs. That ends the check, as every further episode might wait as long."""


@dataclass
class Bench:
    game: Game
    timeout: float
    timer: Timeout
    problems: dict[tuple[str, str], Problem] = field(default_factory=dict)  # by kind and fix
    notes: dict[str, str] = field(default_factory=dict)  # by topic
    outages: list[str] = field(default_factory=list)

    def found(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.problems.values())


@contextmanager
def bench_for(game: Game, timeout: float) -> Iterator[Bench]:
    """A check seeds the global generators, so the caller gets them back as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with closing(Timeout(timeout)) as timer:
            yield Bench(game, timeout, timer)
    except Stuck:
        pass
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def random_moves(views: dict[str, View], *path: int | str) -> Moves:
    requests = [Request(view=view, agent=agent, seed=derive(agent, *path)) for agent, view in views.items()]
    return {agent: decision.action for agent, decision in zip(views, Uniform().act(requests), strict=True)}
