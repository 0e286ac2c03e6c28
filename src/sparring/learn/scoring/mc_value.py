from pydantic.dataclasses import dataclass

from sparring.learn.networks.learner import SETTINGS
from sparring.learn.scoring.logs import Logged, to_come
from sparring.learn.scoring.regressing import Discount, Labelled, Regressing


@dataclass(kw_only=True, config=SETTINGS)
class MCValue(Regressing):
    """Trains a `value-model` on the reward still to come in logged episodes: the values of the policy that played them.

        loss = mean of (V(s) - G)^2 and (Q(s, a) - G)^2,  G = r + gamma * r' + ...

    A truncated episode counts with the reward that it got.

    Paper: Agentic Monte Carlo, arXiv:2606.05296.
    Follows: the authors' code for V. Q is our addition, so that the same scorer ranks moves.

    Attributes:
        gamma: The discount for each of the agent's own decisions.
    """

    gamma: Discount = 1.0

    def examples(self, logs: list[list[Logged]]) -> Labelled:
        return Labelled(self.scorer, [(x.query, total) for own in logs for x, total in to_come(own, self.gamma)])
