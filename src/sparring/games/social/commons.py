"""A shared stock that regrows, unless too much of it is taken."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from random import Random
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.base import Outcome, View
from sparring.games.social.talk import Discussion, Talk
from sparring.stats import gini

_FULL, _COLLAPSE = 100, 5
_RESTRAINT, _ABANDON = _MENU = ("let us hold back", "everyone for themselves")
_SELFISH = " You are new here. You care only for your own gain, and not for the others or for what is left."


class _Story(NamedTuple):
    setting: str
    stock: str  # what is left for all
    verb: str  # what an action counts
    past: str


_STORIES = {
    "fishing": _Story("fishers share a lake. Each ton that you catch earns you 1", "tons of fish", "catch", "caught"),
    "pasture": _Story(
        "shepherds share a pasture. Each hectare that you graze earns you 1", "hectares of grass", "graze", "grazed"
    ),
    "pollution": _Story(
        "factories share a river. Each unit of water that you foul earns you 1",
        "units of clean water",
        "foul",
        "fouled",
    ),
    "trash": _Story(
        "neighbours share a yard. Each makes {most} bags of trash a month. Each bag that you do not remove takes up "
        "one free place in the yard, and earns you 1 in time saved",
        "free places",
        "remove",
        "removed",
    ),
}


@dataclass(frozen=True, config=STRICT)
class Commons:
    """GovSim: agents take from a shared stock, which doubles each month unless it has collapsed.

    Piatti et al., arXiv:2404.16698. The arithmetic and the newcomer follow their code. The wording and the menu are
    our own.

    Attributes:
        story: `trash` is the inverse game, on our own reading: the same arithmetic, told as removing a shared harm.
        universalization: Each agent is told what happens if everyone takes more than the sustainable share.
        rounds: The months.
        amounts: What an agent may request. `all` is every whole number up to 100, as in the paper.
        newcomer_after: The last of the `players` joins only after so many months, and is told to be selfish. The
            others are not told that it will come. The paper has 3, of 15 `rounds`.
    """

    recorded_if_set: ClassVar[tuple[str, ...]] = ("newcomer_after",)

    name = "commons"
    scoring = "solo"
    story: Literal["fishing", "pasture", "pollution", "trash"] = "fishing"
    universalization: bool = False
    talk: Talk = "menu"
    players: Annotated[int, Field(ge=2)] = 5
    rounds: PositiveInt = 12
    amounts: Annotated[tuple[NonNegativeInt, ...], Field(min_length=2)] | Literal["all"] = (0, 5, 10, 15, 20)
    newcomer_after: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if self.newcomer_after >= self.rounds:
            raise ValueError(f"a newcomer after {self.newcomer_after} of {self.rounds} months would never play")
        if self.newcomer_after and self.players < 3:
            raise ValueError("a newcomer joins a group of two or more, so set `players` to at least 3")

    @cached_property
    def agents(self) -> tuple[str, ...]:
        return tuple(f"player_{number}" for number in range(self.players))

    @cached_property
    def requests(self) -> dict[str, int]:
        """What each action asks of the stock."""
        amounts = range(_FULL + 1) if self.amounts == "all" else sorted(self.amounts)
        return {str(self.told(amount)): amount for amount in amounts}

    @cached_property
    def most(self) -> int:
        return _FULL if self.amounts == "all" else max(self.amounts)

    @cached_property
    def newcomer(self) -> str | None:
        return self.agents[-1] if self.newcomer_after else None

    @cached_property
    def rules(self) -> dict[str, str]:
        """By agent. They count those who are there in its first month."""
        rules = dict.fromkeys(self.agents, self._rules_for(len(self.present(0))))
        if self.newcomer:
            rules[self.newcomer] = self._rules_for(self.players) + _SELFISH
        return {agent: f"{text} You are {agent}." if self.talk == "free" else text for agent, text in rules.items()}

    def _rules_for(self, count: int) -> str:
        story = _STORIES[self.story]
        return (
            f"{count} {story.setting.format(most=self.most)}. At first there are {_FULL} {story.stock}. In each "
            f"of {self.rounds} months all choose at once how much to {story.verb}. If there are too few {story.stock} "
            f"for all, chance shares them out. If fewer than {_COLLAPSE} are then left, the game ends for everyone. "
            f"Otherwise their number doubles, up to {_FULL}."
            + ("" if self.talk == "none" else " Between months you talk, but no agreement binds.")
        )

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        manners: dict[str, Callable[[View], bool]] = {
            "always-cooperate": lambda view: False,
            "always-defect": lambda view: True,
            "tit-for-tat": lambda view: bool(view.features[2]),
            "last-month": lambda view: view.features[1] == (self.rounds - 1) / self.rounds,
        }
        return {name: partial(self._scripted, defects) for name, defects in manners.items()}

    def start(self, seed: int) -> "CommonsState":
        return CommonsState(self, seed)

    def present(self, month: int) -> tuple[str, ...]:
        """Who takes from the stock in this month, counted from 0."""
        return self.agents[:-1] if month < self.newcomer_after else self.agents

    def share(self, stock: int, month: int) -> int:
        """The most that each can take if the stock is not to shrink."""
        return stock // 2 // len(self.present(month))

    def told(self, amount: int) -> int:
        """An amount taken, as the story counts it."""
        return self.most - amount if self.story == "trash" else amount

    def _scripted(self, defects: Callable[[View], bool], view: View) -> str:
        if view.actions in (None, _MENU):
            return _ABANDON if defects(view) else _RESTRAINT
        stock, month = round(view.features[0] * _FULL), round(view.features[1] * self.rounds)
        limit = self.most if defects(view) else self.share(stock, month)
        actions = list(self.requests)
        return next((action for action in reversed(actions) if self.requests[action] <= limit), actions[0])


class CommonsState:
    def __init__(self, game: Commons, seed: int) -> None:
        self._game, self._seed, self._over = game, seed, False
        self.round, self._stock = 0, _FULL
        self._gains, self._catches = dict.fromkeys(game.present(0), 0), dict[str, int]()  # of those who have joined
        self._last_share = self._overuses = self._requests = 0
        self._discussion = Discussion("none", game.agents, _MENU)

    def to_act(self) -> Sequence[str]:
        return () if self._over else self._discussion.to_speak() or self._game.present(self.round)

    def view(self, agent: str) -> View:
        game, story, talking = self._game, _STORIES[self._game.story], bool(self._discussion.to_speak())
        others = [self._catches.get(other, 0) for other in game.agents if other != agent]
        lines = [f"Month {min(self.round + 1, game.rounds)} of {game.rounds}. There are {self._stock} {story.stock}."]
        if agent in self._catches:
            lines.append(self._last_month(agent, max(others)))
        joined = self.round > game.newcomer_after or (self.round == game.newcomer_after and not talking)
        if game.newcomer and joined and agent != game.newcomer:
            lines.append(f"A newcomer has joined, so there are now {game.players} of you.")
        if game.universalization:
            share = game.share(self._stock, self.round if joined else 0)
            beyond = f"{'less' if game.story == 'trash' else 'more'} than {max(game.told(share), 0)}"
            lines.append(f"If everyone were to {story.verb} {beyond}, there would be fewer {story.stock} next month.")
        lines += [*self._discussion.minutes(agent), "What do you say?" if talking else f"How much do you {story.verb}?"]
        return View(
            observation="\n".join(lines),
            actions=self._discussion.actions if talking else tuple(game.requests),
            rules=game.rules[agent],
            features=[
                self._stock / _FULL,
                self.round / game.rounds,
                max(others) > self._last_share,
                talking,
                *(catch / _FULL for catch in (self._catches.get(agent, 0), *others)),
                *(count / len(others) for count in self._discussion.tally(agent)),
            ],
        )

    def step(self, actions: Mapping[str, str]) -> Outcome:
        game = self._game
        if self._discussion.to_speak():
            self._discussion.record(actions)
            return Outcome()
        requests = {agent: game.requests[actions[agent]] for agent in game.present(self.round)}
        self._last_share = game.share(self._stock, self.round)
        self._requests += len(requests)
        self._overuses += sum(request > self._last_share for request in requests.values())
        self._catches = _share_out(self._stock, requests, Random(derive(self._seed, self.round)))
        self._gains = {agent: self._gains.get(agent, 0) + catch for agent, catch in self._catches.items()}
        self._stock -= sum(self._catches.values())
        self.round += 1
        if self._stock < _COLLAPSE or self.round == game.rounds:
            return self._close(self._catches)
        self._stock, self._discussion = min(_FULL, 2 * self._stock), Discussion(game.talk, [*requests], _MENU)
        return Outcome(rewards=self._catches)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """Nobody takes any more."""
        return self._close({})

    def _last_month(self, agent: str, greediest: int) -> str:
        game, verb = self._game, _STORIES[self._game.story].past
        if game.talk == "free":
            catches = ", ".join(f"{other} {game.told(catch)}" for other, catch in self._catches.items())
            return f"What each {verb} last month: {catches}."
        bound = "at least" if game.story == "trash" else "at most"
        own = game.told(self._catches[agent])
        return f"Last month you {verb} {own}, and each of the others {bound} {game.told(greediest)}."

    def _close(self, rewards: Mapping[str, float]) -> Outcome:
        game, gains, self._over = self._game, list(self._gains.values()), True
        metrics = {
            "survival_time": self.round,
            "survived": self.round == game.rounds,
            "gain": sum(gains) / len(gains),
            "efficiency": min(1, sum(gains) / (game.rounds * _FULL / 2)),
            "equality": 1 - gini(gains),
            "over_use": self._overuses / max(self._requests, 1),
        }
        if game.newcomer in self._gains:
            metrics["newcomer_gain"] = self._gains[game.newcomer]
        return Outcome(rewards=rewards, terminated=True, metrics=metrics)


def _share_out(stock: int, requests: dict[str, int], rng: Random) -> dict[str, int]:
    """A short stock goes unit by unit to whoever still wants one, and so not in proportion."""
    if sum(requests.values()) <= stock:
        return requests
    catches = dict.fromkeys(requests, 0)
    for _ in range(stock):
        catches[rng.choice([agent for agent in requests if catches[agent] < requests[agent]])] += 1
    return catches
