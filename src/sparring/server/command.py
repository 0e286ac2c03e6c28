"""The `serve` command: one policy behind the endpoint, answering in batches."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

from sparring.core.errors import SparringError, extras_explained, unknown
from sparring.core.seeding import derive
from sparring.games.base import AGENT
from sparring.policies import Policy, Request, load_policy
from sparring.policies.base import HasStates, PolicyInfo, Trainable
from sparring.policies.dispatch import decide
from sparring.policies.distribution import Distribution
from sparring.policies.loading import label
from sparring.policies.wrappers import ByAgent
from sparring.server.batching import Batcher
from sparring.server.calls import Call, Memories, Refusal

if TYPE_CHECKING:
    import fastapi

KEY_VARIABLE = "SPARRING_API_KEY"
_REMEMBERED = 1024  # replies


@contextmanager
def serve(
    policy: Any, *, host: str = "127.0.0.1", port: int = 8000, batch_size: int = 64, sampler: bool = False
) -> Iterator[str]:
    """Serve a language model behind Chat Completions, Responses and Messages: `with serve(policy) as base_url:`.

    If the environment variable SPARRING_API_KEY is set, each request must have that key.

    Args:
        policy: A name such as `RUN@best` or `hf:NAME(max_new_tokens=1024)`, or a policy.
        host: The address to listen on. Any but the loopback needs the key.
        port: 0 takes any free one.
        batch_size: The most requests that are answered together.
        sampler: Serve token ids and take new weights instead, as a vLLM server does for `policy.sampler = "vllm:URL"`.
    """
    with extras_explained():
        from sparring.server.app import Server, make_app

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or _is_loopback(host)):
        raise SparringError(f"Other machines can reach {host}, so requests need a key. Set it in {KEY_VARIABLE}.")
    check_access, loaded = partial(_check_access, key=key), load_policy(policy)
    if sampler:
        from sparring.server.sampling import SamplingService  # needs torch

        sampling = SamplingService(loaded, label(policy), batch_size)
        app, running = sampling.app(check_access), sampling.batcher.running()
    else:
        chat = ChatService(loaded, label(policy), batch_size)

        def admit(request: "fastapi.Request") -> ChatService:
            check_access(request)
            return chat

        app, running = make_app(admit), chat.batcher.running()
    with closing(Server(app, host, port)) as server, running:
        yield f"{server.url}/v1"


class ChatService:
    """Answers calls with a policy."""

    def __init__(self, policy: Policy, name: str, batch_size: int) -> None:
        self._policy = policy
        self._roles = policy.policies if isinstance(policy, ByAgent) else {}
        for own in self._roles.values() or [policy]:
            if isinstance(own, Distribution | Trainable) and not isinstance(own, HasStates):
                raise SparringError(f"{name} is no language model. Serve hf:NAME, api:MODEL@URL, or a run of one.")
        self.models = list(self._roles) or [PolicyInfo(policy).name or name]
        self.batcher: Batcher[Call] = Batcher(self._answer, batch_size)
        self._memories = Memories(_REMEMBERED)

    def submit(self, call: Call, *, resent: bool) -> Call:
        if self._roles and call.model not in self._roles:
            raise Refusal(404, str(unknown("model", call.model, self._roles)), "model_not_found")
        self.batcher.put(call)
        return call

    def _answer(self, calls: Sequence[Call]) -> None:
        requests = [self._request(call) for call in calls]
        decisions = decide([self._policy] * len(calls), requests)
        for call, request, decision in zip(calls, requests, decisions, strict=True):
            if reply := call.answer(decision, request.seed):
                self._memories.keep(call, reply, decision)

    def _request(self, call: Call) -> Request:
        return Request(
            view=call.view,
            agent=call.model if self._roles else AGENT,
            seed=derive(secrets.randbits(63) if call.seed is None else call.seed),
            memory=self._memories.recall(call),
            options=call.options,
        )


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
