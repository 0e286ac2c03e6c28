"""The bots of the RoShamBo competitions, which OpenSpiel ships as compiled code."""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyspiel

from sparring.core.errors import SparringError
from sparring.games.matrix.rrps import RRPS
from sparring.policies.rrps.player import Cue, Mind, Player

_SHORTEST = 1000  # built for fewer throws, greenberg writes past its arrays
_LONGEST = 10_000
_GENERATOR = threading.Lock()  # all bots draw from the C library's one `random()`
# OpenSpiel never calls `srandom` and takes no seed for these bots, and Python has no other way to that generator.
_reseed = ctypes.PyDLL(None).srandom


class Roshambo(Player):
    """One of the game's bots. The C generator is seeded before each of its actions, so nothing else can change one."""

    def __init__(self, bot: str, game: RRPS) -> None:
        if game.rounds > _LONGEST:
            raise SparringError(f"The bots play at most {_LONGEST:,} throws, not {game.rounds:,}. Lower `rounds`.")
        self._bot, self._throws = bot, max(game.rounds, _SHORTEST)
        self._rules = pyspiel.load_game(f"repeated_game(stage_game=matrix_rps(),num_repetitions={self._throws})")

    def mind(self, episodes: int) -> Mind:
        bots = [pyspiel.make_roshambo_bot(0, self._bot, self._throws) for _ in range(episodes)]
        return _Bots(bots, [self._rules.new_initial_state() for _ in bots], self._throws)


@dataclass
class _Bots:
    """Each bot has a state of its own, in which it is the first player."""

    bots: list[Any]
    states: list[Any]
    left: int

    def __call__(self, cues: Sequence[Cue]) -> list[int]:
        if not self.left:  # one more would write past its arrays
            raise SparringError("This bot was loaded for a shorter game. Load it again for this one.")
        self.left -= 1
        actions = []
        with _GENERATOR:
            for bot, state, (throw, seed) in zip(self.bots, self.states, cues, strict=True):
                if throw:
                    state.apply_actions(throw)
                _reseed(seed % 2**31)
                actions.append(bot.step(state))
        return actions
