"""What the learners for a `q-table` share: a step table as moves, and epsilon-greedy play."""

from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from pydantic import PositiveFloat, field_validator

from sparring import SparringError, Steps
from sparring.learn import Fraction, Learner, LearnerContext, Metrics, Schedule, configurable
from sparring.policies import QTable, TableState

_READ = ("agent", "observation", "legal", "action", "reward", "next_observation", "next_legal")
_NO_STATE = "needs an 'observation', and a list 'legal' with its action"


class Move(NamedTuple):
    """One transition.

    Attributes:
        after: The next state, also after truncation. None after termination.
        step: How many of the trajectory's moves came before.
        future: The discounted rewards from here to the trajectory's last row.
    """

    state: TableState
    action: str
    reward: float
    after: TableState | None
    step: int = 0
    future: float = 0.0


@configurable
class TableLearner(Learner):
    """The base of the learners for a `q-table`.

    Attributes:
        gamma: The discount for each of an agent's decisions.
        max_value: A run whose values pass this has diverged, and stops.
    """

    gamma: Fraction = 0.99
    max_value: PositiveFloat = 1e6

    @property
    def needs(self) -> Set[str]:
        return {"next_legal"}

    def attach(self, policy: Any, context: LearnerContext) -> None:
        if not isinstance(policy, QTable):
            raise SparringError(f"The learner {self.name} trains a table of values. Set policy=q-table.")
        super().attach(policy, context)

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        self.policy.games.update(map(str, steps["game"]) if "game" in steps else ())
        return steps

    def moves(self, steps: Steps, *, together: bool = False, finite: bool = False) -> list[Move]:
        """The moves in order of play. A truncated row that does not say what came next is left out.

        The next state is that of the same agent's next decision, or if they are `together`, of anyone's. With a
        `finite` horizon, truncation counts as termination.
        """
        steps.require("observation", "legal", "action")
        steps = steps.take(~(steps.arrow["action"].is_null().to_numpy() & steps.flag("invalid")))
        rows = steps.arrow.select([name for name in _READ if name in steps]).to_pylist()
        ended = steps.flag("terminated") if "terminated" in steps else ~steps.flag("truncated")
        chain = (steps.ids("group", "episode") if together else steps.trajectories()).tolist()
        states, moves = [self._state(row, row["observation"], row["legal"]) for row in rows], list[Move]()
        met = {state[:2]: state.legal for state in states if state}
        for _, places in groupby(sorted(zip(chain, steps.turns(), range(len(rows)), strict=True)), lambda x: x[0]):
            own = [index for *_, index in places]
            cut, future, backwards = not (finite or ended[own[-1]]), 0.0, []
            after = self._after(rows[own[-1]], met) if cut else None
            for step, index in reversed([*enumerate(own)]):
                state, given, reward = states[index], str(rows[index]["action"]), rows[index]["reward"]
                action = _among(state.legal, given) if state else None
                if state is None or action is None:
                    number = steps["row_number"][index] if "row_number" in steps else index + 1
                    fault = f"has the action {given!r}, which is not in its 'legal'" if state else _NO_STATE
                    raise SparringError(f"Row {number} {fault}.")
                future = reward + self.gamma * future
                if after or not cut:
                    backwards.append(Move(state, action, reward, after, step, future))
                after, cut = state, False
            moves += reversed(backwards)
        return moves

    def adopt(self, q: Mapping[TableState, Sequence[float]], backups: int) -> Metrics:
        """Write a plan into the table."""
        for state, values in q.items():
            self.policy.assign(state, values)
        return self.table_metrics() | {"backups": backups}

    def table_metrics(self) -> Metrics:
        """The number of states, and their mean value. The run stops if a value has passed `max_value`."""
        rows = [row.values() for row in self.policy.values.values()]
        if not all(abs(x) <= self.max_value for row in rows for x in row):
            raise SparringError("Training has diverged: a value has passed learner.max_value. Lower learner.gamma.")
        return {"states": len(rows), "value": sum(map(max, rows)) / max(len(rows), 1)}

    def _state(self, row: dict[str, Any], seen: Any, legal: Any) -> TableState | None:
        agent = str(row.get("agent", self.context.agents[0]))
        return TableState(agent, str(seen), tuple(map(str, legal))) if seen is not None and legal else None

    def _after(self, row: dict[str, Any], met: dict[tuple[str, str], tuple[str, ...]]) -> TableState | None:
        """A game that has ended may list no actions. They are then those of an earlier visit, if there was one."""
        key = str(row.get("agent", self.context.agents[0])), str(row.get("next_observation"))
        legal = row.get("next_legal") or met.get(key) or self.policy.values.get(key)
        return self._state(row, row.get("next_observation"), legal)


@configurable
class EpsilonGreedy(TableLearner):
    """A learner whose table plays epsilon-greedily in training.

    Attributes:
        epsilon: The share of actions in training that are random, or a schedule.
    """

    off_policy: ClassVar = True

    epsilon: Schedule = Schedule(start=1.0, end=0.05)

    @field_validator("epsilon", "learning_rate", check_fields=False)
    @classmethod
    def _at_most_one(cls, share: Schedule) -> Schedule:
        if max(share.start, share.end or 0) > 1:
            raise ValueError("it is a share, so it cannot pass 1")
        return share

    def exploring(self) -> AbstractContextManager[None]:
        table, epsilon = self.policy, self.current(self.epsilon)
        return table.exploring(lambda state: table.greedy(table.q(state), epsilon))


def _among(legal: Sequence[str], action: str) -> str | None:
    """The legal action that this one is, apart from the spaces that a saved file may have round it."""
    return action if action in legal else next((x for x in legal if x.strip() == action.strip()), None)
