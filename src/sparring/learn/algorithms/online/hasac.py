from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.games.layout import Layout
from sparring.learn.algorithms.base import Metrics, configurable, mean_metrics
from sparring.learn.algorithms.online.sac import SAC
from sparring.learn.transitions import Transitions
from sparring.policies.network.distributions import Categorical
from sparring.policies.network.layers import MLPShape, QNetwork


@configurable
class HASAC(SAC):
    """SAC for a team whose agents each have their own weights, and improve one after the other.

        y = r + gamma * (E Q_target(s', a') + alpha * sum_i H_i(s')),  agent i: -(E Q(s, a) + alpha * H_i(s))

    The two critics read the state and all agents' actions, and r is the agents' mean reward. The order is drawn for
    each step, and an agent answers the new policies of those before it.

    Paper: arXiv:2306.10715.
    Follows: the authors' code for that. The rest is our `sac`, with its settings and defaults: one temperature serves
    all agents, and an agent's own listed actions are summed over exactly, while the others' are drawn. With one agent
    it is `sac`.
    """

    team: ClassVar = True

    def build(self) -> None:
        if self.policy.shared and len(self.layout.agents) > 1:
            raise SparringError("The learner hasac updates one agent's weights at a time. Set policy.shared=false.")
        super().build()

    def new_critic(self) -> nn.Module:
        return JointCritic(self.layout, self.critic_shape, self.rng)

    def step(self, batch: Transitions) -> Metrics:
        metrics, agents = self.fit_critics(batch), batch.seat.shape[1]
        order = torch.randperm(agents, generator=self.rng).tolist()
        return metrics | mean_metrics(self.as_numbers(self.improve(batch, seat), "improve") for seat in order)

    def fit_critics(self, batch: Transitions) -> Metrics:
        state, after = batch.states()
        agents = batch.seat.shape[1]
        with torch.no_grad():
            others, their_entropy = self._others(batch.next_inputs, agents - 1)
            critic = _agent_critic(self.target, after, others, agents - 1)
            value, entropy = self.expected(critic, *(x[:, -1] for x in batch.next_inputs))
            y = batch.team_target(value + self.temperature.alpha * (entropy + their_entropy))
        return self.regress(y, state, *batch.action.unbind(1))

    def improve(self, batch: Transitions, seat: int) -> Metrics:
        """One agent's policy step. The others' weights get no gradient, so Adam leaves their momentum alone too."""
        state, _ = batch.states()
        others, _ = self._others(batch.inputs, seat)
        critic = _agent_critic(self.critic, state, others, seat)
        return self.fit_actor(batch.map(lambda x: x[:, seat]), critic)

    @torch.no_grad()
    def _others(self, seen: tuple[Tensor, ...], seat: int) -> tuple[list[Tensor], Any]:
        """A fresh action for each other agent, and the sum of their entropies."""
        actions, entropies = [], []
        for other in range(len(self.layout.agents)):
            if other == seat:
                continue
            head = self.policy.head(*(x[:, other] for x in seen))
            if isinstance(head, Categorical):
                actions.append(torch.multinomial(head.log_probs.exp(), 1, generator=self.rng)[:, 0])
                entropies.append(head.entropy())
            else:
                action, logprob = head.sample(torch.randn(head.mean.shape, generator=self.rng))
                actions.append(action)
                entropies.append(-logprob)
        return actions, sum(entropies)


class JointCritic(nn.Module):
    """A centralised Q-function: the last agent's, to which the others' actions are a part of the state."""

    def __init__(self, layout: Layout, shape: MLPShape, generator: torch.Generator) -> None:
        super().__init__()
        self._one_hot = None if layout.box else torch.eye(len(layout.actions))
        width = layout.state_width + (len(layout.agents) - 1) * len(layout.box or layout.actions)
        self.last = QNetwork(
            replace(layout, widths=dict.fromkeys(layout.agents, width)), shape._replace(seats=1), generator
        )

    def forward(self, state: Tensor, *actions: Any) -> Tensor:
        """[copies, steps], or if one agent's listed action is None [copies, steps, its actions]."""
        *others, last = actions
        if any(action is None for action in others):
            return self._each(state, actions)
        features = torch.cat([state, *(x if self._one_hot is None else self._one_hot[x] for x in others)], -1)
        return self.last(features, torch.zeros(len(state), dtype=torch.int64), last)

    def _each(self, state: Tensor, actions: tuple[Tensor | None, ...]) -> Tensor:
        assert self._one_hot is not None
        steps, count = len(state), len(self._one_hot)
        filled = (torch.arange(count).repeat(steps) if x is None else x.repeat_interleave(count) for x in actions)
        return self(state.repeat_interleave(count, 0), *filled).unflatten(1, (steps, count))


def _agent_critic(critic: nn.Module, state: Tensor, others: list[Tensor], seat: int) -> Callable[..., Tensor]:
    """The joint critic with the others' actions fixed, which is called like one agent's own."""
    return lambda features, seats, action=None: critic(state, *others[:seat], action, *others[seat:])
