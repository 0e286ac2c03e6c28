import json
from collections.abc import Mapping

import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, Fraction
from sparring.tables import Floats, Steps, first_rows


@dataclass(kw_only=True, config=STRICT)
class RoleBaseline(Formula):
    """Role-conditioned advantage: the return minus an exponential moving average for each game and agent.

        A_t = gamma^(T-1-t) * (R - b),  and then  b <- decay * b + (1 - decay) * R

    `b` starts at 0 and is kept from call to call, and episodes are taken in table order.

    Paper: "SPIRAL", arXiv:2506.24119.
    Follows: the authors' code, but keeps rows whose advantage is 0.

    Attributes:
        decay: How much of the baseline survives each episode.
        gamma: Discount per decision, counted back from the agent's last.
    """

    claims = ()
    streams = True  # where one call ends and the next begins makes no difference
    decay: Fraction = 0.95
    gamma: Fraction = 1.0

    def __post_init__(self) -> None:
        self._baselines: dict[str, float] = {}

    def advantages(self, steps: Steps) -> Floats:
        trajectory = steps.trajectories()
        columns = [column for column in ("game", "agent", "policy") if column in steps]
        role = steps.ids(*columns)
        names = [json.dumps([str(steps.arrow[c][row]) for c in columns]) for row in first_rows(role)]
        first, returns = first_rows(trajectory), np.bincount(trajectory, steps["reward"])
        advantage = np.empty(len(returns))
        for index in np.argsort(steps.ids("group", "episode")[first], kind="stable"):
            name = names[role[first[index]]]
            baseline = self._baselines.get(name, 0.0)
            advantage[index] = returns[index] - baseline
            self._baselines[name] = float(self.decay * baseline + (1 - self.decay) * returns[index])
        return self.gamma ** Chain.of(steps).backwards().index * advantage[trajectory]

    def state_dict(self) -> dict[str, float]:
        return dict(self._baselines)

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._baselines = dict(state)
