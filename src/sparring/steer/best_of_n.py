"""Best-of-n sampling at each decision."""

from collections.abc import Sequence
from itertools import compress
from math import fsum
from typing import ClassVar

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.policies import Decision, Request
from sparring.policies.base import knows_probabilities
from sparring.policies.distribution import legal_actions
from sparring.policies.wrappers import distinct, propose, usable
from sparring.steer.scorer import Ballot, ScorerInfo
from sparring.steer.steered import Steered, with_usage


@dataclass(kw_only=True, eq=False, config=STRICT)
class BestOfN(Steered):
    """At each decision, asks a `base` policy n times and takes the action that a `scorer` likes best.

        P(a) = F(a)^n - (F(a) - base(a))^n,  F(a) = the base's mass on the actions that score at most as a does

    Of equals it takes the first. A try that fails or is invalid drops out.

    Paper: none.
    Follows: the textbook method.

    Attributes:
        n: The tries. With 1 it is its base. An adaptive scorer, such as `majority(confidence=0.95)`, may need fewer.
    """

    stops_early: ClassVar[bool] = True

    n: PositiveInt = 5

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        tries = self._sample(requests)
        ballots = [Ballot(request, usable(own, request.view)) for request, own in zip(requests, tries, strict=True)]
        counts = [len(distinct(ballot.candidates)) for ballot in ballots]
        scores = iter(self.scored([ballot for ballot, count in zip(ballots, counts, strict=True) if count > 1]))
        decisions = []
        for own, ballot, count in zip(tries, ballots, counts, strict=True):
            row = next(scores) if count > 1 else [0.0]
            best = ballot.candidates[row.index(max(row))]
            calls, failed = [x.columns for x in own], sum(x.error is not None for x in own)
            decisions.append(with_usage(best, calls, count if count > 1 else 0, failed_calls=failed))
        return decisions

    def probabilities(self, requests: Sequence[Request]) -> list[list[float]] | None:
        scorer = ScorerInfo(self.scorer)
        if scorer.enough or not (scorer.by_move and knows_probabilities(self.policy)):
            return None
        scores = self.scored([Ballot(r, [Decision(action) for action in legal_actions(r.view)]) for r in requests])
        return [best_of(*both, self.n) for both in zip(self.policy.probabilities(requests), scores, strict=True)]

    def _sample(self, requests: Sequence[Request]) -> list[list[Decision]]:
        """The tries for each request. An adaptive scorer gets the first of those that any other would get."""
        enough = ScorerInfo(self.scorer).enough
        if not enough:
            return propose([self.policy] * len(requests), requests, self.n)
        tries: list[list[Decision]] = [[] for _ in requests]
        going = list(range(len(requests)))
        for number in range(self.n):
            ballots = {place: Ballot(requests[place], _legal(tries[place], requests[place])) for place in going}
            ballots = {place: ballot for place, ballot in ballots.items() if ballot.candidates}
            stopped = set(compress(ballots, enough([*ballots.values()]))) if ballots else set()
            going = [place for place in going if place not in stopped]
            if not going:
                break
            drawn = propose([self.policy] * len(going), [requests[place] for place in going], 1, first=number)
            for place, own in zip(going, drawn, strict=True):
                tries[place] += own
        return tries


def _legal(tries: Sequence[Decision], request: Request) -> list[Decision]:
    """Unlike `usable`, it is empty if none is legal."""
    answered = [x for x in usable(tries, request.view) if x.error is None and x.truncated is None]
    return [x for x in answered if request.view.accepted(x.action) is not None]


def best_of(chances: Sequence[float], scores: Sequence[float], n: int) -> list[float]:
    """The action probabilities of best-of-n. Actions that score the same share theirs as the base would."""
    result, pairs, total = [], list(zip(chances, scores, strict=True)), fsum(chances)
    for chance, score in pairs:
        below, level = fsum(p for p, x in pairs if x < score) / total, fsum(p for p, x in pairs if x == score) / total
        result.append(((below + level) ** n - below**n) * chance / total / level if chance else 0.0)
    return result
