"""A thread that takes all requests which have come in while it was busy, and has them answered together."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from sparring.core.errors import CRASH, Fatal, SparringError, cause_of
from sparring.server.calls import Pending, Refusal

T = TypeVar("T", bound=Pending)
_GATHER = 0.01  # seconds that a batch waits for one more request, as clients tend to send theirs together


class Batcher(Generic[T]):
    """Hands batches of up to `size` requests to `answer`, which sets the `reply` of each."""

    def __init__(self, answer: Callable[[Sequence[T]], None], size: int) -> None:
        if size < 1:
            raise SparringError(f"batch_size must be 1 or more, not {size}.")
        self._answer, self._size = answer, size
        self._queue: SimpleQueue[T | None] = SimpleQueue()  # None only wakes the thread
        self._stopping = False

    def put(self, request: T) -> None:
        self._queue.put(request)

    @contextmanager
    def running(self) -> Iterator[None]:
        """At the end, the batch in hand is finished, and the requests that wait are refused."""
        thread = threading.Thread(target=self._work, name="sparring-batcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._queue.put(None)
            thread.join()
            while not self._queue.empty():
                if request := self._queue.get():
                    request.refuse(Refusal(503, "The server is shutting down."))

    def _work(self) -> None:
        while not self._stopping:
            batch = [self._queue.get()]
            with suppress(Empty):
                while len(batch) < self._size:
                    batch.append(self._queue.get(timeout=_GATHER))
            self._attempt([request for request in batch if request and not request.abandoned])

    def _attempt(self, batch: Sequence[T]) -> None:
        try:
            self._answer(batch)
        except CRASH as error:
            if len(batch) == 1:
                batch[0].refuse(_refusal_for(error))
            for request in batch:  # one must not cost the others their replies
                if not request.reply.done():
                    self._attempt([request])


def _refusal_for(error: BaseException) -> Refusal:
    if isinstance(error, SparringError) and not isinstance(error, Fatal):
        return Refusal(400, str(error))
    logging.getLogger("sparring").warning("A request could not be answered: %s", cause_of(error))
    return Refusal(500, "The policy could not answer. The server's log has the cause.")
