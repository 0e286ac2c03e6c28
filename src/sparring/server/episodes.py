"""The endpoints of outside agents: each episode has an address of its own, on one server in this process."""

import os
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from fastapi import Request
from pydantic import BaseModel, FiniteFloat

from sparring.core.errors import unknown
from sparring.games.base import AGENT, is_finite
from sparring.server.app import Server, make_app, read_body
from sparring.server.calls import Call, Refusal

_PREFIX = "/episodes/{token}"
_OPEN: dict[str, "Endpoint"] = {}  # by the token in the address, which no other episode can guess
_STARTING = threading.Lock()


def _ended() -> Refusal:
    return Refusal(410, "This address is of an episode that has ended. Use each episode's own `base_url`.")


class News(NamedTuple):
    """What an agent has done since it was last looked at."""

    calls: list[Call]
    rewards: list[tuple[Call, float]]
    ended: bool


class Endpoint:
    """One episode's address, where its agent's calls wait until the runner takes them.

    Args:
        roles: The models that a call may name. Without any, every name is the same role.

    Attributes:
        news: Done once there is something to `take`.
    """

    def __init__(self, roles: Sequence[str]) -> None:
        self._roles, self.models = roles, list(roles) or [AGENT]
        self._token, self._lock = secrets.token_hex(16), threading.Lock()
        self._calls: list[Call] = []
        self._taken, self._agent_ended = 0, False
        self._rewards: list[tuple[Call, float]] = []
        self.news: Future[None] = Future()
        with _STARTING:
            self.base_url = f"{_server(os.getpid()).url}{_PREFIX.format(token=self._token)}/v1"
        _OPEN[self._token] = self

    def submit(self, call: Call, *, resent: bool) -> Call:
        """A request that its client gave up on and sent again is the same call, with one reply and one row."""
        if self._roles and call.model not in self._roles:
            problem = unknown("role", call.model, self._roles)
            raise Refusal(404, f"The `model` of a call must be one of the task's `roles`. {problem}", "model_not_found")
        with self._lock:
            if self._agent_ended or self._token not in _OPEN:
                raise _ended()
            same = [earlier for earlier in self._calls if earlier.asks_the_same(call)]
            # The reply may have left just as the client gave up, and then only the client knows.
            if lost := [earlier for earlier in same if earlier.abandoned] or (same[-1:] if resent else []):
                lost[0].abandoned = False
                return lost[0]
            self._calls.append(call)
            wake(self.news)
        return call

    def reward_call(self, response: Any, reward: float) -> None:
        """Add a reward to one call, which is named by its response or by that response's id."""
        name = str(getattr(response, "id", response))
        if not is_finite(reward):
            raise ValueError(f"The reward of a call must be a finite number, not {reward!r:.60}.")
        with self._lock:
            replied = [call for call in self._calls if call.reply.done() and not call.reply.exception()]
            call = next((call for call in replied if name.endswith(call.reply.result().key)), None)
            if call is None:
                raise ValueError(f"No response of this episode has the id {name!r:.60}.")
            self._rewards.append((call, float(reward)))

    def take(self) -> News:
        with self._lock:
            calls, self._taken = self._calls[self._taken :], len(self._calls)
            rewards, self._rewards = self._rewards, []
            self.news = Future()
            return News(calls, rewards, self._agent_ended)

    def agent_ends(self) -> None:
        with self._lock:
            self._agent_ended = True
            wake(self.news)

    @property
    def hung_up(self) -> bool:
        """Whether the agent has dropped a call before its reply."""
        return any(call.abandoned for call in self._calls)

    def close(self) -> None:
        """Refuse the calls that are waiting, and all later ones."""
        with self._lock:
            _OPEN.pop(self._token, None)
            for call in self._calls:
                call.refuse(_ended())


def wake(news: Future[None]) -> None:
    with suppress(InvalidStateError):  # it is awake
        news.set_result(None)


class _CallReward(BaseModel):
    id: str
    reward: FiniteFloat


def _endpoint_of(request: Request) -> Endpoint:
    if endpoint := _OPEN.get(request.path_params["token"]):
        return endpoint
    raise _ended()


@cache
def _server(process: int) -> Server:
    """One for each process, since a fork inherits no thread."""
    app = make_app(_endpoint_of, _PREFIX)

    @app.post(f"{_PREFIX}/v1/rewards")
    async def reward_call(request: Request) -> dict[str, Any]:
        endpoint, body = _endpoint_of(request), await read_body(request, _CallReward)
        try:
            endpoint.reward_call(body.id, body.reward)
        except ValueError as error:
            raise Refusal(404, str(error)) from error
        return body.model_dump()

    return Server(app, keep_alive=False)  # agents drop their clients unclosed, which would pile up open sockets
