"""Networks for the game `weighted`: one that values each part of the reward, and one that composes a library."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core.errors import SparringError
from sparring.games import ArrayGame, View
from sparring.games.wrappers.weighted import Weighted
from sparring.policies import (
    AgentMLP,
    Categorical,
    MLPShape,
    Network,
    Request,
    Situations,
    describe_policy,
    load_policy,
)


@dataclass(eq=False, kw_only=True)
class VectorNetwork(Network):
    """A network with values for each part of the reward, which plays by their weighted sum.

    `mo-mix` trains it. It has the settings of `network`.

    Attributes:
        parts: How many there are. The game says so.
    """

    internal = ("start", "parts")  # type: ignore[assignment]
    trained_by = "mo-mix"
    parts: PositiveInt | None = None

    def build(self, generator: torch.Generator) -> nn.Module:
        if not (self.parts or isinstance(self.game, Weighted)):
            raise SparringError("A vector-network reads the weights of a reward's parts. Set game=weighted:GAME.")
        self.parts = self.parts or len(self.game.parts)
        return AgentMLP(self.layout.width, len(self.layout.actions), self.shape, generator, self.parts, gain=0.01)

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> Categorical:
        values = self.module(features, seat)  # [parts, ..., actions]
        return Categorical(torch.einsum("p...a,...p->...a", values, features[..., -len(values) :]), legal)


class Composer(nn.Module):
    """Successor features, and the network that corrects the values which they give."""

    def __init__(self, policy: "Composed", generator: torch.Generator) -> None:
        super().__init__()
        game, entries, size = policy.game, len(policy.library), policy.hidden[-1]
        self.agents, self.parts, self.rule, self.bound = len(game.agents), len(game.parts), policy.rule, policy.bound
        width, shape = game.game.layout.width, policy.shape
        self.psi = AgentMLP(self.agents * width, entries * self.parts, shape, generator)
        self.learned = nn.ModuleList(
            [
                AgentMLP(width + self.parts + entries, 3 * size, shape, generator),  # a query, a key and a value
                AgentMLP(width + self.parts + entries + size, entries, shape, generator, gain=0.0),  # f
                AgentMLP(policy.layout.width, self.agents, MLPShape(policy.hidden), generator, gain=0.0),  # the mixer
            ]
        )

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """What each agent sees, and its weights. Both are [rows, agents, ...]."""
        team = features.unflatten(1, (self.agents, -1))
        return team[..., : -self.parts], team[..., -self.parts :]

    def successors(self, features: Tensor) -> Tensor:
        """[rows, agents, entries, parts]. No entry reads the weights, so nor do these, and they hold for any."""
        seen = self.split(features)[0].flatten(1)[:, None].expand(-1, self.agents, -1)
        return self.psi(seen, torch.arange(self.agents).expand(seen.shape[:2]))[0].unflatten(-1, (-1, self.parts))

    def forward(self, features: Tensor, seat: Tensor) -> Tensor:
        """[1, ..., entries]: the agent takes the highest. In [steps, agents], all agents have the same features."""
        features = features if seat.ndim == 1 else features[:, 0]
        seen, weights = self.split(features)
        values = (self.successors(features).detach() * weights[:, :, None]).sum(-1)
        if self.rule == "synchronized":
            values = values.sum(1, keepdim=True).expand_as(values)
        elif self.rule == "composer":
            embed, correct, mixer = self.learned
            tokens, seats = torch.cat([seen, weights, values], -1), torch.arange(self.agents).expand(seen.shape[:2])
            heard = nn.functional.scaled_dot_product_attention(*embed(tokens, seats)[0].chunk(3, -1))
            shares = self.agents * mixer(features, seats[:, 0])[0].softmax(-1)
            values = shares[..., None] * (
                values + self.bound * correct(torch.cat([tokens, heard], -1), seats)[0].tanh()
            )
        return (values[torch.arange(len(seat)), seat] if seat.ndim == 1 else values)[None]


@dataclass(eq=False, kw_only=True)
class Composed(Network):
    """At each step, each agent follows the entry of a library of frozen policies that suits the episode's weights.

    `ma-usfa` trains it, and gives the rules. It has the settings of `network`, and needs `weighted(pooled=true)`.

    Attributes:
        library: Two or more policies for the base game. Each must give its probabilities from the features alone, as
            networks do. At `temperature` 1 they play as they are.
        rule: `independent`, `synchronized` or `composer`. One run serves all three, as in RUN(rule=independent).
        bound: The most by which the composer can change a value.
    """

    trained_by = "ma-usfa"
    library: tuple[Any, ...] = ()
    rule: Literal["independent", "synchronized", "composer"] = "composer"
    bound: PositiveFloat = 4.0

    def __post_init__(self) -> None:
        if not (isinstance(self.game, Weighted) and self.game.pooled):
            raise SparringError("The policy composed needs the game weighted(base=GAME, pooled=true).")
        if not (len(self.library) > 1 and self.hidden and self.seat_input):
            raise SparringError("The policy composed needs a `library` of two or more, `hidden` and `seat_input`.")
        self.entries: list[Any] = [load_policy(spec, self.game.game) for spec in self.library]
        for entry, table in zip(self.entries, self.as_table()["library"], strict=True):
            if "table" in table["kind"] or getattr(entry, "probabilities", lambda _: None)([]) is None:
                raise SparringError(f"A library needs probabilities from features, and {table['kind']} gives none.")
        self._forced: int | None = None
        self._straying = 0.0
        super().__post_init__()

    def build(self, generator: torch.Generator) -> nn.Module:
        return Composer(self, generator)

    def head_in(self, situations: Situations) -> tuple[Categorical, dict[str, NDArray[Any]]]:
        features, seat, legal = self.inputs(situations)
        best = self.module(features, seat)[0].argmax(-1).numpy() if self._forced is None else self._forced
        whether, which = ArrayGame.uniforms(~situations.seeds, 2).T  # the move is drawn from the seeds themselves
        entry = np.where(whether < self._straying, (which * len(self.entries)).astype(int), best)
        seen = situations.features.reshape(len(seat), len(self.game.agents), -1)[..., : -len(self.game.parts)]
        chances = np.zeros(legal.shape, np.float32)
        for index in np.unique(entry):
            rows, requests = entry == index, []
            for own, i, allowed in zip(seen[rows], situations.seat[rows], situations.legal[rows], strict=True):
                view = View(observation="", actions=[*compress(self.game.moves, allowed)], features=own[i])
                requests.append(Request(view=view, agent=self.game.agents[i]))
            chances[rows[:, None] & situations.legal] = np.concatenate(self.entries[index].probabilities(requests))
        return Categorical(torch.from_numpy(chances).log().clamp(min=-1e4), legal), {"entry": entry}

    @contextmanager
    def straying(self, epsilon: float, entry: int | None = None) -> Iterator[None]:
        """Inside, that share of an agent's entries is random. The others are this one, or else the rule's."""
        self._straying, self._forced = epsilon, entry
        try:
            yield
        finally:
            self._straying, self._forced = 0.0, None

    def as_table(self) -> dict[str, Any]:
        return super().as_table() | {"library": [*map(describe_policy, self.entries, self.library)]}
