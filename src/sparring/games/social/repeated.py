"""The base of the repeated games of two agents. A round has a random deal, perhaps talk, and then both act at once."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from sparring.core.seeding import derive
from sparring.games.base import Outcome, View, check_actions

AGENTS = ("player_0", "player_1")


class Place(NamedTuple):
    """A moment within a round. `past` is what is shown of earlier rounds, and `said` are this round's messages."""

    deal: Any
    past: Any = ()
    opener: int = 0
    said: tuple[str, ...] = ()


class Settled(NamedTuple):
    """A round's end. The mean of each of its `figures` over the rounds is a metric."""

    rewards: tuple[float, float]
    past: Hashable
    figures: Mapping[str, float]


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
    deals: Sequence[Any] = (None,)  # all equally likely

    @abstractmethod
    def describe(self, place: Place, seat: int) -> View: ...

    @abstractmethod
    def settle(self, place: Place, actions: tuple[str, ...]) -> Settled: ...

    @abstractmethod
    def floor(self, seat: int) -> Floor: ...

    def seen(self, deal: Any, seat: int) -> Hashable:
        """The part of a deal that an agent knows."""
        return deal

    def start(self, seed: int) -> "RepeatedState":
        opener = derive(seed, "opener") % 2 if self.messages else 0
        return RepeatedState(self, Place(self.deal(seed, 0), opener=opener), seed)

    def starts(self) -> Iterator[tuple[float, "RepeatedState"]]:
        places = [Place(deal, opener=opener) for deal in self.deals for opener in range(2 if self.messages else 1)]
        return ((1 / len(places), RepeatedState(self, place)) for place in places)

    def deal(self, seed: int, number: int) -> Any:
        return self.deals[derive(seed, "deal", number) % len(self.deals) if len(self.deals) > 1 else 0]

    @cached_property
    def view(self) -> Callable[[Place, int], View]:
        return lru_cache(2**16)(self.describe)

    @cached_property
    def settled(self) -> Callable[[Place, tuple[str, ...]], Settled]:
        return lru_cache(2**16)(self.settle)


@dataclass
class RepeatedState:
    game: RepeatedGame = field(repr=False)
    place: Place
    seed: int = 0
    round: int = 0
    history: tuple[Settled, ...] = ()

    def to_act(self) -> Sequence[str]:
        if self.round == self.game.rounds:
            return ()
        said = len(self.place.said)
        return (AGENTS[(self.place.opener + said) % 2],) if said < self.game.messages else AGENTS

    def view(self, agent: str) -> View:
        return self.game.view(self.place, AGENTS.index(agent))

    def step(self, actions: Mapping[str, str]) -> Outcome:
        movers = self.to_act()
        check_actions(actions, {agent: self.view(agent).actions for agent in movers})
        place = self.place
        if len(movers) == 1:
            self.place = place._replace(said=(*place.said, actions[movers[0]]))
            return Outcome()
        settled = self.game.settled(place, (actions["player_0"], actions["player_1"]))
        self.round, self.history = self.round + 1, (*self.history, settled)
        self.place = Place(self.game.deal(self.seed, self.round), settled.past, place.opener ^ bool(self.game.messages))
        over = self.round == self.game.rounds
        return Outcome(
            rewards=dict(zip(AGENTS, settled.rewards, strict=True)),
            terminated=over,
            metrics=self._metrics() if over else {},
        )

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """The rounds that are left are paid at once."""
        left, self.round = self.game.rounds - self.round, self.game.rounds
        floors = [self.game.floor(seat) for seat in range(2)]
        each = [floors[seat].own if agent in agents else floors[1 - seat].other for seat, agent in enumerate(AGENTS)]
        return Outcome(rewards={agent: left * x for agent, x in zip(AGENTS, each, strict=True)}, terminated=True)

    def successors(self, actions: Mapping[str, str]) -> Iterator[tuple[float, "RepeatedState", Outcome]]:
        after = replace(self, history=())
        outcome = after.step(actions)
        deals = self.game.deals if self.round < after.round < self.game.rounds else [after.place.deal]
        for deal in deals:
            yield 1 / len(deals), RepeatedState(self.game, after.place._replace(deal=deal), round=after.round), outcome

    def key(self) -> Hashable:
        return self.round, self.place

    def information_key(self, agent: str) -> Hashable:
        """Older rounds are left out: the other agent is not shown them, so they cannot help against it."""
        return self.round, self.place._replace(deal=self.game.seen(self.place.deal, AGENTS.index(agent)))

    def _metrics(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for rewards, _, figures in self.history:
            totals.update({"reward_per_round": sum(rewards) / 2, **figures})
        return {name: total / len(self.history) for name, total in totals.items()}
