"""Which tasks of a table of scores count, and which way each runs. Where that is unclear, the user is asked.

The heuristics go by a column's name and by its numbers. Each table is [columns, agents], with NaN for a gap.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import lgamma
from typing import Any

import numpy as np
from scipy.special import stdtr

from sparring.core.errors import SparringError, listed, unknown
from sparring.tables.summaries import is_summary_name
from sparring.tables.table import Floats

_FILLER = "(?:grand|sub|all|of|the|score|scores|models|agents|tasks|weighted|macro|micro)"
_SUMMARY = re.compile(rf"({_FILLER} )*(mean|average|avg|totals?|subtotal|sum|overall|median)( {_FILLER})*")
_PLACE = re.compile(r"((overall|average|avg|mean) )?(rank|ranking|position|place|pos)( ub)?")
_DETAIL = re.compile(
    r"id|index|column 1|unnamed 0|no|(params|parameters)( \w)?|size|likes|votes|downloads|year|n|count"
    r"|.*(std|stderr|stdev|std dev|std err|standard error|standard deviation|ci 95|95 ci)"
)
_OF_TASKS = re.compile(
    r"((n|no|num|number)( of)? )?((few ?)?shots?|samples|examples|questions|items|problems|instances|classes|weight)"
)
_DOWN = re.compile(r"(?i)[↓⬇⇩▼▾]|\$?\\downarrow\$?|(lower|less|smaller)[ _]+(is[ _]+|=[ _]*)?better")
_UP = re.compile(r"(?i)[↑⬆⇧▲▴]|\$?\\uparrow\$?|(higher|more|larger)[ _]+(is[ _]+|=[ _]*)?better")
# Terms of art count anywhere in a name. Plain words count only as what it measures.
_ERROR_TERMS = re.compile("wer|cer|eer|ppl|perplexity|nll|bpb|bpc|rmse|mse|mae|mape|fid|lpips|smape|mase|crps")
_ERROR_WORDS = re.compile(
    "loss(es)?|errors?|err|regret|exploitability|toxicity|hallucinations?|failures?|distance|der|ter|ece|brier"
)
_OTHER_TERMS = re.compile("latency|throughput|ttft|rtf|rtfx|fps|usd|flops|gflops|params|stderr")
_OTHER_WORDS = re.compile(
    "costs?|price|speed|time|runtime|duration|seconds|secs?|ms|minutes|hours|tps|size|parameters|memory|v?ram|[mg]i?b|"
    "length|len|tokens|context|ctx|window|n|num|count|samples|votes|wins|draws|ties|games|battles|steps|epochs|date|"
    "episodes|rank|std|se|sem|sd|ci|var|variance|lower|upper|[gm]?macs|dim(ension)?s?|layers"
)
_SETTINGS = ("resolution", "temperature", "shots")  # as a whole name, unlike `coreference resolution`
_LEADING = ("n", "num", "std", "cost", "price", "loss", "error")
_UNIT = re.compile(r"(?i)[$€£#±]|/\s*(s|sec|h|\d*[km])\b|[ _]per[ _]|[(\[]\s*([kmbg]|[mµ]?s|min|h|w|k?wh)\s*[)\]]")

_STRONG = 0.8  # a rank correlation at which two orders are all but the same, or each other's reverse
_REVERSED = -0.9  # among five agents, the reverse order but for one pair of neighbours
_FAIR = 0.6
_FAR = 8  # the ratio of a column's ends. Sizes rise with the scores, so their order does not give them away
_CHANCE = 0.01  # that any column of an honest table is taken to run against the others
_FEW_COLUMNS = 12  # among more, some column is the odd one out by chance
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
            elif not stated and (caption := next(filter(_speaks_of_errors, self._captions[index]), None)):
                yield index, f"stands under {caption!r:.60}, so lower may be better"
            elif index in summaries and summaries != kept and not self._choice.only:
                yield index, "is named like a summary, but is not that of the other columns"

    def _ambiguous_by_numbers(self, table: dict[int, Floats]) -> Iterator[tuple[int, str]]:
        unsaid = [index for index in table if not (self._said[index] or self._stated[index])]
        for guide in filter(self._is_better_lower, range(len(self._tasks))):
            values = self._parsed(guide)
            if values is not None and (guide not in table or len(values) > 2):
                alike = [index for index in unsaid if _correlation(table[index], values) > 0]
                if 2 * len(alike) > len(unsaid):
                    yield from ((index, f"rises with {self._tasks[guide]!r}") for index in alike)
        indices, rows = [*table], np.array([*table.values()])
        if not self._choice.only:
            yield from ((indices[row], reason) for row, reason in _of_another_kind(rows) if indices[row] in unsaid)
        for row in _in_another_direction(rows):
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


def is_summary(name: str) -> bool:
    """Whether it is called Total, Average or the like, and nothing more."""
    return bool(_SUMMARY.fullmatch(_words(re.sub(r"\(.*\)", "", name))))


def may_be_summary(name: str) -> bool:
    return is_summary_name(_words(name))


def is_place(name: str) -> bool:
    return name.strip() == "#" or bool(_PLACE.fullmatch(_words(name)))


def is_detail(name: str) -> bool:
    """Whether it is surely no score, as a row's number, a model's size or a standard error."""
    return bool(_DETAIL.fullmatch(_words(name)))


def is_about_tasks(name: str) -> bool:
    """Whether, beside the agents' columns, it is a task's size or setting. A model's name may hold any word."""
    return bool(_OF_TASKS.fullmatch(_words(name)))


