"""One try at one request."""

import asyncio
import json
import re
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from pydantic import ValidationError

from sparring.core.errors import Fatal
from sparring.core.event_loops import BackgroundLoop
from sparring.policies.api.address import KEY_ADVICE, hide, is_openai_host
from sparring.policies.api.failures import Filtered, Unavailable, classify, model_fault
from sparring.policies.api.wire import Completion, Usage

LOOP = BackgroundLoop("api")
_CONNECT_SECONDS = 10
_CAUSE_LENGTH = 400
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")


class Result(NamedTuple):
    """How a try ended. It is `billable` unless the server never saw it, or turned it away before the model did."""

    outcome: Completion | Exception
    usage: Usage | None = None
    billable: bool = True


class Server:
    """Nothing that it returns or raises holds the key."""

    def __init__(self, url: str, key: str) -> None:
        import openai

        self.url, self._key = url, key
        base, _, query = url.partition("?")
        self._client = client = openai.AsyncOpenAI(
            base_url=base,
            default_query=dict(parse_qsl(query)),
            api_key="unused",  # or it would read OPENAI_API_KEY, whatever the host
            max_retries=0,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
        )
        # The client also makes headers from other OPENAI_* variables.
        private = [] if is_openai_host(url) else [h for h in client.default_headers if h.lower() not in _PLAIN_HEADERS]
        self._headers = dict.fromkeys(private, openai.omit) | {"Authorization": f"Bearer {key}" if key else openai.omit}
        weakref.finalize(self, lambda: LOOP.start(client.close())).atexit = False

    async def ask(self, body: Mapping[str, Any], seconds: float) -> Result:
        """After `seconds` the connection is closed, so a late answer never arrives.

        A failure is returned. Raised here, it would be chained to the client's error, which a traceback would print.
        """
        import openai

        try:
            async with asyncio.timeout(seconds):
                options = {"headers": self._headers}
                text = await self._client.post("/chat/completions", cast_to=str, body=body, options=options)
        except TimeoutError:
            return Result(Unavailable(f"{self.url} did not answer in time (the settings `timeout` and `deadline`)."))
        except openai.APIStatusError as error:
            return self._read(error.status_code, error.response.text, error.response.headers)
        except openai.APIConnectionError as error:
            said = _quote(hide(str(error.__cause__ or "") or error.message, self._key))
            unsent = type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
            return Result(Unavailable(f"The connection to {self.url} failed: {said}"), billable=not unsent)
        return self._read(200, text, {})

    def _read(self, status: int, text: str, headers: Mapping[str, str]) -> Result:
        content = hide(text, self._key)
        with suppress(ValueError, RecursionError):
            content = hide(json.loads(text), self._key)
        if isinstance(content, list) and len(content) == 1:  # Gemini's errors
            [content] = content
        usage = Usage.read(_part(content, "usage"))
        if status == 200:
            return Result(self._completion(content, usage), usage)
        cause = f"{self.url} answered {status}: {_quote(content)}"
        if status == 401 and not self._key:
            return Result(Fatal(f"{cause} No key was sent. {KEY_ADVICE}"), billable=False)
        outcome = _explain(status, content, headers, cause, usage)
        return Result(outcome, usage, status == 408 or status >= 500 or isinstance(outcome, Completion | Filtered))

    def _completion(self, content: Any, usage: Usage | None) -> Completion | Exception:
        """A gateway that has already sent its status puts a later error into the body, with the status as its code."""
        choices = _part(content, "choices")
        choice = choices[0] if isinstance(choices, list) and choices else None
        error = _part(content, "error") or _part(choice, "error")
        if not error and not choice and isinstance(content, dict):
            error = content
        with suppress(ValidationError):
            if not error and not (completion := Completion.model_validate(content)).broke_off:
                return completion
        cause = f"{self.url} answered with no chat completion: {_quote(error or content)}"
        code = str(_part(error, "code"))
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500
        # Not the whole body, in which the model's own words could pass for an error.
        return _explain(status, {"error": error, "reason": _part(choice, "native_finish_reason")}, {}, cause, usage)


def _explain(
    status: int, content: Any, headers: Mapping[str, str], cause: str, usage: Usage | None
) -> Completion | Exception:
    error = json.dumps(content, ensure_ascii=False)
    if finish_reason := model_fault(error):
        written = _part(_part(content, "error"), "failed_generation")
        return Completion.unusable(str(written or cause), finish_reason, usage)
    return classify(status, error, headers, cause)


def _part(content: Any, name: str) -> Any:
    return content.get(name) if isinstance(content, dict) else None


def _quote(said: Any) -> str:
    """The server's own words in one line, from any of the usual shapes of an error."""
    for name in ("error", "detail", "message"):
        said = _part(said, name) or said
    words = str(said)
    if words.lstrip().startswith("<"):
        words = re.sub(r"<[^<>]*>", " ", words)
    words = " ".join(words.split()) or "no reason given"
    return words[:_CAUSE_LENGTH] + "..." if len(words) > _CAUSE_LENGTH else words.rstrip(".") + "."
