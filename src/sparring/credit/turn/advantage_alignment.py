from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import OPPONENTS, ORDER, Formula, Fraction, pools, with_settings
from sparring.credit.rounds import Rounds
from sparring.tables import Floats, Ints, Steps, combine, first_rows


@with_settings
class AdvantageAlignment(Formula):
    """Opponent shaping: adds the other agent's advantage, weighted by this agent's own past advantages.

        a_t = G_t - mean(G_t over the group's other episodes),  W_t = sum over k < t of align_gamma^(t-k) a_k
        A_t = a_t + beta * align_gamma * W_t * a'_t

    t counts rounds, or an agent's decisions where the table has no `round`, and a' is the other agent's a. If no group
    has two episodes, they are all one group. It is meant to differ from the policy gradient: an agent
    helps the other after the past went well for it, and hurts it after the past went badly.

    Paper: arXiv:2406.14662, and for language models arXiv:2511.19405.
    Follows: the authors' code for language models. With more agents a' is the sum of the others', which is our own
    reading.

    Attributes:
        gamma: Discount per round.
        reward_scale: Divides the rewards. The second term is quadratic in them, so this acts like beta.
        variant: `mean` takes the mean of the earlier a_k for align_gamma * W_t, as the authors' code for small networks
            and any number of agents does (arXiv:2406.14662), but with no critic. `cooperative` is their control,
            A_t = a_t + a'_t.
    """

    wants = ("round", OPPONENTS)
    gamma: Fraction = 0.9
    beta: float = 0.5
    align_gamma: Fraction = 0.9
    reward_scale: PositiveFloat = 1.0
    variant: Literal["discounted", "mean", "cooperative"] = "discounted"

    claims = (ORDER,)

    def advantages(self, steps: Steps) -> Floats:
        rounds = Rounds(steps)
        to_go = rounds.chain.sums(rounds.rewards() / self.reward_scale, self.gamma)
        own = _leave_one_out(to_go, _pools(steps)[rounds.first], rounds.trajectory, rounds.number)
        others = maths.total(own, rounds.moment) - own
        return (own + self._weight(own, rounds.chain) * others)[rounds.cell]

    def _weight(self, own: Floats, rounds: Chain) -> Floats | float:
        if self.variant == "cooperative":
            return 1.0
        if self.variant == "mean":
            return self.beta * rounds.preceding(rounds.backwards().sums(own)) / np.maximum(rounds.index, 1)
        return self.beta * self.align_gamma**2 * rounds.preceding(rounds.backwards().sums(own, self.align_gamma))


def _pools(steps: Steps) -> Ints:
    pool, role = pools(steps), steps.ids("policy", "game", "agent")
    episodes = np.bincount(pool[first_rows(steps.trajectories())])[pool]
    return combine(role, np.where(maths.highest(episodes * 1.0, role) > 1, pool, 0))


def _leave_one_out(values: Floats, pool: Ints, trajectory: Ints, number: Ints) -> Floats:
    """An episode that has ended counts as 0. One that is alone keeps its value."""
    others = np.bincount(pool[first_rows(trajectory)])[pool] - 1
    centred = values - (maths.total(values, combine(pool, number)) - values) / np.maximum(others, 1)
    return np.where(np.abs(centred) < maths.CONSTANT_RANGE, 0.0, centred)
