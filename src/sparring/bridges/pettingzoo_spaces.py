"""PettingZoo needs a fixed space of actions, while a game of ours lists its moves only turn by turn."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sparring.errors import SparringError
from sparring.games import Game, View
from sparring.games.openspiel import OpenSpielGame
from sparring.play.plans import Referee, plan
from sparring.play.runner import play_out
from sparring.policies import Decision, Request
from sparring.policies.uniform import Uniform

_SURVEY = 32  # episodes in each of two rounds
_SURVEY_TURNS = 200


class AnyText(spaces.Text):
    """Gymnasium's own `Text` holds only the characters that it lists. Here they serve only to draw samples."""

    def __init__(self) -> None:
        super().__init__(2**31 - 1, min_length=0)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return super().sample(mask or (None if probability else (8, None)), probability)

    def __repr__(self) -> str:
        return "AnyText()"


@dataclass
class Numbering:
    """A known move always has the same number. The numbers above theirs are lent to other moves for one turn."""

    known: dict[str, int]
    size: int

    def legal(self, state: Any, agent: str, view: View) -> dict[int, str]:
        spare, moves = iter(range(len(self.known), self.size)), {}
        for move in view.actions or ():
            if (number := self.known[move] if move in self.known else next(spare, None)) is None:
                raise SparringError(f"The move {move!r} has no number. Give to_pettingzoo every move, as moves=[...].")
            moves[number] = move
        return moves

    def mask(self, legal: Iterable[int]) -> Any:
        mask = np.zeros(self.size, np.int8)
        mask[list(legal)] = 1
        return mask


class _OpenSpielNumbering(Numbering):
    def legal(self, state: Any, agent: str, view: View) -> dict[int, str]:
        return {number: move for move, number in state.moves(state.game.agents.index(agent)).items()}


class _Surveyor(Uniform):
    """Plays at random, and notes what it is offered."""

    def __init__(self) -> None:
        self.offers: dict[str, list[Sequence[str] | None]] = {}

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        for request in requests:
            self.offers.setdefault(request.agent, []).append(request.view.actions)
        return super().act(requests)

    def play(self, game: Game, episodes: int, seed: int) -> dict[str, dict[str, None]]:
        """The moves so far of each agent that was never asked for free text."""
        seats = dict.fromkeys(game.agents, ("random", self))
        play_out(plan([(game, seats)], episodes, 1, seed), Referee(max_turns=_SURVEY_TURNS))
        return {
            agent: dict.fromkeys(move for offer in offers for move in offer or ())
            for agent, offers in self.offers.items()
            if None not in offers
        }


def number_moves(game: Game, moves: Sequence[str] | None) -> dict[str, Numbering | None]:
    """None stands for an agent whose actions are texts, which can express any move."""
    if moves is not None:
        if isinstance(moves, str) or not 0 < len(moves) == len({move for move in moves if isinstance(move, str)}):
            raise SparringError("`moves` must be a list of the names of the moves, with none twice.")
        return dict.fromkeys(game.agents, _numbered(moves, spare=0))
    if isinstance(game, OpenSpielGame):
        return dict.fromkeys(game.agents, _OpenSpielNumbering({}, game.spiel.num_distinct_actions()))
    surveyor = _Surveyor()
    if not surveyor.play(game, 1, 0) and surveyor.offers:  # a task's tools and rewards may be costly
        return dict.fromkeys(game.agents)
    early, found = surveyor.play(game, _SURVEY, 1), surveyor.play(game, _SURVEY, 2)
    numberings: dict[str, Numbering | None] = dict.fromkeys(game.agents)
    for agent, names in found.items():
        widest = max(len(offer or ()) for offer in surveyor.offers[agent])
        numberings[agent] = _numbered(names, spare=0 if names == early.get(agent) else 2 * widest)
    return numberings


def _numbered(moves: Iterable[str], spare: int) -> Numbering:
    known = {move: number for number, move in enumerate(moves)}
    return Numbering(known, len(known) + spare)
