"""CFR+ on a game's graph, and the policy `cfr` that plays its result."""

from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.exact.average import Average
from sparring.exact.enumeration import Situation
from sparring.exact.graph import GameGraph
from sparring.exact.ties import tied_choices
from sparring.exact.values import reach_of, state_values
from sparring.games import View
from sparring.policies.baselines import Uniform
from sparring.policies.distribution import Distribution
from sparring.policies.loading import load_npcs
from sparring.tables.table import Floats, sum_by

_DEFAULT_WORK = 5_000_000  # edges of the graph, over all iterations
_LEVEL_WORK = 100  # each level of the graph costs as much as so many edges


@dataclass(config=STRICT)
class CFR(Distribution):
    """The average strategy of CFR+, which nears an equilibrium in two-player zero-sum games.

    It solves any game that can be enumerated. In each iteration t, one player after the other takes the step

        R(I, a) = max(0, R(I, a) + q(I, a) - sum_b pi(b | I) q(I, b)),    pi(a | I) = R(I, a) / sum_b R(I, b)

    where q is the counterfactual value. The result weights each pi by t and by the player's own chance of reaching I.
    Information states with the same view share their regrets, as a policy sees only its view. Non-player agents keep
    their own policies.

    The proof needs two players, zero sum, and views that show all that the player has seen and done. In other games
    the result need not be an equilibrium, and `exploit` says how far it is from one.

    Paper: arXiv:1407.5042.
    Follows: OpenSpiel's code.

    Attributes:
        iterations: By default 1,000, or fewer where those would take more than some seconds.
        max_histories: A larger game is refused. Histories that lead to the same state count once.
    """

    iterations: PositiveInt | None = None
    _: KW_ONLY
    max_histories: PositiveInt = 50_000
    game: Any

    def __post_init__(self) -> None:
        graph = GameGraph(self.game, self.max_histories, raised_by="cfr(max_histories=N)", best_responses=False)
        npcs = {agent: policy for agent, (_, policy) in load_npcs(self.game).items()}
        start = graph.profile({agent: npcs.get(agent, Uniform()) for agent in graph.agents})
        work = len(graph.parent) + _LEVEL_WORK * len(graph.levels)
        solved = cfr_plus(graph, start, self.iterations or max(50, min(1000, _DEFAULT_WORK // work)), frozen=npcs)
        rows = np.split(solved, graph.first_choice)[1:]
        self._strategy = {situation: row.tolist() for situation, row in zip(graph.situations, rows, strict=True)}
        self._solved = graph.name

    def distribution(self, agent: str, view: View) -> list[float]:
        if (situation := Situation(agent, view)) not in self._strategy:
            raise SparringError(f"This cfr policy solved {self._solved}, and cannot play another game.")
        return self._strategy[situation]


def cfr_plus(graph: GameGraph, start: Floats, iterations: int, frozen: Collection[str] = ()) -> Floats:
    """The average profile after so many iterations from `start`, to which the `frozen` agents keep."""
    situation, owner = graph.situation_of_choice() + 1, graph.agent_of_choice()
    same = tied_choices(graph, lambda seen: (seen.agent, seen.view))
    players = [index for index, agent in enumerate(graph.agents) if agent not in frozen]
    profile, regret, average = start, np.zeros(graph.choices), Average(graph)
    for iteration in range(1, iterations + 1):
        average.add(profile, iteration)
        for player in players:
            worth = _counterfactual_values(graph, profile, player) * (owner == player)
            gain = worth - sum_by(situation, profile * worth)[situation]
            regret = np.maximum(regret + sum_by(same, gain)[same], 0)
            total = sum_by(situation, regret)[situation]
            profile = np.divide(regret, total, out=start.copy(), where=total > 0)
    return average.profile(same)


def _counterfactual_values(graph: GameGraph, profile: Floats, agent: int) -> Floats:
    """[choices]: the agent's return from each of its own on, times the chance of getting there if it tries to."""
    others = graph.edge_probabilities(profile, without=agent)
    reach = reach_of(graph, others)
    if not np.isfinite(reach).all():
        raise SparringError(f"{graph.name} is too long for cfr: an agent has over 1e308 plans.")
    after = graph.reward[:, agent] + state_values(graph, profile)[graph.child, agent]
    return sum_by(graph.choice[:, agent], reach[graph.parent] * others * after, graph.choices)
