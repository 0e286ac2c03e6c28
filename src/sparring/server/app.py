"""The HTTP side of the endpoint: routes, errors, and a server on a background thread. A `Backend` does the rest."""

import asyncio
import json
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.event_loops import BackgroundLoop, result_of
from sparring.core.limits import MB, REQUEST_MB, OverLimit, within_nesting
from sparring.server.apis.base import Body, Json
from sparring.server.apis.chat import ChatCompletions
from sparring.server.apis.messages import Messages
from sparring.server.apis.responses import Responses
from sparring.server.calls import Call, Pending, Refusal

LOOPBACK = "127.0.0.1"
_LOOP = BackgroundLoop("server")
_KEEP_ALIVE = 30  # seconds. Clients drop an idle connection sooner, so none is closed just as it is used.
_JSON: TypeAdapter[Json] = TypeAdapter(Json)
_APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/v1/messages": Messages,  # Anthropic's clients add the /v1 that OpenAI's want in the base URL
}


class Backend(Protocol):
    """What answers the calls. It is used on the server's thread, so it must not block."""

    @property
    def models(self) -> Sequence[str]: ...

    def submit(self, call: Call, *, resent: bool) -> Call:
        """Take a call, and return the one whose reply it gets. With `resent`, its client says that it is a retry."""


def empty_app(check_access: Callable[[Request], object]) -> FastAPI:
    """An app whose errors have the APIs' shapes. `check_access` raises a Refusal for what may not be served."""

    async def admit(request: Request) -> None:
        check_access(request)

    handlers: dict[Any, Any] = {Refusal: _refused, HTTPException: _no_route}
    return FastAPI(openapi_url=None, exception_handlers=handlers, dependencies=[Depends(admit)])


def make_app(backend_of: Callable[[Request], Backend], prefix: str = "") -> FastAPI:
    """The routes, under this prefix. `backend_of` raises a Refusal for a request that may not be served."""
    app = empty_app(backend_of)

    def add_route(path: str, api: type[Body]) -> None:
        @app.post(prefix + path)
        async def answer(request: Request) -> Response:
            backend = backend_of(request)
            body = await read_body(request, api)
            resent = request.headers.get("x-stainless-retry-count", "0") != "0"  # as the official clients count
            reply = await reply_to(backend.submit(body.call(), resent=resent), request)
            if body.stream:
                return Response("".join(body.events(reply)), media_type="text/event-stream")
            return JSONResponse(body.response(reply))

    for path, api in _APIS.items():
        add_route(path, api)

    @app.get(prefix + "/v1/models")
    async def models(request: Request) -> Response:
        """Each entry has the fields of both OpenAI's and Anthropic's."""
        shared = {"object": "model", "type": "model", "owned_by": "sparring", "created": 0}
        names = backend_of(request).models
        data = [{"id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z", **shared} for name in names]
        return JSONResponse({"object": "list", "data": data, "has_more": False})

    return app


async def read_body(request: Request, model: Any) -> Any:
    """The request's JSON as this pydantic model."""
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            REQUEST_MB.check(len(content) / MB, "The request has")
    except OverLimit as error:
        raise Refusal(413, str(error), "request_too_large") from error
    except ClientDisconnect as error:
        raise Refusal(400, "The client has hung up.") from error
    try:
        fields = within_nesting(_JSON.validate_json(content), "The request has")
        json.dumps(fields, allow_nan=False)
        return model.model_validate(fields)
    except ValidationError as error:
        raise Refusal(400, registry.explain(error)[:500]) from error
    except (SparringError, ValueError) as error:
        raise Refusal(400, str(error)) from error


class Server:
    """Serves an app from the moment that it is made. Port 0 takes any free one."""

    def __init__(self, app: FastAPI, host: str = LOOPBACK, port: int = 0, *, keep_alive: bool = True) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise SparringError(f"Cannot listen on port {port} of {host}: {error}.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply would wait 40 ms for an ACK
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        headers = [] if keep_alive else [("Connection", "close")]
        config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False, headers=headers)
        config.timeout_keep_alive, config.timeout_graceful_shutdown = _KEEP_ALIVE, 1
        self._server = uvicorn.Server(config)
        self._serving = _LOOP.start(self._server.serve([listener]))

    def close(self) -> None:
        self._server.should_exit = True
        result_of(self._serving)


async def reply_to(call: Pending, request: Request) -> Any:
    replied, hung_up = asyncio.wrap_future(call.reply), asyncio.ensure_future(request.receive())
    replied.add_done_callback(lambda done: done.exception())  # or asyncio would log one that nobody waits for
    either: list[asyncio.Future[Any]] = [replied, hung_up]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    call.abandoned = hung_up.done()
    hung_up.cancel()
    if call.abandoned:
        raise Refusal(400, "The client has hung up.")
    return replied.result()


async def _refused(request: Request, refusal: Refusal) -> Response:
    anthropic = "anthropic-version" in request.headers or "/messages" in request.url.path
    return JSONResponse((Messages if anthropic else Body).error(refusal), refusal.status)


async def _no_route(request: Request, error: HTTPException) -> Response:
    paths = (route.path.rpartition("}")[2] for route in request.app.routes)
    routes = ", ".join(path for path in paths if not path.startswith("/v1/v1"))
    return await _refused(request, Refusal(error.status_code, f"{error.detail}. This server has {routes}."))
