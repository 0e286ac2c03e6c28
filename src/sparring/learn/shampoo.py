"""A preconditioned optimiser for the thin matrices of a LoRA adapter."""

import torch
from torch import Tensor

from sparring.errors import SparringError

_WINDOW = 8
_DAMPING = 1e-6
_THICKEST = 128


class Shampoo(torch.optim.Optimizer):
    """Whitens each matrix's gradient along its long side, by its own last few gradients.

        step = G (C + damping * largest eigenvalue of C)^(-1/2),  C = mean of G'G over the window

    The prompts of one game look almost alike to a model, so most of a gradient says "this move more,
    everywhere", and what tells two situations apart is thousands of times weaker. Adam rescales coordinates
    and cannot separate the two; this does. C has low rank, so only a small Gram matrix is decomposed.

    One side of Shampoo (arXiv:1802.09568) over a window, as in GGT (arXiv:1806.02958). Our own reading.
    """

    def __init__(self, weights: list[Tensor], weight_decay: float) -> None:
        if not weights or any(weight.dim() != 2 or min(weight.shape) > _THICKEST for weight in weights):
            raise SparringError(
                f"shampoo trains only LoRA adapters, of rank {_THICKEST} or less. Set learner.optimizer=adam, "
                "with a learner.learning_rate that suits it."
            )
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    wide = weight.shape[0] <= weight.shape[1]
                    step = self._whitened(weight.grad if wide else weight.grad.T, self.state[weight])
                    weight.sub_(step if wide else step.T, alpha=group["lr"])

    @staticmethod
    def _whitened(gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        rank = len(gradient)
        older = state["window"][-(_WINDOW - 1) * rank :] if "window" in state else gradient[:0]
        state["window"] = torch.cat([older, gradient])
        window = state["window"].cpu().double()  # float32 would lose the small eigenvalues, which are the point
        values, vectors = torch.linalg.eigh(window @ window.T * rank / len(window))
        scale = (values.clamp(min=0) + _DAMPING * values[-1] + 1e-30).rsqrt()
        return ((vectors[-rank:] * scale) @ vectors.T @ window).to(gradient)
