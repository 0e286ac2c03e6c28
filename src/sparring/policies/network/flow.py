"""The one-step flow policy that FQL trains."""

from typing import Any, NoReturn, cast

import torch
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import Box, rng
from sparring.policies.base import Situations
from sparring.policies.network.layers import AgentMLP
from sparring.policies.network.policy import Network


@dataclass(config=registry.STRICT, eq=False)
class FlowNetwork(Network):
    """A network that turns normal noise into a point of a box in one step, so its actions can have several modes.

    `fql` trains it. It has the settings of `network`, and its `temperature` scales the noise.
    """

    def build(self, generator: torch.Generator) -> nn.Module:
        box = self.layout.box
        if not box:
            raise SparringError("A flow-network makes continuous actions, and these are listed. Try iql and network.")
        return AgentMLP(self.layout.width + len(box), len(box), self.shape, generator, gain=0.01)

    def generate(self, features: Tensor, seat: Tensor, noise: Tensor) -> Tensor:
        """An action that may lie outside the box."""
        return self.module(torch.cat([features, noise], -1), seat)[0]

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("This learner needs the likelihood of an action, and a flow-network has none. Use fql.")

    @torch.inference_mode()
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        box, seat = cast(Box, self.layout.box), self.seats(situations.layout)[situations.seat]
        noise = self.temperature * torch.special.ndtri(torch.from_numpy(rng.uniforms(situations.seeds, len(box))))
        points = self.generate(torch.from_numpy(situations.features), torch.from_numpy(seat), noise.float())
        if not points.isfinite().all():
            raise SparringError("The network gave numbers that are not finite.")
        return box.stretched(points.numpy()), {}
