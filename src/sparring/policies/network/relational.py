"""The `relational-network` policy, and what all networks over lists of entities share.

No weight depends on how many entities there are, and no output on their order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import rng
from sparring.games.base import Entities
from sparring.games.layout import Layout, frozen
from sparring.policies.base import Decision, Request, Situations
from sparring.policies.network.distributions import ActionDistribution, Categorical
from sparring.policies.network.layers import EnsembleMLP, MLPShape
from sparring.policies.network.policy import Network, decisions, situations_of

AGENTS = "agents"  # the kind that lists the other agents, in the game's order
Graph = dict[str, Tensor]  # for each kind, [..., count] weights that sum to 1
T = TypeVar("T")
_LATENT = 2**32  # a place in an agent's RNG stream that no step reaches


class Scene(NamedTuple):
    """An observation, split into the agent's own features and the entities of each kind."""

    own: Tensor  # [..., width]
    kinds: dict[str, Tensor]  # each [..., count, width]

    @classmethod
    def of(cls, features: Tensor, entities: Entities) -> Self:
        """Features that follow the last entity are left out."""
        sizes = [count * width for _, count, width in entities]
        own, *runs = features[..., : sum(sizes)].split(sizes, -1)
        return cls(own, {kind: x.unflatten(-1, shape) for (kind, *shape), x in zip(entities[1:], runs, strict=True)})

    @property
    def players(self) -> int:
        return self.kinds[AGENTS].shape[-2] + 1

    def even(self) -> Graph:
        return {kind: x.new_zeros(x.shape[:-1]).softmax(-1) for kind, x in self.kinds.items()}


class Attention(nn.Module):
    """Attention over the entities, with a head for each latent. Each key and query are kept as one bilinear form."""

    def __init__(self, entities: Entities, latents: int, generator: torch.Generator) -> None:
        super().__init__()
        own, *self._widths = (width for *_, width in entities)
        self.forms = nn.Parameter(
            torch.randn(latents, own + 1, sum(self._widths), generator=generator) / (own + 1) ** 0.5
        )

    def forward(self, scene: Scene, latent: Tensor) -> Graph:
        """`latent` is broadcast against the scene's rows."""
        keys = (nn.functional.pad(scene.own, (0, 1), value=1.0)[..., None] * self.forms[latent]).sum(-2)
        pairs = zip(scene.kinds.items(), keys.split(self._widths, -1), strict=True)
        return {kind: (x * key[..., None, :]).sum(-1).softmax(-1) for (kind, x), key in pairs}


class Reader(nn.Module):
    """Encodes a scene: an agent's own features, its latent, and the graph's weighted mean of each kind's entities."""

    def __init__(self, entities: Entities, latents: int, size: int, generator: torch.Generator) -> None:
        super().__init__()
        own, *widths = (width for *_, width in entities)
        self.values = nn.ModuleList(
            EnsembleMLP(own + width, size, MLPShape(()), generator, gain=3.0) for width in widths
        )
        self.width, self._one_hot = own + latents + size * len(widths), torch.eye(latents)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor) -> Tensor:
        parts = [scene.own, self._one_hot[latent]]
        for value, (kind, x) in zip(self.values, scene.kinds.items(), strict=True):
            parts.append(pooled(graph[kind], through(value, [scene.own[..., None, :], x]).relu()))
        return side_by_side(parts)


