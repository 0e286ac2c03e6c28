"""One limit on what all of a job's API policies may spend together, and the ledger that outlives its process."""

import logging
import math
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from sparring.core.errors import Fatal, SparringError
from sparring.core.io import check_version, read_json, write_json

VERSION = 1
_SPENT, _REPLIES = "spent.json", "replies"


class Account(BaseModel):
    """What one model has cost, and what its bills have shown of its server.

    Attributes:
        reported: The cost of the tries whose usage the server reported.
        unreported: The worst cases of the others, in flight or not, if the server keeps to the token limit.
        beyond_limit: How much more those can cost if it does not.
        token_limit: Whether it does. That is in doubt until its first usage, and for good if it `hides_reasoning`.
        hides_reasoning: It has billed output outside `completion_tokens`.
        added_input, added_output: The most tokens that it has billed beyond a request's bytes, and beyond the limit.
    """

    reported: NonNegativeFloat = 0.0
    unreported: NonNegativeFloat = 0.0
    beyond_limit: NonNegativeFloat = 0.0
    token_limit: Literal["kept", "in doubt", "not kept"] = "in doubt"
    hides_reasoning: bool = False
    added_input: NonNegativeInt = 0
    added_output: NonNegativeInt = 0

    @property
    def spent(self) -> float:
        return self.reported + self.unreported + (self.beyond_limit if self.token_limit == "not kept" else 0)

    @property
    def in_doubt(self) -> float:
        return self.beyond_limit if self.token_limit == "in doubt" else 0


class _Stored(BaseModel):
    accounts: dict[str, Account]


class Ledger:
    """A job's accounts and replies. Only the API client's event loop changes the accounts, so they need no lock.

    Attributes:
        folder: None for a command that cannot be resumed.
        in_flight: How many tries have been reserved and not yet settled.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder.absolute() if folder else None
        self.accounts = _read_accounts(folder / _SPENT) if folder and (folder / _SPENT).exists() else {}
        self.in_flight = 0
        self._unfinished = user_cache() / "unfinished" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"

    @property
    def spent(self) -> float:
        return sum(account.spent for account in self.accounts.values())

    @property
    def replies(self) -> Path:
        return self.folder / _REPLIES if self.folder else self._unfinished

    def save(self) -> None:
        if not self.folder:
            return
        try:
            write_json(self.folder / _SPENT, {"version": VERSION, **_Stored(accounts=self.accounts).model_dump()})
        except SparringError as error:
            raise Fatal(f"{error} No request is sent unless its cost can be recorded.") from error

    def close(self, *, finished: bool) -> None:
        """A command without a folder keeps its replies only if it has nothing else to show for them."""
        if self.folder:
            return
        replies = list(self.replies.glob("*.json"))
        if finished or not replies:
            shutil.rmtree(self.replies, ignore_errors=True)
        else:
            logging.getLogger("sparring").warning(
                "Replies that were paid for are kept (%d). To use them, run the command again with this setting of "
                "each API model: cache='%s'",
                len(replies),
                self.replies,
            )


@dataclass(frozen=True)
class Budget:
    """`ceiling` is what the ledger may reach. It differs from `max_cost` for a call inside another."""

    ledger: Ledger
    max_cost: float = math.inf
    ceiling: float = math.inf


BUDGET: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending_limit(max_cost: float | None, ledger: Path | None = None) -> Iterator[None]:
    """Span a job. `max_cost` covers what the folder `ledger` records of its earlier starts.

    A call inside another joins that job, and its own `max_cost` can only tighten the limit.
    """
    limit = math.inf if max_cost is None else max_cost
    if not limit >= 0:
        raise SparringError(f"max_cost must be 0 or more, not {max_cost}.")
    if not (outer := BUDGET.get()):
        budget = Budget(Ledger(ledger), limit, limit)
    else:
        ceiling = outer.ledger.spent + limit
        budget = Budget(outer.ledger, limit, ceiling) if ceiling < outer.ceiling else outer
    token, finished = BUDGET.set(budget), False
    try:
        yield
        finished = True
    finally:
        BUDGET.reset(token)
        if not outer:
            budget.ledger.close(finished=finished)


def user_cache() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "sparring").absolute()  # noqa: PTH111


def _read_accounts(path: Path) -> dict[str, Account]:
    try:
        content = read_json(path)
        check_version(path, content, VERSION)
        return _Stored.model_validate(content).accounts
    except (SparringError, ValidationError) as error:
        cause = error if isinstance(error, SparringError) else f"{path} is damaged."
        raise SparringError(f"{cause} It records what was spent. Without it, max_cost counts from 0 again.") from error
