from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring import catalogue
from sparring.credit.estimator import estimate, groups_without_signal
from sparring.learn.losses.kl import KL, KLKind
from sparring.learn.losses.loss import Positions
from sparring.learn.optimizer import Optimizer
from sparring.learn.schedule import Scheduled
from sparring.learn.shampoo import Shampoo
from sparring.policies.interface import Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats

_Beta = Annotated[float, Field(ge=0, lt=1)]


class _Batch(NamedTuple):
    """One value for each position of the update."""

    weight: Floats
    old_logprob: Floats
    advantage: Floats
    ref_logprob: Floats


@dataclass(kw_only=True, config={**catalogue.STRICT, "validate_default": True})
class PolicyGradient:
    """Advantages from an estimator, then gradient steps on a policy loss with KL and entropy terms.

        total = policy term + kl_coef * KL - entropy_coef * entropy

    Attributes:
        estimator: Gives the advantages, which are used as they are, with no second whitening.
        loss: The policy term, and how all three terms are summed.
        learning_rate, entropy_coef, kl_coef: A number, or a schedule such as {start=1e-3, end=0}.
        kl_kind: Which estimate of the divergence from the policy that training started with.
        epochs: Optimiser steps on each batch.
        optimizer: `shampoo`, for LoRA, tells similar prompts apart far sooner. Its rate is about 30 times Adam's.
        betas: Adam's. Self-play goes round in circles under momentum, so the first is 0.
        optimism: Looks this many steps ahead, which damps that circling further.
        weight_decay: Decoupled, as in AdamW.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
        invalid_penalty: An invalid move's advantage is at most 0, so that it is never credited with what
            a retry or a substitute earned, and this is taken off it.
    """

    estimator: Any = "mars"
    loss: Any = "reinforce"
    learning_rate: Scheduled = 1e-4  # type: ignore[assignment]
    entropy_coef: Scheduled = 0.0  # type: ignore[assignment]
    kl_coef: Scheduled = 0.0  # type: ignore[assignment]
    kl_kind: KLKind = "k3"
    epochs: PositiveInt = 1
    optimizer: Literal["adam", "shampoo"] = "adam"
    betas: tuple[_Beta, _Beta] = (0.0, 0.99)
    optimism: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    invalid_penalty: NonNegativeFloat = 0.0

    def __post_init__(self) -> None:
        self.estimator = catalogue.build("estimator", self.estimator)
        self.loss = catalogue.build("loss", self.loss)

    def attach(self, policy: Trainable, updates: int) -> None:
        self._policy, self._updates = policy, 0
        self.learning_rate, self.entropy_coef, self.kl_coef = (
            schedule.lasting(updates) for schedule in (self.learning_rate, self.entropy_coef, self.kl_coef)
        )
        self._optimizer = Optimizer(policy.weights, self._rule(), self.optimism)
        start = {} if self.kl_coef.always_zero else policy.weights()
        self._reference = {name: weight.detach().clone() for name, weight in start.items()}

    def update(self, steps: Steps) -> tuple[Steps, dict[str, float]]:
        self._updates += 1
        steps = estimate(self.estimator, steps)
        advantage = steps["advantage"]
        advantage = np.where(steps.flag("invalid"), np.minimum(advantage, 0) - self.invalid_penalty, advantage)
        steps = steps.with_columns({"advantage": advantage})
        rate = self.learning_rate(self._updates)
        metrics = {"learning_rate": rate, "groups_without_signal": groups_without_signal(steps)}
        trained = steps.take(~steps.flag("failed"))
        batch = self._batch(trained)
        for epoch in range(self.epochs if len(batch.weight) else 0):
            measured = self._backward(trained, batch)
            if epoch:
                del measured["ratio_gap"]  # only before the first step must it be 0
            metrics |= measured | {"grad_norm": self._optimizer.step(rate, self.max_grad_norm)}
        return steps, metrics

    def state_dict(self) -> dict[str, Any]:
        state = {"updates": self._updates, "optimizer": self._optimizer.state_dict(), "reference": self._reference}
        return state | ({"estimator": self.estimator.state_dict()} if hasattr(self.estimator, "state_dict") else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = self._policy.weights()
        self._updates = state["updates"]
        self._optimizer.load_state_dict(state["optimizer"])
        self._reference = {name: x.to(weights[name].device).clone() for name, x in state["reference"].items()}
        if "estimator" in state:
            self.estimator.load_state_dict(state["estimator"])

    def _rule(self) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.AdamW([{"params": []}], betas=self.betas, weight_decay=self.weight_decay, foreach=True)
        return Shampoo(list(self._policy.weights().values()), self.weight_decay)

    def _batch(self, steps: Steps) -> _Batch:
        if "token_logprobs" in steps:
            sampled = steps.arrow["token_logprobs"].combine_chunks()
            row, old = pc.list_parent_indices(sampled).to_numpy(), sampled.flatten().to_numpy()
        else:
            row, old = np.arange(len(steps)), steps["logprob"]
        reference = np.zeros(len(row))
        if len(row) and not self.kl_coef.always_zero:
            with torch.no_grad(), _swapped(self._policy.weights(), self._reference):
                for scores in self._policy.score(steps, entropy=False):
                    reference[scores.positions] = scores.logprob.cpu().numpy()
        return _Batch(self.loss.weights(steps.trajectories()[row]), old, steps["advantage"][row], reference)

    def _backward(self, steps: Steps, batch: _Batch) -> dict[str, float]:
        """Add up the gradient over all passes, and return what was measured on the way."""
        entropy_coef, kl_coef = self.entropy_coef(self._updates), self.kl_coef(self._updates)
        means: dict[str, float] = defaultdict(float)
        gap = 0.0
        for positions, logprob, entropy in self._policy.score(steps, entropy=entropy_coef > 0):
            weight, old, advantage, reference = (logprob.new_tensor(column[positions]) for column in batch)
            terms, logged = self.loss(Positions(logprob, old, advantage))
            if not self.kl_coef.always_zero:
                logged["kl"] = KL[self.kl_kind](logprob - reference)
                terms = terms + kl_coef * logged["kl"]
            loss = (weight * (terms - entropy_coef * entropy)).sum()
            if loss.requires_grad:  # it does not where every move was forced
                loss.backward()
            means["loss"] += loss.item()
            for name, values in logged.items():
                means[name] += values.sum().item() / len(batch.weight)
            gap = max(gap, (logprob - old).expm1().abs().max().item())
        return {**means, "ratio_gap": gap}


@contextmanager
def _swapped(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
    """Run the policy on other weights for a while. One that was added since is 0, as it was when it started."""
    own = {name: weight.data for name, weight in weights.items()}
    for name in own:
        weights[name].data = others[name] if name in others else torch.zeros_like(own[name])
    try:
        yield
    finally:
        for name, data in own.items():
            weights[name].data = data
