from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.rate.evidence import Evidence
from sparring.rate.method import ELO, Ratings
from sparring.rate.methods.bradley_terry import check_finite, strengths


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EloBatch:
    """Bradley-Terry after every agent gets `smoothing` of a win against every other, met or not. The lowest rates 0.

    This prior grows with the number of agents.

    Paper: active evaluation, arXiv:2601.07651.
    Follows: OpenSpiel's code, run to convergence.
    """

    smoothing: NonNegativeFloat = 0.01

    def __call__(self, evidence: Evidence) -> Ratings:
        matches = evidence.sampled_matches()
        if not self.smoothing:
            check_finite(evidence, matches, "smoothing")
        found = strengths(evidence.preferences() + self.smoothing)
        return Ratings(ELO * (found - found.min()), f"Elo scale, smoothing {self.smoothing:g}", elo=True)
