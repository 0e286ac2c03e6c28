from itertools import combinations

import numpy as np

from sparring.tables.table import Ints


def top_k_error(ranking: Ints, truth: Ints, k: int) -> float:
    """The generalised top-k ranking error, from 0 to 1. The formula is our reading of the paper.

        alpha * (the share of the true top k that is missed) + (1 - alpha) * (the share of their pairs in wrong order)

    alpha = (agents - k) / (agents - 1), so k = 1 asks only for the best, and k = agents is Kendall's distance.
    """
    places = np.argsort(ranking)[truth[:k]].tolist()
    swapped = [first > second for first, second in combinations(places, 2)]
    alpha = (len(truth) - k) / (len(truth) - 1)
    return alpha * sum(place >= k for place in places) / k + (1 - alpha) * sum(swapped) / max(len(swapped), 1)
