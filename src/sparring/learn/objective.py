"""The gradient of one optimiser step: the policy term, with KL, entropy and imitation."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparring.credit.tokens import token_counts
from sparring.learn.batch import Batch
from sparring.learn.losses.importance import Importance
from sparring.learn.losses.loss import Loss, Positions
from sparring.policies.interface import Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats


class Terms(NamedTuple):
    """What is added to the policy term. `kl` takes logprob - `reference`."""

    entropy_coef: float
    imitation_coef: float
    kl_coef: float
    kl: Callable[[Tensor], Tensor]
    reference: Floats | None


class Objective:
    """Fixes all that depends on the whole batch, so that any split into passes gives the same gradient.

    `stale` says that the batch was sampled by earlier weights. If it was not, the old log-probabilities are the
    trainer's own, before its first step: the sampler's differ from them by rounding, on which clipping must not act.
    """

    def __init__(
        self, policy: Trainable, batch: Batch, loss: Loss, terms: Terms, importance: Importance | None, *, stale: bool
    ) -> None:
        self._policy, self._batch, self._loss, self._terms = policy, batch, loss, terms
        self._now: Floats | None = None  # the log-probabilities at the present weights, once known
        counted = batch.counted
        self._weight = batch.spread(loss.weights(batch.sequence[counted]))
        self._imitation = terms.imitation_coef * batch.won / max(batch.won.sum(), 1)
        self._old = batch.sampled if stale or loss.corrects_sampler else None  # None: the first pass gives them
        self._correction = np.ones(len(counted))
        if importance:
            self._old = self._current()
            self._correction = batch.spread(importance((self._old - batch.sampled)[counted], batch.sequence[counted]))

    def backward(self) -> dict[str, float]:
        """Add up the gradient over all passes, and return what was measured on the way."""
        batch, terms = self._batch, self._terms
        shared = self._shared_log_ratio()
        means: dict[str, float] = defaultdict(float)
        gap, scored = 0.0, np.zeros(len(batch.turn))
        for places, logprob, entropy in self._policy.score(batch.steps, entropy=terms.entropy_coef > 0):
            scored[places] = logprob.detach().cpu().numpy()
            before = scored if self._old is None else self._old
            columns = (self._weight, before, batch.advantage, batch.counted, self._correction, self._imitation)
            weight, old, advantage, counted, correction, imitation = (logprob.new_tensor(x[places]) for x in columns)
            ratio = None if shared is None else logprob.new_tensor(shared[places])
            summands, logged = self._loss(Positions(logprob, old, advantage, ratio))
            summands = summands * correction - terms.entropy_coef * entropy
            if terms.reference is not None:
                logged["kl"] = terms.kl(logprob - logprob.new_tensor(terms.reference[places]))
                summands = summands + terms.kl_coef * logged["kl"]
            loss = (weight * summands - imitation * logprob).sum()
            if loss.requires_grad:  # it does not where every move was forced
                loss.backward()
            means["loss"] += loss.item()
            for name, values in logged.items():
                means[name] += (values * counted).sum().item() / int(batch.counted.sum())
            gap = max(gap, (logprob - logprob.new_tensor(batch.sampled[places])).expm1().abs().max().item())
        self._old = scored if self._old is None else self._old
        self._now = None  # a step is about to be taken
        return {**means, "ratio_gap": gap}

    def _shared_log_ratio(self) -> Floats | None:
        """A turn or an episode may span passes, so a ratio that it shares takes a pass of its own."""
        if not self._loss.shares_ratio:
            return None
        batch, counted = self._batch, self._batch.counted
        gap = np.zeros(counted.sum()) if self._old is None else (self._current() - self._old)[counted]
        return batch.spread(self._loss.shared_log_ratio(gap, batch.turn[counted], batch.sequence[counted]))

    def _current(self) -> Floats:
        if self._now is None:
            self._now = logprobs(self._policy, self._batch.steps, len(self._batch.turn))
        return self._now


def imitation_loss(policy: Trainable, steps: Steps) -> float:
    """Add the gradient of the mean -logprob over all positions, and return that mean."""
    total, positions = 0.0, int(token_counts(steps).sum())
    for scores in policy.score(steps, entropy=False):
        if (loss := -scores.logprob.sum() / positions).requires_grad:
            loss.backward()
        total += loss.item()
    return total


@torch.no_grad()
def logprobs(policy: Trainable, steps: Steps, positions: int) -> Floats:
    result = np.zeros(positions)
    for scores in policy.score(steps, entropy=False):
        result[scores.positions] = scores.logprob.cpu().numpy()
    return result
