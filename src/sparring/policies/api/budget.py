"""The spending limit of a job's API policies, and the ledger of their costs, which outlives the process.

The worst case of a try is reserved in the budget before it is sent, and settled when its usage is known.
"""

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
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from sparring.core.errors import Fatal, SparringError
from sparring.core.io import check_version, read_json, write_json

if TYPE_CHECKING:
    from sparring.policies.api.settings import Settings
    from sparring.policies.api.wire import Usage

VERSION = 1
_SPENT, _REPLIES = "spent.json", "replies"
_ADDED_INPUT = 1024  # tokens that a server may add to a prompt: its own system prompt, and how to call tools
_DIGITS = 12  # of sums of money, so that what was reserved and released leaves nothing behind
# By their manuals, xAI's token limit leaves reasoning out, and Gemini's covers it. Their usage looks the same.
_XAI, _GEMINI = "api.x.ai", "generativelanguage.googleapis.com"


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
    """A limit on a ledger. `ceiling` is what that may reach, which differs from `max_cost` in a nested call."""

    ledger: Ledger
    max_cost: float = math.inf
    ceiling: float = math.inf


BUDGET: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def spending_limit(max_cost: float | None, ledger: Path | None = None) -> Iterator[None]:
    """Limit the spending of the job inside. `max_cost` covers what the folder `ledger` records of its earlier starts.

    A call inside another joins that job, and its own `max_cost` can only tighten the limit.
    """
    limit = math.inf if max_cost is None else max_cost
    if not limit >= 0:
        raise SparringError(f"max_cost must be 0 or more, not {max_cost}.")
    outer = BUDGET.get()
    if not outer:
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


class Reservation(NamedTuple):
    """The worst case of one try: its cost up to the token limit, and how much more if the server exceeds that."""

    size: int
    within_limit: float
    beyond_limit: float


class Meter:
    """One model's use of a budget. A request's `size` is its bytes, which no tokenizer turns into more tokens."""

    def __init__(self, settings: "Settings", budget: Budget) -> None:
        self._settings, self._budget, self._ledger = settings, budget, budget.ledger
        self._limit, self._host = settings.token_limit or 0, urlsplit(str(settings.url)).hostname or ""

    def has_room(self, size: int) -> bool:
        """Whether a try may start now. Raises if it does not fit even with nothing in flight.

        While it is in doubt whether a server keeps to the token limit, tries run side by side only if they would fit
        without that limit. So one try at most can surprise us.
        """
        ledger, worst, token_limit = self._ledger, self._worst_case(size), self._account.token_limit
        left = round(self._budget.ceiling - ledger.spent, _DIGITS)
        if ledger.in_flight:
            in_doubt = sum(account.in_doubt for account in ledger.accounts.values())
            return in_doubt + worst.within_limit + (0 if token_limit == "kept" else worst.beyond_limit) <= left
        needed = worst.within_limit + (worst.beyond_limit if token_limit == "not kept" else 0)
        if needed > left:
            raise Fatal(self._explain_stop(needed))
        return True

    def reserve(self, size: int) -> Reservation:
        """On disk before the try is sent, so that it counts if this process is killed."""
        reservation = self._worst_case(size)
        self._add_unreported(reservation, 1)
        self._ledger.save()
        self._ledger.in_flight += 1
        return reservation

    def settle(self, reservation: Reservation, usage: "Usage | None", *, billable: bool) -> None:
        """A try that may have been billed, and reported no usage, stays counted at its worst case."""
        self._ledger.in_flight -= 1
        if usage:
            self._account.reported = round(self._account.reported + (self._settings.cost(usage) or 0), _DIGITS)
            self._learn(reservation.size, usage)
        if usage or not billable:
            self._add_unreported(reservation, -1)
            self._ledger.save()

    @property
    def _account(self) -> Account:
        name = f"{self._settings.model}@{self._settings.url}, token limit {self._limit or 'none'}"
        unlimited = not self._limit or self._host.endswith(_XAI)
        return self._ledger.accounts.setdefault(name, Account(token_limit="not kept" if unlimited else "in doubt"))

    def _worst_case(self, size: int) -> Reservation:
        settings, account = self._settings, self._account
        input_price = max(settings.input_price or 0, settings.cached_price or 0) / 1e6
        output_price = (settings.output_price or 0) / 1e6
        within_limit = (size + account.added_input + _ADDED_INPUT) * input_price + self._limit * output_price
        beyond_limit = max(settings.output_allowance, account.added_output) * output_price
        return Reservation(size, round(within_limit, _DIGITS), round(beyond_limit, _DIGITS))

    def _add_unreported(self, reservation: Reservation, sign: int) -> None:
        account = self._account
        account.unreported = max(0.0, round(account.unreported + sign * reservation.within_limit, _DIGITS))
        account.beyond_limit = max(0.0, round(account.beyond_limit + sign * reservation.beyond_limit, _DIGITS))

    def _learn(self, size: int, usage: "Usage") -> None:
        account = self._account
        if account.token_limit != "not kept":
            if usage.output_tokens > self._limit:
                account.token_limit = "not kept"
            else:
                account.hides_reasoning |= usage.hidden_tokens > 0 and self._host != _GEMINI
                account.token_limit = "in doubt" if account.hides_reasoning else "kept"
        account.added_input = max(account.added_input, usage.prompt_tokens - size)
        account.added_output = max(account.added_output, usage.output_tokens - self._limit)

    def _explain_stop(self, needed: float) -> str:
        ledger, settings = self._ledger, self._settings
        presumed = round(ledger.spent - sum(account.reported for account in ledger.accounts.values()), _DIGITS)
        spent = f"{ledger.spent:.6g}"
        if presumed:
            spent += f" (of which {presumed:.6g} is the worst case of tries that reported no usage)"
        advice = ""
        if self._account.token_limit == "not kept":
            allowance = f"{max(settings.output_allowance, self._account.added_output):,}"
            advice = (
                f" Its server bills output beyond the token limit, so that allows for {allowance} more tokens. If it "
                "never writes as many, lower its output_allowance."
                if self._limit
                else f" That allows for a reply of {allowance} tokens: set its max_tokens or max_completion_tokens."
            )
        return (
            f"Stopped at max_cost {self._budget.max_cost:g}, after spending {spent}. The next request to "
            f"{settings.name} could cost {needed:.3g}.{advice}"
        )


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
