"""The exact policy gradient, with the policy written as one softmax for each information state."""

from typing import NamedTuple

import numpy as np

from sparring.exact.graph import NO_CHOICE, GameGraph
from sparring.exact.values import reach_of, state_values
from sparring.tables.table import Floats, sum_by


class Exact(NamedTuple):
    """[choices] each, for the agent whose choice it is. All are 0 where play never gets.

    Attributes:
        gradient: Of the agent's expected return, in the logit of this choice.
        advantage: Q - V of the information state.
        value: V, the expected return from the information state on.
    """

    gradient: Floats
    advantage: Floats
    value: Floats


def exact_gradient(graph: GameGraph, profile: Floats) -> Exact:
    weight = graph.chance * profile[graph.choice].prod(axis=1)
    reach = reach_of(graph, weight)
    after = graph.reward + state_values(graph, profile)[graph.child]  # [edges, agents]
    flow = np.broadcast_to((reach[graph.parent] * weight)[:, None], after.shape)
    visits, earned = (sum_by(graph.choice.ravel(), x.ravel(), graph.choices) for x in (flow, flow * after))
    visits[NO_CHOICE] = earned[NO_CHOICE] = 0
    situation = graph.situation_of_choice().clip(0)
    value = _ratio(sum_by(situation, earned), sum_by(situation, visits))[situation]
    gradient = earned - visits * value
    return Exact(gradient, _ratio(gradient, visits), value)


def _ratio(above: Floats, below: Floats) -> Floats:
    return above / np.where(below > 0, below, 1)
