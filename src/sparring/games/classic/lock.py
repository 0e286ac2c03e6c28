"""A combination lock: a reward that random play almost never finds."""

from collections.abc import Callable, Iterator, Sequence

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.registry import STRICT
from sparring.games.base import AGENT, Outcome, View
from sparring.games.classic.solo import SoloState


@dataclass(frozen=True, config=STRICT)
class Lock:
    """Turn each dial of a lock left or right. A wrong turn ends the episode, and only the open lock pays.

    The combination is the same in every episode: the Thue-Morse sequence, which has no period to exploit.

    Attributes:
        length: The number of dials. Uniform play wins with probability 2^-length.
    """

    name = "lock"
    agents = (AGENT,)
    moves = ("left", "right")
    length: PositiveInt = 6

    @property
    def bots(self) -> dict[str, Callable[[View], str]]:
        combination = {self.view(dial).observation: self._opens(dial) for dial in range(self.length)}
        return {"solver": lambda view: combination[view.observation]}

    def start(self, seed: int) -> SoloState:
        return SoloState(self, 0, seed)

    def starts(self) -> Iterator[tuple[float, SoloState]]:
        yield 1.0, self.start(0)

    def view(self, dial: int) -> View:
        rules = (
            f"You are opening a lock with {self.length} dials, one after another. Each must be turned left or right. "
            "A wrong turn jams the lock. You win if you open it."
        )
        features = [float(other == dial) for other in range(self.length)]
        return View(observation=f"You are at dial {dial + 1}.", actions=self.moves, rules=rules, features=features)

    def outcomes(self, dial: int, action: str) -> Sequence[tuple[float, int, Outcome]]:
        right = action == self._opens(dial)
        if right and dial + 1 < self.length:
            return [(1.0, dial + 1, Outcome())]
        return [(1.0, dial, Outcome(rewards={AGENT: float(right)}, terminated=True))]

    def _opens(self, dial: int) -> str:
        return self.moves[dial.bit_count() % 2]
