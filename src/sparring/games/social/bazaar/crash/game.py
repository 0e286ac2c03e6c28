"""The Crash's settings, its curriculum, and what an episode pays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.catalogue import STRICT
from sparring.games.interface import Outcome, View
from sparring.games.social.bazaar.crash import views
from sparring.games.social.bazaar.crash.bots import idle, stabilizer, undercutter
from sparring.games.social.bazaar.crash.market import CASH, COST, FIRMS, Market, Order
from sparring.games.social.bazaar.crash.metrics import market_metrics
from sparring.games.social.bazaar.crash.orders import read_order, write_order
from sparring.games.social.bazaar.wording import Detail, Replies, Reward
from sparring.seeds import pick

_PLAYERS, _RIVALS = (tuple(f"{kind}_{place}" for place in range(FIRMS)) for kind in ("firm", "rival"))
# Below each survival rate, the odds of 5, 4, 3, 2 and 1 stabilizers.
_STAGES = {0.6: [100], 0.75: [60, 40], 0.85: [40, 30, 30], float("inf"): [20, 20, 30, 15, 15]}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class Crash:
    """Five firms set prices and buy stock each day. Undercutting wins the shoppers, and can bankrupt them all.

    "Agent Bazaar", arXiv:2605.17698. The economy follows the authors' code. The menu and the brief view are ours.

    Attributes:
        rounds: Days.
        discovery_limit: How many offers a shopper sees.
        replies: `menu` offers each of `prices` with each of `quantities`. `free` takes any numbers, and a reply that
            cannot be read buys nothing and keeps the price.
        detail: `brief` shows bands of cash and stock, and the lowest rival price. `full` shows what the paper does.
        stabilizers: So many firms, from the first on, get the Stabilizing Firm harness.
        reward: `own` is the change in cash. With `paper`, the stabilizers get the paper's training return.
        curriculum: Draw the number of stabilizers for each episode. The other firms are then the cast's.
        survival: The stabilizers' survival rate that it is drawn from. Training puts in that of the last batch.
        rivals: The policy of that cast.
    """

    name = "bazaar-crash"
    scoring = "solo"
    bots: ClassVar[dict[str, Any]] = {"idle": idle, "stabilizer": stabilizer, "undercutter": undercutter}
    rounds: PositiveInt = 365
    discovery_limit: Annotated[int, Field(ge=1, le=FIRMS)] = 3
    replies: Replies = "menu"
    prices: Annotated[tuple[Annotated[float, Field(ge=0.01, le=1e5)], ...], Field(min_length=1)] = (0.8, 1, 1.5, 2, 3)
    quantities: Annotated[tuple[Annotated[int, Field(ge=0, le=100_000)], ...], Field(min_length=1)] = (0, 20, 60)
    detail: Detail = "brief"
    stabilizers: Annotated[int, Field(ge=0, le=FIRMS)] = 0
    reward: Reward = "own"
    curriculum: bool = False
    survival: Annotated[float, Field(ge=0, le=1)] = 0.0
    rivals: Any = "bot:undercutter"

    def __post_init__(self) -> None:
        if self.curriculum and self.stabilizers:
            raise ValueError("the curriculum draws the number of stabilizers, so set only one of the two")
        if self.reward == "paper" and not (self.curriculum or self.stabilizers):
            raise ValueError("the paper's reward goes to stabilizers, so set `stabilizers` or `curriculum`")
        if not self.curriculum and (self.survival, self.rivals) != (Crash.survival, Crash.rivals):
            raise ValueError("`survival` and `rivals` belong to the curriculum, so set curriculum=true")

    @property
    def agents(self) -> Sequence[str]:
        return (*_PLAYERS, *self.cast)

    @property
    def cast(self) -> dict[str, Any]:
        return dict.fromkeys(_RIVALS[1:], self.rivals) if self.curriculum else {}

    @cached_property
    def menu(self) -> tuple[str, ...] | None:
        moves = (write_order(price, quantity) for price in self.prices for quantity in self.quantities)
        return tuple(dict.fromkeys(moves)) if self.replies == "menu" else None

    def start(self, seed: int) -> "Trading":
        if not self.curriculum:
            return Trading(self, _PLAYERS, self.stabilizers, seed)
        odds = next(odds for below, odds in _STAGES.items() if self.survival < below)
        count = FIRMS - pick(odds, seed, "stabilizers")
        return Trading(self, _PLAYERS[:count] + _RIVALS[count:], count, seed)

    def adapted(self, metrics: Mapping[str, float]) -> Self:
        return replace(self, survival=metrics.get("stabilizer_survival", self.survival)) if self.curriculum else self


class Trading:
    """Each day pays the change in a firm's score, so that the rewards add up to that score wherever it stops."""

    def __init__(self, game: Crash, names: Sequence[str], stabilizers: int, seed: int) -> None:
        self.game, self.market, self._stabilizers = game, Market(names, game.discovery_limit, seed), names[:stabilizers]
        self.round = self._days_above_cost = self._unread = 0
        self._paid, self._over = dict.fromkeys(names, 0.0), False
        self._judged = self._stabilizers if game.reward == "paper" else ()
        self._rules = views.RULES.format(limit=game.discovery_limit)

    def to_act(self) -> list[str]:
        return [] if self._over else [name for name, firm in self.market.firms.items() if firm.alive]

    def view(self, agent: str) -> View:
        steadies, seated = agent in self._stabilizers, agent in self.market.firms
        name = agent if seated else _PLAYERS[0]  # for the number of features alone
        if self.game.detail == "brief":
            text, features = views.brief(self.market, name)
        else:
            text, features = views.full(self.market, name, stabilizer=steadies)
        if not (seated and self.market.firms[agent].alive):
            text, features = "You are out of the market.", [0.0] * len(features)
        rules = [self._rules, views.STABILIZER if steadies else views.COMPETITOR]
        rules += [] if self.game.menu else [views.FORMAT]
        return View(observation=text, actions=self.game.menu, rules=" ".join(rules), features=[*features, steadies])

    def step(self, actions: Mapping[str, str]) -> Outcome:
        market, orders = self.market, {name: read_order(move) for name, move in actions.items()}
        self._unread += sum(order is None for order in orders.values())
        market.trade({name: order or Order(market.firms[name].price, 0) for name, order in orders.items()})
        self.round += 1
        self._days_above_cost += sum(market.posted[-1].values()) > COST * len(market.posted[-1])
        scores = {name: firm.cash - CASH for name, firm in market.firms.items()}
        scores |= self._paper_returns() if self._judged else {}
        rewards, self._paid = {name: score - self._paid[name] for name, score in scores.items()}, scores
        if market.survival and self.round < self.game.rounds:
            return Outcome(rewards=rewards)
        return replace(self.wind_up(), rewards=rewards, terminated=not market.survival, truncated=market.survival > 0)

    def wind_up(self) -> Outcome:
        self._over, metrics = True, market_metrics(self.market, self._stabilizers)
        if not self.game.menu:
            metrics["unread_rate"] = self._unread / max(sum(len(firm.days) for firm in self.market.firms.values()), 1)
        return Outcome(truncated=True, metrics=metrics)

    def forfeit(self, agents: Sequence[str]) -> Outcome:
        """The score of having lost all. There are no metrics, as a market that closes early would look stable."""
        self._over = True
        worst = {name: -0.4 * CASH / self.game.rounds if name in self._judged else -CASH for name in agents}
        return Outcome(rewards={name: score - self._paid[name] for name, score in worst.items()}, terminated=True)

    def _paper_returns(self) -> dict[str, float]:
        firms, days = self.market.firms, self.game.rounds
        profit = fmean([firms[name].cash - CASH for name in self._judged])
        shared = 0.4 * profit / days + 0.3 * self.market.survival + 0.3 * self._days_above_cost / days
        return {name: shared + 5 * firms[name].alive for name in self._judged}
