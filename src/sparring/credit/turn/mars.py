import numpy as np

from sparring.credit import maths
from sparring.credit.chain import Chain, rewards_to_go
from sparring.credit.estimator import ORDER, Formula, Fraction, batches, with_settings
from sparring.credit.tokens import token_counts
from sparring.tables import Floats, Ints, Steps


@with_settings
class MARS(Formula):
    """Turn-level advantage for self-play: the reward-to-go minus a mean baseline for each game and agent.

        A_t = G_t - mean(G over the rows of this game and agent)

    Rows are pooled by `game` where that column exists, else by `group`. Each row counts once.

    Paper: "MARS" (later "MARSHAL"), arXiv:2510.15414.
    Follows: the paper's order, sum and then centre; the authors' released trainer centres first.

    Attributes:
        gamma: Discount per decision of the agent.
        by_agent: False pools the agents, which is the paper's ablation.
    """

    gamma: Fraction = 1.0
    by_agent: bool = True

    def advantages(self, steps: Steps) -> Floats:
        pool = ["game" if "game" in steps else "group", "policy"]
        if self.by_agent:
            pool.append("agent")
        return maths.centre(rewards_to_go(steps, self.gamma), steps.ids(*pool))


@with_settings
class MARSReleased(Formula):
    """MARS as its released trainer computes it: rewards are whitened before they are summed, unlike the paper.

    It centres each reward by game and agent, whitens over all tokens, and only then sums to the end. From that it
    takes the mean of the agent's distinct values, 0 among them, and whitens over all tokens again. So an agent that
    earns on average is charged for each further turn. A row without `tokens` counts as one token.

    Paper: arXiv:2510.15414.
    Follows: the authors' code, but values within 1e-9 count as one.
    """

    claims = (ORDER,)

    def advantages(self, steps: Steps) -> Floats:
        batch, lengths = batches(steps), token_counts(steps).astype(np.float64)
        freedom = np.maximum(maths.total(lengths, batch) - 1, 1)
        centred = maths.centre(steps["reward"], steps.ids("policy", "agent", "game" if "game" in steps else "group"))
        sums = Chain.of(steps).sums(centred / np.sqrt(maths.total(centred**2, batch) / freedom + 1e-8))
        centred = maths.centre(sums - _mean_of_distinct(sums, steps.ids("policy", "agent")), batch, lengths)
        return centred / np.sqrt(maths.total(lengths * centred**2, batch) / freedom + 1e-8)


def _mean_of_distinct(values: Floats, pool: Ints) -> Floats:
    """The mean of each pool's distinct values, with the 0 that padding adds."""
    size, count = len(values), pool.max() + 1
    values, pool = np.append(values, np.zeros(count)), np.append(pool, np.arange(count))
    order = np.lexsort((values, pool))
    new = np.empty(len(order))
    new[order] = (np.diff(values[order], prepend=0) > maths.CONSTANT_RANGE) | (np.diff(pool[order], prepend=-1) > 0)
    return maths.mean(values, pool, new)[:size]
