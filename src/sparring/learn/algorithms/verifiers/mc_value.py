from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.decisions import LoggedDecision, returns_to_go
from sparring.learn.algorithms.verifiers.base import Example, LabelledQueries, ValueRegression
from sparring.steer.scorer import Query


@configurable
class MCValue(ValueRegression):
    """Trains a `value-model` on the reward still to come in logged episodes: the values of the policy that played them.

        loss = mean of (V(s) - G)^2 and (Q(s, a) - G)^2,  G = r + gamma * r' + ...

    After a truncation, G goes on with the scorer's own V of what came next. Where a row does not say what that was, it
    is left out, and the earlier ones go on with the V of its view. A table leaves out an episode that was cut off in a
    state where no decision is logged.

    Paper: Agentic Monte Carlo, arXiv:2606.05296.
    Follows: the authors' code for V. Q is our addition, so that the same scorer ranks actions.

    Attributes:
        gamma: The discount for each of the agent's own decisions.
    """

    gamma: Fraction = 1.0

    def examples(self, logs: list[list[LoggedDecision]]) -> LabelledQueries:
        examples = [
            Example(decision.query, reward, discount, Query.of(decision.agent, rest) if rest else None)
            for own in logs
            for decision, (reward, discount, rest) in returns_to_go(own, self.gamma)
        ]
        return LabelledQueries(self.scorer, examples)
