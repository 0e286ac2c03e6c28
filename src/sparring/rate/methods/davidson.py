"""Davidson's model of wins, draws and losses."""

from contextlib import suppress
from math import exp, log

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from scipy.special import log_softmax

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.rate.data import Evidence, Matches, Pairs
from sparring.rate.fit import PRIOR, Fit, LogLikelihood, Model, NoMaximum, Sandwich, logistic
from sparring.rate.methods.base import ELO, MIDDLE, Level, Ratings
from sparring.rate.methods.bradley_terry import check_finite
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Davidson:
    """Bradley-Terry with draws as an outcome of their own. With draws, its gaps are wider than Bradley-Terry's.

        P(win) : P(draw) : P(loss) = exp(d) : 2 nu : exp(-d),  d = (theta_a - theta_b) / 2

    Paper: Davidson 1970.
    Follows: evalica's code (`newman`). The intervals are ours.

    Attributes:
        l2: A prior as in `bradley-terry`. By default there is none, or 0.01 where the fit is not finite without.
    """

    l2: NonNegativeFloat | None = None
    level: Level = 0.95

    def __call__(self, evidence: Evidence) -> Ratings:
        matches = evidence.sampled_matches()
        if not np.isin(matches.score, (0, 0.5, 1)).all():
            raise SparringError("davidson needs wins, draws and losses, and these are margins. Use bradley-terry.")
        if self.l2 == 0:
            check_finite(evidence, matches, "l2")
        draws = matches.pairs.draws.any()
        try:
            fit = self._fit(matches, with_draws if draws else logistic)
        except NoMaximum:
            raise SparringError(
                "Without a prior there is no finite rating, as no win was ever returned. Set l2 above 0."
            ) from None
        return Ratings(
            MIDDLE + ELO * fit.strengths,
            "Elo scale, " + (f"prior l2={fit.l2:g}" if fit.l2 else "no prior"),
            elo=True,
            uncertainty=lambda: Sandwich(fit, self.level).uncertainty(ELO),
            details={"nu": exp(fit.shared) if draws else 0.0},
        )

    def _fit(self, matches: Matches, model: Model) -> Fit:
        if self.l2 is None and not matches.dominant():
            with suppress(NoMaximum):
                return Fit.of(matches, model, 0)
        return Fit.of(matches, model, PRIOR if self.l2 is None else self.l2)


def with_draws(pairs: Pairs, gap: Floats, log_nu: float) -> LogLikelihood:
    games, points, draws = pairs.games, pairs.points, pairs.draws
    wins = points - draws / 2
    logs = log_softmax(np.stack([gap / 2, np.full(len(gap), log_nu + log(2)), -gap / 2]), axis=0)
    counts, (win, draw, loss) = np.stack([wins, draws, games - wins - draws]), np.exp(logs)
    lead = (win - loss) / 2
    return LogLikelihood(
        (counts * logs).sum(0),
        points - games * (0.5 + lead),
        draws - games * draw,
        games * (win * loss + draw * (win + loss) / 4),
        -games * lead * draw,
        games * draw * (win + loss),
    )
