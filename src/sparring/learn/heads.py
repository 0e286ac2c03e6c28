"""What a critic is made of: a table of values, or a linear head on a language model's hidden states."""

import json
from typing import Any

import numpy as np

from sparring.policies.interface import HasStates
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, first_rows


class ValueTable:
    """One value for each game, agent and observation. It starts at 0."""

    def __init__(self) -> None:
        self.state: dict[str, float] = {}

    def inputs(self, steps: Steps, *, per_token: bool) -> tuple[Ints, Any]:
        """Which distinct input each position has, and those inputs."""
        columns = [column for column in ("game", "agent", "observation") if column in steps]
        case = steps.ids(*columns)
        return case, [
            json.dumps([*row.values()]) for row in steps.arrow.select(columns).take(first_rows(case)).to_pylist()
        ]

    def predict(self, inputs: list[str]) -> Floats:
        return np.array([self.state.get(key, 0.0) for key in inputs])

    def descend(self, inputs: list[str], gradient: Floats, share: Floats) -> None:
        """Take a Newton step, given each input's gradient and its share of the loss."""
        moved = self.predict(inputs) - gradient / np.where(share > 0, share, 1)
        self.state |= zip(inputs, moved.tolist(), strict=True)


class ValueHead:
    """No gradient reaches the model. The prompts of one game look almost alike, so plain steps would crawl."""

    def __init__(self, policy: HasStates, layer: int | None, ridge: float) -> None:
        self._policy, self._layer, self._ridge = policy, layer, ridge
        self.state: dict[str, Any] = {"weights": [], "bias": 0.0}

    def inputs(self, steps: Steps, *, per_token: bool) -> tuple[Ints, Any]:
        case, states = self._policy.hidden_states(steps, layer=self._layer, per_token=per_token)
        states = states.astype(np.float64)
        return case, states / np.linalg.norm(states, axis=1, keepdims=True).clip(1e-30)

    def predict(self, inputs: Floats) -> Floats:
        return inputs @ self._weights(inputs) + self.state["bias"]

    def descend(self, inputs: Floats, gradient: Floats, share: Floats) -> None:
        centred = inputs - (middle := share @ inputs)
        curvature = centred.T * share @ centred
        curvature += np.eye(len(curvature)) * (self._ridge * np.trace(curvature) + 1e-12)
        step = -np.linalg.solve(curvature, gradient @ centred)
        bias = self.state["bias"] - gradient.sum() - middle @ step
        self.state = {"weights": (self._weights(inputs) + step).tolist(), "bias": float(bias)}

    def _weights(self, inputs: Floats) -> Floats:
        return np.array(self.state["weights"] or np.zeros(inputs.shape[1]))
