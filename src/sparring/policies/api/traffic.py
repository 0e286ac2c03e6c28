"""Request scheduling: the cache, the limits on concurrency, rate, time and cost, retries, and the circuit breaker."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from random import SystemRandom
from tempfile import TemporaryFile
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from sparring.core.errors import Fatal, Outage, SparringError
from sparring.core.io import PARTIAL, read_json, writing
from sparring.policies.api.budget import Meter
from sparring.policies.api.server import Attempt, Refused, Server, Unavailable
from sparring.policies.api.settings import Settings
from sparring.policies.api.wire import ChatCompletion

T = TypeVar("T")
CACHE_VERSION = 1
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.5, 8.0, 120.0  # seconds
_POLL = 0.01  # seconds between looks at the budget, by the one request at the head of the queue
_FAILURES_IN_A_ROW = 8  # or `concurrency` if that is more, after which the waiting requests fail unsent
_ENTRIES_IN_HAND: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class _Stop(Exception):
    """The session is over: another request has met an error, or the caller has left."""


class Fetched(NamedTuple):
    """A completion, with what it took to get it."""

    completion: ChatCompletion
    cost: float | None
    seconds: float
    cached: bool = False


@dataclass
class _Tries:
    """What one request has used up. A wait for its turn is no part of that."""

    answered: int  # in the whole session, when it last failed
    failures: int = 0
    seconds: float = 0.0
    cost_of_failures: float = 0.0


class Traffic:
    """The requests of one session. It lives on the background loop, so nothing here needs a thread lock.

    The `cache` is a folder with one file for each reply, so that processes share it without locks.
    """

    def __init__(self, settings: Settings, server: Server, cache: Path | None, meter: Meter | None) -> None:
        self._settings, self._server, self._cache, self._meter = settings, server, cache, meter
        self._slots, self._queue = asyncio.Semaphore(settings.concurrency), asyncio.Lock()
        self._stopping = asyncio.Event()
        self._error: Exception | None = None  # the first
        self._answered = self._failed = 0
        self._failures: list[Outage] = []  # since the last answer
        if cache:  # find out that nothing can be stored before anything is paid for
            with _writing_cache(cache):
                cache.mkdir(mode=0o700, parents=True, exist_ok=True)
                TemporaryFile(dir=cache).close()

    async def guarded(self, job: Callable[[], Awaitable[T]]) -> T:
        """Run the job. Its error stops the session, and every job that this cuts short raises the same one."""
        try:
            return await job()
        except Exception as error:
            self._error = self._error or error
            self.stop()
        raise self._error

    def stop(self) -> None:
        """Start no further request. Those in flight are paid for, so they go on and are cached."""
        self._stopping.set()

    def check_accepted(self) -> None:
        """Raise if the server has refused requests and never taken one."""
        refusals = [failure for failure in self._failures if isinstance(failure, Refused)]
        if refusals and not self._server.has_accepted:
            raise Fatal(f"{refusals[0]} It has taken no request, so check the settings of this model.")

    async def fetch(self, body: Mapping[str, Any], seed: int) -> Fetched:
        """The reply, from the cache or the server. Raises an Outage, or TooLong, for what costs this request only."""
        if not self._cache:
            return await self._send(body)
        # The seed keeps two samples apart, and the order of a tool's parameters counts.
        request = json.dumps([CACHE_VERSION, self._server.url, sorted(body.items()), seed])
        entry = self._cache / f"{sha256(request.encode()).hexdigest()}.json"
        async with _ENTRIES_IN_HAND.setdefault(entry, asyncio.Lock()):  # equal requests are paid for once
            if completion := _load(entry):
                self._server.has_accepted = True
                return Fetched(completion, 0.0, 0.0, cached=True)
            answer = await self._send(body)
            _store(entry, answer.completion)
            return answer

    async def _send(self, body: Mapping[str, Any]) -> Fetched:
        failed_before = self._failed
        async with self._slots:
            self._check_circuit(failed_before)
            answered, tries = self._answered, _Tries(self._answered)
            retrying = AsyncRetrying(
                retry=retry_if_exception_type(Unavailable),
                wait=_back_off,
                stop=lambda state: self._give_up(state, tries),
                before_sleep=self._hold_back_others,
                sleep=self._sleep,
                reraise=True,
            )
            try:
                completion: ChatCompletion = await retrying(self._try, body, tries)
            except Outage as failure:
                # It speaks of the whole server only if no other request fared better in the meantime.
                if answered == self._answered and not (isinstance(failure, Refused) and self._server.has_accepted):
                    self._failures.append(failure)
                    self._failed += 1
                raise
            self._answered, self._failures, self._server.has_accepted = self._answered + 1, [], True
        cost = self._settings.cost(completion.usage)
        return Fetched(completion, None if cost is None else cost + tries.cost_of_failures, tries.seconds)

    def _check_circuit(self, failed_before: int) -> None:
        """The circuit breaker. A server that has worked may recover, so then only failures during the wait count."""
        in_a_row = len(self._failures)
        if self._server.has_accepted:
            in_a_row = min(in_a_row, self._failed - failed_before)
        if in_a_row >= max(_FAILURES_IN_A_ROW, self._settings.concurrency):
            raise Outage(str(self._failures[-1]))

    async def _try(self, body: Mapping[str, Any], tries: _Tries) -> ChatCompletion:
        settings, size = self._settings, len(json.dumps(body, ensure_ascii=False).encode())
        await self._take_turn(size)
        reservation = self._meter.reserve(size) if self._meter else None
        started, result = monotonic(), Attempt(_Stop())  # which stands if the try is cancelled
        try:
            result = await self._server.ask(body, min(settings.timeout, settings.deadline - tries.seconds))
        finally:
            if self._meter and reservation:
                self._meter.settle(reservation, result.usage, billable=result.billable)
        tries.seconds += monotonic() - started
        if isinstance(result.outcome, ChatCompletion):
            return result.outcome
        tries.cost_of_failures += settings.cost(result.usage) or 0
        if isinstance(result.outcome, Unavailable) and (result.outcome.wait or 0) > _LONGEST_ASKED_WAIT:
            raise Outage(f"{result.outcome} It asks for a wait of over {_LONGEST_ASKED_WAIT:g} s.")
        raise result.outcome

    def _give_up(self, state: RetryCallState, tries: _Tries) -> bool:
        """To be told to wait, by a server that is answering others, uses up no retry."""
        if _asked_wait(state) is None or tries.answered == self._answered:
            tries.failures += 1
        tries.answered = self._answered
        tries.seconds += state.upcoming_sleep
        return tries.failures > self._settings.max_retries or tries.seconds >= self._settings.deadline

    def _hold_back_others(self, state: RetryCallState) -> None:
        if wait := _asked_wait(state):  # the server would turn them away too
            self._server.next_start = max(self._server.next_start, monotonic() + wait)

    async def _take_turn(self, size: int) -> None:
        """Wait until the budget and the rate limit let a request of so many bytes start."""
        async with self._queue:
            while True:
                if self._stopping.is_set():
                    raise _Stop
                room, wait = not self._meter or self._meter.has_room(size), self._server.next_start - monotonic()
                if room and wait <= 0:
                    break
                await asyncio.sleep(min(wait, _POLL) if room else _POLL)
            if self._settings.requests_per_minute:
                self._server.next_start = monotonic() + 60 / self._settings.requests_per_minute

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), seconds)


def _asked_wait(state: RetryCallState) -> float | None:
    return cast(Unavailable, state.outcome and state.outcome.exception()).wait


def _back_off(state: RetryCallState) -> float:
    if (asked := _asked_wait(state)) is not None:
        return asked
    # Not tenacity's jitter, which draws from the global generator that a user's game may have seeded.
    return wait_exponential(_FIRST_WAIT, _LONGEST_WAIT)(state) * SystemRandom().uniform(0.75, 1)


def _load(entry: Path) -> ChatCompletion | None:
    """The stored reply, or None if it is missing or damaged."""
    try:
        stored = read_json(entry)
        return ChatCompletion.model_validate(stored["reply"]) if stored["version"] == CACHE_VERSION else None
    except (SparringError, ValueError, TypeError, KeyError):
        return None


def _store(entry: Path, completion: ChatCompletion) -> None:
    """Write atomically, but without fsync, for which every other request would wait too."""
    scratch = entry.with_suffix(f".{os.getpid()}{PARTIAL}")
    with _writing_cache(entry):
        scratch.write_text(json.dumps({"version": CACHE_VERSION, "reply": completion.model_dump(exclude_unset=True)}))
        scratch.replace(entry)


@contextmanager
def _writing_cache(path: Path) -> Iterator[None]:
    try:
        with writing(path):
            yield
    except SparringError as error:
        raise Fatal(f"{error} Set the API model's `cache` to another folder, or to false.") from error
