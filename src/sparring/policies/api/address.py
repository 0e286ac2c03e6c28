"""An API model's URL and key: which key may go to which host, and how it stays out of everything else."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.redaction import mark_secret, mask
from sparring.core.specs import split_call

_USUAL_VARIABLE = "OPENAI_API_KEY"
_MAY_NAME_A_MODEL = re.compile(r"^api[:(]|^\S+\.toml\(|=\s*api:\S+@", re.IGNORECASE)
KEY_ADVICE = "Put the key in an environment variable, and name that variable in the setting api_key_env."


def locate(model: str, url: str | None) -> tuple[str, str]:
    """The model and the base URL, from `MODEL@URL` or from both. No message repeats a URL, which may hold a key."""
    if joined := re.fullmatch(r"(.*?)@(https?://.*)", model, re.IGNORECASE | re.DOTALL):
        if url is not None:
            raise SparringError("An API model has its URL twice: after the @, and in the setting url. Keep one.")
        model, url = joined.groups()
    url = (url or "").strip()
    if not model.strip() or not _origin(url):
        raise SparringError(
            "An API model needs a name and an http:// or https:// URL, as in api:MODEL@http://localhost:8000/v1."
        )
    parts = urlsplit(url)
    if re.search(r"""[(){}'"=]""", parts.path):
        raise SparringError(
            "The settings of an API model run into its URL. Write them in brackets that close, as in "
            f"api:MODEL@URL(max_tokens=100). {KEY_ADVICE}"
        )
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
    key = _read_variable(variable)
    if not key:
        raise SparringError(f"The environment variable {variable} is not set. Set it to the API key.")
    if not (key.isascii() and key.isprintable()):
        raise SparringError(f"The key in {variable} has a character that cannot be sent. Copy it again.")
    mark_secret(variable)
    return key


def check_keyless(settings: list[Any], key: str) -> None:
    """Refuse settings that hold a key, since they are written to a run's folder."""
    if any(hide(settings, secret) != hide(settings, "") for secret in (key, os.environ.get(_USUAL_VARIABLE, ""))):
        raise SparringError(f"The name, URL or settings of an API model hold the key itself. {KEY_ADVICE}")


def refuse_keys(settings: Any) -> None:
    """Check every API model that is named anywhere in these settings, before a message or a file repeats them.

    Building a model checks it too, but one that is overridden or only used later is stored without being built.
    """
    for given in _api_models(settings):
        model, url, body = str(given.get("model", "unnamed")), given.get("url"), given.get("extra_body")
        if url is not None or "://" in model:
            locate(model, None if url is None else str(url))
        if "api_key" in given or (isinstance(body, Mapping) and "api_key" in body):
            raise SparringError(f"An API model's settings are stored, so they cannot hold a key. {KEY_ADVICE}")
        check_keyless([*given.values()], _read_variable(str(given.get("api_key_env") or _USUAL_VARIABLE)))


def hide(content: Any, key: str) -> Any:
    """JSON content without the key, and without the lone surrogates that no table can hold."""
    if isinstance(content, dict):
        return {hide(name, key): hide(inner, key) for name, inner in content.items()}
    if isinstance(content, list):
        return [hide(inner, key) for inner in content]
    if not isinstance(content, str):
        return content
    return mask(content, key).encode(errors="replace").decode()


def _read_variable(variable: str) -> str:
    """Its value, or "" if it is not set. What does not look like a variable's name may be the key itself."""
    key = os.environ.get(variable, "").strip()
    if not key and not re.fullmatch(r"[A-Z_][A-Z\d_]*", variable):
        raise SparringError(f"api_key_env is not the name of an environment variable that is set. {KEY_ADVICE}")
    return key


def _api_models(value: Any) -> Iterator[dict[str, Any]]:
    """The settings of each API model in it. Any other unreadable name is left for whatever builds it to refuse."""
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    name = value.get("kind") if isinstance(value, Mapping) else value
    if isinstance(name, str):
        if _MAY_NAME_A_MODEL.search(name):
            split_call(name)  # raises if its brackets do not close, which would hide a key from the checks
        with suppress(SparringError):
            head, arguments = split_call(name)
            inner = [*inner, *arguments.values()]
            if head.partition(":")[0] == "api" or head.lower().endswith(".toml"):
                cls, given = registry.parse("policy", value)
                if registry.name_of("policy", cls) == "api":
                    yield given
    for part in inner:
        yield from _api_models(part)


def _origin(url: str) -> tuple[str, str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        return None
    sound = parts.scheme in ("http", "https") and url.isprintable() and " " not in url
    return (parts.scheme, parts.hostname, port) if sound and parts.hostname else None
