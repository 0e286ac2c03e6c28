"""An optimiser over named weights, with a state that needs no pickle."""

import sys
from collections.abc import Callable, Mapping
from math import isfinite

import torch
from torch import Tensor

from sparring.errors import SparringError


def diverged(sign: str) -> SparringError:
    return SparringError(f"Training has diverged: {sign}. Lower learner.learning_rate.")


class Optimizer:
    """Drives a torch optimiser. `weights` is asked at every step, because a table grows as it meets new states.

    With optimism k, a step s becomes s + k * (s - the step before). The weights then stand k steps ahead, so
    each player answers where the other is going and not where it was, which damps the circling of self-play.
    k = 1 is optimistic Adam (arXiv:1711.00141); a larger k, and this code, are our own reading.
    """

    def __init__(
        self, weights: Callable[[], Mapping[str, Tensor]], rule: torch.optim.Optimizer, optimism: float
    ) -> None:
        self._weights, self._rule, self._optimism = weights, rule, optimism

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Apply the gradients and clear them. Returns their norm before clipping."""
        weights = list(self._weights().values())
        self._rule.param_groups[0].update(params=weights, lr=learning_rate)
        norm = float(torch.nn.utils.clip_grad_norm_(weights, max_norm or sys.float_info.max))
        if not isfinite(norm):
            raise diverged("the gradient is not finite")
        before = {weight: weight.detach().clone() for weight in weights if self._optimism and weight.grad is not None}
        self._rule.step()
        self._rule.zero_grad()
        with torch.no_grad():
            for weight, old in before.items():
                step, state = weight - old, self._rule.state[weight]
                weight += self._optimism * (step - state.get("last_step", 0))
                state["last_step"] = step
        return norm

    def reset(self) -> None:
        self._rule.state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        state = self._rule.state
        return {f"{name}/{key}": x for name, w in self._weights().items() for key, x in state.get(w, {}).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        weights = self._weights()
        for path, tensor in state.items():
            name, _, key = path.rpartition("/")
            self._rule.state[weights[name]][key] = tensor.to("cpu" if key == "step" else weights[name].device).clone()
