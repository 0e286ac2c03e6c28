from collections import defaultdict
from itertools import takewhile
from math import fsum, isclose
from statistics import fmean

from sparring.core.errors import SparringError, listed
from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import configurable
from sparring.learn.algorithms.common.decisions import LoggedDecision, ReturnToGo, returns_to_go
from sparring.learn.algorithms.verifiers.base import Example, LabelledQueries, ValueRegression
from sparring.steer.scorer import Query
from sparring.tables import Steps


@configurable
class ReAdCritics(ValueRegression):
    """Trains a `value-model` for `veto`, on the logged episodes of a team with one reward.

        Q_j(s, a_1 .. a_j) -> the discounted return, for j = 0 .. m;  A_j = Q_j - Q_(j-1)

    s is the views of all m agents that act at once. Their advantages add up to the joint one, Q_m - Q_0, in any order.
    A truncated return is completed as in `mc-value`.

    Paper: ReAd, arXiv:2405.14314.
    Follows: our own reading of the abstract.

    Attributes:
        gamma: The discount for each of an agent's own decisions.
        order: In which the agents propose. By default the scorer's `team`, or else the game's.
    """

    gamma: Fraction = 1.0
    order: tuple[str, ...] = ()

    def read(self, steps: Steps) -> int:
        team = self.order or self.scorer.team or tuple(self.context.agents)
        if sorted(team) != sorted(self.context.agents):
            raise SparringError(f"learner.order must name each of {listed(self.context.agents)} once.")
        if team != self.scorer.team and self.scorer.weights():
            raise SparringError("This scorer was trained for another team, or another order. Train a new one.")
        self.scorer.team = team
        return super().read(steps)

    def examples(self, logs: list[list[LoggedDecision]]) -> LabelledQueries:
        _check_shared(logs)
        joint_steps = defaultdict(list)
        for own in sorted(logs, key=lambda own: self.scorer.team.index(own[0].agent)):
            for decision, following in returns_to_go(own, self.gamma):
                joint_steps[decision.episode, decision.step].append((decision, following))
        return LabelledQueries(self.scorer, [_example(together) for together in joint_steps.values()])


def _example(together: list[tuple[LoggedDecision, ReturnToGo]]) -> Example:
    reward, discount = fmean(x.reward for _, x in together), fmean(x.discount for _, x in together)
    rest = tuple((decision.agent, x.rest) for decision, x in together if x.rest)
    return Example(_joint([decision for decision, _ in together]), reward, discount, Query(rest, ()) if rest else None)


def _joint(together: list[LoggedDecision]) -> Query:
    """The query for a joint step, with the actions up to the first that was invalid."""
    actions = takewhile(lambda action: action is not None, (decision.action for decision in together))
    return Query(tuple((x.agent, x.view) for x in together), tuple(actions))


def _check_shared(logs: list[list[LoggedDecision]]) -> None:
    returns: dict[int, tuple[str, float]] = {}
    for own in logs:
        agent, total = own[0].agent, fsum(decision.reward for decision in own)
        other, theirs = returns.setdefault(own[0].episode, (agent, total))
        if not isclose(total, theirs, rel_tol=1e-6, abs_tol=1e-6):
            raise SparringError(
                f"read-critics is for a team with one reward, but in one episode {other} got {theirs:g} and {agent} "
                f"{total:g}. Give the opponents a frozen role, or use mc-value."
            )
