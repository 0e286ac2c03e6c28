"""The gradient of one optimiser step: the policy term, with KL, entropy and imitation."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparring.credit import maths
from sparring.credit.tokens import Tokens, token_counts
from sparring.learn.losses.base import Loss, Positions
from sparring.learn.losses.importance import Importance
from sparring.policies.base import Trainable
from sparring.tables import Steps
from sparring.tables.table import Floats

# A step table as the loss sees it: flat arrays, with one entry for each position.


class Batch:
    """A position is a token, or a whole decision where there are no tokens.

    Attributes:
        turn, sequence: The row, and the agent's episode, that each position is in.
        sampled: Its log-probability when it was sampled.
        counted: Whether it is in the loss at all.
        won: Whether it is part of a valid action, in an episode with a return above 0.
    """

    def __init__(self, steps: Steps) -> None:
        tokens = Tokens(steps, "token_logprobs")
        self.steps, self.turn = steps, tokens.row
        self.sequence = steps.trajectories()[self.turn]
        self.sampled = tokens["token_logprobs"] if "token_logprobs" in steps else steps["logprob"]
        self.advantage = tokens["token_advantages"] if "token_advantages" in steps else steps["advantage"][self.turn]
        self.counted = tokens["token_mask"].astype(bool) if "token_mask" in steps else np.ones(len(self.turn), bool)
        won = (maths.total(steps["reward"], steps.trajectories()) > 0) & ~steps.flag("invalid")
        self.won = self.counted & won[self.turn]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values for the counted positions, with 0 for the others."""
        whole = np.zeros(len(self.counted))
        whole[self.counted] = values
        return whole


def penalise_invalid(steps: Steps, penalty: float) -> Steps:
    """An invalid action is never credited with what a retry or a substitute earned."""
    invalid = steps.flag("invalid")
    if "token_advantages" in steps:
        tokens = Tokens(steps, "token_advantages")
        values = tokens["token_advantages"]
        return steps.with_columns(tokens.columns(np.where(invalid[tokens.row], values.clip(max=0) - penalty, values)))
    values = steps["advantage"]
    return steps.with_columns({"advantage": np.where(invalid, values.clip(max=0) - penalty, values)})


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
            if loss.requires_grad:  # it does not where every action was forced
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
