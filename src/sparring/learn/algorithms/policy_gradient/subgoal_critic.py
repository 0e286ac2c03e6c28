"""The critic of `hae`: a head for each of the three choices in a turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit.markers import TOKEN_MARKERS, marked
from sparring.credit.tokens import Tokens
from sparring.credit.turn.hae import segment_starts
from sparring.distributed.ranks import on_first_rank
from sparring.learn.algorithms.policy_gradient.critic import Critic, CriticSettings, head_for
from sparring.policies.base import HasStates, Trainable
from sparring.tables import Ints, Steps

HIGHER_VALUES = ("value_switch", "value_high")


class SubgoalCritic(Critic):
    """Each head reads the state before its own part of a marked reply, and else the state before the decision."""

    def __init__(self, settings: CriticSettings, policy: Trainable) -> None:
        super().__init__(settings, policy, per_token=False)
        self._heads = {name: head_for(policy, settings) for name in HIGHER_VALUES} | {"value": self.head}

    @on_first_rank
    def _annotate(self, steps: Steps) -> Steps:
        by_token = TOKEN_MARKERS in steps and isinstance(self._policy, HasStates)
        case, self._inputs = self.head.inputs(steps, per_token=by_token)
        places = _places(steps) if by_token else dict.fromkeys(self._heads, np.arange(len(steps)))
        self._cases = {name: case[place] for name, place in places.items()}
        return steps.with_columns({name: x.predict(self._inputs)[self._cases[name]] for name, x in self._heads.items()})

    @on_first_rank
    def learn(self, steps: Steps, sound: np.ndarray) -> dict[str, float]:
        if "subgoal_advantage" not in steps:
            raise SparringError("The critic learns `value_high` and `value_switch` from the columns that hae gives.")
        targets = {
            "value": (steps["value_target"], sound),
            "value_high": (steps["subgoal_advantage"] + steps["value_high"], sound & segment_starts(steps)),
            "value_switch": (steps["switch_advantage"] + steps["value_switch"], sound),
        }
        return {
            f"{name}_loss": self._fit(self._heads[name], self._cases[name][rows], target[rows])
            for name, (target, rows) in targets.items()
            if rows.any()
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: head.state for name, head in self._heads.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, head in self._heads.items():
            head.state = dict(state[name])


def _places(steps: Steps) -> dict[str, Ints]:
    """For each value and row, the first token of its part: after none, one or both of the markers' blocks."""
    tokens = Tokens(steps, TOKEN_MARKERS)
    switch, subgoal = (np.bincount(tokens.row, marked(tokens, name), len(steps)) for name in ("switch", "subgoal"))
    ends, before = (
        np.cumsum(tokens.counts),
        {"value_switch": 0 * switch, "value_high": switch, "value": switch + subgoal},
    )
    return {name: np.minimum(ends - tokens.counts + x.astype(np.int64), ends - 1) for name, x in before.items()}
