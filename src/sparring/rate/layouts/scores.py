"""Scores of agents on tasks: a row for each score, or a row for each agent."""

import numpy as np

from sparring.errors import SparringError, listed
from sparring.rate.evidence import Evidence, Scores
from sparring.rate.layouts.sheet import Reading, Sheet, compacted, in_order, squeezed
from sparring.tables.table import Floats, Ints

SUMMARIES = {
    "mean",
    "average",
    "avg",
    "total",
    "sum",
    "overall",
    "median",
    "rank",
    "id",
    "index",
    "column1",
    "unnamed:0",
}
_TASKS = ("game", "seed", "item", "example", "exampleid")


def read_long(sheet: Sheet) -> Reading | None:
    agent, task, score = sheet.find("agent"), sheet.find("task", *_TASKS), sheet.find("score", "result", "correct")
    if not (agent and task and score):
        return None
    (names, [who]), (tasks, [where]) = sheet.names(agent), sheet.names(task)
    how = f"{sheet.shown(score)} of each {sheet.shown(agent)} on each {sheet.shown(task)}"
    return _reading(names, who, tasks, where, sheet.numbers(score), how, [])


def read_wide(sheet: Sheet) -> Reading | None:
    """The rows are agents, unless their column is named as one of tasks."""
    texts = [name for name in sheet.table.column_names if not sheet.is_numeric(name)]
    agent, task = sheet.find("agent"), sheet.find("task", *_TASKS)
    turned = bool(task) and ("task" in sheet.named or not agent)
    key = task if turned else agent or next(iter(texts), None)
    if not key:
        return None
    labels, [row] = sheet.names(key)
    others = [x for x in sheet.table.column_names if x != key and x not in sheet.named.values()]
    columns = in_order(x for x in others if x not in texts and squeezed(x) not in SUMMARIES)
    if not columns:
        return None
    if len(labels) < len(sheet):
        raise SparringError(
            f"{labels[np.bincount(row).argmax()]!r} is in several rows of {sheet.shown(key)!r}, so this is no table "
            "with a row for each. For matches, name the columns with --column a=NAME, b=NAME and winner=NAME. For "
            "scores, name agent, task and score."
        )
    totals = np.array([squeezed(label) in SUMMARIES for label in labels])[row]
    skipped = [*(x for x in others if x not in columns), *(labels[x] for x in row[totals])]
    values = np.stack([sheet.numbers(column) for column in columns])[:, ~totals]
    across, down = np.repeat(np.arange(len(columns)), values.shape[1]), np.tile(row[~totals], len(columns))
    agents, tasks = [(labels, down), (columns, across)][:: -1 if turned else 1]
    how = f"a row for each {'task' if turned else 'agent'} in {sheet.shown(key)}, and the columns {listed(columns)}"
    return _reading(
        *agents, *tasks, values.ravel(), how, [f"Not taken as scores: {listed(skipped)}."] if skipped else []
    )


def _reading(
    names: list[str], who: Ints, tasks: list[str], where: Ints, score: Floats, how: str, notes: list[str]
) -> Reading:
    known = ~np.isnan(score)
    if not known.any():
        raise SparringError("No row has a score.")
    (kept, [who]), (tasks, [where]) = compacted(names, who[known]), compacted(tasks, where[known])
    order = np.argsort(score[known])  # sums of equal numbers then round alike in any order of the rows
    scored = Scores.averaged(who[order], where[order], score[known][order])
    if len(scored.score) < len(who):
        notes = [*notes, "Where an agent has several scores on a task, their mean was taken."]
    if lost := [name for name in names if name not in set(kept) and squeezed(name) not in SUMMARIES]:
        notes = [*notes, f"No score at all for {listed(lost)}."]
    evidence = Evidence(kind="scores", names=kept, tasks=tasks, scored=scored)
    return Reading(evidence, f"scores, higher is better: {how}", {"empty scores": int((~known).sum())}, notes)
