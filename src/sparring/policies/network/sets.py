"""The `set-network` policy: masked attention over a view's entities."""

from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.games.base import Entities
from sparring.policies.base import Situations
from sparring.policies.network.layers import AgentMLP, MLPShape
from sparring.policies.network.relational import EntityNetwork, Scene


class EntityAttention(nn.Module):
    """The agent attends to the entities that it sees. Gives its own embedding, beside what each head has pooled."""

    def __init__(self, entities: Entities, size: int, heads: int, generator: torch.Generator) -> None:
        super().__init__()

        def weight(inputs: int, outputs: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(inputs, outputs, generator=generator) * (2 / max(inputs, 1)) ** 0.5)

        own, *widths = (width for *_, width in entities)
        self.own = weight(own + 1, size * (1 + len(widths)))  # the agent's embedding, and a shift for each kind's
        self.kinds = nn.ParameterList(weight(width, size) for width in widths)
        self.query, self.values = weight(size, heads * size), weight(heads * size, size)

    def forward(self, scene: Scene, seen: Tensor) -> Tensor:
        """`seen` is [..., all entities but the agent]."""
        size = self.values.shape[1]
        own, *shifts = (nn.functional.pad(scene.own, (0, 1), value=1.0) @ self.own).split(size, -1)
        parts = zip(scene.kinds.values(), self.kinds, shifts, strict=True)
        tokens = torch.cat([x @ weight + shift[..., None, :] for x, weight, shift in parts], -2).relu()
        # Keys are folded into the queries, and values made after pooling, so no product is taken for each entity.
        scores = (own.relu() @ self.query).unflatten(-1, (-1, size)) @ tokens.mT / size**0.5
        seen = seen[..., None, :]
        weights = scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen
        return torch.cat([own.relu(), (weights @ tokens).flatten(-2) @ self.values], -1)


class SetLayers(nn.Module):
    """Attention and then an MLP, called as an `AgentMLP` is. The `extra` last inputs go straight to the MLP."""

    def __init__(
        self, entities: Entities, nearest: int | None, extra: int, attention: nn.ModuleList, mlps: nn.ModuleList
    ) -> None:
        super().__init__()
        self.entities, self.nearest, self.extra, self.attention, self.mlps = entities, nearest, extra, attention, mlps

    def forward(self, inputs: Tensor, seat: Tensor, mask: Tensor | None = None, entities: Entities = ()) -> Tensor:
        """[..., inputs] to [copies, ..., outputs]. `mask` hides more entities, and `entities` is for another size."""
        scene, extra = Scene.of(inputs, entities or self.entities), inputs[..., inputs.shape[-1] - self.extra :]
        seen = torch.cat([self._near(x) for x in scene.kinds.values()], -1)
        seen = seen if mask is None else seen & mask
        copies = zip(self.attention, self.mlps, strict=True)
        return torch.cat([mlp(torch.cat([attend(scene, seen), extra], -1), seat) for attend, mlp in copies])

    def standardize(self, samples: Tensor) -> NoReturn:
        raise SparringError("A set-network cannot standardise its inputs. Set learner.standardize=false.")

    def _near(self, kind: Tensor) -> Tensor:
        """Ties are all kept, or the order of the entities would count."""
        if not self.nearest or self.nearest >= kind.shape[-2]:
            return torch.full(kind.shape[:-1], self.nearest != 0)
        distance = kind[..., :2].square().sum(-1)
        return distance <= distance.kthvalue(self.nearest, keepdim=True).values


@dataclass(eq=False, kw_only=True)
class SetNetwork(EntityNetwork):
    """A network that attends to a view's entities, so that it plays with any number of them, in any order.

    Each entity is embedded beside the agent's own features. The agent attends to those that it sees, and an MLP reads
    the result, which is 0 if it sees none. Features after the last entity are not read. The learners for `network`
    train it, at one size of game. The critics of `sac` and `iql` then attend too.

    Attributes:
        hidden: The widths of the MLP's layers. The first is also that of the embeddings.
        heads: Of the attention.
        nearest: It sees only so many entities of each kind, and any that tie. An entity's first two features must
            then be its offset from the agent. It can be changed after training.
    """

    seat_input: bool = False
    heads: PositiveInt = 4
    nearest: NonNegativeInt | None = None

    def layers(
        self, extra: int, outputs: int, shape: MLPShape, generator: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> SetLayers:
        entities, size = self.layout.entities, self.hidden[0]
        attention = nn.ModuleList(EntityAttention(entities, size, self.heads, generator) for _ in range(copies))
        mlps = nn.ModuleList(AgentMLP(2 * size + extra, outputs, shape, generator, gain=gain) for _ in range(copies))
        return SetLayers(entities, self.nearest, extra, attention, mlps)

    def build(self, generator: torch.Generator) -> nn.Module:
        self.check(self.layout)
        return super().build(generator)

    def head_in(self, situations: Situations) -> tuple[Any, dict[str, NDArray[Any]]]:
        features, seat, legal = self.inputs(situations)
        return self.distribution(self.module(features, seat, entities=situations.layout.entities)[0], legal), {}