class Relations(nn.Module):
    """The three parts of MRA's policy: `prior` is psi, `attention` phi, and `reader` with `actor` theta."""

    def __init__(
        self, entities: Entities, actions: int, latents: int, shape: MLPShape, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.prior = EnsembleMLP(1, latents, MLPShape((32,), "tanh"), generator, gain=0.01)
        self.attention = Attention(entities, latents, generator)
        self.reader = Reader(entities, latents, shape.hidden[0], generator)
        self.actor = EnsembleMLP(self.reader.width, actions, shape, generator, gain=0.01)

    def latent_probs(self, players: int) -> Tensor:
        """The probability of each latent. The input is centred on 3 agents, and stays bounded for any number."""
        return (self.prior(torch.tensor([[6 / players - 2]]))[0, 0] / 4).softmax(-1)

    def forward(self, scene: Scene, graph: Graph, latent: Tensor) -> Tensor:
        return through(self.actor, [self.reader(scene, graph, latent)])


def pooled(weights: Tensor, values: Tensor) -> Tensor:
    """[..., count] and [..., count, width] to [..., width]"""
    return (weights[..., None] * values).sum(-2)


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Joined on the last axis, and broadcast on the others."""
    rows = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return torch.cat([x.expand(*rows, -1) for x in parts], -1)


def through(stack: nn.Module, parts: Sequence[Tensor]) -> Tensor:
    inputs = side_by_side(parts)
    return stack(inputs.flatten(0, -2))[0].unflatten(0, inputs.shape[:-1])


@dataclass(config=registry.STRICT, eq=False, kw_only=True)
class EntityNetwork(Network):
    """Base class of the networks over a view's entities, which play games with any number of each kind."""

    hidden: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (64,)
    shared: Literal[True] = True

    def check(self, layout: Layout) -> None:
        """Refuse a game that differs from its own in more than how many entities there are."""
        _check_entities(layout.entities, min(layout.widths.values()))
        own, theirs = _summary(self.layout), _summary(layout)
        if theirs != own:
            raise SparringError(f"This network was made for {own}, and the game has {theirs}.")

    def seats(self, layout: Layout) -> NDArray[np.int64]:
        self.check(layout)
        return np.array([self.seat_of(agent) for agent in layout.agents], np.int64)

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return self._by_size(requests, lambda _, situations: decisions(situations, *self.act_on(situations)))

    @torch.inference_mode()
    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        return None if self.layout.box else self._by_size(requests, self._probabilities)

    def _probabilities(self, requests: Sequence[Request], situations: Situations) -> list[Sequence[float]]:
        head, _ = self.head_in(situations)
        return self._of_legal_actions(requests, cast(Categorical, head).probs(self.temperature))

    def _by_size(self, requests: Sequence[Request], answer: Callable[[list[Request], Situations], list[T]]) -> list[T]:
        """One batch of requests may come from games of several sizes."""
        rows, answers = defaultdict[tuple[int, Entities], list[int]](list), dict[int, T]()
        for row, request in enumerate(requests):
            rows[len(request.view.features), frozen(request.view.entities)].append(row)
        for (width, entities), own in rows.items():
            alike = [requests[row] for row in own]
            layout = replace(self.layout, widths=dict.fromkeys(self.layout.agents, width), entities=entities)
            self.check(layout)
            answers |= zip(own, answer(alike, situations_of(alike, layout, self.seat_of)), strict=True)
        return [answers[row] for row in range(len(requests))]


@dataclass(config=registry.STRICT, eq=False, kw_only=True)
class RelationalNetwork(EntityNetwork):
    """A network over a view's entities, for any number of agents. The learner `mra` trains it.

    Each agent draws a latent once per episode, with probabilities that depend on the number of agents. It picks
    the attention head that weighs the entities of each kind, and is an input too. Its rows get the column `latent`.

    Attributes:
        latents: How many there are.
        latent: Every agent takes this one, and none is drawn.
    """

    seat_input: Literal[False] = False
    latents: PositiveInt = 6
    latent: NonNegativeInt | None = None

    @property
    def relations(self) -> Relations:
        return cast(Relations, self.module)

    def build(self, generator: torch.Generator) -> nn.Module:
        if self.latent is not None and self.latent >= self.latents:
            raise SparringError(f"There is no latent {self.latent}. This network has 0 to {self.latents - 1}.")
        self.check(self.layout)
        return Relations(self.layout.entities, len(self.layout.actions), self.latents, self.shape, generator)

    def check(self, layout: Layout) -> None:
        if layout.box:
            raise SparringError("relational-network needs listed actions, and these are continuous.")
        super().check(layout)
        if AGENTS not in [kind for kind, *_ in layout.entities[1:]]:
            raise SparringError(f"The entities {layout.entities} must list the others as {AGENTS!r}.")

    def prior(self, players: int) -> Tensor:
        """The probability of each latent."""
        return self.relations.latent_probs(players) if self.latent is None else torch.eye(self.latents)[self.latent]

    def head_for(self, scene: Scene, latent: Tensor, legal: Tensor) -> Categorical:
        return Categorical(self.relations(scene, self.relations.attention(scene, latent), latent), legal)

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("Only mra can train relational-network. Set learner=mra, or policy=network.")

    def head_in(self, situations: Situations) -> tuple[ActionDistribution, dict[str, NDArray[Any]]]:
        scene, legal = self._seen(situations)
        latent = self._drawn(situations, scene)
        return self.head_for(scene, latent, legal), {"latent": latent.numpy()}

    def _probabilities(self, requests: Sequence[Request], situations: Situations) -> list[Sequence[float]]:
        """Before an agent's first action its latent is still to be drawn, so they are a mixture."""
        scene, legal = self._seen(situations)
        each = self.head_for(scene, torch.arange(self.latents)[:, None], legal).probs(self.temperature)
        first = torch.tensor([[request.memory is None] for request in requests])
        weights = self.prior(scene.players).where(first, torch.eye(self.latents)[self._drawn(situations, scene)])
        return self._of_legal_actions(requests, nn.functional.normalize((weights.T[..., None] * each).sum(0), 1))

    def _seen(self, situations: Situations) -> tuple[Scene, Tensor]:
        self.check(situations.layout)
        features, legal = map(torch.from_numpy, (situations.features, situations.legal))
        return Scene.of(features, situations.layout.entities), legal

    def _drawn(self, situations: Situations, scene: Scene) -> Tensor:
        totals = self.prior(scene.players).double().cumsum(0)
        return (totals < torch.from_numpy(rng.uniforms(rng.mixed(situations.lasting, _LATENT), 1)) * totals[-1]).sum(1)


def _check_entities(entities: Entities, width: int) -> None:
    if not entities:
        raise SparringError(
            "This network needs a game that gives all agents the same `entities`, as in "
            '[["self", 1, 4], ["agents", 2, 2]], and this one does not.'
        )
    kinds, counts, widths = zip(*entities, strict=True)
    if counts[0] != 1 or len(kinds) < 2 or len(set(kinds)) < len(kinds) or min(counts + widths) < 0:
        raise SparringError(
            f"The entities {entities} must start with the one agent itself, list the others as {AGENTS!r} or as "
            "another kind, name each kind once, and have no negative size."
        )
    needed = np.dot(counts, widths)
    if needed > width:
        raise SparringError(f"The entities {entities} take {needed} features, and the game has {width}.")


def _summary(layout: Layout) -> str:
    kinds = ", ".join(f"{kind} ({width} features)" for kind, _, width in layout.entities)
    return f"the entities {kinds} and the actions {layout.box or ', '.join(layout.actions)}"
