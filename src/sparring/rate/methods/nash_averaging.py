from sparring.rate.equilibrium import equilibrium
from sparring.rate.evidence import Evidence
from sparring.rate.method import Ratings

TIED = "Every agent that the equilibrium uses ties for first place. That is how this method works."


class NashAveraging:
    """The payoff against the equilibrium of the agents' own game. Entering an agent twice changes no rating.

        rating = A p,  A = (payoffs - their transpose) / 2,  p = the equilibrium of A with the most entropy

    From matches, A is wins less losses for each game.

    Paper: arXiv:1806.02643.
    Follows: OpenSpiel's code.
    """

    def __call__(self, evidence: Evidence) -> Ratings:
        payoffs = evidence.payoffs()
        nash, _ = equilibrium(payoffs)
        ratings = payoffs @ nash * (nash == 0)
        details = {"nash": dict(zip(evidence.names, nash.tolist(), strict=True))}
        return Ratings(
            ratings, "the payoff against the equilibrium", details=details, notes=[TIED] * bool(nash.max() < 1)
        )
