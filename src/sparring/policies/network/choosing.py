"""The `choosing-network` policy, whose critics pick among its draws."""

from typing import Any, Literal, NoReturn

import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games import rng
from sparring.policies.base import Situations
from sparring.policies.network.critics import WithCritics
from sparring.policies.network.distributions import Categorical
from sparring.policies.network.flow import finite, normal_noise

_CANDIDATES = 64


@dataclass(config=registry.STRICT, eq=False, kw_only=True)
class ChoosingNetwork(WithCritics):
    """A network that is saved with its critics: it draws several actions, and they choose one.

    `ofql`, `meanflow-ql`, `bfq` and `idql` train it. Over a box it is a flow with two time inputs, whose noise
    `temperature` scales. Over listed actions it draws no candidates, as the chance of each choice has a closed form.
    Both settings can be changed after training, as in `RUN(candidates=1)`.

    Attributes:
        candidates: How many are drawn. With 1 the critics have no say. Listed actions are weighted as if there were
            endlessly many, so there it counts only for `best`.
        pick: `best` takes the highest Q. `softmax` draws with the weights exp(Q). `expectile`, after `idql`, draws
            with the learner's expectile as the weight where Q > V, and 1 less that elsewhere.
    """

    internal = ("start", "direct", "euler_steps")  # type: ignore[assignment]
    candidates: PositiveInt = _CANDIDATES
    pick: Literal["best", "softmax", "expectile"] = "best"
    direct: bool = False  # its output is the point less the velocity
    euler_steps: NonNegativeInt = 0  # 0 for one jump at the mean velocity

    def build(self, generator: torch.Generator) -> nn.Module:
        if box := self.layout.box:
            return self.layers(len(box) + 2, len(box), self.shape, generator, gain=0.01)
        if self.pick != "best" and self.candidates != _CANDIDATES:
            raise SparringError(f"pick={self.pick} weights listed actions exactly. Leave candidates at {_CANDIDATES}.")
        return super().build(generator)

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> NoReturn:
        raise SparringError("A choosing-network has no likelihood to learn by. Use idql or ofql, or policy=network.")

    def clone(self, features: Tensor, seat: Tensor, legal: Tensor) -> Categorical:
        """The distribution of one candidate among listed actions."""
        return super().head(features, seat, legal)

    def velocity(self, features: Tensor, seat: Tensor, point: Tensor, earlier: Tensor, time: Tensor) -> Tensor:
        """u(x, r, t): the flow's mean velocity between two [..., 1] times. Actions are at time 0, and noise at 1."""
        outputs = self.module(torch.cat([features, point, earlier, time], -1), seat)[0]
        return point - outputs if self.direct else outputs

    def generate(self, features: Tensor, seat: Tensor, noise: Tensor) -> Tensor:
        """One candidate, which may lie outside the box."""
        point, one, steps = noise, torch.ones_like(noise[..., :1]), self.euler_steps or 1
        for step in range(steps):
            time = one - step / steps
            point = point - self.velocity(features, seat, point, time if self.euler_steps else 0 * one, time) / steps
        return point

    def head_in(self, situations: Situations) -> tuple[Categorical, dict[str, NDArray[Any]]]:
        features, seat, legal = self.inputs(situations)
        clone, scores = self.clone(features, seat, legal), self._scores(features, seat)
        if self.pick != "best":
            return Categorical(clone.log_probs + scores, legal), {}
        order = scores.argsort(dim=-1, stable=True)
        none_better = clone.probs(1.0).gather(-1, order).cumsum(-1) ** self.candidates
        chance = none_better.diff(prepend=torch.zeros_like(none_better[:, :1])).gather(-1, order.argsort(-1))
        return Categorical(chance.clamp(min=1e-300).log().float(), legal), {}

    @torch.inference_mode()
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        if not (box := self.layout.box):
            return super().act_on(situations)
        draws = rng.uniforms(situations.seeds, 1 + self.candidates * len(box))
        features, seat = (x.repeat_interleave(self.candidates, 0) for x in self.inputs(situations)[:2])
        noise = normal_noise(self.temperature, draws[:, 1:].reshape(-1, len(box)))
        points = finite(self.generate(features, seat, noise)).clamp(-1, 1)
        scores = self._scores(features, seat, points).view(len(draws), -1)
        choice = Categorical(scores, scores.isfinite())
        index = choice.inverse_cdf(torch.from_numpy(draws[:, :1]), float(self.pick != "best"))
        return box.stretched(points[torch.arange(len(draws)) * self.candidates + index].numpy()), {}

    def _scores(self, features: Tensor, seat: Tensor, action: Tensor | None = None) -> Tensor:
        """[rows, actions] or for points [rows, 1]: Q, or the log of the expectile's weight."""
        if not (critics := self.critics):
            raise SparringError("A choosing-network has no critics until it is trained. Try learner=idql or ofql.")
        q = finite(critics.q(features, seat, action)).quantile(critics.quantile, 0).view(len(seat), -1)
        if self.pick != "expectile":
            return q
        if not (critics.v and critics.expectile):
            raise SparringError("Only idql learns the V that pick=expectile needs. Set pick to best or softmax.")
        return torch.where(q > critics.v(features, seat)[0], critics.expectile, 1 - critics.expectile).log()
