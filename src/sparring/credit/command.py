"""The `credit` command: reads a log, adds an estimator's advantages, and says why there is no signal."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit import maths
from sparring.credit.estimator import estimate, groups_without_signal, needs_of
from sparring.credit.groups import Groups
from sparring.results import Chart, Result, Rows
from sparring.tables import Steps, io
from sparring.tables.importers import read_log, recognise_filled

if TYPE_CHECKING:
    import pandas

_SHOWN = ("group", "episode", "agent", "turn", "action", "reward", "advantage")


@dataclass(frozen=True, kw_only=True)
class Credited(Result):
    """A log with its advantages.

    Attributes:
        steps: The log's steps, in order, with the estimator's columns.
        format: What the log was taken for, such as `step table` or `tau-bench`.
        groups_without_signal: Groups in which every advantage is 0.
        failed_episodes: They get advantage 0 and join no baseline.
        notes: What was assumed about the log, and why it has no learning signal if it has none.
    """

    steps: Steps
    format: str
    rows: int
    episodes: int
    groups: int
    groups_without_signal: int
    failed_episodes: int
    truncated_episodes: int
    notes: tuple[str, ...]

    def to_pandas(self) -> "pandas.DataFrame":
        """Its steps as a data frame. Needs the extra `plots`."""
        return self.steps.to_pandas()

    def _rows(self) -> Rows:
        """For a notebook's view, which has no room for all columns."""
        return self.steps.arrow.select([name for name in _SHOWN if name in self.steps])

    def _charts(self) -> dict[str, Chart]:
        charts = self.steps._charts()
        return {name: charts[name] for name in sorted(charts, key=lambda name: name != "advantage")}


def credit(
    source: Any,
    method: Any,
    *,
    settings: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    out: str | Path | None = None,
    force: bool = False,
) -> Credited:
    """Add an estimator's advantages to a step table or to another tool's log.

    Args:
        source: A file, a folder, a pattern or a list of these; `Steps`, a pandas or Polars frame, or a list of rows.
        method: A name such as `grpo` or `mars(gamma=0.9)`, or an estimator.
        settings: The estimator's parameters, with dotted keys for nested ones.
        columns: Our column names to the source's, such as `{"reward": "score"}`.
        out: Where to write the steps, as .parquet, .jsonl, .json, .csv or .tsv.
        force: Replace `out` if it exists.
    """
    with io.output_table(out, force=force) as target:
        estimator = registry.build("estimator", registry.changed("estimator", method, settings))
        table = read_log(source, columns, needs_of(estimator))
    with io.naming(source):
        log = recognise_filled(table)
        steps = Steps(log.steps)
        episode = steps.ids("group", "episode")
        failed = np.bincount(episode, steps.flag("failed")) > 0
        if failed.all():
            causes = [cause for cause in steps["error"] if cause] if "error" in steps else []
            raise SparringError("Every episode failed." + (f" The first error: {causes[0]}" if causes else ""))
        steps = estimate(estimator, steps)
    if target:
        steps.write(target, force=force)
    groups, silent = int(steps.ids("group").max()) + 1, groups_without_signal(steps)
    notes = list(log.notes)
    if silent == groups:
        notes.append(_why_no_signal(steps.take(~failed[episode])))
    return Credited(
        steps=steps,
        format=log.format,
        rows=len(steps),
        episodes=len(failed),
        groups=groups,
        groups_without_signal=silent,
        failed_episodes=int(failed.sum()),
        truncated_episodes=len(np.unique(episode[steps.cut_off()])),
        notes=tuple(notes),
    )


def _why_no_signal(steps: Steps) -> str:
    groups, reasons = Groups(steps), []
    returns, alone = groups.returns, groups.alone.all()
    if alone:
        reasons.append("no group has two episodes of the same agent and policy to compare")
    if np.ptp(returns) == 0:
        reasons.append(f"every return is {returns[0]:g}")
    elif not alone and (returns == maths.highest(returns, groups.group)).all():
        reasons.append("within each group, an agent's return is the same in every episode")
    why = ", and ".join(reasons) or "the returns differ, but this method gives every row an advantage of 0"
    return f"No learning signal: {why}."
