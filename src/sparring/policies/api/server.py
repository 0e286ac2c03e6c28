"""The HTTP client: one try at one request, and what a server's error means in each provider's words."""

import asyncio
import json
import re
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from pydantic import ValidationError

from sparring.core.errors import Fatal, Outage
from sparring.core.event_loops import BackgroundLoop
from sparring.policies.api.address import KEY_ADVICE, hide, is_openai_host
from sparring.policies.api.wire import ChatCompletion, Usage

LOOP = BackgroundLoop("api")
_CONNECT_SECONDS = 10
_CAUSE_LENGTH = 400
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")

_MALFORMED = re.compile(
    r"tool_use_failed|failed_generation"  # Groq
    r"|error parsing tool call|failed to parse tool call|tool call parsing failed"  # Ollama, llama.cpp
    r"|XML syntax error on line|expected element type"  # Ollama, for Qwen and GLM
    r"|failed to parse input at pos|model produced output that does not match"  # llama.cpp
    r"|model produced invalid content"  # OpenAI
    r"|malformed_function_call",  # Gemini
    re.IGNORECASE,
)
_REPLY_FILTERED = re.compile(
    r"output blocked by content filter"  # Anthropic
    r"|output data may contain inappropriate",  # Alibaba
    re.IGNORECASE,
)
_PROMPT_FILTERED = re.compile(
    r"content[ _](filter|policy|management policy)|violat\w+ (our )?usage (polic|guidelines)"  # Azure, OpenAI, xAI
    r"|requires moderation|prohibited_content"  # OpenRouter, Gemini
    r"|content exists risk|data_inspection_failed",  # DeepSeek, Alibaba
    re.IGNORECASE,
)
_TOO_LONG = re.compile(
    # Not llama.cpp's "context size has been exceeded", which speaks of the memory that all requests share.
    r"context[ _-](length|size(?! has been exceeded)|window|limit)|max[_-]model[_-]len|maximum model length"
    r"|(prompt|input) (is )?too long"  # Anthropic, Bedrock, Ollama
    r"|input token count.{0,40}exceeds the maximum"  # Gemini
    r"|maximum prompt length"  # xAI
    r"|reduce the length of the messages"  # Groq
    r"|maximum allowed input length|input tokens exceed the configured limit"  # OpenRouter, OpenAI
    r"|exceeded model token limit|range of input length"  # Kimi, Alibaba
    r"|too many input tokens|total number of tokens in the prompt"  # Bedrock, Cohere
    r"|tokens\) exceeds the maximum allowed length|prompt exceeds max length"  # SGLang, GLM
    r"|content': string too long"  # OpenAI, for one message
    r"|max_tokens must be at least 1, got -"  # vLLM, where no limit is sent
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",  # Text Generation Inference, Together
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit_reached"  # OpenAI's codes. Gemini's passing 429 has the same message.
    r"|credit balance is too low|reached your specified .{0,20}usage limits"  # Anthropic
    r"|used all available credits|key limit exceeded|insufficient balance",  # xAI, OpenRouter, Kimi
    re.IGNORECASE,
)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')  # Gemini
_WRONG_PLACE = "Check the model's name, and the URL, which usually ends in /v1."
_HOPELESS = {401: "Check the key.", 402: "Check the account's credit.", 404: _WRONG_PLACE, 405: _WRONG_PLACE}


class Unavailable(Outage):
    """Another try may work. `wait` is how many seconds the server asked for, if it did."""

    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class Refused(Outage):
    """The server will not take this request. It may take others."""


class Filtered(Refused):
    """A content filter has stopped the prompt."""


class TooLong(Exception):
    """The prompt does not fit the model's context."""


class Attempt(NamedTuple):
    """How a try ended. It is `billable` unless the server never saw it, or turned it away before the model did."""

    outcome: ChatCompletion | Exception
    usage: Usage | None = None
    billable: bool = True


