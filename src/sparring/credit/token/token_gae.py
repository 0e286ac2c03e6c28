from typing import Any

import numpy as np
from pydantic import PositiveFloat

from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.estimator import ORDER, Formula, Fraction, batches, with_settings
from sparring.credit.tokens import Tokens
from sparring.credit.turn.gae import Bootstrap, generalised, value_after
from sparring.tables import Floats, Steps, sum_by


@with_settings
class TokenGAE(Formula):
    """Token-level GAE with a critic, over an agent's own tokens across turns.

    A row's reward sits on its last token. Observations are skipped, and cost no discount. It also gives
    `token_value_targets`.

    Paper: arXiv:1506.02438; VAPO, arXiv:2504.05118; T-PPO, arXiv:2506.15050.
    Follows: verl's code for the recursion, a summary of VAPO for `length_alpha` and `target_lam`, and our own reading
    of T-PPO for `finished_targets`.

    Attributes:
        gamma, lam, whiten, bootstrap: As in GAE, per token.
        length_alpha: Replace `lam` by 1 - 1 / (length_alpha * L), for a trajectory of L tokens, and at least 0.
        target_lam: The `lam` of the critic's targets, if it differs.
        finished_targets: Give the critic no targets in a truncated episode.
    """

    needs = ("token_values",)
    claims = (ORDER,)
    gamma: Fraction = 1.0
    lam: Fraction = 1.0
    whiten: bool = False
    bootstrap: Bootstrap = "next"
    length_alpha: PositiveFloat | None = None
    target_lam: Fraction | None = None
    finished_targets: bool = False

    def advantages(self, steps: Steps) -> dict[str, Any]:
        tokens = Tokens(steps, "token_values")
        if not tokens.counts.all():
            episode = steps["episode"][tokens.counts.argmin()]
            raise SparringError(f"A row of episode {episode} has no token to carry its reward.")
        chain, value, closing = tokens.chain, tokens["token_values"], np.cumsum(tokens.counts) - 1
        reward = sum_by(closing, steps["reward"])
        end = value_after(steps, self.bootstrap, chain.last[closing], value[closing])[tokens.row]
        lam: float | Floats = self.lam
        if self.length_alpha:
            lam = np.maximum(1 - 1 / (self.length_alpha * maths.count(chain.trajectory)), 0)
        advantage = generalised(chain, reward, value, self.gamma, lam, end)
        target_advantage = advantage
        if self.target_lam is not None:
            target_advantage = generalised(chain, reward, value, self.gamma, self.target_lam, end)
        unfinished = self.finished_targets & (maths.total(steps.cut_off()[tokens.row] * 1.0, chain.trajectory) > 0)
        columns = tokens.columns(maths.whiten(advantage, batches(steps)[tokens.row]) if self.whiten else advantage)
        return columns | {"token_value_targets": tokens.lists(np.where(unfinished, np.nan, target_advantage + value))}
