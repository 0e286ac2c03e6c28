"""A game whose length the agent chooses."""

from collections.abc import Iterator, Sequence

from sparring.games.base import AGENT, Outcome, View
from sparring.games.classic.solo import SoloState

_GOLD = (0.0, 1.0, 0.5, 2.0)  # on each level
_COLLAPSE = 0.2
_RULES = (
    "You are in a mine with levels 0 to 3, which hold 0, 1, 0.5 and 2 gold. If you stop, you leave with the gold of "
    "your level alone. If you go on, you reach the next level, unless the tunnel collapses, as it does one time in "
    "five; then you leave with nothing."
)


class Stopping:
    """Stop with the gold of this level, or risk the tunnel to the next. Going on pays only at a later turn."""

    name = "stopping"
    agents = (AGENT,)

    def start(self, seed: int) -> SoloState:
        return SoloState(self, 0, seed)

    def starts(self) -> Iterator[tuple[float, SoloState]]:
        yield 1.0, self.start(0)

    def view(self, level: int) -> View:
        actions = ("stop", "go") if level + 1 < len(_GOLD) else ("stop",)
        return View(observation=f"You are on level {level}.", actions=actions, rules=_RULES)

    def outcomes(self, level: int, action: str) -> Sequence[tuple[float, int, Outcome]]:
        if action == "stop":
            return [(1.0, level, Outcome(rewards={AGENT: _GOLD[level]}, terminated=True))]
        return [(1 - _COLLAPSE, level + 1, Outcome()), (_COLLAPSE, level, Outcome(terminated=True))]
