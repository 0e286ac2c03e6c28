"""The readers of agents' scores on tasks: a row for each score, or a row for each agent."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sparring.core.errors import SparringError, listed
from sparring.rate.data import Evidence, TaskScores
from sparring.rate.readers import leaderboard
from sparring.rate.readers.leaderboard import Leaderboard, is_place, is_summary, suggests_error
from sparring.rate.readers.sheet import Reading, Sheet, check_spellings, compacted, in_order, squeezed
from sparring.stats import limits_of, span_of
from sparring.tables import cells
from sparring.tables.table import Floats, Ints

_REPEATS = ("seed", "run", "trial", "repeat")
_TASKS = ("game", "item", "example", "exampleid", *_REPEATS)
# More names for the column that labels the rows of a wide table.
_ENTRANTS = ("models", "methods", "llm", "modelid")
_MEASURES = ("tasks", "taskname", "benchmarks", "benchmarkname", "datasets", "eval", "evaluation", "metric", "metrics")
_DIRECTIONS = {"higher_is_better": 1, "lower_is_better": -1}


@dataclass(frozen=True, eq=False)
class _Cells:
    """Each score, with the numbers of its agent and its task. It is NaN where it is empty or `failed`."""

    agents: list[str]
    tasks: list[str]
    agent: Ints
    task: Ints
    score: Floats
    count: Floats
    failed: Any

    def on_task(self, task: int) -> Floats:
        rows = self.task == task
        return _means(self.agent[rows], self.score[rows], len(self.agents))


def read_long(sheet: Sheet) -> Reading | None:
    agent, task, score = sheet.find("agent"), sheet.find("task", *_TASKS), sheet.find("score", "result", "correct")
    if not (agent and task and score):
        return None
    measures = [] if _is_formula(sheet, score) else [sheet.shown(score)]
    (only, _), repeat, metric = sheet.labels(task), sheet.column(*_REPEATS), sheet.column("metric")
    if len(only) == 1 and repeat:
        task, measures = repeat, measures + only  # then its repeats are all that there is to judge by
    if metric and metric not in (task, *sheet.named.values()):
        kinds, _ = sheet.labels(metric)
        if len(kinds) > 1:
            raise SparringError(
                f"The scores are of several metrics: {listed(kinds)}. Keep the rows of one, "
                f"or to average them pass --ignore {metric}."
            )
        measures += kinds
    (agents, [who]), (tasks, [where]) = sheet.names(agent), sheet.names(task)
    check_spellings(agents, where, who)
    check_spellings(tasks, who, where)
    sheet.choice.check([*tasks, *measures])
    scores = np.where(sheet.failed, np.nan, sheet.numbers(score))
    found = _Cells(agents, tasks, who, where, scores, sheet.counts(), sheet.failed)
    stated = _stated(sheet, where, len(tasks))
    if not stated.any():
        stated += _direction_of(sheet, measures)
    captions = [_captions(sheet)] * len(tasks)
    signs = Leaderboard(tasks, found.on_task, sheet.choice, headed=False, stated=stated, captions=captions).directions()
    return _reading(found, signs, f"{sheet.shown(score)} of each {sheet.shown(agent)} on each {sheet.shown(task)}", [])


def read_wide(sheet: Sheet) -> Reading | None:
    """The rows are agents, unless their column is named as one of tasks."""
    texts = [name for name in sheet.table.column_names if not sheet.is_numeric(name)]
    agent, repeat = sheet.find("agent", *_ENTRANTS), sheet.column(*_REPEATS)
    first = next((x for x in texts if not is_place(x)), None)
    task = sheet.find("task", *_TASKS) or (first if first and squeezed(first) in _MEASURES else None)
    transposed = bool(task) and ("task" in sheet.named or not agent)
    key = task if transposed else agent or first
    if not key:
        return None
    labels, [row] = sheet.names(key)
    used = (key, repeat, sheet.find("failed"), sheet.column(*_DIRECTIONS), *sheet.named.values())
    others = [] if "score" in sheet.named else [x for x in sheet.table.column_names if x not in used]
    columns = ["score"] if "score" in sheet.named else [x for x in others if x not in texts]
    if not columns:
        return None
    if len(labels) < len(sheet) and not repeat:
        raise SparringError(
            f"{labels[np.bincount(row).argmax()]!r} is in several rows of {sheet.shown(key)!r}, so "
            "this is no table with a row for each. For matches, name the columns with --column a=NAME, b=NAME and "
            "winner=NAME. For scores, name agent, task and score."
        )
    found, signs = (_with_tasks_down if transposed else _with_agents_down)(sheet, key, columns)
    rated = found.agents if transposed else [found.tasks[x] for x in np.flatnonzero(signs)]
    how = (
        f"a row for each {'task' if transposed else 'agent'} in {sheet.shown(key)}, and the columns {listed(rated, 30)}"
    )
    return _reading(found, signs, how, [x for x in others if x not in (*found.tasks, *found.agents)])


def _with_agents_down(sheet: Sheet, key: str, columns: list[str]) -> tuple[_Cells, Floats]:
    (agents, [row]), tasks = sheet.names(key), [*map(sheet.shown, columns)]
    sheet.choice.check(tasks)
    counted = ~np.array([*map(is_summary, agents)])[row] & ~sheet.failed

    def on_task(task: int) -> Floats:
        return _means(row[counted], sheet.numbers(columns[task])[counted], len(agents))

    if "score" in sheet.named and _is_formula(sheet, "score"):
        signs: Floats = np.ones(1)
    else:
        captions = [[key, *_captions(sheet), *_metrics(sheet, counted)]] * len(tasks)
        signs = Leaderboard(tasks, on_task, sheet.choice, headed=True, captions=captions).directions()
    kept = np.flatnonzero(signs)
    values, failed = _values(sheet, [columns[x] for x in kept]), np.tile(sheet.failed, len(kept))
    cell = np.tile(row, len(kept)), np.repeat(kept, len(row))
    return _Cells(agents, tasks, *cell, values, np.ones(len(values)), failed), signs


def _with_tasks_down(sheet: Sheet, key: str, columns: list[str]) -> tuple[_Cells, Floats]:
    tasks, [row] = sheet.names(key)
    sheet.choice.check(tasks)
    columns = in_order(x for x in columns if not (leaderboard.is_detail(x) or is_place(x)))
    if column := next(filter(leaderboard.is_about_tasks, columns), None):
        raise SparringError(
            f"Cannot tell whether {column!r} is an agent, as it is named like a size or a count. "
            f"Leave it out with --ignore {shlex.quote(column)}, or else rename it."
        )
    values, failed = _values(sheet, columns), np.tile(sheet.failed, len(columns))
    cell = np.repeat(np.arange(len(columns)), len(row)), np.tile(row, len(columns))
    found = _Cells([*map(sheet.shown, columns)], tasks, *cell, values, np.ones(len(values)), failed)
    stated = _stated(sheet, row, len(tasks))
    captions = [[*_captions(sheet), *_metrics(sheet, row == task)] for task in range(len(tasks))]
    board = Leaderboard(tasks, found.on_task, sheet.choice, headed=True, stated=stated, captions=captions)
    return found, board.directions()


def _captions(sheet: Sheet) -> list[str]:
    """A caption that explains the columns' own arrows or names says nothing of the other columns."""
    named = any(leaderboard.arrow(x) or suggests_error(x, plain_words=True) for x in sheet.table.column_names)
    return [] if named else [*sheet.raw.captions]


