"""The auto-regressive soft Q-network (ARSQ): a policy that narrows a box down choice by choice, and its learner."""

from contextlib import AbstractContextManager
from dataclasses import replace
from math import inf
from typing import Annotated, Any, ClassVar, NoReturn, cast

import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring import SparringError
from sparring.games import ArrayGame, Box
from sparring.learn import Fraction, Metrics, OffPolicyLearner, TargetNetwork, Trajectories, Transitions, configurable
from sparring.policies import AgentMLP, Network, Situations


@dataclass(kw_only=True, eq=False)
class AutoregressiveNetwork(Network):
    """A network that picks a point of a box from coarse to fine, by one choice among bins after another.

        A_c = u_c - alpha * logsumexp(u_c / alpha),  choice c ~ softmax(min A_c / alpha)

    Choices go level by level, and within a level dimension by dimension. The head u_c reads the features and the middle
    of the box that is left, and the min is over two networks. `arsq` trains it. It has the settings of `network`.

    Attributes:
        bins, levels: Each side of the box is cut into `bins`, and the chosen bin again, `levels` times in all.
        alpha: The weight of entropy, in units of reward.
    """

    bins: Annotated[int, Field(ge=2)] = 5
    levels: PositiveInt = 2
    alpha: PositiveFloat = 0.05

    def build(self, generator: torch.Generator) -> nn.Module:
        if not (size := len(self.layout.box or ())):
            raise SparringError("An autoregressive-network makes continuous actions, and these are listed.")
        if self.bins**self.levels > 2**20:
            raise SparringError("A network cannot tell so many points apart. Lower policy.levels or policy.bins.")
        widths = 2 / self.bins ** torch.arange(1.0, self.levels + 1)
        self._strides = torch.kron(widths[:, None], torch.eye(size))  # [choices, size]: from one bin to the next
        return AgentMLP(self.layout.width + size, len(self._strides) * self.bins, self.shape, generator, 2, gain=0.01)

    def cut(self, action: Tensor) -> Tensor:
        """[rows, choices]: the bins that these points lie in."""
        cells = self.bins**self.levels
        cell = ((action + 1) / 2 * cells).long().clamp(max=cells - 1)
        return torch.cat([cell // self.bins**finer % self.bins for finer in reversed(range(self.levels))], -1)

    def middles(self, chosen: Tensor) -> Tensor:
        """[rows, choices + 1, size]: the middle of what is left before each choice, and last the action."""
        shifts = (chosen - (self.bins - 1) / 2)[..., None] * self._strides
        return nn.functional.pad(shifts.cumsum(1), (0, 0, 1, 0))

    def advantages(self, features: Tensor, seat: Tensor, chosen: Tensor, choices: slice = slice(None)) -> Tensor:
        """[2, rows, choices, bins]: A_c for these `choices`, each of which reads only the `chosen` bins before it."""
        heads = torch.arange(len(self._strides))[choices]
        inputs = torch.cat([features[:, None].expand(-1, len(heads), -1), self.middles(chosen)[:, heads]], -1)
        outputs = self.module(inputs, seat[:, None].expand(-1, len(heads))).unflatten(-1, (-1, self.bins))
        return self.alpha * (outputs[:, :, torch.arange(len(heads)), heads] / self.alpha).log_softmax(-1)

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("This learner cannot train an autoregressive-network. Use arsq.")

    @torch.inference_mode()
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        features, seat, _ = self.inputs(situations)
        draws = torch.from_numpy(ArrayGame.uniforms(situations.seeds, len(self._strides)))
        chosen, entropy = torch.zeros(draws.shape, dtype=torch.int64), torch.zeros(len(draws))
        for choice in range(len(self._strides)):
            logits = self.advantages(features, seat, chosen, slice(choice, choice + 1)).amin(0)[:, 0] / self.alpha
            entropy += torch.special.entr(logits.softmax(-1)).sum(-1)  # of the choices on the way, at temperature 1
            if self.temperature:
                totals = (logits.double() / self.temperature).softmax(-1).cumsum(-1)
                chosen[:, choice] = (totals[:, :-1] < draws[:, choice, None]).sum(-1)
            else:
                chosen[:, choice] = logits.argmax(-1)
        if not entropy.isfinite().all():
            raise SparringError("The network gave numbers that are not finite.")
        return cast(Box, self.layout.box).stretched(self.middles(chosen)[:, -1].numpy()), {"entropy": entropy.numpy()}


@configurable
class ARSQ(OffPolicyLearner):
    """Auto-regressive soft Q-learning (ARSQ): continuous actions without an actor, from play and from imperfect data.

        Q = V(s) + sum_c A_c(its bin),  y = r + gamma * min V_target(s'),
        loss = (Q - y)^2 + imitation_coef * sum_c mean over the other bins b of max(A_c(b) - A_c(its bin), -margin)

    The A_c are those of an `autoregressive-network`, and each of its two networks has a V. The second term is for the
    rows of `data` alone.

    Paper: arXiv:2502.00288.
    Follows: the authors' code for D4RL. The defaults are ours, as are those of the policy.

    Attributes:
        imitation_coef: By default 1 with `data`. It goes with the scale of the rewards.
        margin: How far a demonstrated bin is raised above the others.
        target_rate: The share of the way to V that its target goes at each step.
        plays: False learns from `data` alone.
    """

    data_use: ClassVar = "optional"
    policy_class: ClassVar = AutoregressiveNetwork
    action_kinds: ClassVar = ("continuous",)
    extra: ClassVar = ("demonstrated",)

    imitation_coef: NonNegativeFloat | None = None
    margin: PositiveFloat = 1.0
    target_rate: Fraction = 0.005
    plays: bool = True

    def build(self) -> None:
        if self.logged:
            self.logged = replace(self.logged, extra={"demonstrated": torch.ones(len(self.logged))})
        elif self.imitation_coef or not self.plays:
            raise SparringError("learner.imitation_coef and learner.plays=false need data. Add --set data=FILE.")
        self.value = AgentMLP(self.layout.width, 1, self.critic_shape, self.rng, copies=2, gain=0.01)
        self.target, self.optimizer = TargetNetwork(self.value), self.adam(self.value, self.policy.module)

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(inf if self.warming_up else 1.0)

    def step(self, batch: Transitions) -> Metrics:
        y = batch.reward + batch.discount * self.target(batch.next_features, batch.seat)[..., 0].amin(0)
        advantages, taken = self.advantages(batch)
        q = self.value(batch.features, batch.seat)[..., 0] + taken.sum((-1, -2))
        excess = (advantages - taken).clamp(min=-self.margin).sum((-1, -2)) / (self.policy.bins - 1)  # its own adds 0
        value_loss, margin_loss = (q - y).square().mean(), (excess * (batch.extra["demonstrated"] == 1)).mean()
        coef = 1.0 if self.imitation_coef is None else self.imitation_coef
        self.minimize(self.optimizer, value_loss + coef * margin_loss)
        self.target.soft_update(self.target_rate)
        return {"value": self.checked_mean(q), "value_loss": value_loss, "margin_loss": margin_loss}

    def advantages(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """[2, rows, choices, bins] along the way to each row's action, and [2, rows, choices, 1] for its own bins."""
        chosen = self.policy.cut(batch.action)
        advantages = self.policy.advantages(batch.features, batch.seat, chosen)
        return advantages, advantages.take_along_dim(chosen[None, ..., None], -1)

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        rows = cast(Trajectories, self.held_out).rows
        advantages, taken = (x.amin(0) / self.policy.alpha for x in self.advantages(rows))
        return (taken[..., 0] - advantages.logsumexp(-1)).sum(-1).mean().item()
