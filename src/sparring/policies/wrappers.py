"""Policies that wrap others: greedy, teacher-forced and one for each agent; and sampling several candidates from one.

`DriverOnly` is how a policy that must stay in the user's process refuses to play on a worker.
"""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.seeding import derive, uniform
from sparring.games import Game, View
from sparring.games.base import any_action
from sparring.policies.base import Decision, Policy, PolicyInfo, Request, Trainable, forget, knows_probabilities
from sparring.policies.baselines import Uniform
from sparring.policies.dispatch import decide
from sparring.policies.distribution import legal_actions
from sparring.policies.loading import load_policy
from sparring.runs import Checkpoint

ON_WORKER = "SPARRING_WORKER"  # in the environment, so that a game's own threads and processes know it too
API = "an API model has its key, its cache and its limits here"
NETWORK = "a small network plays them, whose numbers would round differently in smaller batches"
PERSON = "a person, or a policy that learns between episodes, takes them one by one"

_SUMMED = ("cached_tokens", "reasoning_tokens", "cost", "seconds", "scorer_calls")


class DriverOnly(BaseException):
    """This work cannot be done on a worker, for the reason given. It is no Exception, which a game might swallow."""


def require_driver(reason: str) -> None:
    if os.environ.get(ON_WORKER):
        raise DriverOnly(reason)


@dataclass(frozen=True)
class Greedy:
    """Another policy's likeliest action; for a language model that writes, its reply at temperature 0."""

    policy: Any

    def act(self, requests: Sequence[Request]) -> Sequence[Decision]:
        writes = any(r.view.messages or r.view.actions is None for r in requests)
        if knows_probabilities(self.policy) and not (writes and hasattr(self.policy, "temperature")):
            chances = map(list, self.policy.probabilities(requests))
            return [Decision(legal_actions(r.view)[p.index(max(p))]) for r, p in zip(requests, chances, strict=True)]
        usual, self.policy.temperature = self.policy.temperature, 0.0
        try:
            return self.policy.act(requests)
        finally:
            self.policy.temperature = usual

    def probabilities(self, requests: Sequence[Request]) -> list[list[float]] | None:
        if not knows_probabilities(self.policy):
            return None
        chances = map(list, self.policy.probabilities(requests))
        return [[float(place == p.index(max(p))) for place in range(len(p))] for p in chances]

    def forget(self) -> None:
        forget(self.policy)


def made_greedy(policy: Policy) -> Policy:
    """The policy playing its likeliest action. One that has none, such as a script or `random`, is returned itself."""
    if isinstance(policy, ByAgent):
        distinct = {id(own): made_greedy(own) for own in policy.policies.values()}
        return ByAgent({agent: distinct[id(own)] for agent, own in policy.policies.items()})
    if isinstance(policy, Uniform) or PolicyInfo(policy).ended:
        return policy
    if PolicyInfo(policy).remote and hasattr(policy, "temperature"):  # a wrapper would make its episodes wait in step
        cold = copy.copy(policy)
        cold.temperature = 0.0
        return cold
    return Greedy(policy) if hasattr(policy, "temperature") or knows_probabilities(policy) else policy


@dataclass(frozen=True)
class Taught:
    """Plays the teacher's actions, and records each as if the student had made it, so that it can learn from them."""

    teacher: Policy
    student: Trainable
    epsilon: float = 0.0

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        memories = [request.memory or (None, None) for request in requests]
        for_teacher = [replace(r, memory=memory) for r, (memory, _) in zip(requests, memories, strict=True)]
        for_student = [replace(r, memory=memory) for r, (_, memory) in zip(requests, memories, strict=True)]
        return [self._follow(*pair) for pair in zip(for_student, self.teacher.act(for_teacher), strict=True)]

    def _follow(self, request: Request, shown: Decision) -> Decision:
        paid = {key: x for key, x in shown.columns.items() if key == "cost"}
        action = request.view.accepted(shown.action)
        if action is None:
            return replace(shown, columns=paid, memory=(shown.memory, request.memory))
        slips = uniform(request.seed, "slip") < self.epsilon
        slip = any_action(request.view, request.seed, "to") if slips else None
        followed = self.student.follow(request, slip or action)
        return replace(followed, columns={**followed.columns, **paid}, memory=(shown.memory, followed.memory))


