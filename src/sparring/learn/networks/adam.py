from collections.abc import Mapping
from math import isfinite

import torch
from torch import Tensor
from torch.optim.adam import adam

from sparring.learn.optimizer import diverged


class Adam:
    """PyTorch's fused kernel, called directly. For a small network its optimiser class costs more than the step."""

    def __init__(
        self,
        weights: list[Tensor],
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights, self._betas, self._eps, self._weight_decay = weights, betas, eps, weight_decay
        self._state = [(torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros(())) for weight in weights]

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> float:
        """Apply the gradients and clear them. Returns their norm before clipping. A weight without one stays."""
        moving = [(w, w.grad, *state) for w, state in zip(self.weights, self._state, strict=True) if w.grad is not None]
        weights, gradients, means, squares, steps = map(list, zip(*moving, strict=True))
        if not isfinite(norm := torch.cat([gradient.view(-1) for gradient in gradients]).norm().item()):
            raise diverged("the gradient is not finite")
        adam(
            *(weights, gradients, means, squares, [], steps),
            fused=True,
            grad_scale=torch.tensor(norm / max_norm) if 0 < max_norm < norm else None,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=self._eps,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        names = ("mean", "square", "step")
        return {f"{i}/{name}": x for i, state in enumerate(self._state) for name, x in zip(names, state, strict=True)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
