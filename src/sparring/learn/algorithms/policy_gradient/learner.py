"""Earlier weights of the policy in training: the reference, and a stale sampler."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.columns import check_trainable
from sparring.credit.estimator import (
    asked_for,
    estimate,
    groups_without_signal,
    in_group_with_signal,
)
from sparring.credit.tokens import Tokens
from sparring.learn.algorithms.base import Learner, Metrics, configurable
from sparring.learn.algorithms.policy_gradient.critic import Critic, CriticSettings
from sparring.learn.algorithms.policy_gradient.objective import (
    Batch,
    Objective,
    Terms,
    imitation_loss,
    logprobs,
    penalise_invalid,
)
from sparring.learn.losses.importance import Importance
from sparring.learn.losses.terms import KL, KLKind
from sparring.learn.optim import Optimizer, Shampoo
from sparring.learn.schedule import Scheduled, default_rate
from sparring.policies.base import HasStates, Trainable
from sparring.tables import Steps


def snapshot(policy: Trainable) -> dict[str, Tensor]:
    return {name: weight.detach().clone() for name, weight in policy.weights().items()}


@contextmanager
def scoring_as(policy: Trainable, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Score on other weights for a while. The policy does not notice, so what it kept from sampling survives."""
    own = snapshot(policy)
    _assign(policy, weights)
    try:
        yield
    finally:
        _assign(policy, own)


