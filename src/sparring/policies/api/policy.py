"""The policy `api:MODEL@URL`: a client for a model behind an OpenAI-compatible server."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import Fatal, Outage, cause_of
from sparring.core.event_loops import result_of
from sparring.policies.api.address import check_keyless, find_key
from sparring.policies.api.budget import BUDGET, Meter, user_cache
from sparring.policies.api.server import LOOP, Filtered, Server, TooLong
from sparring.policies.api.settings import Settings
from sparring.policies.api.traffic import Fetched, Traffic
from sparring.policies.api.wire import ChatCompletion, to_send, to_store, token_columns
from sparring.policies.base import Decision, Request
from sparring.policies.chat.conversation import Conversation, build_messages
from sparring.policies.dispatch import Submit
from sparring.policies.wrappers import API, require_driver


class _History(NamedTuple):
    """An agent's memory: its conversation so far, and the column `messages` of its last row."""

    conversation: Conversation
    stored: list[dict[str, str]]


@dataclass(config=registry.STRICT, eq=False)
class ChatAPI(Settings):
    """A model behind an OpenAI-compatible server, as in api:MODEL@URL.

    Attributes:
        model: Its name on the server, or `MODEL@URL`.
        url: The server's base URL.
        name: What tables call it. By default `model`.
        api_key_env: The environment variable with the key. OPENAI_API_KEY goes unasked only to OpenAI's own host
            and to that of OPENAI_BASE_URL.
        temperature, top_p, max_tokens, max_completion_tokens, reasoning_effort: Each is sent only if it is set.
        send_seed: Send each decision's seed.
        extra_body: More fields for every request.
        history: Keep each agent's chat through an episode. A game that is a conversation always does.
        overflow: What a prompt that is too long does: `truncate` forfeits the episode, and `drop-oldest` drops turns.
        concurrency: The most requests in flight.
        requests_per_minute: The most requests that start, retries included. They are evenly spaced.
        max_retries: Further tries after a timeout, a lost connection, 408, 409, 429, 5xx or an unreadable answer.
        timeout: Seconds for one try.
        deadline: Seconds for all tries of one request, with the back-off between them.
        input_price, output_price, cached_price: For a million tokens. Cached input costs `input_price` by default.
        output_allowance: The output tokens that `max_cost` allows for in one reply where no token limit is set, or
            beyond it where the server does not keep to it.
        cache: A folder of replies to share with other commands. True is the user's cache folder. By default a job
            and its resumes reuse only their own, and false keeps none.
    """

    # For an arena: the settings that do not change how it plays, and one that is no path, whatever it looks like.
    incidental = (
        "name",
        "api_key_env",
        "cache",
        "input_price",
        "output_price",
        "cached_price",
        "output_allowance",
        "concurrency",
        "requests_per_minute",
        "max_retries",
        "timeout",
        "deadline",
    )
    literal = ("model",)

    def __post_init__(self) -> None:
        require_driver(API)
        super().__post_init__()
        key = find_key(str(self.url), self.api_key_env)
        check_keyless([self.model, self.url, self.name, self.extra_body], key)
        self._server = Server(str(self.url), key)
        folder = user_cache() / "api" if self.cache is True else self.cache
        self._shared_cache = Path(folder).expanduser().absolute() if folder else None
        self._warned = False

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        with self.remote_session() as submit:
            futures = [submit(request) for request in requests]
            return [result_of(future) for future in futures]

    @contextmanager
    def remote_session(self) -> Iterator[Submit]:
        """A session whose requests share the limits on their number, rate and cost: see `RemotePolicy`."""
        traffic = self._new_traffic()
        with LOOP.tasks() as start:
            try:
                yield lambda request: start(traffic.guarded(partial(self._decide, request, traffic)))
            finally:
                LOOP.call_soon(traffic.stop)
        traffic.check_accepted()

    def _new_traffic(self) -> Traffic:
        budget = BUDGET.get()
        if budget and budget.ceiling < math.inf and self.input_price is None:
            raise Fatal(
                f"max_cost needs the prices of {self.name}. Set its input_price and output_price, for a million "
                "tokens each. For a free model, set them to 0."
            )
        cache = budget.ledger.replies if budget and self.cache is None else self._shared_cache
        meter = Meter(self, budget) if budget and self.input_price is not None and not self.free else None
        return Traffic(self, self._server, cache, meter)

    async def _decide(self, request: Request, traffic: Traffic) -> Decision:
        conversation = build_messages(request.view, request.memory.conversation if request.memory else None)
        while True:
            try:
                body = self.fields(request.seed, request.options) | to_send(conversation)
                answer = await traffic.fetch(body, request.seed)
            except Outage as outage:
                if not isinstance(outage, Filtered):
                    return Decision(None, error=cause_of(outage))
                if any(x.role == "assistant" for x in conversation.messages):
                    # Its own earlier words may be the cause, and must not get it out of an episode.
                    stopped = Fetched(ChatCompletion.unusable(str(outage), "content_filter"), cost=None, seconds=0.0)
                    return self._decision(request, conversation, stopped)
                return Decision(None, error=cause_of(outage), columns={"finish_reason": "content_filter"})
            except TooLong as cause:
                shorter = None if self.overflow == "truncate" else conversation.shortened()
                if shorter is None:
                    return self._truncation(cause)
                conversation = shorter
            else:
                return self._decision(request, conversation, answer)

    def _decision(self, request: Request, conversation: Conversation, answer: Fetched) -> Decision:
        view = request.view
        action, reply, said = answer.completion.read(view, self.token_limit)
        used = {**token_columns(answer.completion.usage), "cost": answer.cost, "seconds": answer.seconds}
        stored = to_store(conversation, request.memory.stored if request.memory else ())
        columns = {"legal": view.actions, "messages": stored, **said, **used, "cached": answer.cached}
        memory = None
        if view.messages or self.history:
            memory = _History(conversation.after(reply, valid=action is not None), stored)
        return Decision(action, columns=columns, memory=memory)

    def _truncation(self, cause: TooLong) -> Decision:
        """The decision for a full context. It warns once, since too large a `max_tokens` forfeits every episode."""
        reason = f"The context of {self.name} is full. {cause}"
        if not self._warned:
            self._warned = True
            logging.getLogger("sparring").warning("%s Such episodes are forfeited.", reason)
        return Decision(None, truncated=reason)
