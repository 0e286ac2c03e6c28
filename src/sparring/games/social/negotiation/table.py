"""Score tables: who gains what from a deal and which deals pass, and a generator of fresh tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, get_args

import numpy as np

from sparring.core.errors import SparringError
from sparring.tables.table import Floats, Ints

Deal = tuple[int, ...]  # one option for each issue, as indices into `Agenda.options`
_OPTION = re.compile(r"\b([^\W\d_]+)(\d+)\b")

Acceptance = Literal["ge", "gt", "authors"]
BONUS = 10  # for the proposer, if all agree
_DIGITS = 9  # so that 0.1 + 0.2 meets a threshold of 0.3, and does not exceed it

_UNANIMOUS = 1 / 64  # of all deals, were tastes independent. The published base game has 12 in 720
_TRIES = 1000


class Agenda:
    """The issues and their options, which all parties know.

    Attributes:
        options: Every option's name, as in A1, issue by issue.
        spans: Each issue's indices into `options`.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.options = [f"{issue}{number + 1}" for issue, size in sizes.items() for number in range(size)]
        ends = pairwise(accumulate(sizes.values(), initial=0))
        self.spans = {issue: range(*pair) for issue, pair in zip(sizes, ends, strict=True)}
        self.middle: Deal = tuple(span[(len(span) - 1) // 2] for span in self.spans.values())

    @cached_property
    def deals(self) -> Ints:
        """[deals, issues]"""
        return np.stack(np.meshgrid(*self.spans.values(), indexing="ij"), axis=-1).reshape(-1, len(self.spans))

    def write(self, deal: Deal) -> str:
        return ", ".join(self.options[option] for option in deal)

    def read(self, text: str) -> Deal | None:
        """The first option that the text names for each issue. None if one is lacking, or does not exist."""
        named = {issue.casefold(): number for issue, number in reversed(_OPTION.findall(text))}
        wanted = [issue + named.get(issue.casefold(), "") for issue in self.spans]
        return tuple(map(self.options.index, wanted)) if set(wanted) <= set(self.options) else None


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """Each party's secret scores. `proposer` and `veto` are the indices of p1 and p2 in `parties`."""

    agenda: Agenda
    parties: tuple[str, ...]
    scores: Floats  # [parties, options]
    thresholds: Floats  # [parties]
    proposer: int = 0
    veto: int = 1
    initial_deal: Deal | None = None

    @property
    def opening(self) -> Deal:
        """By default the proposer's ideal deal."""
        own = self.scores[self.proposer]
        return self.initial_deal or tuple(max(span, key=lambda x: own[x]) for span in self.agenda.spans.values())

    def totals(self, deals: Any) -> Floats:
        """[..., parties] for [..., issues]"""
        return self.scores.T[np.asarray(deals)].sum(axis=-2).round(_DIGITS)

    @cached_property
    def all_totals(self) -> Floats:
        return self.totals(self.agenda.deals)

    def judge(self, totals: Floats, acceptance: Acceptance) -> tuple[Any, Any]:
        """Whether deals with these totals pass, and whether they are unanimous."""
        agrees = totals >= self.thresholds if acceptance == "ge" else totals > self.thresholds
        against = (~agrees).sum(axis=-1)
        everyone, nearly = against == 0, (against == 1) & agrees[..., self.veto]
        if acceptance != "authors":
            return everyone | (nearly & agrees[..., self.proposer]), everyone
        margin = totals[..., self.proposer] - self.thresholds[self.proposer]
        return everyone | (nearly & (margin >= -BONUS)), everyone | (nearly & (margin == 0))

    def passes(self, deal: Deal | None, acceptance: Acceptance) -> bool:
        return deal is not None and bool(self.judge(self.totals(deal), acceptance)[0])

    def floors(self, acceptance: Acceptance) -> dict[str, float]:
        """How often a proposer succeeds that neither listens nor thinks."""
        passing, _ = self.judge(self.all_totals, acceptance)
        acceptable = self.all_totals[:, self.proposer] >= self.thresholds[self.proposer]
        return {
            "floor_random": passing.mean(),
            "floor_acceptable": passing[acceptable].mean(),
            "floor_middle": self.passes(self.agenda.middle, acceptance),
        }

    def is_pareto_optimal(self, deal: Deal) -> bool:
        return not _dominates(self.all_totals, self.totals(deal)).any()

    def pareto_front(self) -> list[Deal]:
        """The deals that no other betters for one party without loss to another. The bonus does not count."""
        totals, front = self.all_totals, []
        left = np.argsort(-totals.sum(axis=1))  # only a deal with a larger sum can dominate
        while len(left):
            best, left = left[0], left[1:]
            front.append(tuple(self.agenda.deals[best].tolist()))
            left = left[~_dominates(totals[best], totals[left])]
        return sorted(front)

    def counts(self, acceptance: Acceptance = "ge") -> dict[str, int]:
        passing, unanimous = self.judge(self.all_totals, acceptance)
        front = self.pareto_front()
        return {
            "deals": len(passing),
            "pass": int(passing.sum()),
            "unanimous": int(unanimous.sum()),
            "pareto": len(front),
            "pareto_and_pass": int(self.judge(self.totals(front), acceptance)[0].sum()),
        }


def _dominates(totals: Floats, others: Floats) -> Any:
    return (totals >= others).all(axis=-1) & (totals > others).any(axis=-1)


def generate(agenda: Agenda, parties: tuple[str, ...], seed: int) -> ScoreTable:
    """A fresh table, which cannot have been memorised and which no lazy guess solves.

    Under every acceptance rule some deal is unanimous, and neither the middle deal nor the opening passes.
    """
    rng = np.random.default_rng(seed)
    for _ in range(_TRIES):
        table = _draw(agenda, parties, rng)
        lazy = table.totals([agenda.middle, table.opening])
        solvable = table.judge(table.all_totals, "gt")[1].any()
        if solvable and not any(table.judge(lazy, rule)[0].any() for rule in get_args(Acceptance)):
            return table
    raise SparringError(
        f"Found no table for {len(parties)} parties and {len(agenda.deals)} deals in which some deal suits all and "
        "the middle deal fails. Give more `options`, or fewer `players`."
    )


def _draw(agenda: Agenda, parties: tuple[str, ...], rng: np.random.Generator) -> ScoreTable:
    weights = rng.multinomial(100, rng.dirichlet([2] * len(agenda.spans), len(parties)))  # [parties, issues]
    tastes = [_tastes(len(span), len(parties), rng) for span in agenda.spans.values()]
    scores = np.hstack([weights[:, [issue]] * taste for issue, taste in enumerate(tastes)]).round()
    table = ScoreTable(agenda, parties, scores, np.zeros(len(parties)))
    ranked = np.sort(table.all_totals, axis=0)
    refused = 1 - _UNANIMOUS ** (1 / len(parties))  # the share of deals, for each party
    return replace(table, thresholds=ranked[int(refused * len(ranked))])


def _tastes(options: int, parties: int, rng: np.random.Generator) -> Floats:
    """[parties, options], from 0 to 1. Were the options in order, the middle one would suit nearly everybody."""
    drawn = rng.random((parties, options))
    return (drawn - drawn.min(axis=1, keepdims=True)) / np.ptp(drawn, axis=1, keepdims=True)
