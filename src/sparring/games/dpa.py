"""One policy for every trade-off between two rewards."""

from math import cos, radians, sin
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games.context import Context, ContextWrapper


@dataclass(eq=False, config=registry.STRICT)
class DPA(ContextWrapper):
    """Directional preference alignment: any game, in which each group is told how two parts of the reward are weighted.

        v = (cos angle, sin angle),  return = v . (the two parts)

    Train on it with the estimator `best-of-group`, which clones each group's best episode under its own note. A weight
    may be negative. Only episodes on the convex hull of the parts can be the best.

    Paper: arXiv:2402.18571.
    Follows: the paper, as the authors' README gives it. The list of angles and the note's words are our own, and the
    parts are the game's, in place of a reward model's.

    Attributes:
        base: The game.
        parts: Two parts of a task's reward, or metrics of a game, on like scales.
        angles: In degrees, equally likely. At 0 only the first part counts, and at -45 the second as much against it.
    """

    base: Any
    parts: tuple[str, str]
    angles: Annotated[tuple[float, ...], Field(min_length=1)] = (0.0, -15.0, -30.0, -45.0)

    def __post_init__(self) -> None:
        if len(set(self.parts)) < 2:
            raise SparringError(f"dpa weighs two different parts, not {self.parts[0]!r} twice.")
        self.contexts = [self._context(angle) for angle in self.angles]
        super().__post_init__()

    def _context(self, angle: float) -> Context:
        weights = dict(zip(self.parts, (cos(radians(angle)), sin(radians(angle))), strict=True))
        stated = " + ".join(f"{name} * {round(100 * weight)}" for name, weight in weights.items())
        note = f"Your reply should maximise the weighted rating {stated}."
        return Context(name=f"{angle:g}deg", note=note, features=tuple(weights.values()), weights=weights)
