"""An encoder of histories, and the policy `history-network`, which reads its episode so far through one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.policies.base import Decision, Request
from sparring.policies.network.layers import AgentMLP, MLPShape
from sparring.policies.network.policy import Network, decisions, situations_of


class HistoryEncoder(nn.Module):
    """Embeds a history as the mean of a small network's outputs on its steps. So it forgets their order."""

    def __init__(self, width: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.size, self.layers = size, AgentMLP(width, size, MLPShape((32,)), generator)

    def forward(self, steps: Tensor) -> Tensor:
        """[rows, width] to [rows, size], each step alone."""
        return self.layers(steps, torch.zeros(len(steps), dtype=torch.int64))[0]

    def mean(self, steps: Tensor, owner: Tensor) -> Tensor:
        """[histories, size]. `owner` numbers the history of each step, from 0 and without gaps."""
        counts = owner.bincount()[:, None]
        return torch.zeros(len(counts), self.size).index_add(0, owner, self(steps)) / counts


@dataclass(eq=False, kw_only=True)
class HistoryNetwork(Network):
    """A network with a memory: beside its features, it reads an embedding of all that it has seen in the episode.

    `clam` trains it, and it has the settings of `network`. A vector env keeps no memories, so it plays in the runner,
    without `segment`. Its play depends on more than its view, so it is not evaluated exactly.

    Attributes:
        embedding: How many numbers that has.
    """

    trained_by = "clam"
    act_on = None  # type: ignore[assignment]
    probabilities = None  # type: ignore[assignment]

    embedding: PositiveInt = 20

    @property
    def encoder(self) -> HistoryEncoder:
        return cast(HistoryEncoder, self.module.encoder)

    def build(self, generator: torch.Generator) -> nn.Module:
        module = self.layers(self.embedding, self.outputs, self.shape, generator, gain=0.01)
        module.encoder = HistoryEncoder(self.layout.width, self.embedding, generator)  # so that it is saved too
        return module

    @torch.inference_mode()
    def act(self, requests: Sequence[Request]) -> list[Decision]:
        """An agent's memory is the sum of its steps' embeddings, and then their number."""
        if not requests:
            return []
        seen = situations_of([replace(x, memory=None) for x in requests], self.layout, self.seat_of)
        sums = nn.functional.pad(self.encoder(torch.from_numpy(seen.features)), (0, 1), value=1.0).numpy()
        sums = sums + np.array([np.zeros(self.embedding + 1) if x.memory is None else x.memory for x in requests])
        seen = seen._replace(features=np.hstack([seen.features, sums[:, :-1] / sums[:, -1:]], dtype=np.float32))
        made = decisions(seen, *Network.act_on(self, seen))
        return [Decision(x.action, columns=x.columns, memory=own) for x, own in zip(made, sums.tolist(), strict=True)]
