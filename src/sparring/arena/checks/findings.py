"""What a check finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Moves = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """One broken contract.

    Attributes:
        kind: A fixed name for the contract, such as `seed` or `reward`.
        seed, moves: `start(seed)`, and then a `step` with each of the actions, shows it. Without a seed, the fault
            is in the game object itself.
    """

    kind: str
    message: str
    fix: str
    seed: int | None = None
    moves: list[Moves] = field(default_factory=list)


@dataclass(frozen=True)
class Checked:
    """What `check` found in `episodes` episodes. `notes` are worth knowing, but break no contract."""

    game: str
    episodes: int
    problems: list[Problem]
    notes: list[str]


class Fault(NamedTuple):
    """A problem before it has a place. Faults of one kind with one fix are the same fault."""

    kind: str
    message: str
    fix: str
