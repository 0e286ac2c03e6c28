from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar, Literal, cast

import torch
from pydantic import PositiveInt

from sparring.learn import Metrics, Transitions, configurable
from sparring.learn.algorithms.online.mo_mix import VectorQ
from sparring.policies.network.vectors import Composed


@configurable
class MAUSFA(VectorQ):
    """MA-USFA: a team meets new weights without new moves, by composing a library of frozen joint policies.

        psi_i(s, k) <- phi_i + gamma * psi_i(s', k), where all have followed entry k;  v_i(k) = w_i . psi_i(k)
        independent: argmax v_i(k),  synchronized: argmax sum_i v_i(k),  composer: argmax v_i(k) + bound * tanh(f_i(k))

    phi are the parts of the game `weighted`, and the policy is `composed`. f is one round of attention over the agents,
    and starts at 0. The composer learns by `vdn` on the team's total reward, with entries as moves, and with each
    agent's term scaled by m = n * softmax(mixer). `independent` can do worse than every entry of its library.

    Paper: arXiv:2608.11658.
    Follows: the authors' code for the composer, except that f does not read the entries' moves, which follow from the
    observations that it reads. The successor features psi, and how their data is played, are our own.

    Attributes:
        successor_updates: The first so many updates train psi, on each entry in turn, and the rest the composer. Under
            another rule, all train psi.
        epsilon: The share of the composer's entries in training that are random, or a schedule.
        target_rate: As in `qmix`.
        warmup: Nothing is learnt until there are so many transitions. Those updates count among the first.
    """

    policy_class: ClassVar = Composed
    data_use: ClassVar = "none"
    extra: ClassVar = ("entry",)

    successor_updates: PositiveInt = 20
    n_step: Literal[1] = 1  # the next step may follow another entry
    mixer: Literal["sum"] = "sum"
    critic_hidden: None = None

    @property
    def composing(self) -> bool:
        return self.policy.rule == "composer" and self.updates >= self.successor_updates

    def build(self) -> None:
        temperature = self.policy.temperature
        super().build()
        self.policy.temperature = temperature  # it is greedy over entries, and not over their moves
        self.optimizer = self.adam(self.policy.module.learned)
        self.psi_optimizer = self.adam(self.policy.module.psi)

    def exploring(self) -> AbstractContextManager[None]:
        if self.composing:
            return self.policy.straying(self.current(self.epsilon))
        # Straying reaches the states that other entries lead to, while in most steps all follow the same.
        return self.policy.straying(0.5 / len(self.game.agents), self.updates % len(self.policy.entries))

    def step(self, batch: Transitions) -> Metrics:
        entry, module = batch.extra["entry"].long(), self.policy.module
        if self.composing:
            _, weights = module.split(batch.features[:, 0])
            total = (weights * batch.reward).sum(-1) * entry.shape[1]  # since `qmix` takes the agents' mean
            legal = torch.ones(*entry.shape, len(self.policy.entries), dtype=torch.bool)
            return super().step(replace(batch, action=entry, reward=total, legal=legal, next_legal=legal))
        taken, together = (torch.arange(len(batch)), slice(None), entry[:, 0]), (entry == entry[:, :1]).all(1)
        later = cast(Any, self.target.copy).successors(batch.next_features[:, 0])[taken]
        y = batch.reward + batch.discount[..., None] * later
        psi = module.successors(batch.features[:, 0])[taken]
        metrics: Metrics = {
            "value": self.checked_mean(psi),
            "psi_loss": ((psi - y).square().sum((1, 2)) * together).mean(),
        }
        metrics["grad_norm"] = self.minimize(self.psi_optimizer, metrics["psi_loss"])
        self.target.soft_update(self.target_rate)
        return metrics
