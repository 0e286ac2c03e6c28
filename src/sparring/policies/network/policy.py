"""The `network` policy: an MLP over a view's features."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from sparring.core import registry
from sparring.core.errors import SparringError, listed
from sparring.games import View, rng
from sparring.games.base import Action
from sparring.games.layout import Layout, layout_of
from sparring.policies.base import Decision, Request, Scores, Situations
from sparring.policies.network import storage
from sparring.policies.network.distributions import ActionDistribution, Categorical, SquashedGaussian, pick
from sparring.policies.network.layers import Activation, AgentMLP, MLPShape
from sparring.policies.network.rows import EncodedRows
from sparring.tables import Steps

Array = NDArray[Any]


@dataclass(config=registry.STRICT, eq=False)
class Network:
    """A small neural network (an MLP) over a view's features, for listed or continuous actions.

    Attributes:
        start: A checkpoint folder to go on from.
        hidden: The widths of its hidden layers.
        activation: `relu`, `tanh` or `silu`.
        shared: All agents have the same weights.
        seat_input: Shared weights are told which agent they play. Without it, one network serves any number of agents.
        temperature: 0 plays the likeliest action, or the mean. The learners for networks explore whatever it is.
        threads: For training. Small layers are quickest on one.
    """

    internal = ("start",)
    typical_learning_rate = 3e-3
    start: str | None = None
    _: KW_ONLY
    hidden: tuple[PositiveInt, ...] = (64, 64)
    activation: Activation = "relu"
    shared: bool = True
    seat_input: bool = True
    temperature: NonNegativeFloat = 1.0
    threads: PositiveInt = 1
    game: Any = None

    def __post_init__(self) -> None:
        if not (self.start or self.game):
            raise SparringError("A new network takes its sizes from a game: load_policy('network', game).")
        self.start = self.start and str(Path(self.start).expanduser().resolve())
        self.layout = storage.read_layout(Path(self.start)) if self.start else layout_of(self.game)
        self.module, self._epsilon = self.build(torch.Generator().manual_seed(0)), 0.0
        self.trained = bool(self.start)
        if self.start:
            storage.load_weights(self.module, Path(self.start))

    @property
    def shape(self) -> MLPShape:
        return MLPShape(self.hidden, self.activation, len(self.layout.agents), self.shared, self.seat_input)

    @property
    def outputs(self) -> int:
        """How many numbers make an action distribution."""
        return 2 * len(self.layout.box) if self.layout.box else len(self.layout.actions)

    def build(self, generator: torch.Generator) -> nn.Module:
        """A new `module`, whose policy is close to uniform. Checkpoints hold its weights."""
        return self.layers(0, self.outputs, self.shape, generator, gain=0.01)

    def layers(
        self, extra: int, outputs: int, shape: MLPShape, generator: torch.Generator, copies: int = 1, gain: float = 1.0
    ) -> Any:
        """New layers that read the features and so many `extra` inputs. The critics are made of them too."""
        return AgentMLP(self.layout.width + extra, outputs, shape, generator, copies, gain)

    def distribution(self, outputs: Tensor, legal: Tensor) -> ActionDistribution:
        """The one that these outputs stand for: a softmax over the legal actions, or a squashed Gaussian."""
        return SquashedGaussian(outputs) if self.layout.box else Categorical(outputs, legal)

    def head(self, features: Tensor, seat: Tensor, legal: Tensor) -> Any:
        """The action distribution at temperature 1. A Q-learner reads its logits as values."""
        return self.distribution(self.module(features, seat).squeeze(0), legal)

    def inputs(self, situations: Situations) -> tuple[Tensor, Tensor, Tensor]:
        """The features, seats and legal actions that `head` takes."""
        seat = self.seats(situations.layout)[situations.seat]
        return torch.from_numpy(situations.features), torch.from_numpy(seat), torch.from_numpy(situations.legal)

    def head_in(self, situations: Situations) -> tuple[ActionDistribution, dict[str, NDArray[Any]]]:
        """The action distribution in these situations, and columns that record how it came about."""
        return self.head(*self.inputs(situations)), {}

    def seats(self, layout: Layout) -> NDArray[np.int64]:
        """Its own index for each agent of a game. A game that it does not fit is refused."""
        own = self.layout
        if layout is not own and (layout.width, layout.actions, layout.box) != (own.width, own.actions, own.box):
            raise SparringError(f"This network was made for {own.summary()}, and the game has {layout.summary()}.")
        return np.array([self.seat_of(agent) for agent in layout.agents])

    def seat_of(self, agent: str) -> int:
        if self.shared and not self.seat_input:
            return 0
        if agent not in self.layout.agents:
            raise SparringError(
                f"This network has no seat for {agent}. To play any number of agents, train it with seat_input=false."
            )
        return self.layout.agents.index(agent)

    @torch.inference_mode()
    def act_on(self, situations: Situations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """An action for each situation, as an index or a point of the box, and columns for the rows."""
        box, (head, columns) = self.layout.box, self.head_in(situations)
        draws = rng.uniforms(situations.seeds, 1 + (len(box) if box else 1))
        explores, quantiles = draws[:, 0] < self._epsilon, draws[:, 1:]
        if isinstance(head, Categorical):
            action, logprob, entropy = self._draw_listed(head, quantiles, explores, situations.legal)
        else:
            action, logprob, entropy = self._draw_point(head, *map(torch.from_numpy, (quantiles, explores)))
        if not np.isfinite(entropy).all():
            raise SparringError("The network gave numbers that are not finite.")
        return box.stretched(action) if box else action, columns | {"logprob": logprob, "entropy": entropy}

    def _draw_listed(self, head: Categorical, quantiles: Array, explores: Array, legal: Array) -> tuple[Array, ...]:
        """Actions, log-probabilities and entropies. In NumPy, whose calls are far cheaper on the rows of one step."""
        log_probs = head.log_probs.numpy()
        probs = np.exp(log_probs)
        action = pick(probs if self.temperature == 1 else head.probs(self.temperature).numpy(), quantiles)
        if self._epsilon:
            action = np.where(explores, pick(legal, quantiles), action)
        return action, log_probs[np.arange(len(action)), action], -(probs * log_probs).sum(-1)

    def _draw_point(self, head: SquashedGaussian, quantiles: Tensor, explores: Tensor) -> tuple[Array, ...]:
        action = (2 * quantiles.float() - 1).where(explores[:, None], head.inverse_cdf(quantiles, self.temperature))
        return action.numpy(), head.log_prob(action).numpy(), head.entropy().numpy()

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        situations = situations_of(requests, self.layout, self.seat_of)
        return decisions(situations, *self.act_on(situations)) if requests else []

    @torch.inference_mode()
    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        if self.layout.box:
            return None
        if not requests:
            return []
        head, _ = self.head_in(situations_of(requests, self.layout, self.seat_of))
        return self._of_legal_actions(requests, cast(Categorical, head).probs(self.temperature))

    def _of_legal_actions(self, requests: Sequence[Request], probs: Tensor) -> list[Sequence[float]]:
        """From [requests, all its actions], each request's probabilities in the order of its view."""
        rows = (dict(zip(self.layout.actions, row, strict=True)) for row in probs.tolist())
        return [[row.get(x, 0.0) for x in r.view.actions or ()] for r, row in zip(requests, rows, strict=True)]

    @contextmanager
    def exploring(self, temperature: float, epsilon: float = 0.0) -> Iterator[None]:
        """Inside, it plays at this temperature, and epsilon-greedily: that share of its actions is uniformly random."""
        usual, self.temperature, self._epsilon = self.temperature, temperature, epsilon
        try:
            yield
        finally:
            self.temperature, self._epsilon = usual, 0.0

    def start_training(self, seed: int) -> None:
        if not self.trained:
            self.module = self.build(torch.Generator().manual_seed(seed))

    def weights(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    @contextmanager
    def learning(self) -> Iterator[None]:
        usual = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        if self.temperature != 1:
            raise SparringError("This learner needs a network that plays at temperature 1. Set policy.temperature=1.")
        rows = EncodedRows(steps, self.layout)
        head = self.head(rows.features, rows.seat, rows.legal)
        yield Scores(np.arange(len(steps)), head.log_prob(rows.action), head.entropy())

    def follow(self, request: Request, action: Action) -> Decision:
        return Decision(action)

    def as_table(self) -> dict[str, Any]:
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "game"}
        return {key: value for key, value in settings.items() if value is not None}

    def save(self, folder: Path) -> dict[str, Any]:
        self.trained = True
        storage.write_layout(self.layout, folder)
        storage.save_weights(self.module, folder)
        return registry.describe("policy", self) | {"start": "."}


