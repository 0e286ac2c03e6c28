"""The first seat's advantage, and whether it could be mistaken for strength."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from sparring.rate.findings import SeatAdvantage
from sparring.rate.likelihood import PRIOR, Fit, with_seats
from sparring.rate.matches import Matches
from sparring.rate.method import ELO
from sparring.rate.sandwich import Sandwich
from sparring.stats import ALPHA
from sparring.tables.table import Floats, sum_by

_EVEN = 0.05  # the share of an agent's games by which its two seats may differ


def advantage(matches: Matches) -> SeatAdvantage:
    fit = Fit.of(matches, with_seats, PRIOR)
    lead, reach = ELO * fit.shared, ELO * Sandwich(fit, 1 - ALPHA).shared_reach()
    low, high = (None, None) if np.isnan(reach) else (lead - reach, lead + reach)
    return SeatAdvantage(
        share=float(matches.pairs.points.sum() / matches.pairs.games.sum()), lead=lead, low=low, high=high
    )


def is_clear(seat: SeatAdvantage) -> bool:
    return seat.low is not None and seat.high is not None and not seat.low <= 0 <= seat.high


def were_swapped(matches: Matches) -> bool:
    """False if one order of the agents says who sat first in every match, as in a list of pairs by alphabet."""
    a, b, games, *_ = matches.pairs
    sat_before = sparse.csr_array((games, (a, b)), (matches.agents,) * 2)
    return bool(connected_components(sat_before, connection="strong")[0] < matches.agents)


def are_uneven(matches: Matches) -> bool:
    first, second = _games_by_seat(matches)
    return bool((np.abs(first - second) > _EVEN * (first + second)).any())


def need_fitting(matches: Matches) -> bool:
    """Whether ratings need a term for the first seat: seats are uneven, and either not by chance or they matter."""
    if not (are_uneven(matches) and were_swapped(matches)):
        return False
    first, second = _games_by_seat(matches)
    by_chance = -ndtri(ALPHA / 2 / matches.agents) * np.sqrt(first + second)
    return bool((np.abs(first - second) > by_chance).any()) or is_clear(advantage(matches))


def _games_by_seat(matches: Matches) -> tuple[Floats, Floats]:
    a, b, games, *_ = matches.pairs
    return sum_by(a, games, matches.agents), sum_by(b, games, matches.agents)
