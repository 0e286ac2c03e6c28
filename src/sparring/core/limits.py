"""Size limits on input. They are kept in the environment, so that a child process has the same."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sparring.core.errors import SparringError, unknown

MB = 1_000_000


class OverLimit(SparringError):
    """The input passes a limit, which is never a reason to read it in some other way."""


@dataclass(frozen=True)
class Limit:
    """A limit that a user can change. `ceiling` is the most that it can be raised to."""

    name: str
    default: int
    unit: str
    ceiling: int | None = None

    @property
    def variable(self) -> str:
        return f"SPARRING_LIMIT_{self.name.upper()}"

    @property
    def value(self) -> int:
        return self.parsed(os.environ.get(self.variable) or str(self.default))

    def parsed(self, text: str) -> int:
        digits = text.strip().replace("_", "").replace(",", "")
        number = int(digits) if digits.isdecimal() and len(digits) < 19 else 0
        if not 0 < number <= (self.ceiling or number):
            span = f"from 1 to {self.ceiling}" if self.ceiling else "above 0"
            raise SparringError(f"The limit {self.name} ({self.variable}) must be a whole number {span}, not {text!r}.")
        return number

    def refusal(self, subject: str) -> OverLimit:
        """The error for passing it. `subject` is followed by the size, as in "Row 3 has"."""
        passed = f"{subject} over {self.value:,} {self.unit}, which is the limit {self.name}."
        if self.value == self.ceiling:
            return OverLimit(f"{passed} It can be raised no further.")
        return OverLimit(f"{passed} Raise it with `sparring --limit {self.name}=N COMMAND ...` or {self.variable}=N.")

    def check(self, size: float, subject: str) -> None:
        if size > self.value:
            raise self.refusal(subject)


RECORD_MB = Limit("record_mb", 100, "MB")
NESTING = Limit("nesting", 40, "levels of nesting", ceiling=60)  # Arrow's C interface stops at 64
VOTES = Limit("votes", 10_000_000, "votes")
MOVES = Limit("moves", 100_000, "moves")
FEATURES = Limit("features", 10_000, "numbers")
PAYOFFS = Limit("payoffs", 5_000_000, "payoffs for each agent")
REQUEST_MB = Limit("request_mb", 4, "MB")
LIMITS = {limit.name: limit for limit in (RECORD_MB, NESTING, VOTES, MOVES, FEATURES, PAYOFFS, REQUEST_MB)}


def set_limits(assignments: Iterable[str]) -> None:
    """Change limits, from texts such as `record_mb=500`."""
    for name, _, text in (assignment.partition("=") for assignment in assignments):
        limit = LIMITS.get(name.strip().replace("-", "_"))
        if not limit:
            raise unknown("limit", name, LIMITS)
        os.environ[limit.variable] = str(limit.parsed(text))


def nests_deeper(value: Any, levels: int) -> bool:
    """Whether lists and objects lie more than so many within each other."""
    containers = [value] if isinstance(value, list | dict) else []
    for _ in range(levels):
        inner = (x.values() if isinstance(x, dict) else x for x in containers)
        containers = [x for values in inner for x in values if type(x) is dict or type(x) is list]
        if not containers:
            break
    return bool(containers)


def within_nesting(value: Any, subject: str) -> Any:
    if nests_deeper(value, NESTING.value):
        raise NESTING.refusal(subject)
    return value