def _metrics(sheet: Sheet, rows: Any) -> list[str]:
    """What a column such as `metric` calls the scores of these rows."""
    column = sheet.column("metric", "measure", "unit")
    if not column:
        return []
    names, [code] = sheet.labels(column)
    return [names[x] for x in np.unique(code[rows]) if x >= 0]


def _values(sheet: Sheet, columns: list[str]) -> Floats:
    return np.concatenate([[], *(np.where(sheet.failed, np.nan, sheet.numbers(column)) for column in columns)])


def _means(ids: Ints, values: Floats, size: int) -> Floats:
    """NaN for an id that has no value."""
    known = ~np.isnan(values)
    counts = np.bincount(ids[known], minlength=size)
    return np.bincount(ids[known], values[known], size) / np.where(counts, counts, np.nan)


def _is_formula(sheet: Sheet, column: str) -> bool:
    """Whether the user has worked it out from other columns, and so has said which way it runs."""
    return column in sheet.named and not sheet.column(sheet.named[column])


def _stated(sheet: Sheet, task: Ints, size: int) -> Floats:
    """For each task, the direction in a column such as `higher_is_better`, or 0."""
    for name, sign in _DIRECTIONS.items():
        if column := sheet.column(name):
            flags = cells.flags(column, sheet.table[column]).cast("double").to_numpy()
            return sign * np.sign(np.nan_to_num(_means(task, flags, size) - 0.5))
    return np.zeros(size)


