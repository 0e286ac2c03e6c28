"""Inspect's logs as JSON: under `samples`, a record for each epoch of each sample."""

import math
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables import cells
from sparring.tables.cells import decoded
from sparring.tables.importers.base import Log, Row, explained, field, replaced, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies
from sparring.tables.schema import Raw
from sparring.tables.task_fields import read_object

COLUMNS = {"id", "epoch", "target", "messages"}
# As Inspect's value_to_float counts them: correct, partly correct, incorrect, no answer.
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_ANSWERS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def with_grades_as_numbers(raw: Raw) -> Raw:
    """Done before the columns are mapped, so that `--column reward=scores.NAME.value` finds numbers."""
    if not {*COLUMNS, "scores"}.issubset(raw.table.column_names):
        return raw
    scores = cells.array([_graded(decoded(own)) for own in values(raw.table, "scores")])
    table = replaced(raw.table, {"scores": scores, "original_scores": raw.table["scores"]})
    return replace(raw, table=table, untyped=set(raw.untyped) - {"scores"})


def _graded(scores: Any) -> Row | None:
    if not isinstance(scores, dict):
        return None
    return {name: {"value": _number(field(score, "value"))} for name, score in scores.items()}


def _number(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _number(inner) for key, inner in value.items()}
    return _GRADES.get(value, _ANSWERS.get(value.lower(), value)) if isinstance(value, str) else value


def convert(table: pa.Table) -> Log:
    notes = []
    if "reward" not in table.column_names:
        scorer = _only_scorer(table)
        rewards = cells.array([field(scores, scorer, "value") for scores in values(table, "scores")])
        table = table.append_column("reward", cells.numbers(f"scores.{scorer}.value", rewards))
        notes.append(f"The reward is the score of {scorer!r}.")
    table = with_defaults(
        table,
        group=values(table, "id"),
        truncated=[limit is not None for limit in values(table, "limit")],
        failed=[reward is None or math.isnan(reward) for reward in values(table, "reward")],
    )
    fields = map(_fields, *(values(table, name) for name in ("target", "choices", "metadata")))
    table = explained(table, fields, map(_scores, values(table, "scores")), values(table, "id"))
    chats = zip(conversations(table, "messages"), values(table, "attachments"), strict=True)
    steps = [_replies(_attached(chat, decoded(attachments) or {})) for chat, attachments in chats]
    return Log("Inspect", as_steps(table, steps, ["messages", "events", "attachments"]), notes)


def _fields(target: Any, choices: Any, metadata: Any) -> Row:
    own = {name: value for name, value in {"target": target, "choices": choices}.items() if value not in (None, "")}
    return own | {f"metadata.{name}" if name in own else name: value for name, value in read_object(metadata).items()}


def _scores(scores: Any) -> Row:
    found: Row = {}
    for name, score in read_object(scores).items():
        value = field(score, "value")
        found |= {f"{name}/{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
    return found


def _only_scorer(table: pa.Table) -> str:
    scores: Row = {}
    for own in values(table, "scores"):
        scores |= {name: score for name, score in (own or {}).items() if field(score, "value") is not None}
    paths = []
    for name, score in scores.items():
        value = field(score, "value")
        paths += (
            [f"scores.{name}.value.{key}" for key in value] if isinstance(value, dict) else [f"scores.{name}.value"]
        )
    if len(scores) == 1 and paths == [f"scores.{min(scores)}.value"]:
        return min(scores)
    raise SparringError(
        f"The log has {len(paths)} scores for a sample. Name the reward, or a weighted sum, as in "
        f"--column 'reward={'+'.join(f'1.0*{path}' for path in paths) or 'NAME'}'."
    )


def _attached(value: Any, attachments: Row) -> Any:
    """With the content that the log keeps apart put back."""
    if isinstance(value, dict):
        return {key: _attached(inner, attachments) for key, inner in value.items()}
    if isinstance(value, list):
        return [_attached(inner, attachments) for inner in value]
    link = re.fullmatch(r"attachment://(\w+)", value) if isinstance(value, str) else None
    return attachments.get(link[1], value) if link else value


def _replies(chat: list[Row]) -> list[Row]:
    """Replies that came with the sample's input are examples."""
    given = max((index + 1 for index, message in enumerate(chat) if message.get("source") == "input"), default=0)
    return replies(chat[:given], chat[given:])
