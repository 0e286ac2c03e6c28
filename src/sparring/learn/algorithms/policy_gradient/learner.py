"""The policy-gradient learner: REINFORCE, PPO, GRPO and their kin, for tables, networks and language models."""

from collections.abc import Mapping, Set
from dataclasses import field
from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, TypeAdapter

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import (
    asked_for,
    check_trainable,
    estimate,
    groups_without_signal,
    in_group_with_signal,
    needs_of,
)
from sparring.credit.importance import Importance
from sparring.credit.markers import Markers
from sparring.credit.tokens import Tokens, token_counts
from sparring.games.base import GameInfo
from sparring.learn.algorithms.base import Learner, Metrics, configurable
from sparring.learn.algorithms.policy_gradient.critic import Critic, CriticSettings
from sparring.learn.algorithms.policy_gradient.objective import (
    DISTRIBUTIONS,
    NOT_COLUMNS,
    ActionGrid,
    Batch,
    Objective,
    Weighted,
    merged_by_state,
)
from sparring.learn.algorithms.policy_gradient.subgoal_critic import HIGHER_VALUES, SubgoalCritic
from sparring.learn.losses import Loss, Term
from sparring.learn.losses.terms import EntropyBonus, KLKind, KLPenalty, SelfImitation
from sparring.learn.model import logprobs, nll_backward
from sparring.learn.optim import OptimizerKind
from sparring.learn.schedule import Schedule, default_rate
from sparring.learn.weights import WeightVersions
from sparring.policies.base import HasStates, Trainable
from sparring.tables import Steps

