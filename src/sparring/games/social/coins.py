"""The Coin Game: a social dilemma on a grid, in which cooperating and defecting each take several moves.

The grid wraps round, so only offsets matter. An offset is (rows down, columns right), by the shorter way.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.games.base import Outcome, View, check_actions
from sparring.games.social.repeated import Rule

Cell = tuple[int, int]
AGENTS = ("red", "blue")
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_GAIN, _LOSS = 1.0, -2.0
# Whether a bot goes for the other's coin: after it has not been robbed, and after it has.
_STEALS = {"always-cooperate": (False, False), "always-defect": (True, True), "tit-for-tat": (False, True)}


class _Sight(NamedTuple):
    """What an agent sees. `robbed`: the other took its last coin. `stole`: it took the other's last."""

    other: Cell
    coin: Cell
    mine: bool
    robbed: bool
    stole: bool


@dataclass(config=STRICT, eq=False, kw_only=True)
class CoinGame:
    """The Coin Game: two agents collect coins on a grid, and taking the other's coin costs it twice what it pays.

    The rules follow the code of arXiv:2405.01035: one coin at a time, whose owner alternates. There a recurrent network
    reads the whole board. Here an agent sees offsets from its own cell, and who took the last coin of each, so that a
    table can answer in kind. The metrics are `reward_per_round`, and `own_coins`, the share of pickups by the owner.

    `bot:always-cooperate` takes only its own coins, `bot:always-defect` all, and `bot:tit-for-tat` the other's only if
    the other took its last.

    Attributes:
        size: The side of the grid.
    """

    name = "coin-game"
    agents = AGENTS
    moves = tuple(_MOVES)
    scoring = "solo"
    size: int = Field(3, ge=2, le=15)
    rounds: PositiveInt = 50

    def __post_init__(self) -> None:
        self.cells = list(product(range(self.size), range(self.size)))
        self.rules = (
            f"You and another player move at once on a {self.size}x{self.size} grid that wraps round at its edges. "
            f"Whoever moves onto the coin gets {_GAIN:g}. If it is the other's coin, the other loses {-_LOSS:g}. A new "
            "coin then appears, and the coins are yours and the other's in turn. Get as many points as you can."
        )
        self.bots = {name: Rule(partial(_walk, self.size, steals)) for name, steals in _STEALS.items()}

    @property
    def return_bounds(self) -> tuple[float, float]:
        return _LOSS * self.rounds, _GAIN * self.rounds

    def start(self, seed: int) -> "CoinState":
        return CoinState(self, seed)


class CoinState:
    """One episode. An agent is its index: `cells` has each one's, and `lost` whether the other took its last coin."""

    def __init__(self, game: CoinGame, seed: int) -> None:
        self._game, self._seed, self.round = game, seed, 0
        self.cells = [game.cells[derive(seed, agent) % len(game.cells)] for agent in AGENTS]
        self.owner, self.lost = derive(seed, "owner") % 2, [False, False]
        self._pickups = self._by_owner = 0
        self._paid = 0.0
        self._place_coin()

    def to_act(self) -> Sequence[str]:
        return AGENTS if self.round < self._game.rounds else ()

    def view(self, agent: str) -> View:
        me, size = AGENTS.index(agent), self._game.size
        other, coin = (_offset(self.cells[me], cell, size) for cell in (self.cells[1 - me], self.coin))
        return _view(_Sight(other, coin, self.owner == me, self.lost[me], self.lost[1 - me]), size, self._game.rules)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        check_actions(actions, dict.fromkeys(self.to_act(), self._game.moves))
        size, moves = self._game.size, [_MOVES[actions[agent]] for agent in AGENTS]
        self.cells = [((y + dy) % size, (x + dx) % size) for (y, x), (dy, dx) in zip(self.cells, moves, strict=True)]
        self.round += 1
        takes = [cell == self.coin for cell in self.cells]
        rewards = [_GAIN * took for took in takes]
        if any(takes):
            owner = self.owner
            self.lost[owner] = takes[1 - owner]
            rewards[owner] += _LOSS * takes[1 - owner]
            self._pickups, self._by_owner = self._pickups + sum(takes), self._by_owner + takes[owner]
            self.owner = 1 - owner
            self._place_coin()
        self._paid += sum(rewards)
        over = not self.to_act()
        paid = dict(zip(AGENTS, rewards, strict=True))
        return Outcome(rewards=paid, terminated=over, metrics=self._metrics() if over else {})

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """An offender gets the worst payoff for each round that is left."""
        left, self.round = self._game.rounds - self.round, self._game.rounds
        return Outcome(rewards=dict.fromkeys(agents, _LOSS * left), terminated=True)

    def _place_coin(self) -> None:
        free = [cell for cell in self._game.cells if cell not in self.cells]
        self.coin = free[derive(self._seed, "coin", self.round) % len(free)]

    def _metrics(self) -> dict[str, float]:
        own = {"own_coins": self._by_owner / self._pickups} if self._pickups else {}
        return {"reward_per_round": self._paid / len(AGENTS) / self.round, **own}


def _offset(start: Cell, end: Cell, size: int) -> Cell:
    half = size // 2
    return (end[0] - start[0] + half) % size - half, (end[1] - start[1] + half) % size - half


@lru_cache(2**16)
def _view(sight: _Sight, size: int, rules: str) -> View:
    lines = [
        f"The other is {_in_words(sight.other)}.",
        f"The coin is {'yours' if sight.mine else 'theirs'}, and is {_in_words(sight.coin)}.",
        *["The other took your last coin."] * sight.robbed,
        *["You took the other's last coin."] * sight.stole,
    ]
    features = [0.0] * (2 * size**2)
    for plane, (down, right) in enumerate((sight.other, sight.coin)):
        features[(plane * size + down % size) * size + right % size] = 1
    flags = (sight.mine, sight.robbed, sight.stole)
    return View(rules=rules, observation=" ".join(lines), actions=tuple(_MOVES), features=[*features, *flags])


def _in_words(offset: Cell) -> str:
    axes = zip(offset, (("up", "down"), ("left", "right")), strict=True)
    return " and ".join(f"{abs(steps)} {names[steps > 0]}" for steps, names in axes if steps) or "on your cell"


def _walk(size: int, steals: tuple[bool, bool], view: View) -> str:
    """The move that ends nearest to the coin if the bot wants it, and else furthest from it."""
    coin, (mine, robbed, _) = divmod(view.features[size**2 :].index(1), size), view.features[-3:]
    choose = min if mine or steals[bool(robbed)] else max
    return choose(_MOVES, key=lambda move: sum(map(abs, _offset(_MOVES[move], coin, size))))
