"""The column `evaluation`, by which an evaluation's steps alone give its figures again.

Steps lack some of what the statistics need: the return of an agent that never acted, the game's bounds, and which
episodes were left undecided.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from math import isclose
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from sparring.core.errors import SparringError
from sparring.runs.workspace import what_is_wrong
from sparring.tables import Results, Steps, first_rows, sum_by

EVALUATION = "evaluation"


class EvaluatedWith(BaseModel):
    """The settings that an evaluation's figures depend on. Each task is played `repeats` times from each seating."""

    model_config = ConfigDict(allow_inf_nan=False)
    seatings: PositiveInt = 1
    repeats: PositiveInt = 1
    pass_at: float = 1.0
    greedy: bool = False
    by: list[str] = []


class _Result(BaseModel):
    """A row of the result table. It names its episode only if that has no steps, so that steps may be renumbered."""

    model_config = ConfigDict(allow_inf_nan=False)
    agent: str
    policy: str
    total: float | None = Field(None, alias="return")
    outcome: str
    undecided: bool | None = None
    scoring: str | None = None
    worst_return: float | None = None
    best_return: float | None = None
    decisions: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_replies: int | None = None
    calls: float | None = None
    cost: float | None = None
    episode: int | None = None
    group: int | None = None
    evaluated: str | None = None


class _Cell(BaseModel):
    results: list[_Result] = Field(min_length=1)
    settings: EvaluatedWith
    notes: list[str] = []


class Stored(NamedTuple):
    """An evaluation, as its steps have it.

    Attributes:
        results: `episode` is the number of the episode among the steps, by first appearance, or below 0 if it has none.
    """

    results: Results
    settings: EvaluatedWith
    notes: list[str]


def with_results(steps: Steps, results: Results, settings: EvaluatedWith, notes: Sequence[str] = ()) -> Steps:
    """With the column, on each episode's first row. The table's first also has the notes, and episodes without rows."""
    if not len(steps):
        return steps
    firsts = first_rows(steps.ids("episode"))
    row_of = dict(zip(steps["episode"][firsts].tolist(), firsts.tolist(), strict=True))
    names = [field.alias or name for name, field in _Result.model_fields.items()]
    held: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for result in results.arrow.select([name for name in names if name in results]).to_pylist():
        row = row_of.get(result["episode"])
        known = () if row is None else ("episode", "group", "evaluated")
        held[row or 0].append({name: x for name, x in result.items() if x is not None and name not in known})
    cells: list[str | None] = [None] * len(steps)
    about = settings.model_dump(exclude_defaults=True)
    for row, own in held.items():
        cells[row] = json.dumps({"results": own, "settings": about} | ({"notes": notes} if notes and not row else {}))
    return steps.with_columns({EVALUATION: pa.array(cells, pa.string())})


def is_stored(steps: Steps) -> bool:
    return all(name in steps for name in (EVALUATION, "evaluated", "group", "agent"))


def read_stored(steps: Steps, rows: Any = None) -> Stored:
    """The evaluation in these steps, or in those of their `rows` that are true. Its groups are numbered anew."""
    episode, group = steps.ids("group", "episode"), steps.ids("group")
    held = steps.arrow[EVALUATION].is_valid().to_numpy()
    [held] = (held if rows is None else held & rows).nonzero()
    about = steps.arrow.select([EVALUATION, "evaluated", "group"]).take(held).to_pylist()
    numbers = {row["group"]: number for row, number in zip(about, group[held].tolist(), strict=True)}
    cells = [_parsed(row[EVALUATION], place) for row, place in zip(about, held.tolist(), strict=True)]
    if not cells:
        raise SparringError(
            f"The column {EVALUATION!r} is empty. It stands on each episode's first row, so keep those."
        )
    results, earned = [], _earned(steps)
    for cell, row, number in zip(cells, about, episode[held].tolist(), strict=True):
        for result in cell.results:
            if result.episode is None:
                place = {"episode": number, "group": numbers[row["group"]], "evaluated": str(row["evaluated"])}
            else:
                task = numbers.setdefault(result.group, len(steps) + len(numbers))
                place = {"episode": -1 - result.episode, "group": task}
            own: dict[str, Any] = {"return": None} | result.model_dump(by_alias=True, exclude_none=True) | place
            total = earned.get((own["episode"], result.agent))
            if total is not None and result.total is not None and not isclose(total, result.total, abs_tol=1e-9):
                own["return"] = total  # the steps have been scored anew, as with `--column reward=NAME`
            results.append(own)
    return Stored(Results(results), cells[0].settings, [note for cell in cells for note in cell.notes])


def _earned(steps: Steps) -> dict[tuple[int, str], float]:
    """The sum of each agent's rewards in each episode."""
    trajectory = steps.trajectories()
    starts = first_rows(trajectory)
    keys = zip(steps.ids("group", "episode")[starts].tolist(), map(str, steps["agent"][starts]), strict=True)
    return dict(zip(keys, sum_by(trajectory, steps["reward"].astype(float)).tolist(), strict=True))


def _parsed(cell: Any, row: int) -> _Cell:
    try:
        return _Cell.model_validate_json(str(cell))
    except ValidationError as error:
        raise SparringError(
            f"Row {row + 1} has an {EVALUATION!r} that is not as `eval` wrote it: {what_is_wrong(error).strip()} "
            "Restore it, or delete the column."
        ) from error