class Server:
    """A client for one server. Nothing that it returns or raises holds the key.

    Attributes:
        next_start: No request may start before this time, in any session.
        has_accepted: It has taken a request with the policy's settings, now or in an earlier run.
    """

    def __init__(self, url: str, key: str) -> None:
        import openai

        self.url, self._key = url, key
        self.next_start, self.has_accepted = 0.0, False
        base, _, query = url.partition("?")
        self._client = client = openai.AsyncOpenAI(
            base_url=base,
            default_query=dict(parse_qsl(query)),
            api_key="unused",  # or it would read OPENAI_API_KEY, whatever the host
            max_retries=0,  # each try must be reserved in the budget, so `Traffic` retries, with tenacity
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
        )
        # The client also makes headers from other OPENAI_* variables.
        private = [] if is_openai_host(url) else [h for h in client.default_headers if h.lower() not in _PLAIN_HEADERS]
        self._headers = dict.fromkeys(private, openai.omit) | {"Authorization": f"Bearer {key}" if key else openai.omit}
        weakref.finalize(self, lambda: LOOP.start(client.close())).atexit = False

    async def ask(self, body: Mapping[str, Any], seconds: float) -> Attempt:
        """Send one request. After `seconds` the connection is closed, so a late answer never arrives.

        A failure is returned. Raised here, it would be chained to the client's error, which a traceback would print.
        """
        import openai

        try:
            async with asyncio.timeout(seconds):
                options = {"headers": self._headers}
                text = await self._client.post("/chat/completions", cast_to=str, body=body, options=options)
        except TimeoutError:
            return Attempt(Unavailable(f"{self.url} did not answer in time (the settings `timeout` and `deadline`)."))
        except openai.APIStatusError as error:
            return self._read(error.status_code, error.response.text, error.response.headers)
        except openai.APIConnectionError as error:
            said = _quote(hide(str(error.__cause__ or "") or error.message, self._key))
            unsent = type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
            return Attempt(Unavailable(f"The connection to {self.url} failed: {said}"), billable=not unsent)
        return self._read(200, text, {})

    def _read(self, status: int, text: str, headers: Mapping[str, str]) -> Attempt:
        content = hide(text, self._key)
        with suppress(ValueError, RecursionError):
            content = hide(json.loads(text), self._key)
        if isinstance(content, list) and len(content) == 1:  # Gemini's errors
            [content] = content
        usage = Usage.read(_part(content, "usage"))
        if status == 200:
            return Attempt(self._completion(content, usage), usage)
        cause = f"{self.url} answered {status}: {_quote(content)}"
        if status == 401 and not self._key:
            return Attempt(Fatal(f"{cause} No key was sent. {KEY_ADVICE}"), billable=False)
        outcome = _explain(status, content, headers, cause, usage)
        return Attempt(outcome, usage, status == 408 or status >= 500 or isinstance(outcome, ChatCompletion | Filtered))

    def _completion(self, content: Any, usage: Usage | None) -> ChatCompletion | Exception:
        """A gateway that has already sent its status puts a later error into the body, with the status as its code."""
        choices = _part(content, "choices")
        choice = choices[0] if isinstance(choices, list) and choices else None
        error = _part(content, "error") or _part(choice, "error")
        if not error and not choice and isinstance(content, dict):
            error = content
        with suppress(ValidationError):
            completion = None if error else ChatCompletion.model_validate(content)
            if completion is not None and not completion.broke_off:
                return completion
        cause = f"{self.url} answered with no chat completion: {_quote(error or content)}"
        code = str(_part(error, "code"))
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 500
        # Not the whole body, in which the model's own words could pass for an error.
        return _explain(status, {"error": error, "reason": _part(choice, "native_finish_reason")}, {}, cause, usage)


def _explain(
    status: int, content: Any, headers: Mapping[str, str], cause: str, usage: Usage | None
) -> ChatCompletion | Exception:
    """An error's outcome: a completion if the model did reply, in a way that could not be used, or an exception."""
    error = json.dumps(content, ensure_ascii=False)
    for pattern, finish_reason in ((_MALFORMED, "malformed_call"), (_REPLY_FILTERED, "content_filter")):
        if pattern.search(error):
            written = _part(_part(content, "error"), "failed_generation")
            return ChatCompletion.unusable(str(written or cause), finish_reason, usage)
    return _classify(status, error, headers, cause)


def _classify(status: int, error: str, headers: Mapping[str, str], cause: str) -> Exception:
    """The exception for an error's status and text, with `cause` as its message."""
    wait = _asked_wait(headers, error)
    if status == 402 and wait is not None:  # OpenRouter, while requests in flight hold the credit
        return Unavailable(cause, wait)
    if _NO_CREDIT.search(error):
        return Fatal(f"{cause} {_HOPELESS[402]}")
    if status == 429 or "rate_limit_exceeded" in error:  # Groq's 413 is a limit on tokens a minute
        return Unavailable(cause, wait)
    if status in _HOPELESS:
        return Fatal(f"{cause} {_HOPELESS[status]}")
    if status == 413 or _TOO_LONG.search(error):
        return TooLong(cause)
    if _PROMPT_FILTERED.search(error):
        return Filtered(cause)
    return Unavailable(cause, wait) if status in (408, 409) or status >= 500 else Refused(cause)


def _asked_wait(headers: Mapping[str, str], error: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    delay = _RETRY_DELAY.search(error)
    return float(delay[1]) + 1 if delay else None  # it is rounded down to whole seconds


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