class ByAgent:
    """Several policies that act as one, each for its own agents."""

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.policies = policies

    @property
    def batch_invariant(self) -> bool:
        return not any(PolicyInfo(policy).needs_fixed_batches for policy in self.policies.values())

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        return decide([self._policy_of(request.agent) for request in requests], requests)

    def probabilities(self, requests: Sequence[Request]) -> list[Sequence[float]] | None:
        if not all(map(knows_probabilities, self.policies.values())):
            return None
        answers = {}
        for agent in dict.fromkeys(request.agent for request in requests):
            policy: Any = self._policy_of(agent)
            answers[agent] = iter(policy.probabilities([request for request in requests if request.agent == agent]))
        return [next(answers[request.agent]) for request in requests]

    def check_game(self, game: Game) -> None:
        for agent, policy in self.policies.items():
            check_game = PolicyInfo(policy).check_game
            if check_game and agent in game.agents:
                check_game(game)

    def forget(self) -> None:
        for policy in self.policies.values():
            forget(policy)

    def _policy_of(self, agent: str) -> Policy:
        if agent not in self.policies:
            raise SparringError(
                f"This run trained roles for {', '.join(self.policies)}, and none for {agent}. Give that agent "
                "another policy, such as one of the roles: RUN(role=NAME)."
            )
        return self.policies[agent]


class StoredRoles(ByAgent):
    """What RUN stands for if it trained several roles: each plays the agents that it was trained for."""

    def __init__(self, folder: str, agents: Mapping[str, str], *, any_game: bool | None = None) -> None:
        self.folder, self.agents, self.any_game = folder, dict(agents), any_game
        loaded = {role: load_policy(Checkpoint(Path(folder)).role(role).policy) for role in set(agents.values())}
        super().__init__({agent: loaded[role] for agent, role in agents.items()})

    def check_game(self, game: Game) -> None:
        if not self.any_game:
            super().check_game(game)


def propose(policies: Sequence[Policy], requests: Sequence[Request], n: int, first: int = 0) -> list[list[Decision]]:
    """Sample n candidates for each request, numbered from `first`. Number 0 has its own seed, as in plain play."""
    numbers = range(first, first + n)
    tries = [replace(r, seed=derive(r.seed, "candidate", k) if k else r.seed) for r in requests for k in numbers]
    decisions = decide([policy for policy in policies for _ in range(n)], tries)
    return [decisions[start : start + n] for start in range(0, len(decisions), n)]


def usable(candidates: Sequence[Decision], view: View) -> list[Decision]:
    """The legal candidates. Without any, the least bad stands: an invalid reply, a full context, or last an outage."""
    answered = [x for x in candidates if x.error is None and x.truncated is None]
    legal = [replace(x, action=action) for x in answered if (action := view.accepted(x.action)) is not None]
    return legal or (answered or [x for x in candidates if x.error is None] or list(candidates))[:1]


def distinct(candidates: Iterable[Decision]) -> list[Decision]:
    """The first candidate with each action."""
    firsts: dict[Any, Decision] = {}
    for candidate in candidates:
        firsts.setdefault(str(candidate.action), candidate)
    return list(firsts.values())


def spent(calls: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The total usage of these decisions. A local model's columns have the tokens, and an API's their counts."""
    totals = dict[str, float](calls=0, input_tokens=0, output_tokens=0)
    for columns in calls:
        totals["calls"] += columns.get("calls", 1)
        totals["input_tokens"] += len(columns.get("prompt_tokens", ())) or columns.get("input_tokens") or 0
        totals["output_tokens"] += len(columns.get("tokens", ())) or columns.get("output_tokens") or 0
        totals |= {name: totals.get(name, 0) + columns[name] for name in _SUMMED if columns.get(name) is not None}
    return totals