_Beta = Annotated[float, Field(ge=0, lt=1)]
_OneOrMore = Annotated[tuple[Any, ...], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
_SCHEDULE: TypeAdapter[Schedule] = TypeAdapter(Schedule)
_REFERENCE_SCORES = {"ref_logprob", "ref_token_logprobs"}


@configurable
class PolicyGradient(Learner):
    """Policy gradient: advantages from an estimator, then optimiser steps on a policy loss and further terms.

        total = policy loss + kl_coef * KL - entropy_coef * entropy + each term times its coef

    Paper: those of its estimator and its loss.
    Follows: our own design for putting them together.

    Attributes:
        estimator: Gives the advantages, which are used as they are, with no second whitening.
        loss: The policy loss, and how all terms are aggregated.
        terms: Further loss terms, such as `file.py:Class(coef=0.1)`.
        learning_rate: A number, or a schedule such as {start=1e-3, end=0}. By default 0.05 for a table, 3e-3 for a
            network, and 1e-4 for a language model.
        entropy_coef, kl_coef: The weights of the entropy bonus and the KL penalty, as numbers or schedules.
        kl_kind: The estimator of the KL divergence from the reference, the policy that training started with.
        reference_every: After so many updates the reference moves to the policy, as in NashPG. 0: never.
        reference_rate: The share of the way that its weights then go. 1 resets it.
        epochs: Optimiser steps on each batch.
        optimizer: `adam`, `sgd` or `shampoo`. The last, for LoRA, tells similar prompts apart far sooner. Its rate is
            about 30 times Adam's.
        betas: Adam's. Self-play goes round in circles under momentum, so the first is 0.
        optimism: Looks this many steps ahead, which damps that circling further.
        weight_decay: Decoupled, as in AdamW.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
        invalid_penalty: An invalid action's advantage is at most 0, so that it is never credited with what
            a retry or a substitute earned, and this is taken off it.
        markers: Regular expressions by name, which find the parts of a reply and give the columns of those names.
        critic: Used if the estimator needs values.
        imitation_coef: Adds this times the mean of -logprob over the episodes with a return above 0.
        skip_constant_groups: Leave groups without a signal out of the loss, and out of its denominator.
        sync_every: The sampler gets the new weights only after this many updates.
        importance: Corrects for a stale sampler with a weight, and takes the ratio against the weights before the
            update. It is on by default for a sampler other than the local one.
    """

    data_parallel: ClassVar[bool] = True

    estimator: Any = "mars"
    loss: Any = "reinforce"
    terms: _OneOrMore = ()
    learning_rate: Schedule | None = None
    entropy_coef: Schedule = 0.0  # type: ignore[assignment]
    kl_coef: Schedule = 0.0  # type: ignore[assignment]
    kl_kind: KLKind = "k3"
    reference_every: NonNegativeInt = 0
    reference_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    epochs: PositiveInt = 1
    optimizer: OptimizerKind = "adam"
    betas: tuple[_Beta, _Beta] = (0.0, 0.99)
    optimism: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: NonNegativeFloat = 1.0
    invalid_penalty: NonNegativeFloat = 0.0
    markers: dict[str, str] = field(default_factory=dict)
    critic: CriticSettings = CriticSettings()
    imitation_coef: NonNegativeFloat = 0.0
    skip_constant_groups: bool = False
    sync_every: PositiveInt = 1
    importance: Importance | None = None

    def __post_init__(self) -> None:
        self.estimator = registry.build("estimator", self.estimator)
        self.loss = _build(self.loss, Loss)
        own = [_build(spec, Term) for spec in self.terms]
        self.terms = tuple(registry.describe("loss", term, spec) for term, spec in zip(own, self.terms, strict=True))
        built_in = [
            EntropyBonus(coef=self.entropy_coef),
            KLPenalty(coef=self.kl_coef, estimator=self.kl_kind),
            SelfImitation(coef=self.imitation_coef),  # type: ignore[arg-type]
        ]
        self._terms = [(term, term.coef) for term in built_in if not term.coef.always_zero]
        self._terms += [(term, _SCHEDULE.validate_python(term.coef)) for term in own]
        self._loss_needs = {*needs_of(self.loss), *(name for term, _ in self._terms for name in needs_of(term))}
        self._markers = Markers(self.markers)
        if unmarked := [name for name in getattr(self.estimator, "blocks", ()) if name not in self.markers]:
            raise SparringError(
                f"The block {unmarked[0]!r} needs a pattern that ends it, as learner.markers.{unmarked[0]}."
            )
        if "parent_episode" in self.needs and not hasattr(self.estimator, "forks"):
            raise SparringError("An estimator that needs `parent_episode` says where to fork, with `forks(moves)`.")
        if self.importance and self.loss.corrects_sampler:
            raise SparringError("This loss corrects for the sampler by itself. Leave learner.importance out.")
        if self.reference_every and not self.needs & {*_REFERENCE_SCORES, "ref_return", "teacher_token_logprobs"}:
            raise SparringError(
                "reference_every moves a reference that nothing uses. Set learner.kl_coef, or the loss "
                "mmd(magnet=reference)."
            )

    @property
    def needs(self) -> Set[str]:
        reference = {"ref_logprob"} if "ref_distribution" in self._loss_needs else set()
        return asked_for(self.estimator) | (self._loss_needs - NOT_COLUMNS) | reference

    @property
    def clones(self) -> bool:
        return bool(getattr(self.estimator, "clones", False))

    def build(self) -> None:
        policy, needs = self.policy, self.needs
        offered = [set(GameInfo(game).columns) for game in self.context.games]
        self._from_games = set.intersection(*offered) if offered else set()
        given = self._from_games | self._markers.columns
        check_trainable(
            [x for x in needs_of(self.estimator) if x not in given], has_tokens=isinstance(policy, HasStates)
        )
        self._planned = self.context.updates
        self.learning_rate = self.learning_rate or default_rate(policy, self.optimizer, for_language_model=1e-4)
        settings = {"betas": self.betas, "weight_decay": self.weight_decay, "optimism": self.optimism}
        self._model = self.build_model(policy, self.optimizer, fused=False, **settings)
        if not (self.importance or self._weights.samples_exactly or self.loss.corrects_sampler or self.clones):
            self.importance = Importance()
        self._critic = None if self.context.exact else _critic_for(needs, self.critic, policy)

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        steps = self._annotate(steps)
        steps = steps if self.context.exact else estimate(self.estimator, steps, others)
        steps = _penalise_invalid(steps, self.invalid_penalty)
        return steps if "embedding" in self._loss_needs else steps.without("embedding")  # it would dwarf a stored table

    def learn(self, steps: Steps) -> Metrics:
        if not self.updates:
            self._optimizer.reset()  # a warm start's gradients have another scale
        rows = ~steps.in_failed_episode()
        metrics: Metrics = {"groups_without_signal": groups_without_signal(steps)}
        if "teacher_logprob" in steps:
            metrics["teacher_kl"] = float((steps["logprob"] - steps["teacher_logprob"])[rows].mean())
        if self._critic:
            metrics |= self._critic.learn(steps, rows)
        if self.skip_constant_groups:
            rows &= in_group_with_signal(steps)
        if not self._critic or self.updates >= self.critic.warmup:
            steps = steps.take(rows)
            if self.loss.by_state and len(steps):
                steps = merged_by_state(steps, self.loss.aggregate)
            metrics |= self._improve(Batch(steps))
        return metrics

    def imitate(self, steps: Steps, learning_rate: float | None) -> dict[str, float]:
        steps = steps.take(~steps.flag("invalid"))
        if not len(steps):
            return {}
        rate = learning_rate or self.current_rate()
        loss = nll_backward(self._model, steps, int(token_counts(steps).sum()))
        return {"learning_rate": rate, "loss": loss, "grad_norm": self._model.optim_step(rate, self.max_grad_norm)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"planned": self._planned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._planned = state.get("planned", self._planned)

    @property
    def _weights(self) -> WeightVersions:
        assert self.context.weights
        return self.context.weights

    def _annotate(self, steps: Steps) -> Steps:
        """Add the columns that take the learner's own model, critic or counter."""
        needs, steps = self.needs, self._markers.annotate(steps)
        # A game may have had nothing to say in this batch.
        columns: dict[str, Any] = {name: pa.nulls(len(steps)) for name in sorted(self._from_games) if name not in steps}
        if "progress" in needs:
            columns["progress"] = np.full(len(steps), min(1.0, self.updates / max(self._planned, 1)))
        if needs & _REFERENCE_SCORES:
            tokens = Tokens(steps, "token_logprobs")
            with self._weights.scoring_as_reference():
                scores = logprobs(self._model, steps)
            columns["ref_logprob"] = np.bincount(tokens.row, scores, len(steps))
            columns["ref_token_logprobs"] = tokens.lists(scores)
        steps = steps.with_columns(columns)
        return self._critic.annotate(steps) if self._critic else steps

    def _improve(self, batch: Batch) -> dict[str, float]:
        if not batch.counted.any():
            return {}
        objective = Objective(
            self._model,
            batch,
            self.loss,
            [Weighted(term, self.current(coef)) for term, coef in self._terms],
            importance=self.importance,
            on_policy=self._on_policy(batch.steps),
            grid=self._action_grid(batch),
            current=self.current,
        )
        metrics: dict[str, float] = {}
        for epoch in range(self.epochs):
            measured = objective.backward()
            if epoch:
                del measured["ratio_gap"]  # it is about the sampler, so only the first step's counts
            metrics |= measured | {"grad_norm": self._model.optim_step(self.current_rate(), self.max_grad_norm)}
        return metrics

    def _on_policy(self, steps: Steps) -> bool:
        """Whether the trainer's own engine sampled every row, from the newest weights and with no hint."""
        stale = "policy_version" in steps and (steps["policy_version"] != self._weights.latest).any()
        return self._weights.samples_exactly and not stale and not steps.flag("hinted").any()

    def _action_grid(self, batch: Batch) -> ActionGrid | None:
        if not self._loss_needs & DISTRIBUTIONS:
            return None
        grid = ActionGrid(batch, self.policy)
        if "ref_distribution" in self._loss_needs:
            with self._weights.scoring_as_reference():
                grid.reference = grid.distribution(self._model)
        return grid


def _critic_for(needs: Set[str], settings: CriticSettings, policy: Trainable) -> Critic | None:
    if not needs.isdisjoint(HIGHER_VALUES):
        return SubgoalCritic(settings, policy)
    return Critic(settings, policy, per_token="token_values" in needs) if needs & {"value", "token_values"} else None


def _build(spec: Any, base: type) -> Any:
    built = registry.build("loss", spec)
    if not isinstance(built, base):
        setting = "learner.loss" if base is Loss else "learner.terms"
        raise SparringError(
            f"{type(built).__name__} is in {setting}, so it must subclass sparring.learn.losses.{base.__name__}."
        )
    return built


def _penalise_invalid(steps: Steps, penalty: float) -> Steps:
    """An invalid action is never credited with what a retry or a substitute earned. A teacher's praise stands."""
    invalid = steps.flag("invalid")
    if "token_advantages" in steps:
        tokens = Tokens(steps, "token_advantages")
        values = tokens["token_advantages"]
        capped = values.clip(max=tokens["teacher_advantages"] if "teacher_advantages" in steps else 0) - penalty
        return steps.with_columns(tokens.columns(np.where(invalid[tokens.row], capped, values)))
    values = steps["advantage"]
    return steps.with_columns({"advantage": np.where(invalid, values.clip(max=0) - penalty, values)})
