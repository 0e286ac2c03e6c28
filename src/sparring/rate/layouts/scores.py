"""Scores of agents on tasks: a row for each score, or a row for each agent."""

import re
from typing import Any

import numpy as np

from sparring.errors import SparringError, listed
from sparring.rate.evidence import Evidence, Scores
from sparring.rate.layouts.sheet import Reading, Sheet, compacted, in_order
from sparring.tables.table import Floats, Ints

_SUMMARY = re.compile(r"mean|average|avg|total|sum|overall|median|rank|id|index|column1|unnamed0")
_ABOUT = re.compile(r"params.?|parameters|size|likes|votes|downloads|year|n|count|.*(std|stderr|stdev|ci95|95ci)")
_REPEATS = ("seed", "run", "trial", "repeat")
_TASKS = ("game", "item", "example", "exampleid", *_REPEATS)

Axis = tuple[list[str], Ints]  # names, and which of them each score belongs to


def is_summary(name: str) -> bool:
    return bool(_SUMMARY.fullmatch(_letters(name)))


def read_long(sheet: Sheet) -> Reading | None:
    agent, task, score = sheet.find("agent"), sheet.find("task", *_TASKS), sheet.find("score", "result", "correct")
    if not (agent and task and score):
        return None
    if len(sheet.labels(task)[0]) == 1:  # then its repeats are all that there is to judge by
        task = sheet.column(*_REPEATS) or task
    if (
        (metric := sheet.column("metric"))
        and metric not in (task, *sheet.named.values())
        and len(kinds := sheet.labels(metric)[0]) > 1
    ):
        raise SparringError(
            f"The scores are of several metrics: {listed(kinds)}. Keep the rows of one, "
            f"or to average them pass --ignore {metric}."
        )
    (names, [who]), (tasks, [where]) = sheet.names(agent), sheet.names(task)
    how = f"{sheet.shown(score)} of each {sheet.shown(agent)} on each {sheet.shown(task)}"
    return _reading(
        (names, who), (tasks, where), np.where(sheet.failed(), np.nan, sheet.numbers(score)), sheet.counts(), how, []
    )


def read_wide(sheet: Sheet) -> Reading | None:
    """The rows are agents, unless their column is named as one of tasks."""
    texts = [name for name in sheet.table.column_names if not sheet.is_numeric(name)]
    agent, task, repeat = sheet.find("agent"), sheet.find("task", *_TASKS), sheet.column(*_REPEATS)
    turned = bool(task) and ("task" in sheet.named or not agent)
    if not (key := task if turned else agent or next(iter(texts), None)):
        return None
    labels, [row] = sheet.names(key)
    others = [
        x for x in sheet.table.column_names if x not in (key, repeat, sheet.find("failed"), *sheet.named.values())
    ]
    scored = [x for x in others if x not in texts and not is_summary(x) and not _ABOUT.fullmatch(_letters(x))]
    if not (columns := ["score"] if "score" in sheet.named else in_order(scored)):
        return None
    if len(labels) < len(sheet) and not repeat:
        raise SparringError(
            f"{labels[np.bincount(row).argmax()]!r} is in several rows of {sheet.shown(key)!r}, so this is no table "
            "with a row for each. For matches, name the columns with --column a=NAME, b=NAME and winner=NAME. For "
            "scores, name agent, task and score."
        )
    kept = ~np.array([*map(is_summary, labels)])[row]
    skipped = [
        *(x for x in others if x not in columns and "score" not in sheet.named),
        *(labels[x] for x in row[~kept]),
    ]
    values = np.where(sheet.failed(), np.nan, [sheet.numbers(column) for column in columns])[:, kept]
    down, across = np.tile(row[kept], len(columns)), np.repeat(np.arange(len(columns)), kept.sum())
    agents, tasks = [(labels, down), (columns, across)][:: -1 if turned else 1]
    shown = listed([*map(sheet.shown, columns)], 30)
    how = f"a row for each {'task' if turned else 'agent'} in {sheet.shown(key)}, and the columns {shown}"
    how += " (--ignore drops one)"
    return _reading(
        agents,
        tasks,
        values.ravel(),
        np.ones(values.size),
        how,
        [f"Not taken as scores: {listed(skipped, 30)}."] if skipped else [],
    )


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _reading(agents: Axis, tasks: Axis, score: Floats, count: Any, how: str, notes: list[str]) -> Reading:
    if not (known := ~np.isnan(score) & (count > 0)).any():
        raise SparringError("No row has a score.")
    rows = np.flatnonzero(known)[np.argsort(score[known])]  # sums then round alike in any order of the rows
    (names, [who]), (task_names, [where]) = (compacted(labels, codes[rows]) for labels, codes in (agents, tasks))
    scored = Scores.averaged(who, where, score[rows], count[rows])
    if len(scored.score) < len(who):
        notes = [*notes, "Where an agent has several scores on a task, their mean was taken."]
    if lost := sorted(name for name in set(agents[0]) - set(names) if not is_summary(name)):
        notes = [*notes, f"No score at all for {listed(lost)}."]
    evidence = Evidence(kind="scores", names=names, tasks=task_names, scored=scored)
    left_out = {"scores that are empty or failed": int(np.isnan(score).sum())}
    return Reading(evidence, f"scores, higher is better: {how}", left_out, notes)
