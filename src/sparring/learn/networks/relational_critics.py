"""What MRA trains beside its policy. As in the policy, no weight depends on the number of agents."""

from math import log

import torch
from torch import Tensor, nn

from sparring.games.interface import Entities
from sparring.games.layout import Layout
from sparring.learn.networks.critics import Critic
from sparring.policies.network.layers import Shape, Stack
from sparring.policies.network.relations import AGENTS, Graph, Reader, Scene, pooled, side_by_side, through


class RelationalCritic(nn.Module):
    """Q_i for each of agent i's moves, from what it sees and the graph's mean of what the others see and do.

    A mean cannot be counted from, so it is told the number of agents too.
    """

    def __init__(self, layout: Layout, latents: int, size: int, shape: Shape, draw: torch.Generator) -> None:
        super().__init__()
        self.reader, self._marks = Reader(layout.entities, latents, size, draw), torch.eye(len(layout.moves))
        self.encoder = Stack(self.reader.width + len(layout.moves), size, Shape(()), draw, gain=2**0.5)
        self.critic = Critic(Layout({"": self.reader.width + size + 1}, {"": layout.moves}), shape, draw)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor, action: Tensor) -> Tensor:
        """From [ticks, agents] rows to [copies, ticks, agents, moves]. An agent's own action is not read."""
        seen, players = self.reader(scene, scene.even(), latent), scene.players
        weights = torch.zeros(*action.shape, players).masked_scatter(
            ~torch.eye(players, dtype=torch.bool), graph[AGENTS]
        )
        others = weights @ through(self.encoder, [seen, self._marks[action]]).relu()
        return self.critic(side_by_side([seen, others, torch.tensor([log(players)])]), torch.zeros_like(action))


class Classifier(nn.Module):
    """Tells the game from an observation and a graph. It sees only means, or else it would just count the agents."""

    def __init__(self, entities: Entities, games: int, draw: torch.Generator) -> None:
        super().__init__()
        own, *widths = (width for *_, width in entities)
        self.layers = Stack(own + 2 * sum(widths), games, Shape((32,), "tanh"), draw, gain=0.01)

    def forward(self, scene: Scene, graph: Graph) -> Tensor:
        """The log-probability of each game."""
        even = scene.even()
        plain = [pooled(even[kind], x) for kind, x in scene.kinds.items()]
        shifts = [pooled(graph[kind] - even[kind], x) for kind, x in scene.kinds.items()]
        return through(self.layers, [scene.own, *plain, *shifts]).log_softmax(-1)
