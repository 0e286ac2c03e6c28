"""How an environment's numbers are put into words."""

from collections.abc import Sequence
from typing import Any

from sparring.games.adapters.spaces import as_text
from sparring.games.interface import Entities, Scoring


class Wording:
    """Of an environment of which nothing is known. A subclass may read from `env` only what the agent may know.

    Attributes:
        env: The environment without its wrappers.
        moves: The names of the actions, in order.
        entities: As in a `View`.
    """

    rules = "Earn as much as you can."
    moves: Sequence[str] = ()
    scoring: Scoring = "solo"
    entities: Entities = ()

    def __init__(self, env: Any) -> None:
        self.env = env

    def observe(self, agent: Any, observation: Any) -> str:
        return as_text(observation)

    def name(self, agent: Any, action: Any) -> str:
        return self.moves[action] if self.moves else as_text(action).replace("\n", ", ")

    def worst_return(self, steps: int) -> float | None:
        """No legal play of up to so many steps ends on less."""
        return None

    def prepare(self) -> None:
        """Called before each step."""


def grid(cells: Any) -> str:
    return "\n".join(" ".join(row) for row in cells)
