"""Adam, Shampoo and SGD over named weights, with clipping and a state without pickle; checks for divergence."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import isfinite
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from sparring.core.errors import SparringError
from sparring.distributed import ranks
from sparring.distributed.sharding import is_sharded, local

Weights = Callable[[], Mapping[str, Tensor]]  # asked at every step, because a table grows as it meets new states
State = dict[str, Tensor]  # what a rule remembers of one weight
Rule = Callable[[list[Tensor], list[State], float], None]  # steps these weights, at this learning rate
OptimizerKind = Literal["adam", "shampoo", "sgd"]

_ONE = torch.tensor(1.0)
_SHAMPOO_WINDOW = 8
_SHAMPOO_DAMPING = 1e-6
_SHAMPOO_MAX_RANK = 128
_RENAMED = {"mean": "exp_avg", "square": "exp_avg_sq"}  # Adam's moments in a network's checkpoint of version 0.1.0


def build_optimizer(
    weights: Weights,
    kind: OptimizerKind = "adam",
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = True,
    optimism: float = 0.0,
    fused: bool = True,
) -> "Optimizer":
    """The optimiser of any learner.

    Args:
        decoupled: Weight decay as in AdamW. Otherwise it is added to Adam's gradient, as an L2 penalty is.
        fused: Use Adam's fused kernel, where all weights are on the CPU. Elsewhere it would want its step counts on
            the device.
    """
    tensors = weights().values()
    if kind == "sgd":
        return Optimizer(weights, partial(_sgd, weight_decay=weight_decay), optimism)
    if kind == "shampoo":
        if not tensors or any(weight.dim() != 2 or min(weight.shape) > _SHAMPOO_MAX_RANK for weight in tensors):
            raise SparringError(
                f"shampoo trains only LoRA adapters, of rank {_SHAMPOO_MAX_RANK} or less. Set "
                "learner.optimizer=adam, with a learner.learning_rate that suits it."
            )
        return Optimizer(weights, partial(shampoo, weight_decay=weight_decay), optimism)
    fused = fused and all(weight.is_cpu for weight in tensors)
    settings: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": weight_decay}
    return Optimizer(weights, partial(_adam, decoupled=decoupled, fused=fused, **settings), optimism)


def numbered(weights: Iterable[Tensor]) -> Weights:
    """A fixed set of weights, named 0, 1, ..."""
    named = {str(index): weight for index, weight in enumerate(weights)}
    return lambda: named


class Optimizer:
    """An update rule over named weights, with gradient clipping and optimism.

    With optimism k, a step s becomes s + k * (s - the step before). The weights then stand k steps ahead, so
    each agent answers where the other is going and not where it was, which damps the circling of self-play.
    k = 1 is optimistic Adam (arXiv:1711.00141); a larger k, and this code, are our own reading.
    """

    def __init__(self, weights: Weights, rule: Rule, optimism: float = 0.0) -> None:
        self._weights, self._rule, self._optimism = weights, rule, optimism
        self._state: dict[Tensor, State] = defaultdict(dict)

    @classmethod
    def around(cls, own: torch.optim.Optimizer) -> Self:
        """Names the weights of a user's own torch optimiser by their order, so that its state can be stored."""
        named = cls(numbered(weight for group in own.param_groups for weight in group["params"]), lambda *_: own.step())
        named._state = own.state
        return named

    @property
    def weights(self) -> list[Tensor]:
        return list(self._weights().values())

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> float:
        """Apply the gradients and clear them. Returns their norm before clipping. A weight without one stays."""
        weights = [weight for weight in self.weights if weight.grad is not None]
        if not weights:
            return 0.0
        norm = clip_gradients([cast(Tensor, weight.grad) for weight in weights], max_norm)
        self.apply(weights, learning_rate)
        return norm

    def apply(self, weights: list[Tensor], learning_rate: float) -> None:
        """Apply these weights' gradients as they are, and clear them. Call it with autograd off."""
        before = {weight: weight.clone() for weight in weights} if self._optimism else {}
        self._rule(weights, [self._state[weight] for weight in weights], learning_rate)
        for weight in weights:
            weight.grad = None
        for weight, old in before.items():
            step, state = weight - old, self._state[weight]
            weight.add_(self._optimism * (step - state.get("last_step", 0)))
            state["last_step"] = step

    def reset(self) -> None:
        self._state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        state = self._state
        return {f"{name}/{key}": x for name, w in self._weights().items() for key, x in state.get(w, {}).items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        weights = self._weights()
        for path, tensor in state.items():
            name, _, key = path.rpartition("/")
            device = "cpu" if key == "step" else weights[name].device
            self._state[weights[name]][_RENAMED.get(key, key)] = tensor.to(device).clone()


def clip_gradients(gradients: list[Tensor], max_norm: float) -> float:
    """`clip_grad_norm_` without its grouping by device, which costs a small network as much as Adam's step."""
    sharded, gradients = is_sharded(gradients[0]), [*map(local, gradients)]
    total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if sharded:
        total = torch.linalg.vector_norm(total.new_tensor(ranks.all_gather(total.item(), "the gradient's norm")))
    norm = total.item()
    if not isfinite(norm):
        raise diverged("the gradient is not finite")
    if 0 < max_norm < norm:
        torch._foreach_mul_(gradients, max_norm / (total + 1e-6))
    return norm


def _sgd(weights: list[Tensor], states: list[State], rate: float, *, weight_decay: float) -> None:
    for weight in weights:
        weight.mul_(1 - rate * weight_decay).sub_(cast(Tensor, weight.grad), alpha=rate)


def _adam(
    weights: list[Tensor], states: list[State], rate: float, *, decoupled: bool, fused: bool, **settings: Any
) -> None:
    """`torch.optim`'s functional Adam. Its classes import torch's compiler, which takes longer than a small run."""
    for weight, state in zip(weights, states, strict=True):
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    gradients = [cast(Tensor, weight.grad) for weight in weights]
    means, squares, counts = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    settings |= {"lr": rate, "amsgrad": False, "maximize": False}
    if fused:  # the kernel itself, as the way to it takes a small network twice as long as the step
        torch._foreach_add_(counts, _ONE, alpha=1.0)
        kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        kernel(weights, gradients, means, squares, [], counts, **settings)
    else:
        (adamw if decoupled else adam)(weights, gradients, means, squares, [], counts, foreach=True, **settings)


def shampoo(weights: list[Tensor], states: list[State], rate: float, *, weight_decay: float = 0.0) -> None:
    """Shampoo for LoRA: whitens each matrix's gradient along its long side, by its last few gradients.

        step = G (C + damping * largest eigenvalue of C)^(-1/2),  C = mean of G'G over the window

    The prompts of one game look almost alike to a model, so most of a gradient says "this action more,
    everywhere", and what tells two situations apart is thousands of times weaker. Adam rescales coordinates
    and cannot separate the two; this does. C has low rank, so only a small Gram matrix is decomposed.

    One side of Shampoo (arXiv:1802.09568) over a window, as in GGT (arXiv:1806.02958). Our own reading.
    """
    for weight, state in zip(weights, states, strict=True):
        assert weight.grad is not None
        weight.mul_(1 - rate * weight_decay)
        wide = weight.shape[0] <= weight.shape[1]
        step = _whitened(weight.grad, state) if wide else _whitened(weight.grad.T, state).T
        weight.sub_(step, alpha=rate)


def _whitened(gradient: Tensor, state: State) -> Tensor:
    rank = len(gradient)
    older = state["window"][-(_SHAMPOO_WINDOW - 1) * rank :] if "window" in state else gradient[:0]
    state["window"] = torch.cat([older, gradient])
    # float32 would lose the small eigenvalues, which are the point.
    window = state["window"].to(float64_device(gradient.device)).double()
    values, vectors = torch.linalg.eigh(window @ window.T * rank / len(window))
    scale = (values.clamp(min=0) + _SHAMPOO_DAMPING * values[-1] + 1e-30).rsqrt()
    return ((vectors[-rank:] * scale) @ vectors.T @ window).to(gradient)


def float64_device(device: torch.device) -> torch.device:
    """Where to solve in float64 for a model on this device: on the same, except that MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def diverged(sign: str) -> SparringError:
    return SparringError(f"Training has diverged: {sign}. Lower learner.learning_rate.")


@torch.no_grad()
def check_weights(weights: list[Tensor]) -> None:
    if weights and not torch.stack(torch._foreach_norm([*map(local, weights)])).isfinite().all():
        raise diverged("a weight is not finite")


def check_metrics(metrics: Mapping[str, float]) -> None:
    for name, value in metrics.items():
        if not isfinite(value):
            raise diverged(f"{name} is not finite")


def check_values(values: Tensor, max_value: float) -> None:
    """Stop a run whose value estimates have blown up."""
    size = values.detach().abs().max().item() if values.numel() else 0.0
    if not size <= max_value:  # also true of NaN
        raise diverged(f"a value has reached {size:.3g}, past learner.max_value")
