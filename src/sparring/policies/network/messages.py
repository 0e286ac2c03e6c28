"""The policy that HAMMER trains: a network to which a centre sends messages."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, NonNegativeInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.games import ArrayGame
from sparring.policies import AgentMLP, Decision, MLPShape, Network, Request, Situations

_WHOLE_TEAM = "A message-network reads all agents' features, so it must play {} together, and each once in every step."


class _Messaged(nn.Module):
    """Its inputs are an agent's own features, those of all agents, and the noise on its message."""

    def __init__(self, policy: "MessageNetwork", generator: torch.Generator) -> None:
        super().__init__()
        layout, size = policy.layout, policy.messages
        self._sizes, self._agents, self._noise = policy.sizes, len(layout.agents), policy.noise
        self.actor = policy.layers(size, policy.outputs, policy.shape, generator, gain=0.01)
        self.centre = AgentMLP(self._sizes[1], self._agents * size, MLPShape(*policy.shape[:2]), generator)

    def forward(self, inputs: Tensor, seat: Tensor) -> Tensor:
        own, team, noise = inputs.split(self._sizes, -1)
        message = self.centre(team, seat).view(len(seat), self._agents, noise.shape[1])[torch.arange(len(seat)), seat]
        message = (message + self._noise * noise).sigmoid() if self._noise else message
        return self.actor(torch.cat([own, message], -1), seat)


@dataclass(eq=False)
class MessageNetwork(Network):
    """A network whose agents each get a message from a centre, which reads the features of them all.

    `hammer` trains it. **It reads what an agent may not see**, in play too, so its returns are not those of independent
    players. It refuses a game in which it does not play every agent in every step, and has no exact value, as for
    `exploit`. It has the settings of `network`, which also shape the centre.

    Attributes:
        messages: How many numbers each agent is sent. With 0 it learns as `network` does under `ppo`.
        noise: Above 0, an agent gets sigmoid(message + noise * a normal draw). The authors' noisy channel has 2.
    """

    trained_by = "hammer"
    _: KW_ONLY
    messages: NonNegativeInt = 1
    noise: NonNegativeFloat = 0.0

    @property
    def sizes(self) -> list[int]:
        """Of the three parts of what `head` takes as features."""
        return [self.layout.width, self.layout.width * len(self.layout.agents) if self.messages else 0, self.messages]

    @property
    def noise_columns(self) -> list[str]:
        """A row keeps its draws, or an update would not start from the probabilities that played."""
        return [f"noise_{index}" for index in range(self.messages)] if self.noise else []

    def build(self, generator: torch.Generator) -> nn.Module:
        if self.noise and not self.messages:
            raise SparringError("With messages=0 there is nothing for `noise` to blur. Leave it out.")
        return _Messaged(self, generator)

    def widened(self, features: Tensor, joint: Tensor, noise: Sequence[Tensor] = ()) -> Tensor:
        """What `head` takes, from each row's own features, the [steps, agents] rows of each step, and any draws."""
        team = features[joint].flatten(1)[joint.flatten().argsort() // joint.shape[1], : self.sizes[1]]
        return torch.column_stack([features, team, *(noise or [features.new_zeros(len(features), self.messages)])])

    def seat_of(self, agent: str) -> int:
        """The centre tells the agents apart, whatever `seat_input` is."""
        if agent not in self.layout.agents:
            raise SparringError(_WHOLE_TEAM.format(", ".join(self.layout.agents)))
        return self.layout.agents.index(agent)

    def head_in(self, situations: Situations) -> tuple[Any, dict[str, NDArray[Any]]]:
        (features, seat, legal), agents = self.inputs(situations), len(self.layout.agents)
        if seat.tolist() != [*range(agents)] * (len(seat) // agents):
            raise SparringError(_WHOLE_TEAM.format(", ".join(self.layout.agents)))
        used = 2 + len(self.layout.box or ())  # the first draws pick the action
        draws = torch.from_numpy(ArrayGame.uniforms(situations.seeds, used + len(self.noise_columns))[:, used:].T)
        noise = dict(zip(self.noise_columns, torch.special.ndtri(draws).float(), strict=True))
        features = self.widened(features, torch.arange(len(seat)).view(-1, agents), [*noise.values()])
        return self.head(features, seat, legal), {name: x.numpy() for name, x in noise.items()}

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        episodes = [request.episode for request in requests]
        if (np.unique(episodes, return_counts=True)[1] != len(self.layout.agents)).any():
            raise SparringError(_WHOLE_TEAM.format(", ".join(self.layout.agents)))
        order = np.lexsort(([self.seat_of(request.agent) for request in requests], episodes))
        decisions = super().act([requests[index] for index in order])
        return [decisions[index] for index in order.argsort()]

    def probabilities(self, requests: Sequence[Request]) -> None:
        """One agent's view does not determine them."""
