"""Policies that make an action from noise, and may be saved with their critics to choose among several."""

from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, Self, cast

import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.io import read_json, write_json
from sparring.games import Box, rng
from sparring.games.layout import Layout
from sparring.policies.base import Situations
from sparring.policies.network import storage
from sparring.policies.network.distributions import Categorical
from sparring.policies.network.layers import AgentMLP, MLPShape, QNetwork
from sparring.policies.network.policy import Network

_CRITICS, _CANDIDATES = "critics.json", 64


class Critics(NamedTuple):
    """What a learner sets as its policy's `critics`, so that they are saved with it.

    Attributes:
        q, v: An ensemble of Q-functions, and any V.
        shape, copies: The layers of both, and the size of the ensemble.
        quantile: Of the ensemble's values, the one that counts.
        expectile: Of Q, the one that V is.
    """

    q: QNetwork
    v: AgentMLP | None
    shape: MLPShape
    copies: int = 2
    quantile: float = 0.5
    expectile: float | None = None

    def save(self, folder: Path) -> None:
        write_json(folder / _CRITICS, self._asdict() | {"q": True, "v": self.v is not None})
        for name, layers in {"q": self.q.layers, "v": self.v}.items():
            if layers:
                (folder / name).mkdir(exist_ok=True)
                storage.save_weights(layers, folder / name)

    @classmethod
    def load(cls, folder: Path, layout: Layout) -> Self:
        saved, unused = read_json(folder / _CRITICS), torch.Generator()
        shape = MLPShape(*saved["shape"])
        q = QNetwork(layout, shape, unused, saved["copies"])
        storage.load_weights(q.layers, folder / "q")
        if v := AgentMLP(layout.width, 1, shape, unused) if saved["v"] else None:
            storage.load_weights(v, folder / "v")
        return cls(**saved | {"q": q, "v": v, "shape": shape})


class _WithCritics(Network):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.critics: Critics | None = None
        if self.start and Path(self.start, _CRITICS).exists():
            self.critics = Critics.load(Path(self.start), self.layout)

    def start_training(self, seed: int) -> None:
        super().start_training(seed)
        self.critics = None  # those of an earlier run would go stale

    def save(self, folder: Path) -> dict[str, Any]:
        if self.critics:
            self.critics.save(folder)
        return super().save(folder)

    def _inputs(self, situations: Situations) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(situations.features), torch.from_numpy(self.seats(situations.layout)[situations.seat])

    def _noise(self, uniforms: NDArray[Any]) -> Tensor:
        return (self.temperature * torch.special.ndtri(torch.from_numpy(uniforms))).float()


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise SparringError("The network gave numbers that are not finite.")
    return values


@dataclass(config=registry.STRICT, eq=False)
class FlowNetwork(_WithCritics):
    """A network that turns normal noise into a point of a box in one step, so its actions can have several modes.

    `fql` trains it. It has the settings of `network`, and its `temperature` scales the noise. Trained by `safe-fql`,
    it gives its rows the column `safety_value`.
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
        box, inputs, v = cast(Box, self.layout.box), self._inputs(situations), self.critics and self.critics.v
        points = _finite(self.generate(*inputs, self._noise(rng.uniforms(situations.seeds, len(box)))))
        return box.stretched(points.numpy()), {"safety_value": v(*inputs)[0, :, 0].numpy()} if v else {}


@dataclass(config=registry.STRICT, eq=False, kw_only=True)
class ChoosingNetwork(_WithCritics):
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
            return AgentMLP(self.layout.width + len(box) + 2, len(box), self.shape, generator, gain=0.01)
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
        inputs, legal = self._inputs(situations), torch.from_numpy(situations.legal)
        clone, scores = self.clone(*inputs, legal), self._scores(*inputs)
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
        features, seat = (x.repeat_interleave(self.candidates, 0) for x in self._inputs(situations))
        points = _finite(self.generate(features, seat, self._noise(draws[:, 1:].reshape(-1, len(box))))).clamp(-1, 1)
        scores = self._scores(features, seat, points).view(len(draws), -1)
        choice = Categorical(scores, scores.isfinite())
        index = choice.inverse_cdf(torch.from_numpy(draws[:, :1]), float(self.pick != "best"))
        return box.stretched(points[torch.arange(len(draws)) * self.candidates + index].numpy()), {}

    def _scores(self, features: Tensor, seat: Tensor, action: Tensor | None = None) -> Tensor:
        """[rows, actions] or for points [rows, 1]: Q, or the log of the expectile's weight."""
        if not (critics := self.critics):
            raise SparringError("A choosing-network has no critics until it is trained. Try learner=idql or ofql.")
        q = _finite(critics.q(features, seat, action)).quantile(critics.quantile, 0).view(len(seat), -1)
        if self.pick != "expectile":
            return q
        if not (critics.v and critics.expectile):
            raise SparringError("Only idql learns the V that pick=expectile needs. Set pick to best or softmax.")
        return torch.where(q > critics.v(features, seat)[0], critics.expectile, 1 - critics.expectile).log()
