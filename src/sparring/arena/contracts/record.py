"""What an episode showed, and how two showings differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sparring.arena.contracts.findings import Moves
from sparring.games import View
from sparring.games.descriptions import brief, contrast
from sparring.seeds import derive


@dataclass(frozen=True)
class Moment:
    """What the start or a step brought. `views` are those of the movers, or at the end those of all agents."""

    rewards: dict[str, float]
    movers: tuple[str, ...]
    views: dict[str, View]

    def contrast(self, other: "Moment") -> str:
        """The first way in which the other differs, or "" if none does. Metrics may hold timings, and are not kept."""
        if self.movers != other.movers:
            return f"to_act() gave {list(self.movers)}, and then {list(other.movers)}"
        if self.rewards != other.rewards:
            return f"the rewards were {brief(self.rewards)}, and then {brief(other.rewards)}"
        return next(filter(None, (contrast(agent, self.views[agent], other.views[agent]) for agent in self.views)), "")


@dataclass
class Record:
    """`moves[i]` leads from `moments[i]` to `moments[i + 1]`. Only the moves of a crash lead nowhere."""

    seed: int
    moments: list[Moment] = field(default_factory=list)
    moves: list[Moves] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.moments) and not self.moments[-1].movers

    @property
    def steps(self) -> int:
        """How many went well."""
        return len(self.moments) - 1

    def total(self, agent: str) -> float:
        return sum(moment.rewards.get(agent, 0.0) for moment in self.moments)

    def some_steps(self) -> Iterator[int]:
        """The first, the last and one more: each costs a replay."""
        yield from sorted({0, derive(self.seed) % self.steps, self.steps - 1} if self.steps > 0 else ())
