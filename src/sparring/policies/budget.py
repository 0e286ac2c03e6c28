"""One limit on what all of a command's API policies may spend together."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from sparring.errors import SparringError

LEDGER = "api-usage"  # the folder, inside a job's own, with what it has spent and the replies that it has paid for


@dataclass
class Budget:
    limit: float
    spent: float = 0.0

    def exceeded(self, *, cached: bool) -> SparringError:
        rerun = "pays nothing twice, as the replies are cached" if cached else "pays again, as the cache is off"
        return SparringError(f"Stopped at max_cost {self.limit:g}, after spending {self.spent:.6g}. A rerun {rerun}.")


BUDGET: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending_limit(max_cost: float | None, ledger: Path | None = None) -> Iterator[None]:
    if max_cost is not None and not max_cost >= 0:
        raise SparringError(f"max_cost must be 0 or more, not {max_cost}.")
    token = BUDGET.set(BUDGET.get() if max_cost is None else Budget(max_cost))
    try:
        yield
    finally:
        BUDGET.reset(token)


def move_ledger(ledger: Path) -> None:
    """Keep the current job's ledger in this folder from here on, in place of any that is there."""
