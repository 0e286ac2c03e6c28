"""The worst case of a try is reserved in the job's budget before it is sent, and settled when its usage is known."""

from typing import NamedTuple
from urllib.parse import urlsplit

from sparring.core.errors import Fatal
from sparring.policies.api.budget import Account, Budget
from sparring.policies.api.settings import Settings
from sparring.policies.api.wire import Usage

_ADDED_INPUT = 1024  # tokens that a server may add to a prompt: its own system prompt, and how to call tools
_DIGITS = 12  # of sums of money, so that what was reserved and released leaves nothing behind
# By their manuals, xAI's token limit leaves reasoning out, and Gemini's covers it. Their usage looks the same.
_XAI, _GEMINI = "api.x.ai", "generativelanguage.googleapis.com"


class Reservation(NamedTuple):
    size: int
    within_limit: float
    beyond_limit: float


class Meter:
    """One model's use of a budget. A request's `size` is its bytes, which no tokenizer turns into more tokens."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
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
        if (needed := worst.within_limit + (worst.beyond_limit if token_limit == "not kept" else 0)) > left:
            raise Fatal(self._explain_stop(needed))
        return True

    def reserve(self, size: int) -> Reservation:
        """On disk before the try is sent, so that it counts if this process is killed."""
        reservation = self._worst_case(size)
        self._add_unreported(reservation, 1)
        self._ledger.save()
        self._ledger.in_flight += 1
        return reservation

    def settle(self, reservation: Reservation, usage: Usage | None, *, billable: bool) -> None:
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

    def _learn(self, size: int, usage: Usage) -> None:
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
