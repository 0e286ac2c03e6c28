"""One try at one request, and what its failure means."""

import asyncio
import json
import re
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import parse_qsl

from sparring.background import Background
from sparring.errors import Outage, SparringError
from sparring.policies.api.address import KEY_ADVICE, hide, is_openai_host
from sparring.policies.api.wire import Completion

LOOP = Background("api")
_CONNECT_SECONDS = 10
_CAUSE_LENGTH = 400
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")
_TOO_LONG = re.compile(r"context[ _-](length|size|window)|max[_-]model[_-]len|(prompt|input) is too long", re.I)
_WRONG_PLACE = "Check the model's name, and the URL, which usually ends in /v1."
_HOPELESS = {401: "Check the key.", 402: "Check the account's credit.", 404: _WRONG_PLACE, 405: _WRONG_PLACE}


class Unavailable(Outage):
    """Another try may work. `wait` is how many seconds the server asked for, if it did."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class Refused(Outage):
    """The server will not take this request. It may take others."""


class TooLong(Exception):
    """The prompt does not fit the model's context."""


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

    async def ask(self, body: Mapping[str, Any], seconds: float) -> Completion:
        """After `seconds` the connection is closed, so a late answer never arrives."""
        import openai

        failure: Exception
        try:
            async with asyncio.timeout(seconds):
                options = {"headers": self._headers}
                return self._read(await self._client.post("/chat/completions", cast_to=str, body=body, options=options))
        except TimeoutError:
            failure = Unavailable(f"{self.url} did not answer in time (the settings `timeout` and `deadline`).")
        except openai.APIStatusError as error:
            failure = self._judge(error.status_code, error.response.text, error.response.headers)
        except openai.APIConnectionError as error:
            said = str(error.__cause__ or "") or error.message
            failure = Unavailable(f"The connection to {self.url} failed: {self._quote(said)}")
        raise failure  # out here it is not chained to the client's error, which a traceback would print

    def _read(self, text: str) -> Completion:
        with suppress(ValueError, RecursionError):
            completion = Completion.model_validate(hide(json.loads(text), self._key))
            if completion.choices[0].finish_reason not in ("error", "abort"):
                return completion
        raise Unavailable(f"{self.url} answered with no chat completion: {self._quote(text)}")

    def _judge(self, status: int, text: str, headers: Mapping[str, str]) -> Exception:
        cause = f"{self.url} answered {status}: {self._quote(text)}"
        if status in (408, 409, 429) or status >= 500:
            return Unavailable(cause, _retry_after(headers))
        if status == 401 and not self._key:
            return SparringError(f"{cause} No key was sent. {KEY_ADVICE}")
        if status in _HOPELESS:
            return SparringError(f"{cause} {_HOPELESS[status]}")
        return TooLong(cause) if status == 413 or _TOO_LONG.search(text) else Refused(cause)

    def _quote(self, text: str) -> str:
        """The server's own words in one line, from any of the usual shapes of an error."""
        said: Any = text
        with suppress(ValueError, RecursionError):
            said = hide(json.loads(text), self._key)
        for name in ("error", "detail", "message"):
            said = said.get(name) or said if isinstance(said, dict) else said
        words = hide(str(said), self._key)
        if words.lstrip().startswith("<"):
            words = re.sub(r"<[^<>]*>", " ", words)
        words = " ".join(words.split()) or "no reason given"
        return words[:_CAUSE_LENGTH] + "..." if len(words) > _CAUSE_LENGTH else words.rstrip(".") + "."


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None
