"""A result in words: one line for `repr`, and a table for a notebook. Both are short, whatever the result holds."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sparring.core.errors import printable

SHOWN_ROWS = 20
_COLUMNS, _NOTES, _ITEMS = 30, 5, 4
_CELL, _FACT, _NOTE = 60, 120, 500  # characters


def shortened(text: str, most: int) -> str:
    """On one line. The middle goes, as paths and checkpoints differ at their ends."""
    text = " ".join(printable(text).split())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def line(name: str, facts: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_worded(value)}' for key, value in facts.items())})"


def notebook_view(heading: str, rows: Sequence[Mapping[str, Any]], total: int, notes: Sequence[str]) -> str:
    """The first rows of `total`, as HTML."""
    columns = [*dict.fromkeys(chain.from_iterable(rows))]
    shown = columns[:_COLUMNS]
    head = "".join(f"<th>{_cell(column)}</th>" for column in shown)
    body = "".join(f"<tr>{''.join(f'<td>{_cell(row.get(column))}</td>' for column in shown)}</tr>" for row in rows)
    remarks = [shortened(note, _NOTE) for note in notes[:_NOTES]]
    if len(notes) > _NOTES:
        remarks.append(f"And {len(notes) - _NOTES:,} more notes.")
    if total > len(rows) or len(columns) > len(shown):
        remarks.insert(
            0, f"{len(rows)} of {total:,} rows and {len(shown)} of {len(columns)} columns. to_pandas() has all."
        )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>" if rows else ""
    below = "".join(f"<p>{escape(remark)}</p>" for remark in remarks)
    # Without these classes, Jupyter would set the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><code>{escape(heading)}</code></p>{table}{below}</div>'


def _cell(value: Any) -> str:
    return (
        ""
        if value is None
        else escape(shortened(str(value) if isinstance(value, str | Path) else _worded(value), _CELL))
    )


def _worded(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:z.4g}" if abs(value) < 1000 else f"{value:.0f}"
    if isinstance(value, str | Path):
        return repr(shortened(str(value), _FACT))
    if isinstance(value, Mapping):
        items = [f"{_worded(key)}: {_worded(own)}" for key, own in islice(value.items(), _ITEMS)]
        return f"{{{_listed(items, len(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{_listed([_worded(own) for own in value[:_ITEMS]], len(value))}]"
    return shortened(str(value), _FACT)


def _listed(items: Sequence[str], total: int) -> str:
    return ", ".join(items) + (f", and {total - len(items):,} more" if total > len(items) else "")