def situations_of(requests: Sequence[Request], layout: Layout, seat_of: Callable[[str], int]) -> Situations:
    """The runner's requests as arrays. An agent's memory is the seed of its first decision."""
    features = np.zeros((len(requests), layout.width), np.float32)
    legal = np.zeros((len(requests), len(layout.actions)), bool)
    for row, request in enumerate(requests):
        view, width = request.view, layout.widths.get(request.agent, layout.width)
        if len(view.features) != width or not _fits_actions(view, layout):
            actions = view.box or ("free text" if view.actions is None else "listed actions")
            raise SparringError(
                f"This network was made for {layout.summary()}, but {request.agent} has {len(view.features)} "
                f"features and {actions}."
            )
        features[row, :width] = view.features
        if view.actions:
            legal[row] = _known(view.actions, layout.actions)
    seeds = [(request.seed, request.seed if request.memory is None else request.memory) for request in requests]
    now, lasting = np.array([(a % 2**64, b % 2**64) for a, b in seeds], np.uint64).reshape(-1, 2).T
    return Situations(layout, np.array([seat_of(r.agent) for r in requests], np.int64), features, legal, now, lasting)


def decisions(situations: Situations, actions: NDArray[Any], columns: Mapping[str, NDArray[Any]]) -> list[Decision]:
    """What a network's `act_on` has given for these situations, as the runner takes it."""
    layout, values = situations.layout, {name: column.tolist() for name, column in columns.items()}
    return [
        Decision(
            tuple(action) if layout.box else layout.actions[action],
            columns={name: column[row] for name, column in values.items()},
            memory=memory,
        )
        for row, (action, memory) in enumerate(zip(actions.tolist(), situations.lasting.tolist(), strict=True))
    ]


def _fits_actions(view: View, layout: Layout) -> bool:
    """Whether the view takes the network's kind of action. One that knows only logs has the box that those fill."""
    if layout.box and view.box:
        return bool(view.box.read(layout.box.low) and view.box.read(layout.box.high))
    return not layout.box and view.actions is not None


@lru_cache(4096)
def _known(legal: tuple[str, ...], actions: tuple[str, ...]) -> NDArray[np.bool_]:
    known = np.isin(actions, legal)
    if known.any():
        for action in set(legal) - set(actions):
            _warn_of(action)
        return known
    raise SparringError(
        f"This network knows none of the actions {listed(legal)}: it has {listed(actions)}. Train it with this `game`."
    )


@cache
def _warn_of(action: str) -> None:
    logging.getLogger("sparring").warning(
        "This network has no output for it, so it never plays %r. Train it on a game that lists all its `moves`.",
        action,
    )
