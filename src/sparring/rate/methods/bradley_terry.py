"""The Bradley-Terry model, and its fit of the first seat's advantage."""

from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri

from sparring.core.errors import SparringError, listed
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence, Matches
from sparring.rate.findings import SeatAdvantage
from sparring.rate.fit import PRIOR, Fit, NoMaximum, Sandwich, logistic, with_seats
from sparring.rate.methods.base import ELO, MIDDLE, Level, Ratings
from sparring.stats import ALPHA
from sparring.tables.table import Floats

_EVEN = 0.05  # the share of an agent's games by which its two seats may differ


@dataclass(frozen=True, kw_only=True, config=STRICT)
class BradleyTerry:
    """The Bradley-Terry model, fitted to all matches at once, on the Elo scale and with confidence intervals.

        P(a beats b) = sigmoid(theta_a - theta_b),  rating = 1000 + 173.7 theta

    It maximises the log-likelihood minus l2 * sum(theta^2). A draw is half a win, and the matches' order plays no part.

    Paper: Bradley and Terry 1952.
    Follows: evalica's and choix's code for the fit. With l2 = 0 and no clusters the intervals are those of arena-rank's
    code; otherwise they have our corrections for small samples.

    Attributes:
        l2: The prior, which keeps an unbeaten agent finite. 0.01 is a normal one with a std of 1,228 points.
        first_seat: Fit the first seat's lead too, and take it out of the ratings. By default that is done where
            the seats were shared unevenly.
        cluster: Count the matches of one task or seed as one piece of evidence in the intervals.
        hessian_reg: Added to the Hessian's diagonal for each match, in arena-rank's intervals.
    """

    l2: NonNegativeFloat = PRIOR
    first_seat: bool | None = None
    cluster: bool = True
    level: Level = 0.95
    hessian_reg: NonNegativeFloat = 1e-5

    def __call__(self, evidence: Evidence) -> Ratings:
        matches = evidence.sampled_matches() if self.cluster else replace(evidence.sampled_matches(), cluster=None)
        if not self.cluster and evidence.scored and not evidence.seated:
            raise SparringError(
                "The matches that one score or vote gives are not independent, so they need cluster=true."
            )
        if self.first_seat and not evidence.seated:
            raise SparringError("first_seat needs matches that say who went first.")
        if not self.l2:
            check_finite(evidence, matches, "l2")
        first_seat = evidence.seated and need_fitting(matches) if self.first_seat is None else self.first_seat
        try:
            fit = Fit.of(matches, with_seats if first_seat else logistic, self.l2)
        except NoMaximum:
            raise SparringError(
                "Without a prior, these matches do not fix the first seat's lead: either seats were never swapped, "
                "or one seat never lost. Set l2 above 0, or first_seat=false."
            ) from None
        ridge = self.hessian_reg if not self.l2 and matches.cluster is None else None
        prior = f"prior l2={self.l2:g}" if self.l2 else "no prior"
        return Ratings(
            MIDDLE + ELO * fit.strengths,
            f"Elo scale, {prior}" + (", the first seat's lead taken out" if first_seat else ""),
            elo=True,
            uncertainty=lambda: Sandwich(fit, self.level, ridge).uncertainty(ELO),
            details={"first_seat": ELO * fit.shared} if first_seat else {},
        )


def strengths(wins: Floats) -> Floats:
    """The plain fit, in log-odds, to a table of wins in which every split of the agents has a win each way."""
    return Fit.of(Matches.of_wins(wins), logistic, 0).strengths


def check_finite(evidence: Evidence, matches: Matches, prior: str) -> None:
    if dominant := matches.dominant():
        top = listed([evidence.names[agent] for agent in dominant[0]])
        raise SparringError(
            f"Without a prior there is no finite rating: {top} never dropped a point to the others. "
            f"Set {prior} above 0."
        )


def advantage(matches: Matches) -> SeatAdvantage:
    """The first seat's advantage, fitted together with the agents' strengths."""
    fit = Fit.of(matches, with_seats, PRIOR)
    lead, half = ELO * fit.shared, ELO * Sandwich(fit, 1 - ALPHA).shared_half_width()
    low, high = (None, None) if np.isnan(half) else (lead - half, lead + half)
    share = float(matches.pairs.points.sum() / matches.pairs.games.sum())
    return SeatAdvantage(share=share, lead=lead, low=low, high=high)


def is_clear(seat: SeatAdvantage) -> bool:
    return seat.low is not None and seat.high is not None and not seat.low <= 0 <= seat.high


def were_swapped(matches: Matches) -> bool:
    """False if one order of the agents says who sat first in every match, as in a list of pairs by alphabet."""
    pairs = matches.pairs
    sat_before = sparse.csr_array((pairs.games, (pairs.a, pairs.b)), (matches.agents,) * 2)
    return bool(connected_components(sat_before, connection="strong")[0] < matches.agents)


def are_uneven(matches: Matches) -> bool:
    first, second = matches.games_by_seat()
    return bool((np.abs(first - second) > _EVEN * (first + second)).any())


def need_fitting(matches: Matches) -> bool:
    """Whether ratings need a term for the first seat: seats are uneven, and either not by chance or they matter."""
    if not (are_uneven(matches) and were_swapped(matches)):
        return False
    first, second = matches.games_by_seat()
    by_chance = -ndtri(ALPHA / 2 / matches.agents) * np.sqrt(first + second)
    return bool((np.abs(first - second) > by_chance).any()) or is_clear(advantage(matches))
