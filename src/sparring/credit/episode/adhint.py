from collections.abc import Collection
from typing import Any

import numpy as np
from pydantic import PositiveFloat

from sparring.credit import maths
from sparring.credit.estimator import CONSTANT, ORDER, Formula, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


@with_settings
class ADHint(Formula):
    """For hinted rollouts: GRPO in which successes of the harder kind, and failures of the easier, count more.

        A = z * (1 + D_own - D_all)^sign(z),  D = 1 - mean(R)

    z is GRPO's over the whole group. D_own is over the episodes of one kind, hinted or not, and D_all over both.
    Where A < 0, forced tokens are not in the loss: the demonstration is not to blame for what followed it. Returns
    must be from 0 to 1.

    Paper: arXiv:2512.13095.
    Follows: a summary of the paper for the mask. The formula for A is our own reading of the abstract, and the paper's
    damping of forced tokens by their entropy is left out.

    Attributes:
        eps: Keeps the division finite.
    """

    grouped = True
    claims = (ORDER, CONSTANT)
    eps: PositiveFloat = 1e-6

    @property
    def needs(self) -> Collection[str]:
        return ("hinted", "forced")

    def advantages(self, steps: Steps) -> dict[str, Any]:
        groups = Groups(steps)
        groups.require_returns("adhint", 0, 1)
        hinted = groups.total(steps.flag("hinted")) > 0
        kind = 2 * groups.group + hinted
        harder = groups.mean(groups.returns) - maths.mean(groups.returns, kind)
        z = np.where(groups.alone, 0.0, groups.z(self.eps))
        advantage = (z * (1 + harder) ** np.sign(z))[groups.trajectory]

        tokens = Tokens(steps, "tokens")
        position = np.arange(len(tokens.row)) - (tokens.counts.cumsum() - tokens.counts)[tokens.row]
        spared = (position < steps["forced"][tokens.row]) & (advantage[tokens.row] < 0)
        return {"advantage": advantage, "token_mask": tokens.lists(~spared)}
