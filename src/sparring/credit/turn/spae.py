import numpy as np
from pydantic import NonNegativeFloat

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import ORDER, SHIFT, Formula, Fraction, batches, with_settings
from sparring.credit.groups import Groups
from sparring.tables import Floats, Steps


def step_potential(accuracy: Floats, confidence: Floats) -> Floats:
    """1 where the model is sure and right, -1 where it is sure and wrong, and near 0 where it is unsure."""
    return 1.5 * accuracy * confidence + 0.5 * accuracy - confidence


@with_settings
class SPAE(Formula):
    """Step potential advantages: credits the step that found the answer, and those that go on checking it less.

        P = 1.5 * acc * conf + 0.5 * acc - conf,  A = whiten((R - mean(R)) * f + xi * g)
        f = 1 - alpha * (1 - exp(-c)),  g = exp(dP, scaled to [0, 1] over the batch) minus its mean

    A step is a turn. After each, training asks the model for the task's answer: acc is the probability of the true one,
    and conf is exp(-entropy). dP is 0 at the first step, and c counts the earlier steps with P above `saturation`.

    Paper: arXiv:2601.03823.
    Follows: the authors' code for P, and the paper for the form of A. f and g are our own, as are exact probabilities
    in place of samples, and keeping groups with equal returns.

    Attributes:
        answer: The field of the task's row that has the true answer.
        choices: The field that lists the possible answers. In a row without it the answer is free text, and the entropy
            is summed along the true one's tokens.
        question: What the model is asked after each step.
    """

    claims = (ORDER, SHIFT)
    needs = ("potential",)
    grouped = True
    alpha: Fraction = 0.5
    xi: NonNegativeFloat = 0.5
    saturation: float = 0.9
    answer: str = "answer"
    choices: str = "choices"
    question: str = "Give your final answer now, and nothing else."

    def advantages(self, steps: Steps) -> Floats:
        groups, chain, batch = Groups(steps), Chain.of(steps), batches(steps)
        potential = steps["potential"].astype(float)
        saturated = chain.preceding(chain.backwards().sums(potential > self.saturation))
        damping = 1 - self.alpha * (1 - np.exp(-saturated))
        rise = potential - chain.preceding(potential, potential)
        above_least = rise + maths.highest(-rise, batch)
        shaping = maths.centre(np.exp(above_least / (maths.highest(above_least, batch) + 1e-8)), batch)
        outcome = np.where(groups.alone, 0.0, groups.centred)[groups.trajectory]
        return maths.whiten(outcome * damping + self.xi * shaping, batch)
