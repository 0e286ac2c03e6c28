import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import ORDER, Fraction, with_settings
from sparring.credit.groups import EpisodeFormula, Groups
from sparring.credit.tokens import Tokens
from sparring.tables import Floats


@with_settings
class R3(EpisodeFormula):
    """GRPO's z-score, after the truncated episodes of a group without a success have been ranked by their entropies.

        peak = the mean of an episode's max(1, floor(top * L)) largest entropies;  overall = the mean of all L
        score = how many of the others have both a lower peak and a higher overall
        R += r_max * (1 - j / (N - 1)),  for place j = 0, 1, ... by falling score among the N truncated episodes
        A = (R - mean(R)) / (alpha * std(R) + eps)

    An episode is truncated if a limit cut it or one of its replies. Entropies are those of tokens, or else of whole
    decisions. A `replayed` episode is in the mean and the std, but is neither ranked nor its group's success. The
    recipe `r3` adds replay, and `r3-lm` also reflection.

    Paper: "R3: Replay, Reflection, and Ranking Rewards for LLM Reinforcement Learning", arXiv:2601.19620.
    Follows: the paper. The defaults are our own, as is that ties share their mean and a lone episode earns 0.

    Attributes:
        top: The share of the entropies that make the peak.
        r_max: What the first place earns. Keep it below the return of a success.
        alpha: Scales the std.
        success_above: A return above this is a success.
        eps: Keeps the division finite.
    """

    claims = (ORDER,)
    needs = ("entropy",)
    wants = ("token_entropies",)
    top: Fraction = 0.2
    r_max: NonNegativeFloat = 0.5
    alpha: PositiveFloat = 1.0
    success_above: float = 0.0
    eps: PositiveFloat = 1e-6

    def scores(self, groups: Groups) -> Floats:
        centred = maths.centre(groups.returns + self._ranking_rewards(groups), groups.group)
        return centred / (self.alpha * maths.deviation(centred, groups.group) + self.eps)

    def _ranking_rewards(self, groups: Groups) -> Floats:
        steps = groups.steps
        fresh = groups.total(steps.flag("replayed")) == 0
        cut = steps.cut_off() | (steps["finish_reason"] == "length" if "finish_reason" in steps else False)
        unsolved = maths.total(1.0 * (fresh & groups.succeeded(self.success_above)), groups.group) == 0
        ranked, rewards = fresh & unsolved & (groups.total(cut) > 0), np.zeros(len(fresh))
        if not ranked.any():
            return rewards
        peak, overall = self._entropies(groups)
        for group in np.unique(groups.group[ranked]):
            own = np.flatnonzero(ranked & (groups.group == group))
            score = ((peak[own] < peak[own, None]) & (overall[own] > overall[own, None])).sum(1)
            beaten = (score < score[:, None]).sum(1) + ((score == score[:, None]).sum(1) - 1) / 2
            rewards[own] = self.r_max * beaten / max(len(own) - 1, 1)
        return rewards

    def _entropies(self, groups: Groups) -> tuple[Floats, Floats]:
        """Each trajectory's peak and overall entropy, rounded so that the order of a sum decides no comparison."""
        steps, tokens = groups.steps, Tokens(groups.steps, "token_entropies")
        entropy = tokens["token_entropies"] if "token_entropies" in steps else steps["entropy"]
        owner, size = groups.trajectory[tokens.row], len(groups.first)
        highest = maths.rank(-entropy, owner) < np.maximum(np.floor((self.top * maths.count(owner)).round(9)), 1)

        def mean(weights: np.ndarray) -> Floats:
            return (np.bincount(owner, entropy * weights, size) / np.bincount(owner, weights, size).clip(1)).round(9)

        return mean(highest), mean(np.ones(len(owner)))
