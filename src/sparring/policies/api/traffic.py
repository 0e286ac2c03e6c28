"""Many requests at once: the cache, the limits on their number, rate, time and cost, and the retries."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from sparring.errors import Outage, SparringError
from sparring.policies.api.cache import Cache, load, store
from sparring.policies.api.server import Refused, Server, Unavailable
from sparring.policies.api.settings import Settings
from sparring.policies.api.wire import Completion
from sparring.policies.budget import Budget

T = TypeVar("T")
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0  # seconds
_FAILURES_IN_A_ROW = 8  # or `concurrency` if that is more, after which a batch sends no new request
_ENTRIES_IN_HAND: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class _Stop(Exception):
    """The budget is spent, or another request has met an error."""


class Answer(NamedTuple):
    completion: Completion
    cost: float | None
    seconds: float


@dataclass
class Line:
    """What a policy keeps from one batch to the next."""

    settings: Settings
    server: Server
    cache: Cache | None
    next_start: float = 0.0
    proven: bool = False  # a request with these settings has been taken, now or in an earlier run


class Traffic:
    """The requests of one batch. It lives on the background loop, so nothing here needs a thread lock."""

    def __init__(self, line: Line, budget: Budget | None) -> None:
        self._line, self._settings, self._budget = line, line.settings, budget
        self._slots, self._queue = asyncio.Semaphore(line.settings.concurrency), asyncio.Lock()
        self._stopping = asyncio.Event()
        self._answered = 0
        self._failures: list[Outage] = []  # since the last answer
        self._spend(0.0)  # earlier batches may have left nothing
        if line.cache:
            line.cache.prepare()

    async def gather(self, jobs: Iterable[Awaitable[T]]) -> list[T]:
        """After an error no request starts. Those in flight are paid for, so they are waited for and cached."""
        errors: list[Exception] = []

        async def guarded(job: Awaitable[T]) -> Any:
            try:
                return await job
            except Exception as error:
                errors.append(error)
                self._stopping.set()

        results = await asyncio.gather(*map(guarded, jobs))
        if causes := [error for error in errors if not isinstance(error, _Stop)]:
            raise causes[0]
        if errors and self._budget:
            raise self._budget.exceeded(cached=self._line.cache is not None)
        if not self._line.proven and (refusals := [f for f in self._failures if isinstance(f, Refused)]):
            raise SparringError(f"{refusals[0]} It has taken no request, so check the settings of this model.")
        return results

    async def fetch(self, body: Mapping[str, Any], seed: int) -> Answer:
        """Raises an Outage, or TooLong, for what costs this request only."""
        if not self._line.cache:
            return await self._send(body, None)
        entry = self._line.cache.entry(self._line.server.url, body, seed)
        async with _ENTRIES_IN_HAND.setdefault(entry, asyncio.Lock()):  # equal requests are paid for once
            if completion := load(entry):
                self._line.proven = True
                return Answer(completion, 0.0, 0.0)
            return await self._send(body, entry)

    async def _send(self, body: Mapping[str, Any], entry: Path | None) -> Answer:
        async with self._slots:
            if len(self._failures) >= max(_FAILURES_IN_A_ROW, self._settings.concurrency):
                raise Outage(str(self._failures[-1]))
            await self._take_turn()
            started, answered = monotonic(), self._answered
            try:
                completion = await self._persist(body, started + self._settings.deadline)
            except Outage as failure:
                # It speaks of the whole server only if no other request fared better in the meantime.
                if answered == self._answered and not (isinstance(failure, Refused) and self._line.proven):
                    self._failures.append(failure)
                raise
            self._answered, self._failures, self._line.proven = self._answered + 1, [], True
            answer = Answer(completion, self._settings.cost(completion.tokens()), monotonic() - started)
            self._spend(answer.cost or 0.0)
        if entry:
            store(entry, completion)
        if self._budget and answer.cost is None:
            raise SparringError(f"{self._line.server.url} does not count tokens, so max_cost cannot be kept. Omit it.")
        return answer

    async def _persist(self, body: Mapping[str, Any], deadline: float) -> Completion:
        retries, backoff = self._settings.max_retries, _FIRST_WAIT
        while True:
            try:
                return await self._line.server.ask(body, min(self._settings.timeout, deadline - monotonic()))
            except Unavailable as failure:
                wait = backoff * SystemRandom().uniform(0.75, 1) if failure.wait is None else failure.wait
                if wait > _LONGEST_ASKED_WAIT:
                    raise Outage(f"{failure} It asks for a wait of over {_LONGEST_ASKED_WAIT:g} s.") from None
                if not retries or monotonic() + wait >= deadline:
                    raise
                if failure.wait:  # the server would turn the other requests away too
                    self._line.next_start = max(self._line.next_start, monotonic() + wait)
                try:
                    async with asyncio.timeout(deadline - monotonic()):
                        await self._sleep(wait)
                        await self._take_turn()
                except TimeoutError:
                    raise failure from None
            retries, backoff = retries - 1, min(2 * backoff, _LONGEST_WAIT)

    async def _take_turn(self) -> None:
        """Wait until the rate limit lets a request start."""
        async with self._queue:
            self._check_going()
            while (wait := self._line.next_start - monotonic()) > 0:
                await self._sleep(wait)
            if self._settings.requests_per_minute:
                self._line.next_start = monotonic() + 60 / self._settings.requests_per_minute

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)
        self._check_going()

    def _check_going(self) -> None:
        if self._stopping.is_set():
            raise _Stop

    def _spend(self, cost: float) -> None:
        if self._budget:
            self._budget.spent += cost
            if self._budget.spent >= self._budget.limit:
                self._stopping.set()