def _direction_of(sheet: Sheet, measures: list[str]) -> int:
    """What the names of the one measure that all tasks share say about it. 0 if nothing."""
    for name in measures:
        if direction := sheet.choice.direction(name) or leaderboard.arrow(name):
            return direction
    for name in measures:
        if suggests_error(name, plain_words=True) or leaderboard.suggests_no_score(name, plain_words=True):
            raise SparringError(f"Cannot tell which way {name!r} runs. Pass --lower {name!r} or --higher {name!r}.")
    return 0


def _summary_agents(found: _Cells, tasks: Any) -> list[int]:
    """Those that are called Total or the like, or are named a little like it and sum up the others on `tasks`."""
    summaries = [x for x, name in enumerate(found.agents) if is_summary(name)]
    named = [x for x, name in enumerate(found.agents) if x not in summaries and leaderboard.may_be_summary(name)]
    if not named:
        return summaries
    height, width = len(found.agents), len(found.tasks)
    table = _means(found.agent * width + found.task, found.score, height * width).reshape(height, width)[:, tasks]
    others = np.delete(table, summaries + named, axis=0)
    return summaries + [x for x in named if leaderboard.sums_up(table[x], others, beyond_chance=False)]


def _reading(found: _Cells, signs: Floats, how: str, unused: list[str]) -> Reading:
    summaries = _summary_agents(found, signs != 0)
    unused = [*unused, *(found.tasks[x] for x in np.flatnonzero(signs == 0)), *(found.agents[x] for x in summaries)]
    due = (signs[found.task] != 0) & ~np.isin(found.agent, summaries) & (found.count > 0)
    score = found.score * signs[found.task]
    known = due & ~np.isnan(score)
    if not known.any():
        raise SparringError(
            f"No column holds scores: {listed(unused)}. Name one with --only NAME."
            if not due.any() and unused
            else "No row has a score."
        )
    lost = due & found.failed & np.isin(found.agent, found.agent[known]) & np.isin(found.task, found.task[known])
    rows = np.flatnonzero(known | lost)
    rows = rows[np.argsort(score[rows])]  # sums then round alike in any order of the rows
    place = {name: index for index, name in enumerate(in_order(found.tasks))}  # nor does that of the columns count
    task = np.array([place[name] for name in found.tasks])[found.task]
    (names, [who]), (tasks, [where]) = compacted(found.agents, found.agent[rows]), compacted([*place], task[rows])
    rated = _Cells(names, tasks, who, where, score[rows], found.count[rows], lost[rows])
    scored = TaskScores.averaged(*(x[~rated.failed] for x in (who, where, rated.score, rated.count)))
    evidence = Evidence(kind="scores", names=names, tasks=tasks, scored=scored)
    if lost.any():
        evidence = replace(evidence, completed=partial(_completed, evidence, rated))

    notes = [f"Not taken as scores: {listed(unused, 30)}."] if unused else []
    if len(scored.score) < known.sum():
        notes.append("Where an agent has several scores on a task, their mean was taken.")
    if absent := sorted(set(found.agents) - {*names, *unused}):
        notes.append(f"No score at all for {listed(absent)}.")
    lower = [found.tasks[x] for x in np.flatnonzero(signs < 0)]
    direction = f"with the sign turned where lower is better ({listed(lower)})" if lower else "higher is better"
    left_out = {"scores that are empty or failed": int((due & ~known).sum())}
    return Reading(evidence, f"scores, {direction}: {how}", left_out, notes)


def _completed(evidence: Evidence, found: _Cells, favour: Floats) -> Evidence:
    seen = np.unique(found.score[~found.failed]).tolist()
    worst, best = limits_of(seen, span_of(seen))
    score = np.where(found.failed, np.where(favour[found.agent] > 0, best, worst), found.score)
    return replace(evidence, scored=TaskScores.averaged(found.agent, found.task, score, found.count))
