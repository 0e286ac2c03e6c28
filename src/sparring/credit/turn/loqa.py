import numpy as np
from pydantic import PositiveFloat
from scipy.special import expit

from sparring.credit import maths
from sparring.credit.estimator import OPPONENTS, ORDER, Formula, Fraction, with_settings
from sparring.credit.rounds import Rounds
from sparring.credit.tokens import token_counts
from sparring.tables import Floats, Ints, Steps, combine, first_rows, sum_by


@with_settings
class LOQA(Formula):
    """Opponent shaping that takes the other agent for a Q-learner, and moves its Q-values towards what pays this one.

        A_k = a_k + beta * (G'_k - V'_k) * sum over t < k of gamma * (gamma * lam)^(k-t-1) * (1 - p_t) * a_t / T

    a is this agent's TD error, and a prime marks the other agent. p_t is softmax(Q' / T) at the other's
    action, whose entry is its sampled return G'_t. This is the gradient of the paper's loss, -a_t * (log pi + log p_t),
    with its terms collected by decision. t counts rounds, as in `advantage-alignment`.

    V is the mean G of an agent's round, plus the mean of what that leaves in the batch's other rounds with the same
    observation. Q likewise, by observation and action. So the observations should repeat.

    Paper: arXiv:2405.01035.
    Follows: the authors' code for the loss, which we did not run. Tables from the batch in place of their Q-networks,
    `beta`, and the sum over several other agents are our own.

    Attributes:
        gamma: Discount per round.
        lam: Shortens how far back an action is taken to move the other's Q-values, as in loaded DiCE.
        temperature: T, of the other's softmax, in units of the scaled rewards.
        beta: 1 is the paper's loss, and 0 a naive learner.
        reward_scale: Divides the rewards.
    """

    needs = ("observation", "action")
    wants = ("round", "legal", OPPONENTS)
    claims = (ORDER,)
    gamma: Fraction = 0.96
    lam: Fraction = 0.9
    temperature: PositiveFloat = 1.0
    beta: float = 1.0
    reward_scale: PositiveFloat = 1.0

    def advantages(self, steps: Steps) -> Floats:
        rounds, role = Rounds(steps), steps.ids("policy", "game", "agent")
        chain, reward = rounds.chain, rounds.rewards() / self.reward_scale
        to_go, state = chain.sums(reward, self.gamma), combine(role, steps.ids("observation"))[rounds.first]
        centred = maths.centre(to_go, combine(role[rounds.first], rounds.number))
        surprise = centred - (maths.total(centred, state) - centred) / np.maximum(maths.count(state) - 1, 1)
        value = to_go - surprise
        own = reward + self.gamma * chain.following(value) - value
        action, legal = steps.ids("action")[rounds.last], token_counts(steps, "legal")[rounds.last]
        doubt = _not_chosen(centred / self.temperature, state, action, legal)

        seat, advantage = steps.ids("agent")[rounds.first], own.copy()
        for other in np.unique(seat):
            its_doubt, its_surprise = (maths.total(x * (seat == other), rounds.moment) for x in (doubt, surprise))
            pull = chain.preceding(chain.backwards().sums(its_doubt * own, self.gamma * self.lam))
            advantage += (seat != other) * self.beta * self.gamma / self.temperature * pull * its_surprise
        return advantage[rounds.cell]


def _not_chosen(logits: Floats, state: Ints, action: Ints, legal: Ints) -> Floats:
    """1 - p, from each cell's own logit and the mean logit of each other action in its state.

    A legal action that the batch does not have there gets the state's mean.
    """
    case = combine(state, action)
    first, q = first_rows(case), maths.mean(logits, case)
    top = maths.highest(q, state)
    odds = np.exp(q - top)
    untried = (legal - np.bincount(state[first])[state]).clip(0)
    rivals = sum_by(state[first], odds[first])[state] - odds + untried * np.exp(maths.mean(logits, state) - top)
    with np.errstate(divide="ignore"):
        return np.asarray(expit(np.log(rivals.clip(0)) + top - logits))
