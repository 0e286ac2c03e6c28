"""Averages of policies, in which each counts at an information state by its own chance of getting there.

Such an average plays as one of the policies would, if it were drawn before each episode (Kuhn's theorem).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sparring.exact.graph import GameGraph
from sparring.exact.ties import tied_choices
from sparring.exact.values import visits
from sparring.policies.tabular import Strategy
from sparring.tables.table import Floats, Ints, sum_by


class Average:
    """A running average of profiles.

    Attributes:
        total: [choices] The weighted sum of their realisation plans, which is all its state.
    """

    def __init__(self, graph: GameGraph) -> None:
        self._graph, self._agent, self._uniform = graph, graph.agent_of_choice(), graph.uniform()
        self.total = np.zeros(graph.choices)

    def add(self, profile: Floats, weight: ArrayLike = 1.0) -> None:
        """`weight` is a number, or has one for each agent."""
        for agent, own_weight in enumerate(np.broadcast_to(weight, len(self._graph.agents))):
            own = self._agent == agent
            # Against fixed opponents, visits are the agent's own reach times a constant of each information state.
            self.total[own] += own_weight * visits(self._graph, np.where(own, profile, self._uniform))[own]

    def profile(self, same: Ints | None = None) -> Floats:
        """Uniform where no profile ever gets. Choices that have the `same` number are pooled."""
        total = self.total if same is None else sum_by(same, self.total)[same]
        situation = self._graph.situation_of_choice() + 1
        reach = sum_by(situation, total)[situation]
        return np.divide(total, reach, out=self._uniform.copy(), where=reach > 0)

    def as_table_plays(self) -> Floats:
        """The profile in which information states with the same observation are pooled, as a table must."""
        return self.profile(tied_choices(self._graph, lambda x: (x.agent, x.view.observation, x.view.actions)))

    def table(self) -> Strategy | None:
        """None while it is empty, or if an observation does not settle which actions are legal."""
        menus = {(agent, view.observation, view.actions) for agent, view in self._graph.situations}
        fits = len(menus) == len({menu[:2] for menu in menus})
        return self._graph.strategy(self.as_table_plays()) if fits and self.total.any() else None


def mixture(graph: GameGraph, profiles: Sequence[Floats], weights: ArrayLike) -> Floats:
    """The average of these profiles. `weights` is [profiles], or [profiles, agents]."""
    average = Average(graph)
    for profile, weight in zip(profiles, np.asarray(weights, float), strict=True):
        average.add(profile, weight)
    return average.profile()
