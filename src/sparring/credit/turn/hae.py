from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, Fraction, with_settings
from sparring.credit.markers import TOKEN_MARKERS, marked
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


@with_settings
class HAE(Formula):
    """Hierarchical GAE, for an agent that at each turn keeps or switches its subgoal, and then acts.

    A segment runs from one `switch` to the next. `advantage` is GAE on `value` within it, `subgoal_advantage` is GAE
    on `value_high` from segment to segment, and `switch_advantage` is the rest of the segment minus `value_switch`.
    After a truncation the values are the `last` ones or `zero`, as `bootstrap` says.

    In training the game or a marker gives `switch`, and the critic has a head for each value. The tokens of the
    markers `switch` and `subgoal` get their own advantages. All others, and a decision without tokens, get the first.

    Paper: "HiPER", arXiv:2602.16165.
    Follows: the authors' code, without its penalties and whitening. The critic is our own.
    """

    needs = ("switch", "value", "value_high", "value_switch")
    claims = (ORDER,)
    gamma: Fraction = 1.0
    lam_low: Fraction = 1.0
    lam_high: Fraction = 0.95
    bootstrap: Literal["last", "zero"] = "zero"

    def advantages(self, steps: Steps) -> dict[str, Any]:
        chain, gamma = Chain.of(steps), self.gamma
        reward, value, high = steps["reward"], steps["value"], steps["value_high"]
        starts = segment_starts(steps)
        ends = chain.following(starts, True)
        cut = steps.cut_off() & (self.bootstrap == "last")
        after = np.where(ends, chain.following(high, cut * value), chain.following(value))
        beyond = ends * chain.following(high, cut * chain.carry(high, starts))
        rest = chain.sums(reward + gamma * beyond, gamma * ~ends)
        action = chain.sums(reward + gamma * after - value, gamma * self.lam_low * ~ends)
        subgoal = starts * chain.sums(starts * (rest - high), gamma * np.where(ends, self.lam_high, 1.0))
        switch = rest - steps["value_switch"]
        columns = {"subgoal_advantage": subgoal, "switch_advantage": switch, "value_target": action + value}
        if TOKEN_MARKERS not in steps:
            return columns | {"advantage": action}
        tokens = Tokens(steps, TOKEN_MARKERS)
        blocks = [marked(tokens, "switch"), marked(tokens, "subgoal")]
        return columns | tokens.columns(
            np.select(blocks, [switch[tokens.row], subgoal[tokens.row]], action[tokens.row])
        )


def segment_starts(steps: Steps) -> NDArray[np.bool_]:
    return np.asarray(steps.flag("switch") | (Chain.of(steps).index == 0))
