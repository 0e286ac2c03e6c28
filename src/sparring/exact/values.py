"""Expected returns, best responses and the exact policy gradient, by backward induction over a game graph."""

from typing import NamedTuple

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.exact.enumeration import NO_CHOICE, ROOT, Enumeration
from sparring.tables.table import Floats, sum_by


def state_values(graph: Enumeration, profile: Floats) -> Floats:
    """[states, agents]: each agent's expected return from each state on."""
    weight = graph.edge_probabilities(profile)
    values = np.zeros((graph.states, len(graph.agents)))
    for edges in reversed(graph.levels):
        np.add.at(values, graph.parent[edges], weight[edges, None] * (graph.reward[edges] + values[graph.child[edges]]))
    return values


def reach_of(graph: Enumeration, weight: Floats) -> Floats:
    """[states]: the reach probability of each, given that of taking each edge."""
    reach = np.zeros(graph.states)
    reach[ROOT] = 1
    for edges in graph.levels:
        np.add.at(reach, graph.child[edges], reach[graph.parent[edges]] * weight[edges])
    return reach


def visits(graph: Enumeration, profile: Floats) -> Floats:
    """[choices]: how often each is made in an episode, on average."""
    weight = graph.edge_probabilities(profile)
    flow = reach_of(graph, weight)[graph.parent] * weight
    made = sum_by(graph.choice.ravel(), flow.repeat(len(graph.agents)), graph.choices)
    made[NO_CHOICE] = 0
    return made


def best_response(graph: Enumeration, profile: Floats, agent: int) -> Floats:
    """The profile in which this agent plays as well as it can against the others, knowing only what it may.

    Each sweep takes the best choice in every information state, given the later choices of the sweep
    before. That settles the agent's last decisions first, and one more of them each time.
    """
    others = graph.edge_probabilities(profile, without=agent)
    reach = reach_of(graph, others)  # the chance of getting there, if this agent tries to
    if not np.isfinite(reach).all():
        raise SparringError(f"{graph.name} is too long for an exact best response: an agent has over 1e308 plans.")
    first = np.array(graph.first_choice)
    mine = np.array([name == graph.agents[agent] for name, _ in graph.situations])
    situation = graph.situation_of_choice()
    response = profile
    for _ in graph.levels:
        after = graph.reward[:, agent] + state_values(graph, response)[graph.child, agent]
        worth = np.bincount(graph.choice[:, agent], reach[graph.parent] * others * after, graph.choices)
        previous, response = response, np.where(mine[situation] & (situation >= 0), 0.0, profile)
        response[np.lexsort((-worth, situation))[first[mine]]] = 1
        if (response == previous).all():
            break
    return response


class ExactGradient(NamedTuple):
    """Exact quantities, [choices] each, for the agent whose choice it is. All are 0 where play never gets.

    Attributes:
        gradient: Of the agent's expected return, in the logit of this choice.
        advantage: Q - V of the information state.
        value: V, the expected return from the information state on.
    """

    gradient: Floats
    advantage: Floats
    value: Floats


def exact_gradient(graph: Enumeration, profile: Floats) -> ExactGradient:
    """The policy gradient, with the policy written as one softmax for each information state."""
    weight = graph.edge_probabilities(profile)
    reach = reach_of(graph, weight)
    after = graph.reward + state_values(graph, profile)[graph.child]  # [edges, agents]
    flow = np.broadcast_to((reach[graph.parent] * weight)[:, None], after.shape)
    visits, earned = (sum_by(graph.choice.ravel(), x.ravel(), graph.choices) for x in (flow, flow * after))
    visits[NO_CHOICE] = earned[NO_CHOICE] = 0
    situation = graph.situation_of_choice().clip(0)
    value = maths.ratio(sum_by(situation, earned), sum_by(situation, visits))[situation]
    gradient = earned - visits * value
    return ExactGradient(gradient, maths.ratio(gradient, visits), value)
