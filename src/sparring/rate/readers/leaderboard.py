"""Which tasks of a table of scores count, and which way each runs. Where that is unclear, the user is asked."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparring.core.errors import SparringError, listed, unknown
from sparring.rate.readers.columns import (
    arrow,
    correlation,
    in_another_direction,
    is_detail,
    is_place,
    is_summary,
    may_be_summary,
    of_another_kind,
    speaks_of_errors,
    suggests_error,
    suggests_no_score,
    sums_up,
)
from sparring.tables.table import Floats

_MOST_JUDGED = 200  # tasks; more are the items of one benchmark, and no columns of a leaderboard
_SHOWN = 8


@dataclass(frozen=True)
class Choice:
    """What the user said of the tasks. Each is a name, in which `*` stands for any text."""

    only: Sequence[str] = ()
    higher: Sequence[str] = ()
    lower: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.only or self.higher or self.lower)

    def check(self, names: Sequence[str]) -> None:
        for flag, patterns in vars(self).items():
            for pattern in patterns:
                if not any(_matches([pattern], name) for name in names):
                    raise SparringError(f"--{flag}: {unknown('column or task', pattern, names)}")

    def names(self, task: str) -> bool:
        """Whether it is named outright, and not through a `*`."""
        return _plain(task) in map(_plain, [*self.only, *self.higher, *self.lower])

    def keeps(self, task: str) -> bool:
        return not self.only or _matches(self.only, task)

    def direction(self, task: str) -> int:
        """1 if higher is better, -1 if lower, and 0 if nothing was said. A name outranks a `*`."""
        if _plain(task) in map(_plain, self.higher):
            return 1
        return -1 if _matches(self.lower, task) else int(_matches(self.higher, task))


class Leaderboard:
    """Judges each task by its name and by its numbers.

    Args:
        scores_on: Takes a task's number, and gives each agent's score or NaN. It may refuse what is no number.
        headed: Whether the tasks are the table's headings. In cells, a name such as `two_sum` means less.
        stated: For each task, the direction that the table gives apart from its name, or 0.
        captions: For each task, what the table says of it apart from its name, as a title does.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        scores_on: Callable[[int], Floats],
        choice: Choice,
        *,
        headed: bool,
        stated: Any = 0,
        captions: Sequence[Sequence[str]],
    ) -> None:
        self._captions = captions
        self._tasks, self._scores_on, self._choice, self._headed = tasks, scores_on, choice, headed
        self._stated = np.array([arrow(task) for task in tasks])
        self._stated = np.where(self._stated, self._stated, stated)
        self._said = np.array([choice.direction(task) for task in tasks])

    def directions(self) -> Floats:
        """For each task, 1 if higher is better, -1 if lower, and 0 if it is left out."""
        signs = np.where(self._said, self._said, np.where(self._stated, self._stated, 1))
        kept = [index for index, task in enumerate(self._tasks) if self._may_count(task)]
        if 0 < len(kept) <= _MOST_JUDGED:
            table = {index: scores for index in kept if (scores := self._parsed(index)) is not None}
            summaries = [*self._summaries(table)]
            kept = [index for index in kept if index not in summaries]
            table = {index: signs[index] * scores for index, scores in table.items() if index in kept}
            self._refuse_ambiguous(kept, table)
        return signs * np.isin(np.arange(len(signs)), kept)

    def _may_count(self, task: str) -> bool:
        no_score = is_summary(task) or (self._headed and (is_place(task) or is_detail(task)))
        return self._choice.keeps(task) and (self._choice.names(task) or not no_score)

    def _parsed(self, index: int) -> Floats | None:
        """None where it has no numbers to judge by. A cell that is no number is refused later, if its task counts."""
        with suppress(SparringError):
            scores = self._scores_on(index)
            if not np.isnan(scores).all():
                return scores
        return None

    def _summaries(self, table: dict[int, Floats]) -> Iterator[int]:
        """Those that sum up the others, and either are named a little like it or stand at an end."""
        named = [index for index in table if may_be_summary(self._tasks[index])]
        plain = [index for index in table if index not in named]
        for index in [*named, *(plain[:1] + plain[-1:] if self._headed else ())]:
            others = [table[other] for other in plain if other != index and not self._is_named_no_score(other)]
            if len(others) > 1 and not self._choice.names(self._tasks[index]):  # noqa: SIM102
                if sums_up(table[index], np.array(others), beyond_chance=index not in named):
                    yield index

    def _is_named_no_score(self, index: int) -> bool:
        return suggests_no_score(self._tasks[index], plain_words=self._headed)

    def _refuse_ambiguous(self, kept: list[int], table: dict[int, Floats]) -> None:
        if table and all(np.isin(np.abs(x[~np.isnan(x)]), (0, 1)).all() for x in table.values()):
            return  # passes and fails
        ambiguous: dict[int, str] = {}
        for index, reason in self._ambiguous_by_name(kept):
            ambiguous.setdefault(index, reason)
        rest = {index: scores for index, scores in table.items() if index not in ambiguous}
        if rest:
            for index, reason in self._ambiguous_by_numbers(rest):
                ambiguous.setdefault(index, reason)
        if not ambiguous:
            return
        alike: dict[str, list[str]] = {}
        for index, reason in sorted(ambiguous.items()):
            alike.setdefault(reason, []).append(repr(self._tasks[index]))
        reasons = [
            f"{first} {reason}" + (f" (likewise {listed(others, _SHOWN)})" if others else "")
            for reason, (first, *others) in alike.items()
        ]
        example = shlex.quote(self._tasks[min(ambiguous)])
        raise SparringError(
            f"Cannot tell which columns are scores, and which way they run: {'; '.join(reasons)}. Pick those to "
            f"rate with --only NAME, or say which is better, as in --lower {example} or --higher {example}. "
            "Each may be repeated, and * stands for any text."
        )

    def _ambiguous_by_name(self, kept: list[int]) -> Iterator[tuple[int, str]]:
        others = [index for index in kept if self._is_named_no_score(index)]
        summaries = [index for index in kept if self._headed and may_be_summary(self._tasks[index])]
        for index in (index for index in kept if not self._said[index]):
            task, stated = self._tasks[index], self._stated[index]
            if index in others and not (stated and (self._choice.only or others == kept)):
                yield index, "is named like a price, a speed, a size or a count"
            elif not stated and suggests_error(task, plain_words=self._headed):
                yield index, "is named like an error, where lower is better"
            elif not stated and (caption := next(filter(speaks_of_errors, self._captions[index]), None)):
                yield index, f"stands under {caption!r:.60}, so lower may be better"
            elif index in summaries and summaries != kept and not self._choice.only:
                yield index, "is named like a summary, but is not that of the other columns"

    def _ambiguous_by_numbers(self, table: dict[int, Floats]) -> Iterator[tuple[int, str]]:
        unsaid = [index for index in table if not (self._said[index] or self._stated[index])]
        for guide in filter(self._is_better_lower, range(len(self._tasks))):
            values = self._parsed(guide)
            if values is not None and (guide not in table or len(values) > 2):
                alike = [index for index in unsaid if correlation(table[index], values) > 0]
                if 2 * len(alike) > len(unsaid):
                    yield from ((index, f"rises with {self._tasks[guide]!r}") for index in alike)
        indices, rows = [*table], np.array([*table.values()])
        if not self._choice.only:
            yield from ((indices[row], reason) for row, reason in of_another_kind(rows) if indices[row] in unsaid)
        for row in in_another_direction(rows):
            if indices[row] in unsaid:
                yield indices[row], "puts the agents in the reverse of the others' order"

    def _is_better_lower(self, index: int) -> bool:
        """Whether it is known to be an error, or the table's own ranking. That shows which way the other tasks run."""
        task = self._tasks[index]
        if may_be_summary(task) and suggests_error(task, plain_words=True):
            return True
        if is_place(task):
            return task.strip() != "#"  # which may only number the rows
        return (self._said[index] or self._stated[index]) < 0 and not self._is_named_no_score(index)


def _matches(patterns: Sequence[str], task: str) -> bool:
    return any(re.fullmatch(".*".join(map(re.escape, _plain(x).split("*"))), _plain(task)) for x in patterns)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", "", name.casefold())
