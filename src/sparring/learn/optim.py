"""A preconditioned optimiser for the thin matrices of a LoRA adapter."""

import sys
from collections.abc import Callable, Mapping
from math import isfinite

import torch
from torch import Tensor
from torch.optim.adam import adam

from sparring.core.errors import SparringError

# An optimiser over named weights, with a state that needs no pickle.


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


_WINDOW = 8
_DAMPING = 1e-6
_THICKEST = 128


class Shampoo(torch.optim.Optimizer):
    """Whitens each matrix's gradient along its long side, by its own last few gradients.

        step = G (C + damping * largest eigenvalue of C)^(-1/2),  C = mean of G'G over the window

    The prompts of one game look almost alike to a model, so most of a gradient says "this action more,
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
