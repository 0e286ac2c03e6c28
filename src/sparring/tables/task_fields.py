"""The columns `task_fields` and `episode_metrics`: JSON text, of a bounded size and without secrets.

They are text, and no columns of their own, so that a field may have any name and any shape, in any file format.
"""

import json
import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from sparring.core.redaction import redact, without_passwords
from sparring.tables.cells import decoded

TASK_FIELDS, EPISODE_METRICS = "task_fields", "episode_metrics"
_MOST_FIELDS, _LONGEST_NAME = 100, 80
_LONGEST_FIELD, _LONGEST_ROW = 4000, 16_000  # characters
_SEARCHED = 10 * _LONGEST_FIELD  # characters of a field, so that a huge one costs no more time than that
# Narrower than the names of secret variables: in a row, `answer_key`, `tokens` and `secret` are ordinary.
_CREDENTIAL = re.compile(
    r"((api|access|secret|private)[-_ ]?key|(access|auth|api|bearer|refresh|session|hf|github)[-_ ]?token"
    r"|client[-_ ]?secret|password|passwd|credentials?|authorization)$",
    re.IGNORECASE,
)


def fields_text(fields: Mapping[Any, Any], hide: Callable[[str], str] = redact) -> str | None:
    """A task's fields as one JSON object, or None if there are none. A field that is too long becomes cut text.

    Args:
        hide: Masks the secrets in a text.
    """
    values = _without_credentials({str(name): _plain(x) for name, x in islice(fields.items(), _MOST_FIELDS)})
    if not any(isinstance(value, str) and len(value) > _LONGEST_FIELD for value in values.values()):
        text = _dumped(values)
        if len(text) <= _LONGEST_FIELD and without_passwords(hide(text)) == text:  # the usual case
            return text if values else None
    written = {name: value if isinstance(value, str) else _dumped(value) for name, value in values.items()}
    # Before the cut, which could split a secret.
    masked = {name: without_passwords(hide(own[:_SEARCHED])) for name, own in written.items()}
    most = _LONGEST_FIELD
    while sum(min(len(own), most) for own in masked.values()) > _LONGEST_ROW:
        most //= 2
    kept = {name: _cut(own, most, unread=max(len(written[name]) - _SEARCHED, 0)) for name, own in masked.items()}
    return _dumped({_cut(hide(x), _LONGEST_NAME): values[x] if kept[x] == written[x] else kept[x] for x in values})


def metrics_text(metrics: Mapping[str, float]) -> str | None:
    """An episode's reward parts and metrics as one JSON object, or None if there are none."""
    return _dumped(metrics) if metrics else None


def read_object(cell: Any) -> dict[str, Any]:
    """What a cell of such a column holds. Another tool's log may use the name for something else."""
    value = decoded(cell)
    return value if isinstance(value, dict) else {}


def _plain(value: Any) -> Any:
    """The value as strict JSON holds it, or else its text."""
    if isinstance(value, str | int):
        return value
    try:
        return json.loads(json.dumps(value, default=_stand_in), object_hook=_without_credentials, parse_constant=str)
    except RecursionError:
        return "[nested too deeply]"
    except (TypeError, ValueError):  # it has tuples for keys, or holds itself
        return str(value)


def _stand_in(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _without_credentials(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: "[hidden]" if _CREDENTIAL.search(name) else value for name, value in fields.items()}


def _cut(text: str, most: int, unread: int = 0) -> str:
    left_out = len(text[most:]) + unread
    return f"{text[:most]}[… {left_out:,} characters left out]" if left_out else text


def _dumped(value: Any) -> str:
    """No table can hold half a character."""
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()
