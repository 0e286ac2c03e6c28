"""LAMPS: model-based RL that plans only where an expert goes."""

from collections.abc import Callable, Mapping
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar, Literal, cast

import torch
from pydantic import PositiveInt

from sparring import SparringError, Steps, load_game, play
from sparring.learn import Metrics, Schedule, configurable
from sparring.learn.algorithms.tabular.base import EpsilonGreedy, Move
from sparring.learn.algorithms.tabular.model import CountedModel, bellman
from sparring.policies import TableState

_RATE, _EPISODES = 0.9, 1000


@configurable
class LAMPS(EpsilonGreedy):
    """Lazy model-based policy search: improves a `q-table` in a model, but only in the states of an expert's `data`.

    The model is counted from the data and from play, or is drawn in each update from `candidates`, by weights:

        weight *= exp(-0.9 * loss),  loss = 1 - P(s' | s, a), or with `moments`, |V(s') - E V(the model's s')|

    Half of the loss is the mean over the expert's rows, and half that over the batch. The metric `backups` counts
    those of a state.

    Paper: arXiv:2303.00694.
    Follows: the authors' code for the losses and the weights. The policy step is ours: value iteration on the expert's
    states. In any other the table plays at random, and V is the mean return in the episodes that made the model.

    Attributes:
        lazy: False plans in every state.
        candidates: Games that might behave as this one does, such as a simulator with several settings.
        candidate_episodes: The model of each is counted from so many episodes of random play.
        fit: The candidates' loss: `errors` or `moments`. Counts fit both.
    """

    data_use: ClassVar = "needed"

    epsilon: Schedule = 0.1  # type: ignore[assignment]
    lazy: bool = True
    candidates: tuple[Any, ...] = ()
    candidate_episodes: PositiveInt = _EPISODES
    fit: Literal["errors", "moments"] = "errors"

    def build(self) -> None:
        if not self.candidates and (self.fit, self.candidate_episodes) != ("errors", _EPISODES):
            raise SparringError("`fit` and `candidate_episodes` are for learner.candidates. Name some games there.")
        self.expert = self.moves(cast(Steps, self.context.data))
        self.model, self.losses = CountedModel(self.expert), [0.0] * len(self.candidates)
        self.games = [load_game(spec) for spec in self.candidates]

    @cached_property  # and not made in `build`, as no checkpoint need hold them
    def models(self) -> list[CountedModel]:
        logs = (play(game, "random", episodes=self.candidate_episodes, seed=self.context.seed) for game in self.games)
        return [CountedModel(self.moves(log.steps)) for log in logs]

    def learn(self, steps: Steps) -> Metrics:
        moves, shown = self.moves(steps), {move.state for move in self.expert}
        self.model.add(moves)
        model = self.model
        if self.candidates:
            model = self.models[int(torch.multinomial(self._weights(), 1, generator=self.rng))]

        def start(state: TableState) -> list[float]:
            return self.policy.q(state) if state in shown or not self.lazy else [model.mean_return(state, *state.legal)]

        metrics = self.adopt(*model.plan(bellman(self.gamma), start, only=shown if self.lazy else None))
        for index, candidate in enumerate(self.models):
            halves = [[self._loss(candidate, x, start) for x in half] for half in (self.expert, moves) if half]
            self.losses[index] += fmean(map(fmean, halves))
        return metrics | {f"weight/{index}": x for index, x in enumerate(self._weights().tolist())}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"losses": self.losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.losses = state["losses"]

    def _weights(self) -> torch.Tensor:
        return (-_RATE * torch.tensor(self.losses, dtype=torch.float64)).softmax(0)

    def _loss(self, model: CountedModel, move: Move, q: Callable[[TableState], list[float]]) -> float:
        chances = model.chances(move.state, move.action)
        if self.fit == "errors":
            return 1 - chances.get(move.after, 0.0)
        real = max(q(move.after)) if move.after else 0.0
        return abs(real - sum(chance * max(q(after)) for after, chance in chances.items() if after))