def arrow(name: str) -> int:
    """1 if it says that higher is better, -1 if lower, and 0 if it does not say."""
    return -1 if _DOWN.search(name) else int(bool(_UP.search(name)))


def suggests_error(name: str, *, plain_words: bool) -> bool:
    return _has_term(name, _ERROR_TERMS) or (plain_words and bool(_ERROR_WORDS.fullmatch(_measure(name))))


def _speaks_of_errors(caption: str) -> bool:
    """Whether a title or a note says that the table holds errors. A standard error is none."""
    plain = re.search(r"\b(error rates?|loss|regret|exploitability|latency)\b", _words(caption))
    return bool(arrow(caption) < 0 or plain or suggests_error(caption, plain_words=False))


def suggests_no_score(name: str, *, plain_words: bool) -> bool:
    """Whether it reads like a price, a speed, a size or a count."""
    if _has_term(name, _OTHER_TERMS) or (plain_words and _words(name) in _SETTINGS):
        return True
    return plain_words and bool(_UNIT.search(_unmarked(name)) or _OTHER_WORDS.fullmatch(_measure(name)))


def _has_term(name: str, terms: re.Pattern[str]) -> bool:
    return any(map(terms.fullmatch, _words(name).split()))


def _measure(name: str) -> str:
    """A name ends in what it measures, as `decode time (s)` and `error rate` do, unless it starts as `n_wins` does."""
    words = [word for word in _words(re.sub(r"[(\[].*", "", name)).split() if word not in ("rate", "ratio", "pct")]
    if not words:
        return ""
    return words[0] if words[0] in _LEADING else words[-1]


def _unmarked(name: str) -> str:
    return _UP.sub("", _DOWN.sub("", name))


def _words(name: str) -> str:
    """A name in lower case, with one space between words and numbers, and no marks."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", _unmarked(name))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def _of_another_kind(table: Floats) -> Iterator[tuple[int, str]]:
    """The columns whose numbers are no scores like the others', each with the reason.

    A scale of its own is not enough, as tasks differ in that. But a task on another scale still puts the agents in
    much the same order.
    """
    columns = [row[~np.isnan(row)] for row in table]
    whole = np.array([(x % 1 == 0).all() for x in columns])
    places = np.array([_are_places(x) for x in columns])
    tops = np.array([x.max() if x.min() >= 0 else np.inf for x in columns])
    bound = 1 if ((tops <= 1) & ~whole).mean() >= 0.5 else 100 if (tops <= 100).mean() >= 0.5 else None
    among_rates, few = bound is not None and (~whole & (tops <= bound)).any(), len(table) <= _FEW_COLUMNS
    agreement = _agreement(table)
    for index, x in enumerate(columns):
        unlike_the_rest = few and 2 * len(x) < np.median(np.delete(tops, index) if len(table) > 1 else 0)
        if places[index] and (unlike_the_rest or (places.all() and len(x) > 3)):
            yield index, "holds places, 1 to the number of agents"
        elif among_rates and whole[index] and (kind := _kind_of_whole_numbers(x, bound, few and whole.mean() <= 0.5)):
            yield index, f"holds {kind}"
        elif among_rates and few and x.max() > bound and x.max() >= _FAR * x.min() > 0:
            yield index, f"is outside the others' 0 to {bound}, with numbers far apart, as sizes and prices are"
        elif bound is not None and len(table) > 1 and len(x) > 1 and not agreement[index] >= _FAIR:
            if np.abs(x).max() > bound and (few or (tops <= bound).mean() >= 0.8):
                yield index, f"is outside the others' 0 to {bound}, and puts the agents in another order"
            elif few and len(x) > 2 and 0 < 10 * x.max() < np.median(tops[tops <= bound]):
                yield index, "is far smaller than the others, and puts the agents in another order"


def _kind_of_whole_numbers(values: Floats, bound: int | None, rare: bool) -> str | None:
    """What they are, if plainly no scores, among rates up to `bound`. Unless `rare`, some task is whole by chance."""
    if values.min() >= 1990 and values.max() <= 2040:
        return "years"
    if (np.log2(np.maximum(values, 1)) % 1 == 0).all() and values.max() > 100:
        return "powers of two, as sizes do"
    if rare and bound == 100 and set(values) == {0, 1}:
        return "only 0 and 1 among percentages"
    if rare and len(values) > 2 and values.max() >= _FAR * values.min() > 0:
        return "whole numbers far apart, as sizes and counts do"
    return None


def _in_another_direction(table: Floats) -> Iterator[int]:
    """The columns that plainly order the agents the other way round from most.

    The fewer the agents, the more that takes, since a reverse order among a few can well be a specialist's doing.
    """
    agreement, counts = _agreement(table), (~np.isnan(table)).sum(1)
    few, known = len(table) <= _FEW_COLUMNS, np.abs(agreement[~np.isnan(agreement)])
    one_order = few and len(known) > 2 and np.median(known) >= _STRONG
    for index, own in enumerate(agreement):
        among_agreeing = one_order and own <= _REVERSED and counts[index] > 3
        beyond_chance = own < 0 and _by_chance(own, counts[index]) < _CHANCE / len(table)
        if among_agreeing or beyond_chance or (few and counts[index] > 2 and _is_reversed_and_apart(table, index)):
            yield index


def _is_reversed_and_apart(table: Floats, index: int) -> bool:
    """Whether the other columns share a scale, and it reverses the order of half of them from outside their range."""
    lows, highs = np.nanmin(table, 1), np.nanmax(table, 1)
    others = np.flatnonzero((np.arange(len(table)) != index) & (lows < highs))
    if not (len(others) and 0 < highs[others].max() <= 3 * highs[others].min()):
        return False
    apart = others[(highs[index] < lows[others]) | (lows[index] > highs[others])]
    return 2 * sum(_correlation(table[index], table[other]) <= -_STRONG for other in apart) >= len(others)


def _correlation(first: Floats, second: Floats) -> float:
    """Spearman's rank correlation, over the agents that have both. NaN where either is all ties."""
    both = ~np.isnan(first + second)
    x, y = _ranks(first[both]), _ranks(second[both])
    return round(float(x @ y / np.sqrt((x @ x) * (y @ y))), 9) if x.any() and y.any() else np.nan


