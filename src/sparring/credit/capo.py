from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.credit.estimator import Fraction, Wrapper, run
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


@dataclass(kw_only=True, config=STRICT)
class CAPO(Wrapper):
    """Curriculum advantages: keeps only the positive advantages of any estimator early in training.

        A = max(A, 0) while progress < switch

    Paper: arXiv:2512.02580.
    Follows: a summary of the paper; that the zeroed rows still count in the loss is our own.
    """

    own_needs = ("progress",)
    estimator: Any = "grpo"
    switch: Fraction = 0.2

    def advantages(self, steps: Steps) -> dict[str, Any]:
        columns, floor = run(self.estimator, steps), np.where(steps["progress"] < self.switch, 0, -np.inf)
        if "token_advantages" not in columns:
            return columns | {"advantage": np.maximum(columns["advantage"], floor)}
        tokens = Tokens(steps.with_columns(columns), "token_advantages")
        return columns | tokens.columns(np.maximum(tokens["token_advantages"], floor[tokens.row]))
