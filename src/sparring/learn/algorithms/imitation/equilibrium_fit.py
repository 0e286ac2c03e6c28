from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from sparring.core.errors import SparringError
from sparring.games import ArrayGame
from sparring.games.array_game import Array
from sparring.games.base import GameInfo, name_of
from sparring.games.tabular_model import TabularModel, Unsolved, places_in
from sparring.learn.algorithms.base import Learner, Metrics, configurable
from sparring.learn.algorithms.imitation.recovered import Recovered, reward_table
from sparring.learn.transitions import Trajectories
from sparring.policies.network.rows import refuse_rows
from sparring.policies.tabular import TrainableTable
from sparring.tables import Steps

_NUDGE, _HALVINGS = 3e-3, 6
_SETTLED = 1e-3  # a step that promises less log-likelihood than this is not taken
_FLAT = 1e-7  # information for each row, below which a direction is lost in the solver's own error
_NOTES = (
    "Identified: the weights that have an interval, if the true reward is a weighted sum of these terms and the "
    "demonstrators play the equilibrium that the solver finds. The intervals do not cover a wrong choice of terms.",
    "Not identified: the scale. Only rationality times reward can be told, and the rationality was set to {:g}.",
    "The table gives each action's reward averaged over the other agents' actions.",
)


@configurable
class EquilibriumFit(Learner):
    """Maximum-likelihood inverse RL: the weights of a reward's known terms, if the data is equilibrium play.

        R_i = sum of w * term_i,  maximise the sum of log policy_w(a | s)

    policy_w is the logit quantal response equilibrium, and it is written into a `trainable-table`. An update is one
    step of Fisher scoring, which also gives standard errors. It needs a small `ArrayGame` that is fully observed, has
    no chance after its start, and has `all_states()` and `reward_terms(states, actions)`.

    Paper: none.
    Follows: our own design.

    Attributes:
        gamma, rationality: The discount and the inverse temperature that the demonstrators are assumed to have.
    """

    plays = False
    data_use: ClassVar = "needed"
    needs_rewards: ClassVar = False
    recovers_reward: ClassVar = True

    gamma: float = Field(0.9, ge=0, lt=1)
    rationality: PositiveFloat = 1.0

    def build(self) -> None:
        context, policy = self.context, self.policy
        game: Any = context.games[0]
        hooks = GameInfo(game)
        solvable = isinstance(game, ArrayGame) and game.moves and hooks.all_states and hooks.reward_terms
        if len(context.games) > 1 or not solvable:
            needs = "one ArrayGame with `moves`, all_states() and reward_terms(states, actions)"
            raise SparringError(f"The equilibrium fit needs {needs}. For other games, try mamql or iq-learn.")
        if not isinstance(policy, TrainableTable) or policy.shared:
            raise SparringError("The equilibrium fit fills a table for each agent. Set policy=trainable-table.")
        assert context.data
        self._game, self._model = game, TabularModel(game)
        self._known: tuple[Array, Array, Array] | None = None  # the curvature at the present weights
        self._read_game()
        self._steps, self._seen = self._located(context.data)
        if context.held_out:
            _, self._held_out = self._located(context.held_out)
        self.load_state_dict({"weights": [0.0] * len(self._names)})

    def learn(self, steps: Steps) -> Metrics:
        gradient, covariance, _ = self._curvature()
        step = covariance @ gradient
        if gradient @ step / 2 > _SETTLED:
            self._line_search(step * min(1, max(2, *np.abs(self._weights)) / np.abs(step).max()))  # at most a doubling
        weights = {
            f"weight/{name}": float(x) for name, x in zip(self._names, self._in_units(self._weights), strict=True)
        }
        return {"loss": -self._logprob(self._q, self._seen), **weights}

    def held_out_logprob(self) -> float:
        return self._logprob(self._q, self._held_out)

    def recovered(self) -> Recovered:
        _, covariance, flat = self._curvature()
        policy, _ = self._model.soft(self._q)
        seat, _, state = self._seen
        rewards = self._model.averaged(self._rewards(self._weights), policy) / self.rationality
        table = reward_table(self._steps, self._game.layout, policy[seat, :, state], rewards[seat, :, state])
        figures = zip(
            self._names, *map(self._in_units, (self._weights, covariance.diagonal() ** 0.5)), flat, strict=True
        )
        weights = {name: {"weight": float(x), "stderr": None if lost else float(e)} for name, x, e, lost in figures}
        return Recovered(table, [note.format(self.rationality) for note in _NOTES], weights)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        weights = np.array(state["weights"])
        self._adopt(weights, self._solved(weights))

    def _read_game(self) -> None:
        """Each term is scaled to at most 1, so that one nudge and one limit on a step suit them all."""
        game, model, name = self._game, self._model, name_of(self._game)
        states, actions = model.cases()
        terms = game.reward_terms(states, actions)
        if not terms or any(np.shape(x) != actions.shape or not np.isfinite(x).all() for x in terms.values()):
            raise SparringError(f"reward_terms() of {name} must give, by name, [episodes, agents] finite numbers.")
        self._names, self._scales = [*terms], np.array([np.abs(x).max() or 1 for x in terms.values()], float)
        self._terms = np.array([model.tables(x / scale) for x, scale in zip(terms.values(), self._scales, strict=True)])
        self._features = np.asarray(game.features(model.states), np.float32)
        self._texts = [[game.describe(state, seat) for state in model.states] for seat in range(len(game.agents))]
        for seat, agent in enumerate(game.agents):
            if min(len({*self._texts[seat]}), len(np.unique(self._features[:, seat], axis=0))) < len(model.states):
                raise SparringError(f"Some states of {name} look the same to {agent}. The fit needs them told apart.")

    def _located(self, steps: Steps) -> tuple[Steps, tuple[Array, Array, Array]]:
        """The rows that have an action, and their places in a policy."""
        found = Trajectories(steps, self._game.layout, self.gamma)
        seat, action, features = (x.numpy() for x in (found.rows.seat, found.rows.action, found.rows.features))
        state = np.zeros_like(seat)
        for own in np.unique(seat):
            state[seat == own] = places_in(self._features[:, own].round(4), features[seat == own].round(4))
        name, actions = name_of(self._game), self._game.moves
        refuse_rows(found.steps, state < 0, lambda row: f"has features that no state of {name} has.")
        illegal = ~self._model.legal[seat, action, state]
        refuse_rows(found.steps, illegal, lambda row: f"has the action {actions[action[row]]!r}, which is not legal.")
        return found.steps, (seat, action, state)

    def _curvature(self) -> tuple[Array, Array, Array]:
        """The gradient of the log-likelihood, the inverse of its information, and the weights that it cannot tell."""
        if self._known is None:
            seat, action, state = self._seen
            policy, _ = self._model.soft(self._q)
            nudged = [self._solved(self._weights + x, self._q) for x in _NUDGE * np.eye(len(self._weights))]
            jacobian = (np.array(nudged) - self._q) / _NUDGE
            centred = jacobian - (policy * jacobian).sum(2, keepdims=True)
            scores = np.moveaxis(centred, 0, -1)  # [agents, actions, states, weights]
            here = scores[seat, :, state]
            sizes, directions = np.linalg.eigh(np.einsum("ra,raj,rak->jk", policy[seat, :, state], here, here))
            identified = sizes > max(_FLAT * len(seat), 1e-5 * sizes.max())
            covariance = (directions[:, identified] / sizes[identified]) @ directions[:, identified].T
            self._known = (
                scores[seat, action, state].sum(0),
                covariance,
                (directions[:, ~identified] ** 2).sum(1) > 0.01,
            )
        return self._known

    def _line_search(self, step: Array) -> None:
        for weights in (self._weights + step / 2**halved for halved in range(_HALVINGS)):
            with suppress(Unsolved):
                q = self._solved(weights)
                if self._logprob(q, self._seen) > self._logprob(self._q, self._seen):
                    self._adopt(weights, q)
                    return

    def _adopt(self, weights: Array, q: Array) -> None:
        self._weights, self._q, self._known = weights, q, None
        places = np.argwhere(self._model.legal).tolist()
        for (seat, action, state), logit in zip(places, q[self._model.legal].tolist(), strict=True):
            self.policy.assign(self._game.agents[seat], self._texts[seat][state], self._game.moves[action], logit)

    def _solved(self, weights: Array, start: Array | None = None) -> Array:
        return self._model.solve(self._rewards(weights), self.gamma, start)

    def _rewards(self, weights: Array) -> Array:
        return np.tensordot(weights, self._terms, 1)

    def _in_units(self, weights: Array) -> Array:
        return weights / self._scales / self.rationality

    def _logprob(self, q: Array, places: Any) -> float:
        _, values = self._model.soft(q)
        return float((q - values[:, None])[places].mean())
