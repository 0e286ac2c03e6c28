from typing import Literal

import numpy as np

from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, Fraction, with_settings
from sparring.tables import Floats, Steps


@with_settings
class HAE(Formula):
    """Hierarchical GAE, for an agent that at each turn keeps or switches its subgoal, and then acts.

    A segment runs from one `switch` to the next. `advantage` is GAE on `value` within it, `subgoal_advantage` is GAE
    on `value_high` from segment to segment, and `switch_advantage` is the rest of the segment minus `value_switch`.
    Only you can give `switch` and the three values. After a truncation they are the `last` ones or `zero`, as
    `bootstrap` says.

    Paper: "HiPER", arXiv:2602.16165.
    Follows: the authors' code, without its penalties and whitening.
    """

    needs = ("switch", "value", "value_high", "value_switch")
    claims = (ORDER,)
    gamma: Fraction = 1.0
    lam_low: Fraction = 1.0
    lam_high: Fraction = 0.95
    bootstrap: Literal["last", "zero"] = "zero"

    def advantages(self, steps: Steps) -> dict[str, Floats]:
        chain, gamma = Chain.of(steps), self.gamma
        reward, value, high = steps["reward"], steps["value"], steps["value_high"]
        starts = steps.flag("switch") | (chain.index == 0)
        ends = chain.following(starts, True)
        cut = steps.cut_off() & (self.bootstrap == "last")
        after = np.where(ends, chain.following(high, cut * value), chain.following(value))
        beyond = ends * chain.following(high, cut * chain.carry(high, starts))
        rest = chain.sums(reward + gamma * beyond, gamma * ~ends)
        subgoal = chain.sums(starts * (rest - high), gamma * np.where(ends, self.lam_high, 1.0))
        return {
            "advantage": chain.sums(reward + gamma * after - value, gamma * self.lam_low * ~ends),
            "subgoal_advantage": np.where(starts, subgoal, 0.0),
            "switch_advantage": rest - steps["value_switch"],
        }
