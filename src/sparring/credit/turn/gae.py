from typing import Literal

import numpy as np
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, Formula, Fraction, batches, with_settings
from sparring.tables import Floats, Steps

Bootstrap = Literal["next", "last", "zero"]


@with_settings
class GAE(Formula):
    """Generalised advantage estimation (GAE) with a critic, over an agent's own decisions.

        d_t = r_t + gamma * V_(t+1) - V_t,  A_t = d_t + gamma * lam * A_(t+1)

    It also gives `value_target`, which is A + V before any whitening. After a truncated episode, V is the column
    `next_value`, the `last` value, or `zero`, as `bootstrap` says.

    Paper: arXiv:1506.02438.
    Follows: verl's code, which always whitens and never bootstraps.
    """

    needs = ("value",)
    claims = (ORDER,)
    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    whiten: bool = False
    bootstrap: Bootstrap = "next"

    def advantages(self, steps: Steps) -> dict[str, Floats]:
        chain, value = Chain.of(steps), steps["value"]
        end = value_after(steps, self.bootstrap, chain.last, value)
        advantage = generalised(chain, steps["reward"], value, self.gamma, self.lam, end)
        return {
            "advantage": maths.whiten(advantage, batches(steps)) if self.whiten else advantage,
            "value_target": advantage + value,
        }


def generalised(
    chain: Chain, reward: Floats, value: Floats, gamma: float, lam: float | Floats, end: float | Floats = 0.0
) -> Floats:
    """The GAE recursion along a chain. `end` is the value after a trajectory's last position."""
    return chain.sums(reward + gamma * chain.following(value, end) - value, gamma * lam)


def value_after(steps: Steps, bootstrap: Bootstrap, last: NDArray[np.bool_], value: Floats) -> Floats:
    """The bootstrap value: for the last row of each trajectory, that of the state after it."""
    cut = steps.cut_off() & last
    if bootstrap == "zero" or not cut.any():
        return np.zeros(len(steps))
    if bootstrap == "next":
        value = steps["next_value"].astype(np.float64) if "next_value" in steps else np.full(len(steps), np.nan)
        lacking = cut & ~np.isfinite(value)
        if lacking.any():
            episode = steps["episode"][lacking.argmax()]
            raise SparringError(
                f"Episode {episode} was truncated, and its last row has no 'next_value'. Add that "
                "column, or say what to assume with bootstrap=last or bootstrap=zero."
            )
    return np.where(cut, value, 0.0)
