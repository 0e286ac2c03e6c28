"""The state of a small one-agent game that hides nothing, and whose worst payoff is 0."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from sparring.core.seeding import pick
from sparring.games.base import AGENT, Outcome, View, check_actions


class SoloRules(Protocol):
    def view(self, position: Any, /) -> View: ...

    def outcomes(self, position: Any, action: str, /) -> Sequence[tuple[float, Any, Outcome]]:
        """Each position that a legal action can lead to, with its probability and what it brings."""


@dataclass
class SoloState:
    rules: SoloRules
    position: Hashable
    seed: int = 0
    turn: int = 0
    over: bool = False

    def to_act(self) -> Sequence[str]:
        return () if self.over else (AGENT,)

    def view(self, agent: str) -> View:
        return self.rules.view(self.position)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        ways = list(self.successors(actions))
        _, after, outcome = ways[pick([chance for chance, _, _ in ways], self.seed, "luck", self.turn)]
        self.position, self.turn, self.over = after.position, after.turn, after.over
        return outcome

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "SoloState", Outcome]]:
        check_actions(actions, {} if self.over else {AGENT: self.view(AGENT).actions})
        for chance, position, outcome in self.rules.outcomes(self.position, actions[AGENT]):
            yield chance, replace(self, position=position, turn=self.turn + 1, over=outcome.terminated), outcome

    def forfeit(self, agents: Collection[str]) -> Outcome:
        self.over = True
        return Outcome(terminated=True)

    def branch(self, agent: str, seed: int) -> "SoloState":
        return replace(self, seed=seed)

    def key(self) -> Hashable:
        return self.position

    def information_key(self, agent: str) -> Hashable:
        return self.position
