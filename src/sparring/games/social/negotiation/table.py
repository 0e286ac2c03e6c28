"""Who gains what from a deal, and which deals pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from sparring.games.social.negotiation.agenda import Agenda, Deal
from sparring.tables.table import Floats

Acceptance = Literal["ge", "gt", "authors"]
BONUS = 10  # for the proposer, if all agree
_DIGITS = 9  # so that 0.1 + 0.2 meets a threshold of 0.3, and does not exceed it


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """`proposer` and `veto` are the places of p1 and p2 in `parties`."""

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
