from typing import Any

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.credit.estimator import Wrapper, pools, run
from sparring.tables import Steps, combine


@dataclass(kw_only=True, config=STRICT)
class SALT(Wrapper):
    """Trajectory-graph smoothing: averages any estimator's advantage over the rollouts that share a transition.

        A_t = mean(the estimator's A over the group's rows with the same state, action and next state)

    A state is the last `history` pairs of action and observation.

    Paper: arXiv:2510.20022.
    Follows: our own reading of the abstract.
    """

    own_needs = ("observation", "action")
    estimator: Any = "grpo"
    history: PositiveInt = 3

    def advantages(self, steps: Steps) -> dict[str, Any]:
        chain, action = Chain.of(steps), steps.ids("action")
        state = pair = combine(pools(steps, "observation"), chain.preceding(action + 1))
        for _ in range(min(self.history - 1, chain.index.max())):
            state = combine(pair, chain.preceding(state + 1))
        edge = combine(combine(state, action), chain.following(state + 1))
        columns = run(self.estimator, steps)
        if columns.keys() & {"token_advantages", "token_mask"}:
            raise SparringError("salt averages whole turns, so it cannot wrap a token-level estimator.")
        return columns | {"advantage": maths.mean(columns["advantage"], edge)}
