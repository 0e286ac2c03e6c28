"""Masks the secrets of the environment in text that goes to a model, a file or the terminal."""

import html
import json
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?(_|\d|$)|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|COOKIE)(_|$)"
    r"|_PWD$|WEBHOOK|CONNECTION_STRING",
    re.IGNORECASE,
)
_ADDRESS_NAME = re.compile(r"UR[LI]|DSN|PROXY|ENDPOINT", re.IGNORECASE)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_marked: set[str] = set()


def mark_secret(variable: str) -> None:
    """Treat this environment variable as a secret, whatever it is called."""
    _marked.add(variable)


def redact(text: str) -> str:
    """The text with `[NAME]` in place of the value of each variable that is named like a secret."""
    return redactor()(text)


def redactor() -> Callable[[str], str]:
    """As `redact`, for many texts: it reads the environment only once."""
    secrets = sorted(_secrets(), key=lambda found: -len(found[1]))  # one may be part of another

    def hide(text: str) -> str:
        for name, secret in secrets:
            text = mask(text, secret, f"[{name}]")
        return text

    return hide


def without_passwords(text: str) -> str:
    """The text without the user's name and password of any URL in it."""
    return _PASSWORD_IN_ADDRESS.sub("://[password]@", text)


def has_password(text: str) -> bool:
    """Whether it holds a URL with a user's name and password."""
    return bool(_PASSWORD_IN_ADDRESS.search(text))


def holds_secret(text: str) -> bool:
    return redact(text) != text or has_password(text)


def mask(text: str, secret: str, label: str = "[key]") -> str:
    """The text with the label in place of the secret, as it is or as Python, JSON, a URL or HTML would spell it."""
    for spelling in _spellings(secret):
        text = text.replace(spelling, label)
    return text


@cache
def _spellings(secret: str) -> tuple[str, ...]:
    if len(secret) <= (8 if secret.isalpha() else 4):  # a stand-in, such as "anything", that any text may well hold
        return ()
    escaped = json.dumps(secret)[1:-1]
    in_text = (secret, repr(secret)[1:-1], escaped, escaped.replace("/", r"\/"))
    return tuple(dict.fromkeys((*in_text, quote(secret), quote(secret, safe=""), html.escape(secret))))


def _secrets() -> Iterator[tuple[str, str]]:
    for name in os.environ:
        if name in _marked or _names_a_secret(name):
            value = os.environ.get(name, "").strip()
            if name in _marked or not _is_a_setting(value):
                yield name, value
        elif _names_an_address(name) and (found := _PASSWORD_IN_ADDRESS.search(os.environ.get(name, ""))):
            yield name, unquote(found[1])
            yield name, found[1]


def _is_a_setting(value: str) -> bool:
    """Such as MAX_TOKENS=16384, or the path in SSH_AUTH_SOCK."""
    return (value.isdigit() and len(value) < 8) or (value.startswith("/") and os.access(value, os.F_OK))


_names_a_secret = cache(_SECRET_NAME.search)
_names_an_address = cache(_ADDRESS_NAME.search)
