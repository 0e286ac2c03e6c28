"""AdamW over named weights, with a state that needs no pickle."""

import sys
from collections.abc import Callable, Mapping
from math import isfinite

import torch
from torch import Tensor

from sparring.errors import SparringError


class Optimizer:
    """`weights` is asked again at every step, because a table grows as it meets new states."""

    def __init__(self, weights: Callable[[], Mapping[str, Tensor]], betas: tuple[float, float], decay: float) -> None:
        self._weights = weights
        self._adam = torch.optim.AdamW([{"params": []}], betas=betas, weight_decay=decay, foreach=True)

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Apply the gradients and clear them. Returns their norm before clipping."""
        weights = list(self._weights().values())
        self._adam.param_groups[0].update(params=weights, lr=learning_rate)
        norm = float(torch.nn.utils.clip_grad_norm_(weights, max_norm or sys.float_info.max))
        if not isfinite(norm):
            raise SparringError("Training has diverged: the gradient is not finite. Lower learner.learning_rate.")
        self._adam.step()
        self._adam.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        state = self._adam.state
        return {f"{name}/{key}": x for name, w in self._weights().items() for key, x in state.get(w, {}).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        weights = self._weights()
        for path, tensor in state.items():
            name, _, key = path.rpartition("/")
            self._adam.state[weights[name]][key] = tensor.to("cpu" if key == "step" else weights[name].device).clone()
