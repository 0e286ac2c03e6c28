"""A model of a game that is counted from its moves, and planning in it with any backup."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparring import SparringError
from sparring.learn.algorithms.tabular.base import Move
from sparring.policies import TableState

Floats = NDArray[np.float64]
_MOST_SWEEPS = 20_000


@dataclass
class Tally:
    """The sums over the tries of one move in one state. The outcome None is termination."""

    reward: float = 0.0
    future: float = 0.0
    outcomes: Counter[TableState | None] = field(default_factory=Counter)


class Outlook(NamedTuple):
    """What a backup is given about the moves that have been tried."""

    tries: Floats  # [moves]
    reward: Floats  # [moves], the mean
    chance: Floats  # [moves, outcomes], padded with 0
    value: Floats  # [moves, outcomes], 0 for termination

    @property
    def expected(self) -> Floats:
        return (self.chance * self.value).sum(1)


class CountedModel:
    """Counts n(s, a, s') and mean rewards, with termination as one more outcome."""

    def __init__(self, moves: Iterable[Move] = ()) -> None:
        self.tallies: dict[TableState, dict[str, Tally]] = {}
        self.add(moves)

    def add(self, moves: Iterable[Move]) -> None:
        for move in moves:
            tally = self.tallies.setdefault(move.state, {}).setdefault(move.action, Tally())
            tally.reward += move.reward
            tally.future += move.future
            tally.outcomes[move.after] += 1

    def chances(self, state: TableState, action: str) -> dict[TableState | None, float]:
        """The probability of each outcome. An untried move has none."""
        outcomes = self.tallies.get(state, {}).get(action, Tally()).outcomes
        return {after: count / outcomes.total() for after, count in outcomes.items()}

    def mean_return(self, state: TableState, *actions: str) -> float:
        """Of those that followed these moves, or 0 if none was tried."""
        tallies = [tally for action, tally in self.tallies.get(state, {}).items() if action in actions]
        return sum(x.future for x in tallies) / max(sum(x.outcomes.total() for x in tallies), 1)

    def plan(
        self,
        backup: Callable[[Outlook], Floats],
        start: Callable[[TableState], Sequence[float]] = lambda state: [0.0],
        *,
        only: Container[TableState] | None = None,
        sweeps: int | None = None,
        untried: float = 0.0,
        temperature: float = 0.0,
    ) -> tuple[dict[TableState, list[float]], int]:
        """Value iteration. Returns Q for each state's legal moves, and how many backups of a state that took.

        Args:
            backup: Gives the Q of the moves that have been tried. Any other is worth `untried`.
            start: A state's Q at first. Where no move was tried, and outside `only`, it stays so.
            sweeps: How many to make. By default, until the values have settled.
            temperature: Above 0, a state is worth the soft maximum of its Q.
        """

        def best(q: Floats) -> Floats:
            return temperature * np.logaddexp.reduce(q / temperature, 1) if temperature else q.max(1)

        states = [state for state in self.tallies if only is None or state in only]
        if not states:
            return {}, 0
        tallies = [tally for state in states for tally in self.tallies[state].values()]
        rows, columns = np.array([(i, s.legal.index(a)) for i, s in enumerate(states) for a in self.tallies[s]]).T
        number: dict[TableState | None, int] = {state: index for index, state in enumerate(states)}
        after = _padded([[number.setdefault(s, len(number)) for s in x.outcomes] for x in tallies], 0).astype(int)
        counts = _padded([[*x.outcomes.values()] for x in tallies], 0)
        count = counts.sum(1)
        reward, chance = np.array([x.reward for x in tallies]) / count, counts / count[:, None]
        value = best(_padded([start(state) if state else [0.0] for state in number], -np.inf))
        q = _padded([[untried] * len(state.legal) for state in states], -np.inf)
        for sweep in range(1, _MOST_SWEEPS):
            q[rows, columns] = backup(Outlook(count, reward, chance, value[after]))
            before, value[: len(states)] = value.copy(), best(q)
            if sweep == sweeps or (abs(value - before) <= 1e-7 * abs(value) + 1e-14).all():
                return {s: q[i, : len(s.legal)].tolist() for i, s in enumerate(states)}, sweep * len(states)
        raise SparringError("Training has diverged: the values of the model do not settle. Lower learner.gamma.")

    def state_dict(self) -> dict[str, Any]:
        tallies = [(state, action, x) for state, row in self.tallies.items() for action, x in row.items()]
        return {"tallies": [[s, a, x.reward, x.future, [*x.outcomes.items()]] for s, a, x in tallies]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def read(saved: Any) -> Any:
            return saved and TableState(saved[0], saved[1], tuple(saved[2]), saved[3])

        self.tallies = {}
        for saved, action, reward, future, outcomes in state["tallies"]:
            counts = Counter({read(after): count for after, count in outcomes})
            self.tallies.setdefault(read(saved), {})[action] = Tally(reward, future, counts)


def bellman(gamma: float) -> Callable[[Outlook], Floats]:
    """The usual backup, r + gamma * E V(s')."""
    return lambda outlook: outlook.reward + gamma * outlook.expected


def _padded(rows: Sequence[Sequence[float]], filler: float) -> Floats:
    width = max(map(len, rows))
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows], float)
