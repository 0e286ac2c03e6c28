"""tau-bench's results: a record for each trial of each task."""

import pyarrow as pa

from sparring.tables.importers.base import Log, field, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies


def matches(columns: set[str]) -> bool:
    return {"task_id", "traj"} <= columns


def convert(table: pa.Table) -> Log:
    infos = values(table, "info")
    errors = [field(info, "error") for info in infos]  # a crash is logged as reward 0, with its cause here
    table = with_defaults(
        table,
        group=values(table, "task_id"),
        # A trial that hits the step limit is never scored. That is the only trace of it.
        truncated=[field(info, "task") is not None and field(info, "reward_info") is None for info in infos],
        failed=[error is not None for error in errors],
        error=errors,
    )
    return Log("tau-bench", as_steps(table, (replies([], own) for own in conversations(table, "traj")), ["traj"]))
