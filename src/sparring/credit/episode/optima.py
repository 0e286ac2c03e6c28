from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import CONSTANT, Wrapper, run
from sparring.credit.tokens import Tokens
from sparring.tables import Floats, Steps, sum_by


@dataclass(kw_only=True, config=STRICT)
class Optima(Wrapper):
    """Optima: clones the conversations that are right, short and still readable, so that agents spend fewer tokens.

        R = return - token_coef * tokens / (the most in its group) + fluency_coef / max(loss, min_loss)

    `tokens` counts all replies of the policy in an episode, whichever agent it played. `loss` is the largest mean
    -logprob of one of those replies, under the reference. Logged returns stay the game's.

    Paper: arXiv:2410.08115.
    Follows: the authors' code with its HotpotQA settings, which we did not run. `min_loss` is our own, and their first
    round's varied prompts are left out.

    Attributes:
        estimator: Gets R in place of the return.
        token_coef, fluency_coef: On the scale of the returns.
        min_loss: A stock phrase has a loss near 0, and would outweigh the task. With the defaults, an episode that
            earned nothing is never kept.
    """

    own_needs = ("ref_token_logprobs",)
    estimator: Any = "best-of-group(keep=0.7, min_return=0.5)"
    token_coef: NonNegativeFloat = 0.6
    fluency_coef: NonNegativeFloat = 1.0
    min_loss: PositiveFloat = 2.0

    @property
    def invariances(self) -> Collection[str]:
        """Episodes with equal returns still differ in length."""
        return [claim for claim in super().invariances if claim != CONSTANT]

    def advantages(self, steps: Steps) -> dict[str, Any]:
        return run(self.estimator, steps.with_columns({"reward": self.rewards(steps)}))

    def rewards(self, steps: Steps) -> Floats:
        """For each row, so that a trajectory's sum to R."""
        tokens, group = Tokens(steps, "ref_token_logprobs"), steps.ids("policy", "game", "group")
        episode = steps.ids("policy", "game", "group", "episode")
        length = maths.total(tokens.counts * 1.0, episode)
        loss = -sum_by(tokens.row, tokens["ref_token_logprobs"], len(steps)) / np.maximum(tokens.counts, 1)
        share = length / np.maximum(maths.highest(length, group), 1)
        fluency = 1 / np.maximum(maths.highest(loss, episode), self.min_loss)
        return steps["reward"] + (self.fluency_coef * fluency - self.token_coef * share) * Chain.of(steps).last
