from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.credit.chain import rewards_to_go
from sparring.credit.estimator import Formula, Fraction
from sparring.credit.maths import centre
from sparring.tables import Steps
from sparring.tables.table import Floats


@dataclass(frozen=True, kw_only=True, config=STRICT)
class MARS(Formula):
    """The return from each turn on, less one baseline per game and seat.

        A_t = G_t - mean(G over the rows of this game and agent)

    Rows are pooled by `game` where that column exists, else by `group`. Each row counts once.

    Paper: "MARS" (later "MARSHAL"), arXiv:2510.15414.
    Follows: the paper's order, sum and then centre; the authors' released trainer centres first.

    Attributes:
        gamma: Discount per decision of the agent.
        by_agent: False pools the seats, which is the paper's ablation.
    """

    gamma: Fraction = 1.0
    by_agent: bool = True

    def advantages(self, steps: Steps) -> Floats:
        pool = ["game" if "game" in steps else "group", "policy", *(["agent"] if self.by_agent else [])]
        return centre(rewards_to_go(steps, self.gamma), steps.ids(*pool))
