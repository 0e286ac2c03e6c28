"""One episode as the viewer's script reads it, cut to the room that it has on the page."""

from collections.abc import Mapping, Sequence
from itertools import islice
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from sparring.arena.slices import Fields, expected_answer, flattened, tasks_by_value
from sparring.report.credited import CreditedEpisodes
from sparring.report.page import as_json
from sparring.report.selection import Candidate
from sparring.report.text import shortened
from sparring.report.transcript import COLUMNS, Shown, as_text, transcript
from sparring.tables import Ints
from sparring.tables.cells import decoded
from sparring.tables.schema import OF_A_TASK
from sparring.tables.task_fields import EPISODE_METRICS, TASK_FIELDS, read_object

# The characters that a text is cut to, in turn, until its episode fits. The usual one may take more than its share.
_LONGER, _USUAL = (200_000, 16_000), (4000, 1000, 250, 60)
_CHARACTERS_PER_TOKEN = 4
_MOST_FIELDS, _LONGEST_VALUE = 100, 200  # of a task, and of a field that a slice goes by


class Fitted(NamedTuple):
    """`size` is in bytes. `cut` says whether a text has lost its middle."""

    episode: Shown
    size: int
    cut: bool


def fitted(candidate: Candidate, estimators: Sequence[str], share: int, room: int) -> Fitted:
    """With whole texts if they fit its `share` of the page. Cut to the usual length, it may take `room` bytes."""
    about, content = _about(candidate, estimators), _content(candidate, estimators)
    for most in (*_LONGER, *_USUAL):
        cut = _cut(content, most)
        size = len(as_json(about | cut).encode(errors="replace"))
        if size <= (share if most in _LONGER else room):
            break
    return Fitted(about | cut, size, cut != content)


def _about(candidate: Candidate, estimators: Sequence[str]) -> Shown:
    batch, number, turns, triaged = candidate
    rows, players = [turn["row"] for turn in turns], {turn.get("agent"): turn for turn in turns}
    trajectories = [batch.trajectory[turn["row"]] for turn in players.values()]
    return {
        **{name: turns[0][name] for name in ("episode", "group", *OF_A_TASK, "update") if name in turns[0]},
        "key": batch.key(number),
        "length": int(batch.lengths[number]),
        "failed": bool(batch.failed[number]),
        "truncated": bool(batch.truncated[number]),
        "players": [_player(batch, turn) for turn in players.values()],
        "lead": trajectories.index(batch.leads[number]) if batch.leads[number] in trajectories else 0,
        "speakers": [[*players].index(turn.get("agent")) for turn in turns],
        "rewards": _rounded(batch.rewards[rows]),
        "advantages": [_rounded(batch.credits[name].values[rows]) for name in estimators],
        "slices": _slices(_task(batch, number)),
        "signals": triaged.signals,
        "points": triaged.points,
    }


def _player(batch: CreditedEpisodes, turn: Mapping[str, Any]) -> Shown:
    trajectory = batch.trajectory[turn["row"]]
    own, mean, peers = _rounded([values[trajectory] for values in (batch.returns, *batch.peers)])
    names = {"agent": turn.get("agent", "agent"), "policy": turn.get("policy")}
    return names | {"return": own, "mean": mean, "peers": peers, "outcome": batch.outcome(trajectory)}


def _task(batch: CreditedEpisodes, number: int) -> Fields:
    return flattened(read_object(batch.first(TASK_FIELDS, number)))


def _slices(task: Fields) -> list[list[str]]:
    """The field and the value of each slice that it is in, as `eval --by` names them."""
    names = [name for name, value in task.items() if not isinstance(value, dict)]
    pairs = ([name, value] for name in names for value in tasks_by_value({0: task}, name))
    return [[shortened(text, _LONGEST_VALUE) for text in pair] for pair in islice(pairs, 2 * _MOST_FIELDS)]


def _content(candidate: Candidate, estimators: Sequence[str]) -> Shown:
    """The parts that hold long texts."""
    batch, number = candidate.batch, candidate.number
    places, [rows] = batch.rows(number), batch.turns(np.array([number]), most=None)
    rows = [row | more for row, more in zip(rows, batch.cells(COLUMNS, places), strict=True)]
    half, left_out = len(rows) // 2, int(batch.lengths[number]) - len(rows)
    turns = transcript(rows[:half]) + transcript(rows[half:], half + left_out + 1) if left_out else transcript(rows)
    for turn, tokens in zip(turns, _tokens(batch, places, estimators), strict=True):
        turn |= {"tokens": tokens} if tokens else {}
    fields, metrics = (read_object(batch.first(name, number)) for name in (TASK_FIELDS, EPISODE_METRICS))
    expected = expected_answer(_task(batch, number))
    return {"turns": turns, "fields": _pairs(fields), "expected": expected, "metrics": _pairs(metrics)}


def _pairs(values: Mapping[Any, Any]) -> list[list[str]]:
    return [[str(name), as_text(value)] for name, value in values.items()][:_MOST_FIELDS]


def _tokens(batch: CreditedEpisodes, rows: Ints, estimators: Sequence[str]) -> list[Shown]:
    """For each row, its tokens' `advantages` by estimator, and their `texts` if the table has them."""
    found: list[Shown] = [{} for _ in rows]
    for name in (name for name in estimators if batch.credits[name].tokens is not None):
        credit = batch.credits[name]
        for own, row, values in zip(found, rows, credit.tokens.take(rows).to_pylist(), strict=True):
            if values and isfinite(credit.values[row]):
                own.setdefault("advantages", {})[name] = _rounded(np.array(values, float), 3)
    for own, cells in zip(found, batch.cells(["token_texts"], rows), strict=True):
        texts, counts = decoded(cells.get("token_texts")), {*map(len, own.get("advantages", {}).values())}
        if isinstance(texts, list) and counts == {len(texts)}:
            own["texts"] = [*map(str, texts)]
    return found


def _cut(part: Any, most: int) -> Any:
    if isinstance(part, dict):
        return {name: (_cut_tokens if name == "tokens" else _cut)(x, most) for name, x in part.items()}
    if isinstance(part, list):
        return [_cut(inner, most) for inner in part]
    return shortened(part, most) if isinstance(part, str) else part


def _cut_tokens(tokens: Shown, most: int) -> Shown:
    half, count = most // _CHARACTERS_PER_TOKEN // 2, max(map(len, tokens["advantages"].values()))
    if count <= 2 * half:
        return tokens
    advantages = {name: values[:half] + values[-half:] for name, values in tokens["advantages"].items()}
    texts = {"texts": tokens["texts"][:half] + tokens["texts"][-half:]} if "texts" in tokens else {}
    return {"advantages": advantages, **texts, "missing": count - 2 * half}


def _rounded(values: Any, digits: int = 6) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if isfinite(value) else None for value in values]
