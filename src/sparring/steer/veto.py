from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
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
from sparring.steer.steered import Steered, settled


@dataclass(kw_only=True, eq=False, config=STRICT)
class Veto(Steered):
    """A critic checks a team's actions before they are made, and the `base` is asked again for those that it rejects.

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
        talks = [_Talk([requests[place] for place in own], joint=self.mode == "joint") for own in places]
        while going := [talk for talk in talks if talk.proposers]:
            asked = [request for talk in going for request in talk.asking()]
            answers = iter(decide([self.policy] * len(asked), asked))
            specs = [[next(answers) for _ in talk.proposers] for talk in going]
            queries = [talk.queries(spec) for talk, spec in zip(going, specs, strict=True)]
            values = iter(self.scorer.predict([query for pair in queries for query in pair]))
            for talk, spec, pair in zip(going, specs, queries, strict=True):
                talk.record(spec, next(values) - next(values) if pair else None)
                if len(talk.tried) == self.n or talk.passes(self.threshold):
                    talk.settle()
        made = {
            place: x for own, talk in zip(places, talks, strict=True) for place, x in zip(own, talk.made, strict=True)
        }
        return [made[place] for place in range(len(requests))]


class _Try(NamedTuple):
    spec: Sequence[Decision]
    advantage: float | None  # None if it could not be judged


class _Talk:
    """One team's way to its actions of one step."""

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
        reads = any("messages" in decision.columns for spec, _ in self.tried for decision in spec)
        note = self._objections() if reads else ""
        return [
            replace(
                r, seed=derive(r.seed, "candidate", len(self.tried)), view=replace(r.view, rules=r.view.rules + note)
            )
            for r in self.proposers
        ]

    def queries(self, spec: Sequence[Decision]) -> tuple[Query, ...]:
        """After the plan and before it. None if an action so far is not legal."""
        actions = tuple(_move(*both) for both in zip(self._requests, [*self.made, *spec], strict=False))
        after = Query(tuple((request.agent, request.view) for request in self._requests), actions)
        return () if None in actions else (after, after.first(len(self.made)))

    def record(self, spec: Sequence[Decision], advantage: float | None) -> None:
        self.tried.append(_Try(spec, advantage))

    def passes(self, threshold: float) -> bool:
        """A legal plan also passes if there is no other, or if a teammate without an action leaves nothing to judge."""
        spec, advantage = self.tried[-1]
        if advantage is None:
            return all(_move(*both) is not None for both in zip(self.proposers, spec, strict=True))
        return advantage > threshold or all(len(request.view.actions or ()) == 1 for request in self.proposers)

    def settle(self) -> None:
        judged = sum(x.advantage is not None for x in self.tried)
        best = max(self.tried, key=lambda x: -inf if x.advantage is None else x.advantage)
        for place, request in enumerate(self.proposers):
            own = [spec[place] for spec, _ in self.tried]
            chosen, failed = usable([best.spec[place], *own], request.view)[0], sum(x.error is not None for x in own)
            self.made.append(settled(chosen, [x.columns for x in own], 0 if place else judged, failed_calls=failed))
        self.tried = []

    def _objections(self) -> str:
        told = [f"Already decided: {_said(self._requests, self.made)}."] if self.made else []
        rejected = [f"{_said(self.proposers, spec)} (score {x:.3g})" for spec, x in self.tried if x is not None]
        told += [f"A critic has rejected: {'; '.join(dict.fromkeys(rejected))}.", "Choose something better."]
        return "\n" + " ".join(told) if rejected else ""


def _teams(requests: Sequence[Request], team: Sequence[str]) -> list[list[int]]:
    """The places of the requests that are judged together, in the team's order. Each may have come several times."""
    found, seen = defaultdict(list), Counter[tuple[int, str]]()
    for place in sorted(range(len(requests)), key=lambda place: [*team, a := requests[place].agent].index(a)):
        seen[key := (requests[place].episode, requests[place].agent)] += 1
        found[key[0] if key[1] in team else key, seen[key]].append(place)
    return list(found.values())


def _move(request: Request, decision: Decision) -> object:
    return request.view.accepted(decision.action) if decision.error is None and decision.truncated is None else None


def _said(requests: Sequence[Request], decisions: Sequence[Decision]) -> str:
    return " and ".join(f"{r.agent} plays {x.action}" for r, x in zip(requests, decisions, strict=False))
