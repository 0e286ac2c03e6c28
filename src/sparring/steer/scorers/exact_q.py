"""Exact Q-values as a scorer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.exact.graph import MAX_STATES, GameGraph
from sparring.exact.values import reach_of, state_values
from sparring.games import View
from sparring.policies import Request, load_policy
from sparring.policies.loading import describe_policy
from sparring.steer.scorer import Ballot

_SLIP = 1e-9  # so that a view which the policy never reaches has a value too


class ExactQ:
    """The exact return of an action if `policy` plays on, in a game that can be enumerated. A yardstick for the others.

    It reads only the view: states that look the same are averaged by how often they come up.

    Paper: none.
    Follows: the textbook method.

    Attributes:
        policy: Plays the scored agent. By default the base.
        others: Plays the other agents. By default the same.
    """

    by_move = True

    def __init__(
        self, policy: Any = None, others: Any = None, max_states: int = MAX_STATES, *, game: Any, base: Any = None
    ) -> None:
        self.policy, self.others, self.max_states = policy, others, max_states
        self._graph = GameGraph(game, max_states, raised_by="exact-q(max_states=N)", best_responses=False)
        own = load_policy(policy or base or "random", game)
        rest = own if others is None else load_policy(others, game)
        self._players = {"policy": own, "others": rest}
        self._q: dict[tuple[str, View], dict[str, float]] = {}
        self._v: dict[tuple[str, View], float] = {}
        for index, agent in enumerate(game.agents):
            self._solve(index, self._graph.profile(dict.fromkeys(game.agents, rest) | {agent: own}))

    def scores(self, ballots: Sequence[Ballot]) -> list[list[float]]:
        return [[self._q[self._key(request)][str(x.action)] for x in candidates] for request, candidates in ballots]

    def values(self, requests: Sequence[Request]) -> list[float]:
        return [self._v[self._key(request)] for request in requests]

    def as_table(self) -> dict[str, Any]:
        given = {"policy": self.policy, "others": self.others}
        tables = {key: describe_policy(self._players[key], spec) for key, spec in given.items() if spec is not None}
        return {**tables, "max_states": self.max_states}

    def _key(self, request: Request) -> tuple[str, View]:
        key = (request.agent, request.view)
        if key not in self._q:
            raise SparringError(f"exact-q never met {request.view.observation!r:.80} in {self._graph.name}.")
        return key

    def _solve(self, index: int, profile: Any) -> None:
        graph, slipping = self._graph, profile + _SLIP
        others = graph.edge_probabilities(slipping, without=index)
        weight = reach_of(graph, others * slipping[graph.choice[:, index]])[graph.parent] * others
        after = graph.reward[:, index] + state_values(graph, profile)[graph.child, index]
        sums = np.array([np.bincount(graph.choice[:, index], weight * x, graph.choices) for x in (after, 1)])
        pooled: dict[tuple[str, View], Any] = defaultdict(float)
        chances = {}
        for (agent, view), first in zip(graph.situations, graph.first_choice, strict=True):
            if agent == graph.agents[index]:
                own = slice(first, first + len(view.actions or ()))
                pooled[agent, view], chances[agent, view] = pooled[agent, view] + sums[:, own], profile[own]
        for (agent, view), (total, mass) in pooled.items():
            q = (total / mass.clip(1e-300)).round(7)  # or the slips would break ties
            self._q[agent, view] = dict(zip(view.actions or (), q.tolist(), strict=True))
            self._v[agent, view] = q @ chances[agent, view]
