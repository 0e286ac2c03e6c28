import numpy as np

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Formula, Fraction, Scale, pools, with_settings
from sparring.credit.turn.gae import generalised
from sparring.tables import Floats, Steps


@with_settings
class GAGPO(Formula):
    """Critic-free GAE: a state's value is the mean reward-to-go of the group's steps with that observation.

        V_t = mean(G over the group's rows with this observation),  A = GAE(V) minus its mean over the group

    With `scale` set to `group`, A is then divided by its std.

    Paper: arXiv:2605.13217.
    Follows: our own reading of the abstract, which agrees with one public implementation.
    """

    needs = ("observation",)
    grouped = True
    gamma: Fraction = 0.95
    lam: Fraction = 0.8
    scale: Scale = "group"

    def advantages(self, steps: Steps) -> Floats:
        chain, pool = Chain.of(steps), pools(steps)
        returns = chain.sums(steps["reward"], self.gamma)
        value = returns - maths.centre(returns, pools(steps, "observation"))
        centred = maths.centre(generalised(chain, steps["reward"], value, self.gamma, self.lam), pool)
        spread = np.maximum(maths.deviation(centred, pool, ddof=0), 1e-6) + 1e-6
        return centred / spread if self.scale == "group" else centred
