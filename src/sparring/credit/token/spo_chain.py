from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from sparring.core.errors import SparringError
from sparring.credit.estimator import ORDER, Formula, Fraction, with_settings
from sparring.credit.groups import Groups
from sparring.credit.tokens import Tokens
from sparring.tables import Steps


@with_settings
class SPOChain(Formula):
    """Segment-level Monte Carlo advantage: fresh rollouts estimate the value before low-probability tokens.

        A = V(the next cut, or R at the end) - V(the last cut)

    Of the tokens with a probability under `threshold`, every `interval`-th is cut at. The other tokens get 0, and
    `token_mask` keeps them out of the loss. For a policy without tokens, each decision is one.

    Paper: "Segment Policy Optimization", arXiv:2505.23564.
    Follows: the authors' code; the default of `rollouts` is our own.
    """

    needs = ("token_logprobs", "branch_values")
    claims = (ORDER,)
    threshold: Fraction = 0.9
    interval: PositiveInt = 5
    rollouts: PositiveInt = 4

    def cuts(self, steps: Steps) -> NDArray[np.bool_]:
        """The tokens for which `branch_values` needs an entry."""
        tokens = Tokens(steps, "token_logprobs")
        unsure = np.exp(tokens["token_logprobs"]) < self.threshold
        return unsure & ((tokens.chain.backwards().sums(unsure) - 1) % self.interval == 0)

    def advantages(self, steps: Steps) -> dict[str, Any]:
        tokens, cut = Tokens(steps, "token_logprobs"), self.cuts(steps)
        chain, value, probability = tokens.chain, tokens["branch_values"], np.exp(tokens["token_logprobs"])
        lacking = cut & ~np.isfinite(value)
        if lacking.any():
            episode = steps["episode"][tokens.row[lacking.argmax()]]
            raise SparringError(f"In episode {episode}, branch_values has no number at a cut.")
        at_end = np.where(chain.last, Groups(steps).returns[chain.trajectory], 0.0)
        after = chain.backwards().carry(at_end + chain.following(np.where(cut, value, 0.0)), chain.following(cut, True))
        advantage = np.where(probability > self.threshold, 0.0, chain.carry(after - value, cut))
        return tokens.columns(advantage) | {"token_mask": tokens.lists(probability < self.threshold)}
