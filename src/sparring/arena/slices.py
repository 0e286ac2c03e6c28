"""Slices of an evaluation: a policy's return on the tasks that share a field's value, and which slices are weak."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.arena.scoreboard import Scoreboard
from sparring.core.errors import CRASH, Fatal, SparringError, unknown
from sparring.games import Game
from sparring.games.base import StateInfo, close_state
from sparring.games.tasks.task import Generated, Task
from sparring.stats import Figure, holm
from sparring.tables import Floats
from sparring.tables.schema import plain
from sparring.tables.table import Table, first_rows
from sparring.tables.task_fields import TASK_FIELDS, fields_text, read_object

Fields = Mapping[str, Any]  # of one task. A field inside another has a dotted name
NO_VALUE = "(none)"
_DEEPEST = 3
_MOST_FIELDS, _MOST_VALUES, _LONGEST_VALUE = 12, 60, 80  # of the fields that are taken for categories
_ANSWERS = (  # what data sets call the right answer, from the most telling name to the least
    *("expected", "expected_answer", "expected_output", "answer", "answers", "correct_answer", "final_answer"),
    *("ground_truth", "gts", "gold", "target", "reference", "solution", "label"),
)


@dataclass(frozen=True)
class Slice:
    """One policy on the tasks in which a field has one value, or a list that holds it.

    Attributes:
        tasks: How many there are.
        mean_return: As for all tasks. None if none of them was completed.
        others: The policy's mean return on all other tasks.
        stands_out: It is weaker than those beyond chance. That allows for the number of slices, and must hold however
            the failed episodes would have ended.
    """

    policy: str
    field: str
    value: str
    tasks: int
    mean_return: Figure | None
    others: float | None
    stands_out: bool

    @property
    def name(self) -> str:
        return f"{self.field} = {self.value}"


def slices_of(scoreboard: Scoreboard, fields: Mapping[int, Fields], by: Sequence[str]) -> list[Slice]:
    """Every policy's slices, weakest first: those that stand out, and then by the upper end of the interval."""
    members = {(name, value): tasks for name in by for value, tasks in tasks_by_value(fields, name).items()}
    slices, p_values = [], []
    for policy in scoreboard.policies:
        means = scoreboard.task_means(policy)
        places = {task: place for place, task in enumerate(means.worst)}
        completed, worst, best = (np.array([own.get(task, np.nan) for task in places], float) for own in means)
        for (name, value), tasks in members.items():
            inside = np.zeros(len(places), bool)
            inside[[places[task] for task in tasks if task in places]] = True
            if inside.any():
                rest = completed[~inside & ~np.isnan(completed)]
                mean, others = scoreboard.mean_return(policy, tasks), float(rest.mean()) if len(rest) else None
                slices.append(Slice(policy, name, value, int(inside.sum()), mean, others, stands_out=False))
                p_values.append(_p_value(np.where(inside, best, worst), inside) if mean else None)
    clear = iter(holm([p for p in p_values if p is not None]))
    tested = [replace(own, stands_out=p is not None and next(clear)) for own, p in zip(slices, p_values, strict=True)]
    return sorted(tested, key=_weakness)


def verdict_on(slices: Sequence[Slice]) -> str:
    """A sentence on the first of these, if it stands out."""
    first = slices[0]
    if not first.stands_out:
        return "No slice stands out: chance could explain the gaps between them."
    return (
        f"The weakest slice is {first.name}: {first.policy} gets {first.mean_return} on its {first.tasks:,} tasks, "
        f"and {first.others:z.3f} on the others."
    )


def _weakness(own: Slice) -> tuple[bool, float, float]:
    """A single task has no interval, so it could be as good as any."""
    figure = own.mean_return
    if figure is None or figure.samples < 2:
        return True, inf, figure.mean if figure else inf
    return not own.stands_out, figure.mean if figure.high is None else figure.high, figure.mean


def _p_value(means: Floats, inside: NDArray[np.bool_]) -> float | None:
    """How likely as many tasks, drawn at random, would be to hold so many low ones. None if that cannot be asked.

    It is Fisher's exact test, one-sided, so it holds for few tasks and for any returns. Low is below the mean, or among
    as many of the lowest as the slice has tasks. Where these two differ, the smaller p-value is doubled.
    """
    from scipy.stats import hypergeom  # slow to import

    size = int(inside.sum())
    if not 2 <= size < len(means):
        return None
    if means[inside].mean() >= means[~inside].mean():
        return 1.0
    lowest = (means <= np.partition(means, size - 1)[size - 1]) & (means < means.max())
    lows = {int(low.sum()): int(low[inside].sum()) for low in (means < means.mean(), lowest)}
    return min(1.0, len(lows) * min(float(hypergeom.sf(own - 1, len(means), all_, size)) for all_, own in lows.items()))


