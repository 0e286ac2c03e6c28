"""The base of the repeated games of two agents. A round has a random draw, perhaps talk, and then both act at once.

A `player` is an agent's index.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from sparring.core.seeding import derive
from sparring.games.base import Outcome, View, check_actions

AGENTS = ("player_0", "player_1")


class Position(NamedTuple):
    """A moment within a round. `past` is what is shown of earlier rounds, and `said` are this round's messages."""

    draw: Any
    past: Any = ()
    opener: int = 0
    said: tuple[str, ...] = ()


class Settled(NamedTuple):
    """A round's end. An episode reports the mean of each of the `metrics` over its rounds."""

    rewards: tuple[float, float]
    past: Hashable
    metrics: Mapping[str, float]


class Floor(NamedTuple):
    """What a round pays when an agent forfeits it: the least that it can get, and what the other then gets."""

    own: float
    other: float


@dataclass(frozen=True)
class Rule:
    """A scripted player that always gives a view the same answer, so it can be judged exactly."""

    answer: Callable[[View], str]
    pure = True

    def __call__(self, view: View) -> str:
        return self.answer(view)


class RepeatedGame(ABC):
    """A repeated game of two agents. No view says how many rounds there are, or which one it is."""

    agents = AGENTS
    scoring = "solo"
    rounds: int
    messages = 0  # in a round; the agents take turns to open
    draws: Sequence[Any] = (None,)  # all equally likely

    @abstractmethod
    def describe(self, position: Position, player: int) -> View: ...

    @abstractmethod
    def settle(self, position: Position, actions: tuple[str, ...]) -> Settled: ...

    @abstractmethod
    def floor(self, player: int) -> Floor: ...

    def seen(self, draw: Any, player: int) -> Hashable:
        """The part of a draw that an agent knows."""
        return draw

    def start(self, seed: int) -> "RepeatedState":
        opener = derive(seed, "opener") % 2 if self.messages else 0
        return RepeatedState(self, Position(self.draw(seed, 0), opener=opener), seed)

    def starts(self) -> Iterator[tuple[float, "RepeatedState"]]:
        positions = [
            Position(draw, opener=opener) for draw in self.draws for opener in range(2 if self.messages else 1)
        ]
        return ((1 / len(positions), RepeatedState(self, position)) for position in positions)

    def draw(self, seed: int, number: int) -> Any:
        return self.draws[derive(seed, "deal", number) % len(self.draws) if len(self.draws) > 1 else 0]

    @cached_property
    def view(self) -> Callable[[Position, int], View]:
        return lru_cache(2**16)(self.describe)

    @cached_property
    def settled(self) -> Callable[[Position, tuple[str, ...]], Settled]:
        return lru_cache(2**16)(self.settle)


@dataclass
class RepeatedState:
    game: RepeatedGame = field(repr=False)
    position: Position
    seed: int = 0
    round: int = 0
    history: tuple[Settled, ...] = ()

    def to_act(self) -> Sequence[str]:
        if self.round == self.game.rounds:
            return ()
        said = len(self.position.said)
        return (AGENTS[(self.position.opener + said) % 2],) if said < self.game.messages else AGENTS

    def view(self, agent: str) -> View:
        return self.game.view(self.position, AGENTS.index(agent))

    def step(self, actions: Mapping[str, str]) -> Outcome:
        acting = self.to_act()
        check_actions(actions, {agent: self.view(agent).actions for agent in acting})
        position = self.position
        if len(acting) == 1:
            self.position = position._replace(said=(*position.said, actions[acting[0]]))
            return Outcome()
        settled = self.game.settled(position, (actions["player_0"], actions["player_1"]))
        self.round, self.history = self.round + 1, (*self.history, settled)
        opener = 1 - position.opener if self.game.messages else 0
        self.position = Position(self.game.draw(self.seed, self.round), settled.past, opener)
        over = self.round == self.game.rounds
        return Outcome(
            rewards=dict(zip(AGENTS, settled.rewards, strict=True)),
            terminated=over,
            metrics=self._metrics() if over else {},
        )

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """The rounds that are left are paid at once."""
        left, self.round = self.game.rounds - self.round, self.game.rounds
        rewards = {}
        for player, agent in enumerate(AGENTS):
            rewards[agent] = left * (
                self.game.floor(player).own if agent in agents else self.game.floor(1 - player).other
            )
        return Outcome(rewards=rewards, terminated=True)

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "RepeatedState", Outcome]]:
        after = replace(self, history=())
        outcome = after.step(actions)
        draws = self.game.draws if self.round < after.round < self.game.rounds else [after.position.draw]
        for draw in draws:
            yield (
                1 / len(draws),
                RepeatedState(self.game, after.position._replace(draw=draw), round=after.round),
                outcome,
            )

    def key(self) -> Hashable:
        return self.round, self.position

    def information_key(self, agent: str) -> Hashable:
        """Older rounds are left out: the other agent is not shown them, so they cannot help against it."""
        return self.round, self.position._replace(draw=self.game.seen(self.position.draw, AGENTS.index(agent)))

    def _metrics(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for rewards, _, metrics in self.history:
            totals.update({"reward_per_round": sum(rewards) / 2, **metrics})
        return {name: total / len(self.history) for name, total in totals.items()}