def sums_up(row: Floats, others: Floats, *, beyond_chance: bool) -> bool:
    """Whether it is the sum or the mean of two others or more, but for rounding.

    This is stricter than the test for a row of totals in `tables.summaries`, as a column need not be named like a
    summary: it must be all sums or all means, to its last digit.
    """
    known = ~np.isnan(row) & ((~np.isnan(others)).sum(0) > 1)
    if not known.any():
        return False
    row, others = row[known], others[:, known]
    rounding = next((10.0**-digits for digits in range(6) if np.allclose(row, row.round(digits), 0, 1e-9)), 1e-6)
    ways_to_miss = np.maximum((np.nanmax(others, 0) - np.nanmin(others, 0)) / (2 * rounding), 1)
    if beyond_chance and np.log10(ways_to_miss).sum() < 4:
        return False
    as_mean, as_sum = np.abs(row - np.nanmean(others, 0)), np.abs(row - np.nansum(others, 0)) / len(others) ** 0.5
    return bool(min(as_mean.max(), as_sum.max()) <= rounding * 1.001)


def _agreement(table: Floats) -> Floats:
    """Each column's correlation with the order that the others agree on, once those in the minority are turned."""
    ranks = np.zeros(table.shape)
    for own, row in zip(ranks, table, strict=True):
        own[~np.isnan(row)] = _ranks(row[~np.isnan(row)])
    loadings = np.linalg.eigh(ranks @ ranks.T)[1][:, -1]
    signs = np.sign(loadings.round(9))
    turned = (signs * (np.sign(signs.sum()) or signs[signs != 0][0]))[:, None] * ranks
    rest = turned.sum(0) - turned
    if len(table) == 2:  # neither is in the minority
        rest = ranks[::-1]
    return np.array([_correlation(row, others.round(9)) for row, others in zip(table, rest, strict=True)])


def _ranks(values: Floats) -> Floats:
    """Ranks from -1 to 1, with ties sharing theirs."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / max(len(values), 1) - 1


def _by_chance(correlation: float, agents: int) -> float:
    """How often unrelated orders have so low a correlation: by Student's t, and at least once in agents! times."""
    if agents < 3:
        return 1
    tail = stdtr(agents - 2, correlation * np.sqrt((agents - 2) / max(1 - correlation**2, 1e-12)))
    return float(max(tail, np.exp(-lgamma(agents + 1))))


def _are_places(values: Floats) -> bool:
    return len(values) > 2 and np.array_equal(np.sort(values), np.arange(1, len(values) + 1))