def fields_of_tasks(table: Table, columns: Collection[str] = ()) -> dict[int, Fields]:
    """The fields of each `group`, from the first of its rows that has any. A log may have some as `columns` instead."""
    groups = table["group"].tolist()
    texts: dict[int, Any] = dict.fromkeys(groups)
    if TASK_FIELDS in table:
        for group, text in zip(groups, table.arrow[TASK_FIELDS].to_pylist(), strict=True):
            texts[group] = texts[group] or text
    own = table.arrow.select([name for name in dict.fromkeys(columns) if name in table])
    firsts = own.take(first_rows(table.ids("group"))).to_pylist() if own.num_columns else [{}] * len(texts)
    return {x: flattened(row | read_object(texts[x])) for x, row in zip(texts, firsts, strict=True)}


def expected_answer(fields: Fields) -> str:
    """The field that is named like the right answer, as text, or "" if there is none."""
    names = {plain(name): name for name in fields}
    return next((_as_text(fields[names[name]]) for name in _ANSWERS if name in names), "")


def posed_fields(game: Game, seeds: Iterable[int]) -> Iterator[Fields]:
    """The fields of the task that each seed poses, as the tables will have them. No policy is asked."""
    for seed in seeds:
        try:
            if isinstance(game, Task | Generated):
                text = fields_text(game.row_of(seed))
            else:
                state = game.start(seed)
                text = fields_text(StateInfo(state).task_fields)
                close_state(state)
        except CRASH as error:
            if isinstance(error, Fatal | SparringError):
                raise
            continue  # it is reported in the episode that meets it
        yield flattened(read_object(text))


def spelt(wanted: Sequence[str], tasks: Iterable[Fields]) -> list[str]:
    """The tasks' own names for these fields, which may differ in case. It reads no more tasks than it must."""
    known: dict[str, None] = {}
    found: dict[str, str | None] = dict.fromkeys(wanted)
    for fields in tasks if wanted else ():
        if not fields.keys() <= known.keys():
            known |= dict.fromkeys(fields)
            alike = {plain(name): name for name in known}
            found = {name: name if name in known else alike.get(plain(name)) for name in wanted}
            if all(found.values()):
                break
    for name, own in found.items():
        if own is None:
            hint = "" if known else " A game's state gives them as `task_fields`."
            raise SparringError(f"--by: {unknown('field of the tasks,', name, known)}{hint}")
    return [*dict.fromkeys(filter(None, found.values()))]


def categories(fields: Mapping[int, Fields]) -> list[str]:
    """The fields that most tasks have, with a few short values that recur. Of two that divide alike, the first."""
    counts: dict[str, int] = defaultdict(int)
    for own in fields.values():
        for name, value in own.items():
            counts[name] += not isinstance(value, dict) and value not in (None, "", [])
    common = [name for name, count in counts.items() if 2 * count >= len(fields)]
    found: dict[frozenset[tuple[int, ...]], str] = {}
    for name in sorted(common, key=lambda name: plain(name) in _ANSWERS):
        members = tasks_by_value(fields, name)
        if 2 <= len(members) <= min(_MOST_VALUES, len(fields) / 2) and max(map(len, members)) <= _LONGEST_VALUE:
            found.setdefault(frozenset(map(tuple, members.values())), name)
        if len(found) == _MOST_FIELDS:
            break
    return list(found.values())


def tasks_by_value(fields: Mapping[int, Fields], name: str) -> dict[str, list[int]]:
    members = defaultdict(list)
    for task, own in fields.items():
        value = own.get(name)
        for text in dict.fromkeys(map(_as_text, (value or [None]) if isinstance(value, list) else [value])):
            members[text].append(task)
    return dict(members)


def _as_text(value: Any) -> str:
    if value is None or value == "":
        return NO_VALUE
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def flattened(fields: Fields, above: str = "", depth: int = 1) -> Fields:
    """Also with the fields inside others, under dotted names."""
    found = {}
    for name, value in fields.items():
        found[above + name] = value
        if depth < _DEEPEST:
            found |= flattened(read_object(value), f"{above}{name}.", depth + 1)
    return found