@contextmanager
def playing_as(policy: Trainable, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Play on other weights for a while. No cached result crosses in or out."""
    with scoring_as(policy, weights), policy.learning():
        yield


def _assign(policy: Trainable, weights: Mapping[str, Tensor]) -> None:
    for name, weight in policy.weights().items():
        if name in weights:
            weight.data.copy_(weights[name])
        else:
            weight.data.zero_()  # it was added since, and started at 0


_Beta = Annotated[float, Field(ge=0, lt=1)]
_REFERENCE_SCORES = {"ref_logprob", "ref_token_logprobs"}


@configurable
class PolicyGradient(Learner):
    """Advantages from an estimator, then gradient steps on a policy loss with KL and entropy terms.

        total = policy term + kl_coef * KL - entropy_coef * entropy

    Paper: those of its estimator and its loss.
    Follows: our own design for putting them together.

    Attributes:
        estimator: Gives the advantages, which are used as they are, with no second whitening.
        loss: The policy term, and how all three terms are summed.
        learning_rate: A number, or a schedule such as {start=1e-3, end=0}. By default 0.05 for a table, 3e-3 for a
            network, and 1e-4 for a language model.
        entropy_coef, kl_coef: Numbers or schedules.
        kl_kind: Which estimate of the divergence from the policy that training started with.
        epochs: Optimiser steps on each batch.
        optimizer: `shampoo`, for LoRA, tells similar prompts apart far sooner. Its rate is about 30 times Adam's.
        betas: Adam's. Self-play goes round in circles under momentum, so the first is 0.
        optimism: Looks this many steps ahead, which damps that circling further.
        weight_decay: Decoupled, as in AdamW.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
        invalid_penalty: An invalid action's advantage is at most 0, so that it is never credited with what
            a retry or a substitute earned, and this is taken off it.
        critic: Used if the estimator needs values.
        imitation_coef: Adds this times the mean of -logprob over the episodes with a return above 0.
        skip_constant_groups: Leave groups without a signal out of the loss, and out of its denominator.
        sync_every: The sampler gets the new weights only after this many updates.
        importance: Corrects for that with a weight, and takes the ratio against the weights before the update.
    """

    data_parallel: ClassVar[bool] = True

    estimator: Any = "mars"
    loss: Any = "reinforce"
    learning_rate: Scheduled | None = None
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
    critic: CriticSettings = CriticSettings()
    imitation_coef: NonNegativeFloat = 0.0
    skip_constant_groups: bool = False
    sync_every: PositiveInt = 1
    importance: Importance | None = None

    def __post_init__(self) -> None:
        self.estimator = registry.build("estimator", self.estimator)
        self.loss = registry.build("loss", self.loss)
        self._asked = asked_for(self.estimator)
        check_trainable(getattr(self.estimator, "needs", ()), has_tokens=True)
        if self.importance and self.loss.corrects_sampler:
            raise SparringError("This loss corrects for the sampler by itself. Leave learner.importance out.")

    def build(self) -> None:
        policy, updates = self.policy, self.context.updates
        check_trainable(getattr(self.estimator, "needs", ()), has_tokens=isinstance(policy, HasStates))
        self._planned = updates
        self.learning_rate = self.learning_rate or default_rate(policy, self.optimizer, for_language_model=1e-4)
        self._rate, self._entropy_coef, self._kl_coef = (
            partial(schedule, updates=updates) for schedule in (self.learning_rate, self.entropy_coef, self.kl_coef)
        )
        self._optimizer = Optimizer(policy.weights, self._rule(), self.optimism)
        self._scores_reference = not self.kl_coef.always_zero or bool(self._asked & _REFERENCE_SCORES)
        self._take_snapshots()
        needs_critic, per_token = self._asked & {"value", "token_values"}, "token_values" in self._asked
        self._critic = Critic(self.critic, policy, per_token=per_token) if needs_critic else None

    def sampling(self) -> AbstractContextManager[None]:
        return playing_as(self.policy, self._sampler) if self._stale else nullcontext()

    def reference(self) -> AbstractContextManager[None]:
        return playing_as(self.policy, self._reference)

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        steps = penalise_invalid(estimate(self.estimator, self._annotate(steps), others), self.invalid_penalty)
        return steps.without("embedding")  # it would dwarf the rest of a stored table

    def learn(self, steps: Steps) -> Metrics:
        if not self.updates:
            self._optimizer.reset()  # imitation's gradients have another scale
        sound, number = ~steps.in_failed_episode(), self.updates + 1
        metrics: Metrics = {"groups_without_signal": groups_without_signal(steps)}
        if self._critic:
            metrics |= self._critic.learn(steps, sound)
        if not self._critic or number > self.critic.warmup:
            rows = sound & in_group_with_signal(steps) if self.skip_constant_groups else sound
            metrics |= self._improve(Batch(steps.take(rows)), number)
        if self.sync_every > 1 and number % self.sync_every == 0:
            self._sampler = snapshot(self.policy)
        return metrics

    def imitate(self, steps: Steps, learning_rate: float | None) -> dict[str, float]:
        if not len(shown := steps.take(~steps.flag("invalid"))):
            return {}
        rate, loss = learning_rate or self._rate(1), imitation_loss(self.policy, shown)
        metrics = {"learning_rate": rate, "loss": loss, "grad_norm": self._optimizer.step(rate, self.max_grad_norm)}
        self._take_snapshots()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        state = {"updates": self.updates, "planned": self._planned, "optimizer": self._optimizer.state_dict()}
        state |= {"reference": self._reference, "sampler": self._sampler}
        state |= {"critic": self._critic.head.state} if self._critic else {}
        return state | ({"estimator": self.estimator.state_dict()} if hasattr(self.estimator, "state_dict") else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = self.policy.weights()
        self.updates, self._planned = state["updates"], state.get("planned", self._planned)
        self._optimizer.load_state_dict(state["optimizer"])
        self._reference, self._sampler = (
            {name: x.to(weights[name].device).clone() for name, x in state.get(key, {}).items()}
            for key in ("reference", "sampler")
        )
        if self._critic:
            self._critic.head.state = state["critic"]
        if "estimator" in state:
            self.estimator.load_state_dict(state["estimator"])

    @property
    def _stale(self) -> bool:
        return self.updates % self.sync_every > 0

    def _take_snapshots(self) -> None:
        self._reference = snapshot(self.policy) if self._scores_reference or "ref_return" in self._asked else {}
        self._sampler = snapshot(self.policy) if self.sync_every > 1 else {}

    def _rule(self) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.AdamW([{"params": []}], betas=self.betas, weight_decay=self.weight_decay, foreach=True)
        return Shampoo(list(self.policy.weights().values()), self.weight_decay)

    def _annotate(self, steps: Steps) -> Steps:
        """Add the columns that only the learner knows."""
        columns: dict[str, Any] = {}
        if "progress" in self._asked:
            columns["progress"] = np.full(len(steps), min(1.0, self.updates / max(self._planned, 1)))
        if self._scores_reference:
            tokens = Tokens(steps, "token_logprobs")
            with scoring_as(self.policy, self._reference):
                scores = logprobs(self.policy, steps, len(tokens.row))
            columns["ref_logprob"] = np.bincount(tokens.row, scores, len(steps))
            columns["ref_token_logprobs"] = tokens.lists(scores)
        steps = steps.with_columns(columns)
        return self._critic.annotate(steps) if self._critic else steps

    def _improve(self, batch: Batch, number: int) -> dict[str, float]:
        if not batch.counted.any():
            return {}
        reference = None if self.kl_coef.always_zero else Tokens(batch.steps, "token_logprobs")["ref_token_logprobs"]
        entropy_coef, kl_coef = self._entropy_coef(number), self._kl_coef(number)
        terms = Terms(entropy_coef, self.imitation_coef, kl_coef, KL[self.kl_kind], reference)
        objective = Objective(self.policy, batch, self.loss, terms, self.importance, stale=self._stale)
        metrics: dict[str, float] = {}
        for epoch in range(self.epochs):
            measured = objective.backward()
            if epoch:
                del measured["ratio_gap"]  # it is about the sampler, so only the first step's counts
            metrics |= measured | {"grad_norm": self._optimizer.step(self._rate(number), self.max_grad_norm)}
        return metrics
