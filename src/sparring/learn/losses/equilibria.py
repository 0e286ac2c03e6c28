"""Losses and terms under which self-play nears an equilibrium. Each sees the whole distribution over the actions."""

from typing import Literal

from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass
from torch import Tensor

from sparring.core.registry import STRICT
from sparring.learn.losses.base import Aggregate, Loss, Positions, Term
from sparring.learn.schedule import Schedule


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MMD(Loss):
    """Magnetic mirror descent: half the squared distance from the centred logits to those of its closed-form step.

        target = (log old + step * temperature * log magnet + step * A) / (1 + step * temperature)

    A is each action's mean advantage in the state. A table lands exactly on the target with optimizer=sgd,
    learning_rate=1 and max_grad_norm=0. Any other policy moves towards it.

    Paper: arXiv:2206.05825.
    Follows: the authors' code for the step. Reaching it by regression is our own design.

    Attributes:
        step, temperature: The paper's eta and alpha, as numbers or schedules.
        magnet: `uniform`, or the `reference`, which `learner.reference_every` moves.
    """

    aggregate: Aggregate = "state-sum"
    step: Schedule = Schedule(start=0.1)
    temperature: Schedule = Schedule(start=0.1)
    magnet: Literal["uniform", "reference"] = "uniform"

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        magnet = ("ref_distribution",) if self.magnet == "reference" else ()
        return ("distribution", "old_distribution", "action_advantages", *magnet)

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        assert positions.old_distribution is not None
        assert positions.action_advantages is not None
        step = positions.current(self.step)
        pull = step * positions.current(self.temperature)
        target = positions.old_distribution + step * positions.action_advantages
        if self.magnet == "reference":
            assert positions.ref_distribution is not None
            target = target + pull * positions.ref_distribution
        return _centred(positions, minus=target / (1 + pull)).square().sum(-1) / 2, {}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class NeuRD(Loss):
    """Neural replicator dynamics: the policy gradient without the softmax's factor, so a rare action recovers fast.

        -sum over actions of centred logit * (A - the mean of A under the policy)

    Its average policy nears an equilibrium, while the last one circles.

    Paper: arXiv:1906.00190.
    Follows: OpenSpiel's code. A is each action's mean advantage in the batch, where that has a critic.

    Attributes:
        threshold: A centred logit is not pushed further from 0 than this.
    """

    needs = ("distribution", "action_advantages")
    aggregate: Aggregate = "state-mean"
    threshold: PositiveFloat = 2.0

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        assert positions.distribution is not None
        assert positions.action_advantages is not None
        values, logits = positions.action_advantages, _centred(positions)
        regrets = values - (positions.distribution.detach().exp() * values).sum(-1, keepdim=True)
        return -(logits * regrets * (logits * regrets.sign() < self.threshold)).sum(-1), {}


class ProximalKL(Term):
    """A term for `learner.terms`: KL(policy || the policy before this update), exactly. It acts from the second epoch.

    With `ppo-clip` and an entropy bonus, each at 0.05, it is magnetic mirror descent for a network.

    Paper: arXiv:2206.05825.
    Follows: the authors' code.
    """

    needs = ("distribution", "old_distribution")

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        assert positions.distribution is not None
        assert positions.old_distribution is not None
        kl = (positions.distribution.exp() * (positions.distribution - positions.old_distribution)).sum(-1)
        return kl, {"proximal_kl": kl}


class LogitPenalty(Term):
    """A term for `learner.terms`: the sum of the squared logits, centred over the legal actions.

    A network's logits drift apart until the softmax saturates, and then the gradient and the entropy bonus both vanish.
    This pull grows with the distance, so an action that play has dropped can come back.

    Paper: none.
    Follows: our own design.
    """

    needs = ("distribution",)

    def __call__(self, positions: Positions) -> tuple[Tensor, dict[str, Tensor]]:
        squares = _centred(positions).square().sum(-1)
        return squares, {"logit_penalty": squares}


def _centred(positions: Positions, minus: Tensor | float = 0.0) -> Tensor:
    """[positions, actions] The logits, less `minus`, with a mean of 0 over the legal actions, and 0 in the padding."""
    assert positions.distribution is not None
    assert positions.legal is not None
    values = (positions.distribution - minus) * positions.legal
    return (values - values.sum(-1, keepdim=True) / positions.legal.sum(-1, keepdim=True)) * positions.legal
