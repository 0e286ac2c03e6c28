"""What `rate` gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.rate import readers
from sparring.rate.data import MAX_MATCHES
from sparring.rate.ranking import rank
from sparring.rate.readers.leaderboard import Choice


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One agent's line of a ranking.

    Attributes:
        rank: Within its component. Equal ratings share one.
        low, high: The interval, if the method has one. It is for the distance from the component's mean or the anchor.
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


def rate(
    source: Any,
    method: str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    outcomes: Mapping[Any, str] | None = None,
    ignore: Sequence[str] = (),
    only: Sequence[str] = (),
    higher: Sequence[str] = (),
    lower: Sequence[str] = (),
    anchor: str | None = None,
    max_agents: int = 10_000,
    max_matches: int = MAX_MATCHES,
) -> Rated:
    """Rank agents from matches, votes, scores on tasks, a payoff table, or Sparring's own results.

    Args:
        source: A file, the folder of an arena or a run, a pandas or Polars frame, a list of rows, or what `play`
            or `eval` returned.
        method: A name from `sparring.list("ratings")`. By default `bradley-terry`, or for payoffs `nash-averaging`.
        settings: The method's parameters.
        columns: Our column names to the source's, such as `{"a": "challenger"}`.
        outcomes: What values of the outcome mean: `a`, `b`, `draw` or `skip`.
        ignore: Columns to leave out.
        only: In a table of scores, the columns or tasks to rate. Here and in the next two, `*` stands for any text.
        higher: Those that are scores in which higher is better.
        lower: Those in which lower is better. A name with a downward arrow says so itself.
        anchor: `NAME` or `NAME=RATING`. That agent gets this rating, by default 1000, and intervals are for gaps to it.
        max_agents: More are refused, as memory grows with their square.
        max_matches: The most that are made from scores or votes, or taken one by one from counts.
    """
    ignore, only, higher, lower = ([x] if isinstance(x, str) else x for x in (ignore, only, higher, lower))
    reading = readers.read(source, columns or {}, outcomes or {}, ignore, Choice(only, higher, lower))
    evidence = reading.evidence
    if len(evidence.names) < 2:
        raise SparringError(
            f"A ranking needs two agents or more, and there is only {evidence.names[0]!r}. Read as: {reading.layout}."
        )
    if len(evidence.names) > max_agents:
        raise SparringError(
            f"There are {len(evidence.names):,} agents, and the limit is {max_agents:,}. Raise it with --max-agents."
        )
    built = registry.build(
        "rating",
        registry.changed(
            "rating", method or ("nash-averaging" if evidence.kind == "payoffs" else "bradley-terry"), settings
        ),
    )
    reading = reading._replace(evidence=replace(evidence, max_matches=max_matches))
    return rank(reading, built, registry.name_of("rating", type(built)), anchor)
