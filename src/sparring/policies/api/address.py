"""Where a model is, which key may go there, and how that key stays out of everything else."""

import html
import json
import os
import re
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from sparring.errors import SparringError

_USUAL_VARIABLE = "OPENAI_API_KEY"
KEY_ADVICE = "Put the key in an environment variable, and name that variable in the setting api_key_env."


def locate(model: str, url: str | None) -> tuple[str, str]:
    """The model and the base URL, from `MODEL@URL` or from both. No message repeats a URL, which may hold a key."""
    if joined := re.fullmatch(r"(.*?)@(https?://.*)", model, re.IGNORECASE | re.DOTALL):
        if url is not None:
            raise SparringError("An API model has its URL twice: after the @, and in the setting url. Keep one.")
        model, url = joined.groups()
    if not model.strip() or url is None or not _origin(url := url.strip()):
        raise SparringError(
            "An API model needs a name and an http:// or https:// URL, as in api:MODEL@http://localhost:8000/v1."
        )
    parts = urlsplit(url)
    # Refused and not just hidden, as commands store a policy's name as it was typed.
    names = {name for name, _ in parse_qsl(parts.query, keep_blank_values=True)} - {"api-version"}
    if "@" in url.partition("://")[2].partition("/")[0] or names or parts.fragment or "/sk-" in parts.path:
        raise SparringError(
            f"The URL of an API model cannot hold a key, a password, or a query other than api-version. {KEY_ADVICE}"
        )
    return model.strip(), parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions")).geturl()


def is_openai_host(url: str) -> bool:
    """Whether the user's OPENAI_* variables are meant for this URL."""
    return _origin(url) in {_origin("https://api.openai.com"), _origin(os.environ.get("OPENAI_BASE_URL", ""))}


def find_key(url: str, variable: str | None) -> str:
    """The key to send, which is empty if there is none."""
    if variable is None:
        variable = _USUAL_VARIABLE
        if not (is_openai_host(url) and os.environ.get(variable, "").strip()):
            return ""
    if not (key := os.environ.get(variable, "").strip()):
        if re.fullmatch(r"[A-Z_][A-Z\d_]*", variable):
            raise SparringError(f"The environment variable {variable} is not set. Set it to the API key.")
        raise SparringError(f"api_key_env is not the name of an environment variable that is set. {KEY_ADVICE}")
    if not (key.isascii() and key.isprintable()):
        raise SparringError(f"The key in {variable} has a character that cannot be sent. Copy it again.")
    return key


def check_keyless(settings: list[Any], key: str) -> None:
    """Settings are written to a run's folder."""
    if any(hide(settings, secret) != hide(settings, "") for secret in (key, os.environ.get(_USUAL_VARIABLE, ""))):
        raise SparringError(f"The name, URL or settings of an API model hold the key itself. {KEY_ADVICE}")


def hide(content: Any, key: str) -> Any:
    """JSON content without the key, and without the lone surrogates that no table can hold."""
    if isinstance(content, dict):
        return {hide(name, key): hide(inner, key) for name, inner in content.items()}
    if isinstance(content, list):
        return [hide(inner, key) for inner in content]
    if not isinstance(content, str):
        return content
    if len(key) > (8 if key.isalpha() else 4):  # or it is a stand-in, such as "anything", that a reply may well say
        escaped = json.dumps(key)[1:-1]
        for spelling in (key, escaped, escaped.replace("/", r"\/"), quote(key), quote(key, safe=""), html.escape(key)):
            content = content.replace(spelling, "[key]")
    return content.encode(errors="replace").decode()


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        return None
    sound = parts.scheme in ("http", "https") and url.isprintable() and " " not in url
    return (parts.scheme, parts.hostname, port) if sound and parts.hostname else None
