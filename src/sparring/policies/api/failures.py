"""What a server's error means, in each provider's words."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from sparring.core.errors import Fatal, Outage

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


def model_fault(error: str) -> str | None:
    """The finish reason, if this error says that the model did reply, and that its reply could not be used."""
    if _MALFORMED.search(error):
        return "malformed_call"
    return "content_filter" if _REPLY_FILTERED.search(error) else None


def classify(status: int, error: str, headers: Mapping[str, str], cause: str) -> Exception:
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
