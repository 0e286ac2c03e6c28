"""Repeated rock-paper-scissors, the benchmark of Lanctot et al. 2023 (arXiv:2303.03196)."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games.base import Outcome, View, check_actions

ACTIONS = ("rock", "paper", "scissors")  # each beats the one before it
Throw = tuple[int, int]  # an agent's own action and the other's, as indices into ACTIONS

_AGENTS = ("player_0", "player_1")
_LEGAL = dict.fromkeys(_AGENTS, ACTIONS)
_HELD_OUT = "driftbot foxtrotbot halbot iocainebot marble markovbails mod1bot peterbot shofar zq_move"
_OPENING = "No throw has been played yet."
_LATEST = re.compile(r"You played (?:.*, then )?(rock|paper|scissors) against (rock|paper|scissors)\.")


@dataclass(frozen=True, config=STRICT)
class RRPS:
    """Repeated rock-paper-scissors, with 43 tournament bots to play against.

    Attributes:
        rounds: How many throws an episode has.
        recall: How many of the latest an observation shows.
    """

    name = "rrps"
    agents = _AGENTS
    scoring = "margin"
    rounds: PositiveInt = 1000
    recall: PositiveInt = 1

    @cached_property
    def rules(self) -> str:
        return (
            f"You are playing {self.rounds} throws of rock-paper-scissors against one opponent. In each throw you both "
            "choose at the same time. Paper beats rock, scissors beat paper, and rock beats scissors. A win earns 1 "
            "point, a loss costs 1, and a tie gives 0. Earn as many points as you can."
        )

    @cached_property
    def bots(self) -> dict[str, Any]:
        import pyspiel

        names: list[str] = getattr(pyspiel, "roshambo_bot_names", list)()  # OpenSpiel can be built without them
        return {name: {"kind": "sparring.policies.rrps.roshambo:Roshambo", "bot": name} for name in sorted(names)}

    @property
    def bot_splits(self) -> dict[str, list[str]]:
        test = _HELD_OUT.split()
        return {"train": [name for name in self.bots if name not in test], "test": test}

    @property
    def return_bounds(self) -> tuple[int, int]:
        return -self.rounds, self.rounds

    @property
    def decisions(self) -> int:
        return 2 * self.rounds

    def start(self, seed: int) -> "RRPSState":
        return RRPSState(self)


class RRPSState:
    def __init__(self, game: RRPS) -> None:
        self._game, self._left = game, game.rounds
        self._recent: tuple[Throw, ...] = ()  # as the first agent saw them

    def to_act(self) -> Sequence[str]:
        return _AGENTS if self._left else ()

    def view(self, agent: str) -> View:
        return _view(self._game.rules, self._recent, _AGENTS.index(agent))

    def step(self, actions: Mapping[str, str]) -> Outcome:
        check_actions(actions, _LEGAL if self._left else {})
        first, second = ACTIONS.index(actions["player_0"]), ACTIONS.index(actions["player_1"])
        self._recent, self._left = (*self._recent, (first, second))[-self._game.recall :], self._left - 1
        won = payoff(first, second)
        return Outcome(rewards={"player_0": won, "player_1": -won}, terminated=not self._left)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """The offenders lose every throw that is left."""
        left, self._left = self._left, 0
        return Outcome(rewards={agent: -left if agent in agents else left for agent in _AGENTS}, terminated=True)


def payoff(own: Any, other: Any) -> Any:
    """1, 0 or -1, for two actions or two arrays of them."""
    return (own - other + 1) % 3 - 1


@lru_cache(1024)
def latest_throw(observation: str) -> Throw | None:
    """What an observation shows last, or None at the start."""
    if found := _LATEST.fullmatch(observation):
        return ACTIONS.index(found[1]), ACTIONS.index(found[2])
    if observation != _OPENING:
        raise SparringError(f"This policy plays only rrps, and cannot read the observation {observation!r:.60}.")
    return None


@lru_cache(1024)
def _view(rules: str, recent: tuple[Throw, ...], player: int) -> View:
    told = ", then ".join(f"{ACTIONS[throw[player]]} against {ACTIONS[throw[1 - player]]}" for throw in recent)
    return View(observation=f"You played {told}." if recent else _OPENING, actions=ACTIONS, rules=rules)
