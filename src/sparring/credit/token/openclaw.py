from typing import Any

import numpy as np
from pydantic import NonNegativeFloat

from sparring.credit.distill import Distill
from sparring.credit.estimator import ORDER, SHIFT, Formula, with_settings
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


@with_settings
class OpenClaw(Formula):
    """Learns from what follows each reply: a judge's verdict on it, and a teacher that is told the judge's hint.

        A_token = verdict_weight * verdict + weight * (the teacher's logprob - the sampled logprob)

    The verdict has no baseline, no scaling and no sum over later turns, and no reward is read. A turn with neither term
    is left out of the loss. The recipe's `[teacher]` names the `judge`.

    Paper: arXiv:2603.10165.
    Follows: the authors' code, which we did not run. The judge's prompts are our own, and it judges whole batches.
    """

    claims = (ORDER, SHIFT)
    needs = ("verdict", "teacher_token_logprobs", "token_logprobs")
    verdict_weight: NonNegativeFloat = 1.0
    weight: NonNegativeFloat = 1.0

    def advantages(self, steps: Steps) -> dict[str, Any]:
        judged = steps.with_columns({"reward": self.verdict_weight * steps["verdict"]})
        columns = Distill(estimator="reinforce(gamma=0)", weight=self.weight).advantages(judged)
        tokens = Tokens(steps.with_columns(columns), "token_advantages")
        has_signal = np.bincount(tokens.row, tokens["token_advantages"] != 0, len(steps)) > 0
        return columns | {"token_mask": tokens.lists(has_signal[tokens.row])}
