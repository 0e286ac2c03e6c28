"""ReAd: a critic checks a team's actions before they are taken."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from math import inf
from typing import Literal, NamedTuple

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.policies import Decision, Request
from sparring.policies.dispatch import decide
from sparring.policies.wrappers import usable
from sparring.steer.scorer import Query
from sparring.steer.scorers.value_model import ValueModel
from sparring.steer.steered import Steered, with_usage


@dataclass(kw_only=True, eq=False, config=STRICT)
class Veto(Steered):
    """A critic checks a team's actions before they are taken, and the `base` is asked again for those that it rejects.

        sequential: Q_j - Q_(j-1) > threshold for each agent j in turn;  joint: Q_m - Q_0 > threshold

    A language model is told what was rejected, with its score. The `scorer` is a run of `read-critics`, and this policy
    must play all of that team. Any other `value-model` checks each agent alone. A try that fails or is invalid drops
    out.

    Paper: ReAd, arXiv:2405.14314.
    Follows: our own reading of the abstract.

    Attributes:
        mode: `sequential` or `joint`.
        threshold: On the scale of the returns.
        n: After so many tries, the best of them stands. With 1 it is its base.
    """

    mode: Literal["sequential", "joint"] = "sequential"
    threshold: float = 0.0
    n: PositiveInt = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.scorer, ValueModel):
            raise SparringError("The scorer of veto must be a value-model, such as a run of read-critics.")

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        places = _teams(requests, self.scorer.team)
        teams = [_TeamStep([requests[place] for place in own], joint=self.mode == "joint") for own in places]
        while going := [team for team in teams if team.proposers]:
            asked = [request for team in going for request in team.asking()]
            answers = iter(decide([self.policy] * len(asked), asked))
            plans = [[next(answers) for _ in team.proposers] for team in going]
            queries = [team.queries(plan) for team, plan in zip(going, plans, strict=True)]
            values = iter(self.scorer.predict([query for pair in queries for query in pair]))
            for team, plan, pair in zip(going, plans, queries, strict=True):
                team.tried.append(_Try(plan, next(values) - next(values) if pair else None))
                if len(team.tried) == self.n or team.passes(self.threshold):
                    team.settle()
        made = dict(zip(chain(*places), chain(*(team.made for team in teams)), strict=True))
        return [made[place] for place in range(len(requests))]


class _Try(NamedTuple):
    plan: Sequence[Decision]
    advantage: float | None  # None if it could not be judged


class _TeamStep:
    """What one team has proposed and settled in one step."""

    def __init__(self, requests: Sequence[Request], *, joint: bool) -> None:
        self._requests, self._at_once = requests, len(requests) if joint else 1
        self.made: list[Decision] = []
        self.tried: list[_Try] = []

    @property
    def proposers(self) -> Sequence[Request]:
        return self._requests[len(self.made) : len(self.made) + self._at_once]

    def asking(self) -> list[Request]:
        """The objections go into the rules, which a chat does not keep, and only to a base that reads messages."""
        if not self.tried:
            return list(self.proposers)
        reads = any("messages" in decision.columns for plan, _ in self.tried for decision in plan)
        note, tries = self._objections() if reads else "", len(self.tried)
        return [
            replace(x, seed=derive(x.seed, "candidate", tries), view=replace(x.view, rules=x.view.rules + note))
            for x in self.proposers
        ]

    def queries(self, plan: Sequence[Decision]) -> tuple[Query, ...]:
        """The critic's queries after the plan and before it. Empty if an action so far is not legal."""
        actions = tuple(_legal_action(*both) for both in zip(self._requests, [*self.made, *plan], strict=False))
        after = Query(tuple((request.agent, request.view) for request in self._requests), actions)
        return () if None in actions else (after, after.first(len(self.made)))

    def passes(self, threshold: float) -> bool:
        """A legal plan also passes if there is no other, or if a teammate without an action leaves nothing to judge."""
        plan, advantage = self.tried[-1]
        if advantage is None:
            return all(_legal_action(*both) is not None for both in zip(self.proposers, plan, strict=True))
        return advantage > threshold or all(len(request.view.actions or ()) == 1 for request in self.proposers)

    def settle(self) -> None:
        judged = sum(x.advantage is not None for x in self.tried)
        best = max(self.tried, key=lambda x: -inf if x.advantage is None else x.advantage)
        for place, request in enumerate(self.proposers):
            own = [plan[place] for plan, _ in self.tried]
            chosen, failed = usable([best.plan[place], *own], request.view)[0], sum(x.error is not None for x in own)
            self.made.append(with_usage(chosen, [x.columns for x in own], 0 if place else judged, failed_calls=failed))
        self.tried = []

    def _objections(self) -> str:
        told = [f"Already decided: {_said(self._requests, self.made)}."] if self.made else []
        rejected = [f"{_said(self.proposers, plan)} (score {x:.3g})" for plan, x in self.tried if x is not None]
        told += [f"A critic has rejected: {'; '.join(dict.fromkeys(rejected))}.", "Choose something better."]
        return "\n" + " ".join(told) if rejected else ""


def _teams(requests: Sequence[Request], team: Sequence[str]) -> list[list[int]]:
    """The indices of the requests that are judged together, in the team's order. Each may have come several times."""
    found, seen = defaultdict(list), Counter[tuple[int, str]]()
    order = {agent: rank for rank, agent in enumerate(team)}
    for place in sorted(range(len(requests)), key=lambda place: order.get(requests[place].agent, len(team))):
        episode, agent = requests[place].episode, requests[place].agent
        seen[episode, agent] += 1
        found[episode, None if agent in team else agent, seen[episode, agent]].append(place)
    return list(found.values())


def _legal_action(request: Request, decision: Decision) -> object:
    return request.view.accepted(decision.action) if decision.error is None and decision.truncated is None else None


def _said(requests: Sequence[Request], decisions: Sequence[Decision]) -> str:
    return " and ".join(f"{r.agent} plays {x.action}" for r, x in zip(requests, decisions, strict=False))
