"""Helpers that the importers of other tools' logs share."""

import json
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.redaction import redactor
from sparring.tables import cells
from sparring.tables.cells import decoded
from sparring.tables.records import from_records
from sparring.tables.schema import COLUMNS, ROW_NUMBER, plain
from sparring.tables.task_fields import EPISODE_METRICS, TASK_FIELDS, fields_text, metrics_text

Row = dict[str, Any]

_IDS = ("group", "episode", "agent", "policy", "task", "game")
_SYNONYMS = {
    "reward": ("score", "return", "rewards", "payoff"),
    "episode": ("episode_id", "trajectory", "trajectory_id", "traj_id", "rollout", "rollout_id", "game_id", "ep"),
}


class Log(NamedTuple):
    """What a table was taken for, its steps, and what had to be assumed."""

    format: str
    steps: pa.Table
    notes: Sequence[str] = ()


def require(table: pa.Table, *names: str) -> None:
    """Name every missing column at once, with the flags that supply them."""
    missing = [name for name in names if name not in table.column_names]
    if not missing:
        return
    theirs = {plain(name): name for name in table.column_names}
    flags = []
    for name in missing:
        likely = [x for x in _SYNONYMS.get(name, ()) if x in theirs] or get_close_matches(name, theirs, 1, 0.75)
        flags.append(f"--column {name}={theirs[likely[0]] if likely else 'NAME'}")
    whole = (
        f" If each row is a whole episode, pass --column episode={ROW_NUMBER}. If it is a conversation, pass "
        "--column messages=NAME, or --column prompt=NAME --column completion=NAME."
    )
    raise SparringError(
        f"The table has {' and '.join(f'no column {name!r}' for name in missing)}. "
        f"Its columns: {', '.join(table.column_names) or 'none'}. "
        f"Add what is missing, or name the column that holds it, as in {' '.join(flags)}."
        + (whole if "episode" in missing else "")
    )


def check_keys(table: pa.Table, *names: str) -> None:
    """Refuse rows without an id, which would be taken for one. Merged cells in a spreadsheet leave such gaps."""
    for name in (name for name in names if name in table.column_names):
        gaps = np.flatnonzero(pc.is_null(table[name], nan_is_null=True).to_numpy())
        if len(gaps) and (name == "episode" or len(gaps) < len(table)):
            raise SparringError(f"Row {gaps[0] + 1} has no {name}. Give every row its {name}.")


def lookalikes(table: pa.Table) -> Iterator[str]:
    """A note for each column with two ids that differ only in how they are typed."""
    for name in (name for name in _IDS if name in table.column_names and cells.is_text(table[name])):
        yield from lookalike(name, pc.unique(table[name]).drop_null().to_pylist())


def lookalike(noun: str, ids: Iterable[str]) -> Iterator[str]:
    """A note on the first two such ids, if there are any."""
    seen: dict[str, str] = {}
    for written in ids:
        other = seen.setdefault(cells.folded(written), written)
        if other != written:
            yield (
                f"The {noun} {other!r:.60} and the {noun} {written!r:.60} differ only in case, spacing or the like, "
                "and count as two. If they are one, spell them alike."
            )
            return


def warn_of_lookalikes(table: pa.Table) -> None:
    """Log the look-alike ids, for a reader whose result has no notes."""
    for note in lookalikes(table):
        logging.getLogger(__name__).warning(note)


def not_finite(row: int, column: str, value: Any) -> SparringError:
    fault = f"no {column}" if value is None else f"the {column} {value}; it must be finite"
    return SparringError(f"Row {row + 1} has {fault}. Correct it, or set the column 'failed' to leave its episode out.")


def check_rewards(table: pa.Table) -> None:
    """Refuse a reward that is not finite, before a record becomes several steps, so the row's number is the file's."""
    require(table, "reward")
    for row, (reward, failed) in enumerate(zip(values(table, "reward"), values(table, "failed"), strict=True)):
        if not failed and (reward is None or not np.isfinite(float(reward))):
            raise not_finite(row, "reward", reward)


def values(table: pa.Table, name: str) -> list[Any]:
    return cells.unpadded(table[name]) if name in table.column_names else [None] * len(table)


def field(value: Any, *path: str) -> Any:
    for key in path:
        parsed = decoded(value)
        value = parsed.get(key) if isinstance(parsed, dict) else None
    return value


def numbered(keys: Iterable[Any]) -> list[int]:
    """Equal keys get the same number, from 0 up."""
    seen: dict[str, int] = {}
    return [seen.setdefault(json.dumps(key, default=str), len(seen)) for key in keys]


def with_defaults(table: pa.Table, **columns: Sequence[Any]) -> pa.Table:
    """Add the columns that the table lacks. Those that it has, or that the user has mapped, win."""
    for name, column in columns.items():
        if name not in table.column_names:
            table = table.append_column(name, cells.array(column))
    return table


def explained(table: pa.Table, fields: Iterable[Row], metrics: Iterable[Row], ids: Sequence[Any] = ()) -> pa.Table:
    """With each record's `task`, `task_fields` and `episode_metrics`, as far as any record has them."""
    hide = redactor()
    columns = {
        "task": ids,
        TASK_FIELDS: [fields_text({k: x for k, x in own.items() if x not in (None, "")}, hide) for own in fields],
        EPISODE_METRICS: [metrics_text({k: float(x) for k, x in own.items() if _is_finite(x)}) for own in metrics],
    }
    return with_defaults(table, **{name: own for name, own in columns.items() if any(x is not None for x in own)})


def unread(table: pa.Table, read: Collection[str]) -> tuple[list[Row], list[Row]]:
    """Each record's fields and metrics, in the columns that are not ours nor `read`. Floats and flags are metrics."""
    fields: list[Row] = [{} for _ in range(len(table))]
    metrics: list[Row] = [{} for _ in range(len(table))]
    for column in table.schema:
        if column.name not in {*COLUMNS, ROW_NUMBER, *read} - {"split"} and not column.name.startswith("original_"):
            measured = pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)
            for own, value in zip(metrics if measured else fields, values(table, column.name), strict=True):
                own[column.name] = value
    return fields, metrics


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def replaced(table: pa.Table, columns: Mapping[str, Any], without: Iterable[str] = ()) -> pa.Table:
    dropped = set(without)
    return pa.table({name: table[name] for name in table.column_names if name not in dropped} | dict(columns))


def spread(records: pa.Table, steps: Sequence[Sequence[Row]], without: Iterable[str]) -> pa.Table:
    """A row for each step of each record, with the record's other columns repeated, but its fields and metrics."""
    rows = np.repeat(np.arange(len(records)), [len(own) for own in steps])
    added = from_records(step for own in steps for step in own)
    firsts = pa.array(rows, mask=np.diff(rows, prepend=-1) == 0)
    kept = {
        name: records[name].take(firsts if name in (TASK_FIELDS, EPISODE_METRICS) else rows)
        for name in replaced(records, {}, without).column_names
    }
    return pa.table(kept | dict(zip(added.column_names, added.columns, strict=True)))
