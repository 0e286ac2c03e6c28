from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import ORDER, SHIFT, Wrapper, run
from sparring.credit.tokens import Tokens
from sparring.tables import Floats, Steps

NO_REWARD = "none"
_SCORES = ("teacher_token_logprobs", "token_logprobs")


@dataclass(kw_only=True, config=STRICT)
class Distill(Wrapper):
    """On-policy distillation: a teacher grades each token that the student sampled, on top of any estimator or alone.

        A_token = A + weight * (the teacher's logprob - the sampled logprob)

    For one decision the expected gradient is that of E[A] - weight * KL(student || teacher). So with an unbiased,
    unscaled A the student ends at teacher * exp(reward / weight), normalised, and without A at the teacher. A token is
    not charged for the divergence at later ones. The recipe's `[teacher]` says who teaches.

    Paper: arXiv:2603.10165.
    Follows: the authors' code for the formula, which we did not run. Any estimator stands in for their judge, which
    `openclaw` has.

    Attributes:
        estimator: Gives A from the rewards. With `none`, no reward is read.
        weight: Of the teacher's term, in units of A.
        final_weight: If it is set, the weight goes there in a straight line over the run's planned updates.
    """

    estimator: Any = NO_REWARD
    weight: NonNegativeFloat = 1.0
    final_weight: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        self.own_needs = _SCORES if self.final_weight is None else (*_SCORES, "progress")
        if self.estimator != NO_REWARD:
            super().__post_init__()

    @property
    def invariances(self) -> Collection[str]:
        """Equal rewards still leave the teacher's term."""
        both = (ORDER, SHIFT)
        return both if self.estimator == NO_REWARD else [claim for claim in super().invariances if claim in both]

    def advantages(self, steps: Steps) -> dict[str, Any]:
        columns = {"advantage": np.zeros(len(steps))} if self.estimator == NO_REWARD else run(self.estimator, steps)
        tokens = Tokens(steps.with_columns(columns), "token_logprobs")
        earned: Floats = (
            tokens["token_advantages"] if "token_advantages" in columns else columns["advantage"][tokens.row]
        )
        weight = self.weight
        if self.final_weight is not None:
            weight += (self.final_weight - weight) * steps["progress"][tokens.row]
        taught = weight * (tokens["teacher_token_logprobs"] - tokens["token_logprobs"])
        return columns | tokens.columns(earned + taught) | {"teacher_advantages": tokens.lists(taught)}
