"""The results.jsonl of verifiers before its version 1: a record for each rollout."""

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables.cells import decoded
from sparring.tables.importers.base import Log, Row, field, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies
from sparring.tables.records import from_records


def matches(columns: set[str]) -> bool:
    return {"example_id", "prompt", "completion"} <= columns


def convert(table: pa.Table) -> Log:
    table = with_defaults(
        table,
        group=values(table, "example_id"),
        truncated=[bool(truncated) for truncated in values(table, "is_truncated")],
        failed=[bool(error) for error in values(table, "error")],
    )
    steps = _replies(table)
    for row, trajectory in enumerate(map(decoded, values(table, "trajectory"))):
        if trajectory:  # it has each call's real prompt, which an environment may have rewritten
            calls = from_records({key: field(call, key) for key in ("prompt", "completion")} for call in trajectory)
            try:
                called = [step for own in _replies(calls) for step in own if "action" in step]
            except SparringError as error:
                raise SparringError(f"Row {row + 1} has a bad 'trajectory'. Its {error}") from error
            if called:
                steps[row] = [*called[:-1], {"final_messages": steps[row][-1].get("final_messages")} | called[-1]]
    return Log("verifiers (results)", as_steps(table, steps, ["prompt", "completion", "trajectory"]))


def _replies(table: pa.Table) -> list[list[Row]]:
    return list(map(replies, conversations(table, "prompt", "user"), conversations(table, "completion", "assistant")))
