"""The result types of `rate`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from sparring.core.errors import SparringError, unknown
from sparring.results import Chart, HeatMap, Intervals, Result, Rows
from sparring.stats import Figure

_AGENTS_DRAWN = 60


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
    """One agent against another.

    Attributes:
        score: Its share of the points, or in a payoff table, which has none of the other fields, its payoff.
        wins, draws, losses: None where the source has only sums of points. Weighted games count by their weight.
        low, high: The 95% confidence interval of `score`, which allows for missing results at their worst and best.
        tasks: How many tasks, seeds or votes the games were on, if these are known. Each counts once in the interval.
    """

    score: float
    games: float | None = None
    wins: float | None = None
    draws: float | None = None
    losses: float | None = None
    low: float | None = None
    high: float | None = None
    tasks: float | None = None

    def mirrored(self) -> Self:
        """The same games from the other agent's side."""
        low, high = (None if end is None else 1 - end for end in (self.high, self.low))
        return replace(self, score=1 - self.score, wins=self.losses, losses=self.wins, low=low, high=high)


@dataclass(frozen=True, kw_only=True)
class Records:
    """The records of all pairs that met among the first `agents` of a ranking, as columns.

    Attributes:
        first, second: Places in the ranking, from 0. Games stand once for both sides, and payoffs for each.
        figures: A column for each field of `Record`.
    """

    agents: int
    first: list[int]
    second: list[int]
    figures: dict[str, list[float | None]]

    def __post_init__(self) -> None:
        lengths = {len(self.first), len(self.second), *map(len, self.figures.values())}
        scored = not self.first or None not in self.figures.get("score", [None])
        if len(lengths) > 1 or not scored or self.figures.keys() - Record.__annotations__.keys():
            raise ValueError("the columns do not make records")

    @classmethod
    def of(cls, head_to_head: dict[str, dict[str, Record]]) -> Self:
        """From each agent's record against each, in the ranking's order."""
        rows = [
            (a, b, row[name])
            for a, row in enumerate(head_to_head.values())
            for b, name in enumerate(head_to_head)
            if name in row
        ]
        figures = {name: [getattr(record, name) for *_, record in rows] for name in Record.__annotations__}
        return cls(agents=len(head_to_head), first=[x[0] for x in rows], second=[x[1] for x in rows], figures=figures)

    def between(self, first: int, second: int) -> Record | None:
        if (first, second) in self._rows:
            return self._record(self._rows[first, second])
        mirrored = (second, first) in self._rows and not self.payoffs
        return self._record(self._rows[second, first]).mirrored() if mirrored else None

    @property
    def payoffs(self) -> bool:
        """Whether they come from a payoff table, which has no games."""
        return bool(self.first) and self.figures.get("games", [None])[0] is None

    @cached_property
    def _rows(self) -> dict[tuple[int, int], int]:
        return {pair: row for row, pair in enumerate(zip(self.first, self.second, strict=True))}

    def _record(self, row: int) -> Record:
        figures: dict[str, Any] = {name: column[row] for name, column in self.figures.items()}
        return Record(**figures)


@dataclass(frozen=True, kw_only=True)
class Rated(Result):
    """A ranking, and what the data cannot support. `notes` says all of that in sentences.

    Attributes:
        unit: What a rating is.
        format: What the source was taken for.
        ranking: Component by component, the largest first, and best first within each.
        left_out: How much of the source was not rated, by cause.
        unbeaten, winless: Agents that never dropped a point, or never got one.
        cycles: Lists of agents that each beat the next, and the last the first, by more than chance would.
        split_half: Kendall's tau between the rankings from two halves of the tasks, if there are tasks.
        head_to_head: Among the first 30 agents, each one's record against each that it met. `record` has any pair's.
        records: Those of all pairs, up to `max_pairs`. A saved result may lack them.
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
    records: Records | None = field(default=None, repr=False)

    @property
    def ratings(self) -> dict[str, float]:
        return {line.name: line.rating for line in self.ranking}

    def record(self, first: str, second: str) -> Record | None:
        """The wins, draws, losses and share of the points of `first` against `second`. None if they never met."""
        places, records = self._places(first, second), self.records or Records.of(self.head_to_head)
        if max(places) >= records.agents:
            raise SparringError(
                f"Records were kept among the first {records.agents:,} agents only. Rate again with a higher "
                f"`{'max_pairs' if records.agents else 'max_matches'}`."
            )
        return records.between(*places)

    def expected_score(self, first: str, second: str) -> Figure | None:
        """The share of the points that the ratings imply for `first` against `second`, whether they met or not.

        The interval joins the far ends of the two ratings' intervals, so it errs on the wide side. None unless the
        ratings are on the Elo scale, and some chain of games links the two.
        """
        own, other = (self.ranking[place] for place in self._places(first, second))
        if not self.unit.startswith("Elo") or own.component != other.component:
            return None

        def share(gap: float) -> float:  # Davidson's model, which without draws is Bradley and Terry's
            odds, nu = 10 ** min(max(gap / 800, -100), 100), self.details.get("nu", 0)
            return (odds + nu) / (odds + 1 / odds + 2 * nu)

        if own.low is None or own.high is None or other.low is None or other.high is None:
            return Figure(share(own.rating - other.rating))
        return Figure(share(own.rating - other.rating), share(own.low - other.high), share(own.high - other.low))

    def _facts(self) -> Mapping[str, Any]:
        return {"method": self.method, "agents": len(self.ranking), "ratings": self.ratings}

    def _rows(self) -> Rows:
        return [vars(line) for line in self.ranking]

    def _charts(self) -> Mapping[str, Chart]:
        lines, records = self.ranking[:_AGENTS_DRAWN], self.records or Records.of(self.head_to_head)
        which = f", the first {len(lines)} of {len(self.ranking):,}" if len(lines) < len(self.ranking) else ""
        series: dict[str, dict[str, Figure]] = {}
        for line in lines:
            label = "rating" if line.low is None else "rating and interval"
            label += f", group {line.component + 1}" if lines[-1].component else ""
            series.setdefault(label, {})[line.name] = Figure(line.rating, line.low, line.high)
        names = list(enumerate(line.name for line in lines[: records.agents]))
        cells = {
            row: {column: x.score if (x := records.between(a, b)) else None for b, column in names} for a, row in names
        }
        title = f"Ranking by {self.method}{which}"
        scale = self.unit.partition(", ")[0]  # the settings that follow would not fit under an axis
        ranking = Intervals(title=title, x_label=f"rating ({scale})", y_label="agent", series=series)
        legend, centre = ("payoff", 0.0) if records.payoffs else ("share of the points", 0.5)
        heat = HeatMap(
            title="Head to head", x_label="opponent", y_label="agent", legend=legend, cells=cells, centre=centre
        )
        return {"ranking": ranking} | ({"head_to_head": heat} if records.first else {})

    def _places(self, first: str, second: str) -> tuple[int, int]:
        names = [line.name for line in self.ranking]
        for name in (first, second):
            if name not in names:
                raise unknown("agent", str(name), names)
        if first == second:
            raise SparringError(f"Name two different agents, not {first!r} twice.")
        return names.index(first), names.index(second)
