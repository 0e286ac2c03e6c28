"""No view may change with a move that is made at the same time.

Where `to_act` names several agents, their views are taken before any move. That leaves two ways to leak one, besides a
`view` that writes: the game asks for such moves one at a time, or its `step` also takes them one at a time.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from sparring.arena.contracts.bench import Bench, random_moves
from sparring.arena.contracts.detours import detour
from sparring.arena.contracts.findings import Fault, Moves, Problem
from sparring.arena.contracts.record import Record
from sparring.arena.contracts.walk import Walk
from sparring.games import View
from sparring.games.descriptions import brief, contrast

_KIND = "simultaneous"
_FIX = "Name all who move at once in to_act(), and show no move until step() has had them all."
_SAYS_SO = re.compile(r"simultaneous|at the same time|at once|sealed|secretly", re.IGNORECASE)
_TRIES = 3  # other moves for each place, and rounds for each episode


def simultaneous_moves(bench: Bench, records: Sequence[Record]) -> None:
    together = [(r, step) for r in records for step in r.some_steps() if len(r.moments[step].movers) > 1]
    for record, step in together:
        _pending(bench, record, step)
    if any(len(moment.movers) > 1 for record in records for moment in record.moments):
        return
    declared = getattr(bench.game, "simultaneous", None)
    hinted = any(_SAYS_SO.search(view.rules) for record in records for view in record.moments[0].views.values())
    if declared or (declared is None and hinted):
        leak = next((leak for record in records for leak in _leaks_in_rounds(bench, record)), None)
        if leak and declared:
            bench.problems[_KIND, _FIX] = leak
        elif leak:
            bench.notes[_KIND] = (
                f"The rules speak of moves at the same time. {leak.message} If that is a leak, name both in to_act(). "
                "If not, set simultaneous = False on the game."
            )


def _leaks_in_rounds(bench: Bench, record: Record) -> Iterator[Problem]:
    for steps in islice(_rounds(record, bench.game.agents), _TRIES):
        for step in steps[:-1]:
            [(agent, move)] = record.moves[step].items()
            for other in _other_moves(record, step, agent):
                for later in range(step + 1, steps.stop):
                    changed = detour(bench, record, step, {agent: other}, *record.moves[step + 1 : later])
                    [(next_agent, view)] = record.moments[later].views.items()
                    if not changed or changed.moments[-1].movers != (next_agent,):
                        break
                    if difference := contrast(next_agent, view, changed.moments[-1].views[next_agent]):
                        yield Problem(_KIND, _told(agent, move, other, difference), _FIX, record.seed, changed.moves)
                        return


def _rounds(record: Record, agents: Sequence[str]) -> Iterator[range]:
    """For as long as each agent moves once in each round."""
    for first in range(0, record.steps - len(agents) + 1, len(agents)):
        steps = range(first, first + len(agents))
        if {record.moments[step].movers[0] for step in steps} != set(agents):
            return
        yield steps


def _pending(bench: Bench, record: Record, step: int) -> None:
    """A move is pending only if giving it first, and the others after it, comes to the same as giving all together."""
    moves = record.moves[step]
    agent, *rest = moves
    views = _after_one(bench, record, step, {agent: moves[agent]}, then={name: moves[name] for name in rest})
    for other in _other_moves(record, step, agent) if views else ():
        for name, view in _after_one(bench, record, step, {agent: other}).items():
            if difference := contrast(name, views[name], view):
                fault = Fault(_KIND, _told(agent, moves[agent], other, difference), _FIX)
                problem = Problem(*fault, record.seed, [*record.moves[:step], {agent: other}])
                bench.problems.setdefault((_KIND, _FIX), problem)


def _after_one(bench: Bench, record: Record, step: int, move: Moves, then: Moves | None = None) -> dict[str, View]:
    """The views of those who have yet to move, after a step with one move. None, if the game takes no such step."""
    rest, after = record.moves[step].keys() - move.keys(), record.moments[step + 1]

    def attempt() -> dict[str, View]:
        with suppress(Exception):  # the game is within its rights to refuse
            walk.state.step(move)
            if waiting := set(walk.state.to_act()):
                views = {name: walk.state.view(name) for name in rest}
                if not then:
                    return views if waiting == rest else {}
                if waiting == rest:
                    rewards = {name: x for name, x in walk.state.step(then).rewards.items() if x}
                    same = rewards == after.rewards and tuple(walk.state.to_act()) == after.movers
                    return views if same and all(walk.state.view(a) == v for a, v in after.views.items()) else {}
        return {}

    with Walk(bench, record.seed) as walk:
        walk.follow(record, step)
        return walk.call("step() with one of several moves", attempt)
    return {}


def _other_moves(record: Record, step: int, agent: str) -> list[str]:
    view = record.moments[step].views[agent]
    drawn = (random_moves({agent: view}, record.seed, step, attempt)[agent] for attempt in range(4 * _TRIES))
    return [move for move in dict.fromkeys(drawn) if move != record.moves[step][agent]][:_TRIES]


def _told(agent: str, move: str, other: str, difference: str) -> str:
    return f"A view changes when {agent} plays {brief(other)} for {brief(move)} in the same round: {difference}."
