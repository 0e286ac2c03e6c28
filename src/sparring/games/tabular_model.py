"""A small array game written out in full, for exact returns and equilibria."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.limits import PAYOFFS
from sparring.games.array_game import Array
from sparring.games.base import name_of

_MAX_SWEEPS, _DAMPING = 5000, 0.5


class Unsolved(SparringError):
    """The iteration did not settle."""


class TabularModel:
    """The transition and reward tables of a deterministic game whose `all_states()` lists every state.

    States are on the last axis. A table has an axis for each agent's action before it, and a policy or a Q is
    [agents, actions, states].

    Attributes:
        following, goes_on: Tables of the next state's number, and of whether the actions are legal and do not
            terminate.
        rewards: A table for each agent.
    """

    def __init__(self, game: Any) -> None:
        self.states, self._name, agents = np.asarray(game.all_states()), name_of(game), len(game.agents)
        self._shape = (*[len(game.moves)] * agents, len(self.states))
        entries = len(game.moves) ** agents * len(self.states)
        PAYOFFS.check(entries, f"With one for each state and joint action, {self._name} has")
        self.legal = np.moveaxis(np.asarray(game.legal(self.states), bool), 0, -1)
        if not self.legal.any(1).all():
            raise SparringError(f"{self._name} lists a state with no legal action. Leave out those that only end it.")
        seeds = np.arange(entries, dtype=np.uint64)
        outcome, other = (game.advance(*self.cases(), x) for x in (seeds, ~seeds))
        if not all(map(np.array_equal, outcome, other)):
            raise SparringError(f"{self._name} can be solved only if advance() leaves nothing to chance.")
        after, rewards, ended = outcome
        ended = np.broadcast_to(ended, entries).astype(bool).reshape(self._shape)
        self.rewards, self.goes_on = self.tables(rewards), ~ended & _joint(self.legal)
        self.following = places_in(self.states, after).reshape(self._shape)
        if (self.following[self.goes_on] < 0).any():
            raise SparringError(f"advance() of {self._name} leads to a state that all_states() does not list.")

    def cases(self) -> tuple[Array, Array]:
        """Every state with every joint action, as `advance` takes them."""
        joint, count = np.array([*product(*map(range, self._shape[:-1]))]), len(self.states)
        return self.states[np.tile(np.arange(count), len(joint))], joint.repeat(count, 0)

    def tables(self, values: Array) -> Array:
        """From [cases, agents] to a table for each agent."""
        return np.ascontiguousarray(np.transpose(values), float).reshape(-1, *self._shape)

    def averaged(self, tables: Array, policy: Array) -> Array:
        """[agents, actions, states]: each agent's table, averaged over the others' actions."""
        agents = range(len(policy))
        others = [[([other], policy[other]) for other in agents if other != agent] for agent in agents]
        return np.array([_product([([*agents], tables[agent]), *others[agent]], [agent]) for agent in agents])

    def soft(self, q: Array) -> tuple[Array, Array]:
        """The softmax over the legal actions, and the [agents, states] log-sum-exp."""
        q = np.where(self.legal, q, -np.inf)
        top = q.max(1, keepdims=True)
        weights = np.exp(q - top)
        totals = weights.sum(1, keepdims=True)
        return weights / totals, (top + np.log(totals))[:, 0]

    def solve(self, rewards: Array, gamma: float, start: Array | None = None, tolerance: float = 1e-7) -> Array:
        """The Q of a logit quantal response equilibrium at temperature 1, by damped iteration.

        Q_i(s, a_i) = E over the others' actions [R_i + gamma * logsumexp Q_i(s')], and each plays softmax Q.
        """
        q, discount = np.zeros(self.legal.shape) if start is None else start, gamma * self.goes_on
        # Where nothing terminates, a constant in Q changes no play. It would settle slowest, so it is solved for.
        jump = 1 / (1 - gamma) - _DAMPING if self.goes_on.all() else 0
        for _ in range(_MAX_SWEEPS):
            policy, values = self.soft(q)
            change = self.averaged(rewards + discount * values.take(self.following, 1), policy) - q
            q = q + _DAMPING * change + jump * change.mean((1, 2), keepdims=True)
            if np.abs(change).max() < tolerance:
                return q
        raise Unsolved(f"No equilibrium of {self._name} was found in {_MAX_SWEEPS} sweeps. Lower gamma or rationality.")

    def visits(self, policy: Array, steps: int) -> Array:
        """A table of how often each case is expected to come up in an episode that starts in a uniform state."""
        joint, count, total = _joint(policy), len(self.states), np.zeros(self._shape)
        chances, following = np.full(count, 1 / count), self.following[self.goes_on]
        for _ in range(steps):
            flow = joint * chances
            total += flow
            chances = np.bincount(following, flow[self.goes_on], count)
        return total

    def returns(self, policy: Array, steps: int) -> Array:
        """[agents], undiscounted."""
        return self.rewards.reshape(len(policy), -1) @ self.visits(policy, steps).ravel()


def _joint(policy: Array) -> Array:
    """A table of the product over the agents."""
    return _product([([agent], own) for agent, own in enumerate(policy)], range(len(policy)))


def _product(factors: Iterable[tuple[Iterable[int], Array]], kept: Iterable[int]) -> Array:
    """Each factor has an axis for the actions of the agents beside it. Those that are not `kept` are summed over."""
    operands: list[Any] = [x for agents, factor in factors for x in (factor, [*agents, ...])]
    operands.append([*kept, ...])
    return np.einsum(*operands)


def places_in(known: Array, rows: Array) -> Array:
    """Where each of `rows` is among the `known`, or -1."""
    both = np.concatenate([known, rows]).reshape(len(known) + len(rows), -1) + 0  # -0.0 has other bytes than 0.0
    keys = np.ascontiguousarray(both).view(f"V{both[0].nbytes}")[:, 0]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    places = first[inverse[len(known) :]]
    return np.where(places < len(known), places, -1)
