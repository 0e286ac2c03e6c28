"""Choices that a policy cannot tell apart, as it reads less than an information state holds."""

from collections.abc import Callable, Hashable

import numpy as np

from sparring.exact.enumeration import Enumeration, Situation
from sparring.tables.table import Ints


def tied_choices(graph: Enumeration, reads: Callable[[Situation], Hashable]) -> Ints:
    """[choices]: for each, the same action in the first information state in which the policy `reads` the same.

    What it reads must include the legal actions.
    """
    first: dict[Hashable, int] = {}
    situations = zip(graph.situations, graph.first_choice, strict=True)
    shifts = [first.setdefault(reads(situation), own) - own for situation, own in situations]
    return np.arange(graph.choices) + np.array([*shifts, 0])[graph.situation_of_choice()]
