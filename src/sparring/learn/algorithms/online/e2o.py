"""Ensemble-based offline-to-online RL, on top of SAC."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from sparring import SparringError, Steps
from sparring.learn import SAC, Metrics, Transitions, configurable
from sparring.policies import Situations

Actions = tuple[NDArray[Any], dict[str, NDArray[Any]]]


@configurable
class E2O(SAC):
    """Ensemble-based offline-to-online RL (E2O): SAC with many critics, pessimistic on `data` and then less so in play.

        offline: Q = min_k Q_k,  online: Q = the mean over all pairs j < k of min(Q_j, Q_k)

    Online it plays the best of some candidates by mean Q + std Q, and weights each squared error of the critics by
    0.5 + sigmoid(-distrust * std Q_target(s', a')). Both phases are one run, as a new run would get new critics. With
    two critics, one candidate and no distrust, it is `sac`, whose other settings it has.

    Paper: arXiv:2306.06871.
    Follows: a summary of the paper for the pairs. Ours: the candidates and weights, after SUNRISE, and the defaults.
    The paper starts from CQL, and here the min is the only pessimism. A terminal row has the weight 1.

    Attributes:
        offline_updates: In so many first updates it learns from `data` alone. Their episodes only measure the policy,
            and any `warmup` comes after them.
        critics: How many there are.
        q_aggregate: What counts online: the critics' `pair`, `min` or `mean`.
        candidates: How many actions it draws for each decision while it explores. The saved policy draws one.
        distrust: How much less a target counts when the critics disagree on it, per unit of reward.
    """

    warmup: NonNegativeInt = 0
    offline_updates: NonNegativeInt = 0
    critics: Annotated[int, Field(ge=2)] = 10
    q_aggregate: Literal["pair", "min", "mean"] = "pair"  # type: ignore[assignment]
    candidates: PositiveInt = 5
    distrust: NonNegativeFloat = 10.0

    @property
    def offline(self) -> bool:
        return self.updates < self.offline_updates

    def build(self) -> None:
        if self.offline_updates and not self.logged:
            raise SparringError(
                "learner.offline_updates are made on a step table. Add --set data=FILE, or set it to 0."
            )
        super().build()

    def new_critic(self) -> nn.Module:
        return self.build_q_network(self.critics)

    def learn(self, steps: Steps) -> Metrics:
        self.plays = not self.offline  # which keeps the rollouts out of the buffer
        try:
            return super().learn(steps)
        finally:
            self.plays = True

    def aggregate(self, q: Tensor) -> Tensor:
        if self.offline:
            return q.amin(0)
        return pair_minimum(q) if self.q_aggregate == "pair" else super().aggregate(q)

    def fit_critics(self, batch: Transitions) -> Metrics:
        if self.offline:
            return super().fit_critics(batch)
        with torch.no_grad():
            (value, spread), entropy = self.expected(
                self.target, *batch.next_inputs, of=lambda q: torch.stack([self.aggregate(q), q.std(0)])
            )
            y = batch.reward + batch.discount * (value + self.temperature.alpha * entropy)
            weight = 0.5 + torch.sigmoid(-self.distrust * spread * (batch.discount > 0))
        return self.regress(y, batch.features, batch.seat, batch.action, weight=weight) | {"weight": weight.mean()}

    @contextmanager
    def exploring(self) -> Iterator[None]:
        usual = self.policy.act_on
        self.policy.act_on = usual if self.offline or self.warming_up else partial(self.most_promising, usual)
        try:
            with self.policy.exploring(1.0) if self.offline else super().exploring():
                yield
        finally:
            del self.policy.act_on

    @torch.no_grad()
    def most_promising(self, act_on: Callable[[Situations], Actions], situations: Situations) -> Actions:
        """For each situation, that one of the policy's `candidates` whose upper bound is the highest."""
        layout, count = situations.layout, len(situations.seat)
        many = Situations._make([layout, *(x.repeat(self.candidates, 0) for x in situations[1:])])
        many.seeds[:] += np.tile(np.arange(self.candidates, dtype=np.uint64), count)
        (actions, columns), box = act_on(many), self.policy.layout.box
        points = ((actions - box.low) / np.subtract(box.high, box.low) * 2 - 1).astype(np.float32) if box else actions
        q = self.critic(*self.policy.inputs(many)[:2], torch.from_numpy(points))
        best = np.arange(count) * self.candidates + (q.mean(0) + q.std(0)).view(count, -1).argmax(-1).numpy()
        return actions[best], {name: column[best] for name, column in columns.items()}


def pair_minimum(q: Tensor) -> Tensor:
    """The mean over all pairs along the first axis of the pair's minimum. The k-th lowest is that of N - k pairs."""
    pairs = torch.arange(len(q) - 1, -1, -1, dtype=q.dtype)
    return torch.tensordot(pairs / pairs.sum(), q.sort(0).values, 1)
