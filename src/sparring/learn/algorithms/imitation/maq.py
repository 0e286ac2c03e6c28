"""Macro action quantization: a codebook of short stretches of demonstrated actions, and its learner."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, cast

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring import SparringError, Steps
from sparring.games import Box
from sparring.games.wrappers.macro import DECODER, code_names
from sparring.learn import Metrics, NetworkLearner, Trajectories, configurable
from sparring.policies import AgentMLP, Decision, Network, Request, load_policy


@dataclass(kw_only=True, eq=False)
class CodebookNetwork(Network):
    """A codebook, and a decoder that turns a state and a code into the next few continuous actions.

    `maq` trains it. It serves as the `decoder` of the game `macro`, and plays the plain game with the codes that its
    `picker` chooses. It has the settings of `network`, and no use for `temperature`.

    Attributes:
        codes, code_width: How many vectors the codebook has, and how many numbers each.
        length: How many actions a code stands for.
        picker: A policy for `macro`, as in `RUN(picker=OTHER_RUN)`.
    """

    codes: PositiveInt = 16
    code_width: PositiveInt = 8
    length: PositiveInt = 9
    picker: str = "random"

    act_on = None  # type: ignore[assignment]  # a vector env has no memory for the actions still to come

    def build(self, generator: torch.Generator) -> nn.Module:
        if not self.layout.box or len(self.layout.agents) > 1:
            raise SparringError("A codebook-network needs a game of one agent with continuous actions.")
        self._box = Box([*self.layout.box.low] * self.length, [*self.layout.box.high] * self.length)
        self._picker, module = load_policy(self.picker), nn.Module()
        module.decoder = AgentMLP(self.layout.width + self.code_width, len(self._box), self.shape, generator, gain=0.01)
        module.vectors = nn.Parameter(torch.zeros(self.codes, self.code_width))
        return module

    def decode(self, features: Tensor, vectors: Tensor) -> Tensor:
        """[rows, length * size]: actions, which may lie outside the box."""
        seat = torch.zeros(len(features), dtype=torch.int64)
        return cast(Any, self.module).decoder(torch.cat([features, vectors], -1), seat)[0]

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("This learner needs the likelihood of an action, and a codebook-network has none. Use maq.")

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        due = [request for request in requests if not request.memory]
        windows, decisions = iter(self._windows(due) if due else ()), []
        for request in requests:
            numbers = request.memory or tuple(next(windows))
            count = len(self._box) // (1 if request.agent == DECODER else self.length)
            decisions.append(Decision(numbers[:count], memory=numbers[count:]))
        return decisions

    @torch.no_grad()
    def _windows(self, requests: Sequence[Request]) -> list[list[float]]:
        width, names, decodes = self.layout.width, code_names(self.codes), requests[0].agent == DECODER
        wanted = (width + self.codes, len(self._box)) if decodes else (width, len(self._box) // self.length)
        if any((len(request.view.features), len(request.view.box or ())) != wanted for request in requests):
            raise SparringError(
                f"This codebook-network was made for a game with {self.layout.summary()}, or for its macro with "
                f"codes={self.codes} and length={self.length}."
            )
        features = torch.tensor([request.view.features for request in requests], dtype=torch.float32)
        if decodes:
            codes = features[:, width:].argmax(-1).tolist()
        else:
            asked = [replace(x, view=replace(x.view, actions=names, box=None), memory=None) for x in requests]
            codes = [names.index(pick.action) for pick in self._picker.act(asked)]
        points = self.decode(features[:, :width], cast(Tensor, self.module.vectors)[codes])
        return self._box.stretched(points.numpy()).tolist()


@configurable
class MAQ(NetworkLearner):
    """Macro action quantization (MAQ): learns from demonstrations a few codes, each of which stands for some actions.

        e = encoder(s, m),  c = the nearest code,  loss = (m - decoder(s, c))^2 + (sg e - c)^2 + commitment (e - sg c)^2

    m is a window of `policy.length` actions from the state s on, and sg stops the gradient, which passes straight from
    c to e. Any learner for listed actions then plays like the demonstrations in `macro(base=GAME, decoder=RUN)`, and
    `RUN(picker=ITS_RUN)` plays the plain game. The encoder has `critic_hidden`, and rewards and `gamma` are not read.

    Paper: arXiv:2511.15055.
    Follows: the paper. Ours: the codes start at encoded windows that lie far apart, as some are otherwise never used.

    Attributes:
        commitment: How strongly the encoder is held to the codes.
        gradient_steps: In each update.
        batch_size: Windows in each of those.
    """

    plays = False
    data_use: ClassVar = "needed"
    needs_rewards: ClassVar = False
    policy_class: ClassVar = CodebookNetwork

    commitment: NonNegativeFloat = 0.25
    gradient_steps: PositiveInt = 50
    batch_size: PositiveInt = 32

    def build(self) -> None:
        if self.held_out:
            raise SparringError("A codebook has no likelihood to judge held-out actions by. Set data.held_out=0.")
        data, length = cast(Trajectories, self.data), self.policy.length
        rows = np.array([own[at : at + length] for own in data.chain.split() for at in range(len(own) - length + 1)])
        if not len(rows):
            raise SparringError(f"No episode of the data has {length} actions. Lower policy.length.")
        self.examples = torch.cat([data.rows.features[rows[:, 0]], data.rows.action[rows].flatten(1)], -1)
        self.encoder = AgentMLP(self.examples.shape[1], self.policy.code_width, self.critic_shape, self.rng)
        self.optimizer = self.adam(self.encoder, self.policy.module)

    def learn(self, steps: Steps) -> Metrics:
        if not self.updates:
            self.spread_codes()
        rows = [self.step() for _ in range(self.gradient_steps)]
        return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}

    def step(self) -> dict[str, float]:
        examples, encoded = self.encoded(self.batch_size)
        features, window = examples.tensor_split([self.layout.width], -1)
        nearest = torch.cdist(encoded, self.policy.module.vectors).argmin(-1)
        code = self.policy.module.vectors[nearest]
        error = (window - self.policy.decode(features, encoded + (code - encoded).detach())).square().mean()
        apart = (encoded.detach() - code).square() + self.commitment * (encoded - code.detach()).square()
        loss = error + apart.mean()
        self.minimize(self.optimizer, loss)
        return {"loss": loss.item(), "error": error.item(), "codes_used": len(nearest.unique())}

    def encoded(self, count: int) -> tuple[Tensor, Tensor]:
        """So many states with their windows, drawn at random, and their encodings."""
        examples = self.examples[torch.randint(len(self.examples), (count,), generator=self.rng)]
        return examples, self.encoder(examples, torch.zeros(count, dtype=torch.int64))[0]

    @torch.no_grad()
    def spread_codes(self) -> None:
        """Put each code on the one among some encoded windows that is furthest from the codes before it."""
        vectors, (_, encoded) = self.policy.module.vectors, self.encoded(4 * self.policy.codes + self.batch_size)
        for index in range(len(vectors)):
            vectors[index] = encoded[torch.cdist(encoded, vectors[:index]).amin(-1).argmax() if index else 0]
