"""The policy-gradient learner's critic: a table of values, or a linear head on a language model's hidden states."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.chain import rewards_to_go
from sparring.credit.tokens import Tokens, as_lists, token_counts
from sparring.distributed.ranks import on_first_rank
from sparring.distributed.sharding import gathered
from sparring.learn.losses.terms import value_loss
from sparring.learn.optim import float64_device
from sparring.policies.base import HasStates, Trainable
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
    """A linear value head, fitted by damped Newton steps. No gradient reaches the model.

    The prompts of one game look almost alike, so plain gradient steps would crawl. The inputs are an array on the
    CPU, and on any other `device` a tensor there, where the steps are then solved.
    """

    def __init__(self, policy: HasStates, layer: int | None, ridge: float, device: torch.device) -> None:
        self._policy, self._layer, self._ridge, self._device = policy, layer, ridge, device
        self.state: dict[str, Any] = {"weights": [], "bias": 0.0}

    def inputs(self, steps: Steps, *, per_token: bool) -> tuple[Ints, Any]:
        case, states = self._policy.hidden_states(steps, layer=self._layer, per_token=per_token)
        states = states if self._device.type == "cpu" else torch.as_tensor(states, device=self._device)
        states = _like(states, states)
        return case, states / _library(states).linalg.norm(states, axis=1, keepdims=True).clip(1e-30)

    def predict(self, inputs: Any) -> Floats:
        return np.array((inputs @ self._weights(inputs)).tolist()) + self.state["bias"]

    def descend(self, inputs: Any, gradient: Floats, share: Floats) -> None:
        xp, gradient, share = _library(inputs), _like(inputs, gradient), _like(inputs, share)
        middle = share @ inputs
        centred = inputs - middle
        curvature = centred.T * share @ centred
        identity = xp.eye(len(curvature), dtype=xp.float64, device=inputs.device)
        curvature += identity * (self._ridge * xp.trace(curvature) + 1e-12)
        step = -xp.linalg.solve(curvature, gradient @ centred)
        bias = self.state["bias"] - gradient.sum() - middle @ step
        self.state = {"weights": (self._weights(inputs) + step).tolist(), "bias": float(bias)}

    def _weights(self, inputs: Any) -> Any:
        return _like(inputs, self.state["weights"] or np.zeros(inputs.shape[1]))


def _library(array: Any) -> Any:
    return torch if isinstance(array, torch.Tensor) else np


def _like(array: Any, values: Any) -> Any:
    """The values in float64, in that array's library and on its device."""
    xp = _library(array)
    return xp.asarray(values, dtype=xp.float64, device=array.device)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class CriticSettings:
    """The `critic` table of a learner.

    Attributes:
        learning_rate: The share of the way to the batch's best fit that one step goes.
        epochs: Steps on each batch.
        value_clip: From the second step on, a value gains nothing by moving further than this.
        warmup: The first updates train only the critic.
        layer: Whose hidden states a language model's head reads, counted down from -1. By default the highest
            frozen layer, whose states can be cached, and else the top.
        ridge: Damps the head's steps, as a share of the total variance of those states.
    """

    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    epochs: PositiveInt = 1
    value_clip: PositiveFloat = 0.5
    warmup: NonNegativeInt = 0
    layer: Annotated[int, Field(lt=0)] | None = None
    ridge: PositiveFloat = 1e-4


def head_for(policy: Trainable, settings: CriticSettings) -> ValueHead | ValueTable:
    if not isinstance(policy, HasStates):
        return ValueTable()
    device = float64_device(next(iter(policy.weights().values())).device)
    return ValueHead(policy, settings.layer, settings.ridge, device)


class Critic:
    """Supplies `value` or `token_values` to an estimator, and learns from the targets that it gives back."""

    def __init__(self, settings: CriticSettings, policy: Trainable, *, per_token: bool) -> None:
        self._settings, self._policy, self._per_token = settings, policy, per_token
        self.head = head_for(policy, settings)

    def annotate(self, steps: Steps) -> Steps:
        """Add the values, as they stand before the critic has seen this batch's rewards."""
        with gathered(self._policy):
            return self._annotate(steps)

    @on_first_rank  # which saves it
    def _annotate(self, steps: Steps) -> Steps:
        self._case, self._inputs = self.head.inputs(steps, per_token=self._per_token)
        values = self.head.predict(self._inputs)[self._case]
        columns: dict[str, Any] = {"value": values}
        if self._per_token:
            counts = token_counts(steps)
            columns = {"value": values[np.cumsum(counts) - counts], "token_values": as_lists(values, counts)}
        cut = steps.flag("truncated")
        if cut.any() and "next_observation" in steps:
            after = steps.take(cut)
            names = [name for name in ("observation", "prompt_tokens") if f"next_{name}" in steps]
            after = after.with_columns({name: after.arrow[f"next_{name}"] for name in names})
            case, inputs = self.head.inputs(after, per_token=False)
            columns["next_value"] = np.zeros(len(steps))
            columns["next_value"][cut] = self.head.predict(inputs)[case]
        return steps.with_columns(columns)

    @on_first_rank
    def learn(self, steps: Steps, sound: np.ndarray) -> dict[str, float]:
        """Fit the rows that were last annotated, where they are `sound` and have a target."""
        targets = self._targets(steps)
        known = np.isfinite(targets) & (np.repeat(sound, token_counts(steps)) if self._per_token else sound)
        return {"value_loss": self._fit(self.head, self._case[known], targets[known])} if known.any() else {}

    def _fit(self, head: ValueHead | ValueTable, case: Ints, targets: Floats) -> float:
        """Move the values of these inputs towards their targets, and return the loss before that."""
        size, target, old = len(self._inputs), torch.tensor(targets), torch.tensor(head.predict(self._inputs)[case])
        losses = []
        for _ in range(self._settings.epochs):
            value = torch.tensor(head.predict(self._inputs)[case], requires_grad=True)
            losses.append(value_loss(value, old, target, self._settings.value_clip).mean())
            [grad_outputs] = torch.autograd.grad(losses[-1], value)
            gradient = self._settings.learning_rate * np.bincount(case, grad_outputs.numpy(), size)
            head.descend(self._inputs, gradient, np.bincount(case, minlength=size) / len(case))
        return losses[0].item()

    def state_dict(self) -> dict[str, Any]:
        return self.head.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.head.state = dict(state)

    def _targets(self, steps: Steps) -> Floats:
        """The estimator's, or else the returns."""
        if self._per_token and "token_value_targets" in steps:
            return Tokens(steps, "token_values")["token_value_targets"]
        by_row = steps["value_target"] if "value_target" in steps else rewards_to_go(steps, 1)
        return np.repeat(by_row, token_counts(steps)) if self._per_token else by_row
