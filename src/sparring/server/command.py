"""The `serve` command: one policy behind the endpoint, answering in batches."""

import logging
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from ipaddress import ip_address
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from sparring.core.errors import CRASH, Fatal, SparringError, cause_of, extras_explained, unknown
from sparring.core.seeding import derive
from sparring.games.base import AGENT
from sparring.policies import Policy, Request, load_policy
from sparring.policies.base import HasStates, PolicyInfo, Trainable
from sparring.policies.dispatch import decide
from sparring.policies.distribution import Distribution
from sparring.policies.loading import label
from sparring.policies.wrappers import ByAgent
from sparring.server.calls import Call, Memories, Refusal

if TYPE_CHECKING:
    import fastapi

KEY_VARIABLE = "SPARRING_API_KEY"
_GATHER = 0.01  # seconds that a batch waits for one more request, as clients tend to send theirs together
_REMEMBERED = 1024  # replies


@contextmanager
def serve(policy: Any, *, host: str = "127.0.0.1", port: int = 8000, batch_size: int = 64) -> Iterator[str]:
    """Serve a language model behind Chat Completions, Responses and Messages: `with serve(policy) as base_url:`.

    If the environment variable SPARRING_API_KEY is set, each request must have that key.

    Args:
        policy: A name such as `RUN@best` or `hf:NAME(max_new_tokens=1024)`, or a policy.
        host: The address to listen on. Any but the loopback needs the key.
        port: 0 takes any free one.
        batch_size: The most requests that are answered together.
    """
    with extras_explained():
        from sparring.server.app import Server, make_app

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or _is_loopback(host)):
        raise SparringError(f"Other machines can reach {host}, so requests need a key. Set it in {KEY_VARIABLE}.")
    if batch_size < 1:
        raise SparringError(f"batch_size must be 1 or more, not {batch_size}.")
    batcher = Batcher(load_policy(policy), label(policy), batch_size)

    def admit(request: "fastapi.Request") -> Batcher:
        _check_access(request, key)
        return batcher

    with closing(Server(make_app(admit), host, port)) as server, batcher.running():
        yield f"{server.url}/v1"


class Batcher:
    """Queues calls, and gives the policy all that have come in while it was busy."""

    def __init__(self, policy: Policy, name: str, batch_size: int) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._roles = policy.policies if isinstance(policy, ByAgent) else {}
        for own in self._roles.values() or [policy]:
            if isinstance(own, Distribution | Trainable) and not isinstance(own, HasStates):
                raise SparringError(f"{name} is no language model. Serve hf:NAME, api:MODEL@URL, or a run of one.")
        self.models = list(self._roles) or [PolicyInfo(policy).name or name]
        self._queue: SimpleQueue[Call | None] = SimpleQueue()  # None only wakes the thread
        self._stopping = False
        self._memories = Memories(_REMEMBERED)

    def submit(self, call: Call, *, resent: bool) -> Call:
        if self._roles and call.model not in self._roles:
            raise Refusal(404, str(unknown("model", call.model, self._roles)), "model_not_found")
        self._queue.put(call)
        return call

    @contextmanager
    def running(self) -> Iterator[None]:
        """Answer on a thread. At the end, the batch in hand is finished, and the calls that wait are refused."""
        thread = threading.Thread(target=self._work, name="sparring-batcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._queue.put(None)
            thread.join()
            while not self._queue.empty():
                if call := self._queue.get():
                    call.refuse(Refusal(503, "The server is shutting down."))

    def _work(self) -> None:
        while not self._stopping:
            batch = [self._queue.get()]
            with suppress(Empty):
                while len(batch) < self._batch_size:
                    batch.append(self._queue.get(timeout=_GATHER))
            self._answer([call for call in batch if call and not call.abandoned])

    def _answer(self, calls: Sequence[Call]) -> None:
        try:
            requests = [self._request(call) for call in calls]
            decisions = decide([self._policy] * len(calls), requests)
            for call, request, decision in zip(calls, requests, decisions, strict=True):
                if reply := call.answer(decision, request.seed):
                    self._memories.keep(call, reply, decision)
        except CRASH as error:
            if len(calls) == 1:
                calls[0].refuse(_refusal_for(error))
            for call in calls:  # one request must not cost the others their replies
                if not call.reply.done():
                    self._answer([call])

    def _request(self, call: Call) -> Request:
        return Request(
            view=call.view,
            agent=call.model if self._roles else AGENT,
            seed=derive(secrets.randbits(63) if call.seed is None else call.seed),
            memory=self._memories.recall(call),
            options=call.options,
        )


def _refusal_for(error: BaseException) -> Refusal:
    if isinstance(error, SparringError) and not isinstance(error, Fatal):
        return Refusal(400, str(error))
    logging.getLogger("sparring").warning("A request could not be answered: %s", cause_of(error))
    return Refusal(500, "The policy could not answer. The server's log has the cause.")


def _check_access(request: "fastapi.Request", key: str) -> None:
    if key:
        given = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode("latin-1"), key.encode()):
            raise Refusal(401, f"The API key is not the one in the server's {KEY_VARIABLE}.", "invalid_api_key")
    elif "origin" in request.headers or not _is_loopback(request.url.hostname or ""):
        # Any web page that the user opens can send requests to the loopback.
        raise Refusal(403, f"A browser or a proxy is served only with a key. Set it in {KEY_VARIABLE}.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
