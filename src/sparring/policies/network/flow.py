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
from sparring.policies.network.critics import WithCritics


@dataclass(config=registry.STRICT, eq=False)
class FlowNetwork(WithCritics):
    """A network that turns normal noise into a point of a box in one step, so its actions can have several modes.

    `fql` trains it. It has the settings of `network`, and its `temperature` scales the noise. Trained by `safe-fql`,
    it gives its rows the column `safety_value`.
    """

    def build(self, generator: torch.Generator) -> nn.Module:
        box = self.layout.box
        if not box:
            raise SparringError("A flow-network makes continuous actions, and these are listed. Try iql and network.")
        return self.layers(len(box), len(box), self.shape, generator, gain=0.01)

    def generate(self, features: Tensor, seat: Tensor, noise: Tensor) -> Tensor:
        """An action that may lie outside the box."""
        return self.module(torch.cat([features, noise], -1), seat)[0]

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("This learner needs the likelihood of an action, and a flow-network has none. Use fql.")

    @torch.inference_mode()
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        box, inputs, v = cast(Box, self.layout.box), self.inputs(situations)[:2], self.critics and self.critics.v
        noise = normal_noise(self.temperature, rng.uniforms(situations.seeds, len(box)))
        points = finite(self.generate(*inputs, noise))
        return box.stretched(points.numpy()), {"safety_value": v(*inputs)[0, :, 0].numpy()} if v else {}


def normal_noise(scale: float, uniforms: NDArray[Any]) -> Tensor:
    return (scale * torch.special.ndtri(torch.from_numpy(uniforms))).float()


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise SparringError("The network gave numbers that are not finite.")
    return values
