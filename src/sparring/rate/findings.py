"""The result types of `rate`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One agent's line of a ranking.

    Attributes:
        rank: Within its component. Equal ratings share one.
        low, high: The confidence interval, if the method has one, of the gap to the component's mean or the anchor.
        component: Agents of different components were never compared, so their ratings cannot be either.
        games: Its matches, episodes, tasks or votes.
        above_next: Whether the data shows that it is better than the next agent, with Holm's correction for the
            number of such pairs. None for the last, and in a payoff table, which has no counts to judge by.
    """

    rank: int
    name: str
    rating: float
    low: float | None
    high: float | None
    component: int
    games: float | None = None
    above_next: bool | None = None
    mean_return: float | None = None
    tokens_per_win: float | None = None


@dataclass(frozen=True, kw_only=True)
class SeatAdvantage:
    """The first seat's `share` of the points, and its `lead` in Elo points between equal agents."""

    share: float
    lead: float
    low: float | None
    high: float | None


@dataclass(frozen=True, kw_only=True)
class Record:
    """One agent against another: its share of the points, or in a payoff table, which has no `games`, its payoff."""

    score: float
    games: float | None


@dataclass(frozen=True, kw_only=True)
class Rated:
    """A ranking, and what the data cannot support. `notes` says all of that in sentences.

    Attributes:
        unit: What a rating is.
        format: What the source was taken for.
        ranking: Component by component, the largest first, and best first within each.
        left_out: How much of the source was not rated, by cause.
        unbeaten, winless: Agents that never dropped a point, or never got one.
        cycles: Lists of agents that each beat the next, and the last the first, by more than chance would.
        split_half: Kendall's tau between the rankings from two halves of the tasks, if there are tasks.
        head_to_head: Among the first 30 agents, each one's record against each that it met.
        details: What else the method found, such as Davidson's `nu`.
    """

    method: str
    unit: str
    format: str
    ranking: list[Standing]
    left_out: dict[str, int]
    unbeaten: list[str]
    winless: list[str]
    cycles: list[list[str]]
    first_seat: SeatAdvantage | None
    split_half: float | None
    head_to_head: dict[str, dict[str, Record]] = field(repr=False)
    details: dict[str, Any] = field(repr=False)
    notes: list[str]

    @property
    def ratings(self) -> dict[str, float]:
        return {line.name: line.rating for line in self.ranking}
