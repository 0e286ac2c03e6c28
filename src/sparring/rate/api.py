"""The function `rate`: read a source, fit a rating method, and rank the agents, with notes on what is uncertain."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from sparring.core import registry
from sparring.core.errors import SparringError, listed, unknown
from sparring.rate import readers
from sparring.rate.data import MAX_MATCHES, Evidence, Matches
from sparring.rate.diagnostics import HeadToHead, split_half
from sparring.rate.findings import Rated, Record, Records, SeatAdvantage, Standing
from sparring.rate.methods.base import MIDDLE, Method, Ratings
from sparring.rate.methods.bradley_terry import advantage, are_uneven, is_clear, were_swapped
from sparring.rate.readers.leaderboard import Choice
from sparring.rate.readers.sheet import Reading
from sparring.rate.records import MAX_PAIRS, records_of
from sparring.rate.uncertainty import Anchor, Fitted, against
from sparring.stats import ALPHA
from sparring.tables.table import Floats

_FEW = 10  # agents among which even a cycle that may be chance is worth a word
_HEAD_TO_HEAD = 30
_DUELS = 3  # the most that a note names
_MISSING = "Intervals and verdicts allow for the missing results at their worst and best."
_NO_LIMIT = " The data sets no limit to such a gap, so its size comes from the method's prior or step."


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
    max_pairs: int = MAX_PAIRS,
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
        max_pairs: The most pairs whose records are kept. If more met, they are those among the best agents.
    """
    if max_pairs < 0:
        raise SparringError(f"max_pairs must be 0 or more, not {max_pairs}.")
    ignore, only, higher, lower = ([x] if isinstance(x, str) else x for x in (ignore, only, higher, lower))
    reading = readers.read(source, columns or {}, outcomes or {}, ignore, Choice(only, higher, lower))
    evidence = reading.evidence
    if len(evidence.names) < 2:
        raise SparringError(
            f"A ranking needs two agents or more, and there is only {evidence.names[0]!r}. Read as: {reading.format}."
        )
    if len(evidence.names) > max_agents:
        raise SparringError(
            f"There are {len(evidence.names):,} agents, and the limit is {max_agents:,}. Raise it with --max-agents."
        )
    default = "nash-averaging" if evidence.kind == "payoffs" else "bradley-terry"
    built = registry.build("rating", registry.changed("rating", method or default, settings))
    reading = reading._replace(evidence=replace(evidence, max_matches=max_matches))
    return _rank(reading, built, registry.name_of("rating", type(built)), anchor, max_pairs)


def _rank(reading: Reading, method: Method, name: str, anchor: str | None, max_pairs: int) -> Rated:
    evidence, names = reading.evidence, reading.evidence.names
    fixed = None if anchor is None else find_anchor(anchor, names)
    fitted = Fitted(evidence, method, fixed)
    ratings = fitted.ratings
    if fixed and not ratings.elo:
        raise SparringError("Only ratings on the Elo scale can be anchored. Leave out --anchor, or use bradley-terry.")
    matches = evidence.matches if evidence.pairable else Matches.of_wins(np.zeros((len(names),) * 2, np.float32))
    pairs, sampled = HeadToHead(matches), evidence.payoff is None

    def named(groups: Iterable[Any]) -> list[list[str]]:
        return [[names[agent] for agent in group] for group in groups]

    ranking = _standings(fitted)
    won, lost = matches.wins.sum(1) > 0, matches.wins.sum(0) > 0
    unbeaten, winless = named(map(np.flatnonzero, [won & ~lost, lost & ~won]))
    cycles, tops = named(pairs.cycles(clear=sampled)), named(top for top in matches.dominant() if len(top) > 1)
    place = {name: agent for agent, name in enumerate(names)}
    close = [(place[a.name], place[b.name]) for a, b in pairwise(ranking) if a.above_next is False]
    order = np.array([place[line.name] for line in ranking])
    records = records_of(evidence, order, max_pairs)
    duels = pairs.duels(close, order) if sampled and len(names) > 2 else []
    duels = [duel for duel in duels[:_DUELS] if _holds_at_worst(evidence, *duel)]
    modelled = "first_seat" in ratings.details
    seat = advantage(matches) if modelled or (evidence.seated and were_swapped(matches)) else None
    tau = split_half(evidence, method)
    left_out = {cause: count for cause, count in reading.left_out.items() if count}
    said = [
        *reading.notes,
        *(f"Left out: {count:,} {cause}." for cause, count in left_out.items()),
        *([_MISSING] if evidence.completed else []),
        *_notes_on_agents(ranking),
        *_note_on_sweeps(unbeaten, winless, tops, ratings, anchored=bool(fixed)),
        *_note_on_cycles(cycles, named(pairs.cycles(clear=False)) if len(names) <= _FEW else []),
        *(_note_on_seats(matches, seat, modelled) if evidence.seated else ()),
        *_notes_on_order(evidence, ranking, named(duels), tau),
        *ratings.notes,
    ]
    return Rated(
        method=name,
        unit=ratings.unit + (f", with {names[fixed.agent]} at {fixed.rating:g}" if fixed else ""),
        format=reading.format,
        ranking=ranking,
        left_out=left_out,
        unbeaten=unbeaten,
        winless=winless,
        cycles=cycles,
        first_seat=seat,
        split_half=tau,
        head_to_head=_head_to_head(records, [line.name for line in ranking[: min(_HEAD_TO_HEAD, records.agents)]]),
        records=records,
        details=ratings.details,
        notes=said,
    )


def find_anchor(anchor: str, names: Sequence[str]) -> Anchor:
    """Parse `NAME` or `NAME=RATING`. A name may itself hold an equals sign."""
    name, rating = anchor, str(MIDDLE)
    if anchor not in names and "=" in anchor:
        name, _, rating = anchor.rpartition("=")
    if name not in names:
        raise unknown("anchor", name, names)
    if not re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", rating):
        raise SparringError(f"The anchor's rating must be a number, as in {name}=1000, not {rating!r}.")
    return Anchor(names.index(name), float(rating))


def _holds_at_worst(evidence: Evidence, winner: int, loser: int) -> bool:
    if not evidence.completed:
        return True
    pair = np.array([winner]), np.array([loser])
    return bool(HeadToHead(against(evidence, *pair).matches).p_values(*pair)[0] <= ALPHA)


def _standings(fitted: Fitted) -> list[Standing]:
    evidence, values, part = fitted.evidence, fitted.values, fitted.evidence.components
    low, high = fitted.intervals()
    rounded = values.round(7)  # so that equal agents go by name, and not by rounding errors
    order = np.lexsort((-rounded, part))
    comparable = part[order[:-1]] == part[order[1:]]
    upper, lower = order[:-1][comparable], order[1:][comparable]
    if evidence.payoff is None:
        above = dict(zip(upper, fitted.verdicts(upper, lower), strict=True))
    else:  # with no counts to judge by, only a tie is known
        above = dict.fromkeys(upper[rounded[upper] == rounded[lower]], False)
    figures = {"rating": values, "low": low, "high": high, "games": _games(evidence)} | evidence.figures
    ranking: list[Standing] = []
    starts = np.searchsorted(part[order], part[order])  # of each one's component
    for place, agent in enumerate(order):
        tied = place > starts[place] and rounded[agent] == rounded[order[place - 1]]
        known: dict[str, Any] = {key: None if np.isnan(x[agent]) else float(x[agent]) for key, x in figures.items()}
        rank = ranking[-1].rank if tied else int(place - starts[place]) + 1
        name, component = evidence.names[agent], int(part[agent])
        ranking.append(Standing(rank=rank, name=name, component=component, above_next=above.get(agent), **known))
    return ranking


def _head_to_head(records: Records, names: Sequence[str]) -> dict[str, dict[str, Record]]:
    return {
        name: {other: record for b, other in enumerate(names) if (record := records.between(a, b))}
        for a, name in enumerate(names)
    }


def _games(evidence: Evidence) -> Floats:
    if evidence.played:
        return np.add(*evidence.played.games_by_seat())
    return np.bincount(evidence.scored.agent) * 1.0 if evidence.scored else np.full(len(evidence.names), np.nan)


def _note_on_cycles(clear: Sequence[Sequence[str]], possible: Sequence[Sequence[str]]) -> Iterator[str]:
    for cycle in clear or possible:
        title = "A cycle, which no ranking can show" if clear else "A cycle that may be chance"
        yield f"{title}: {' beats '.join([*cycle, cycle[0]])}."


def _notes_on_agents(ranking: Sequence[Standing]) -> Iterator[str]:
    plain = {line.name: re.sub(r"[\s*_`\0-]+", "", line.name.casefold()) for line in ranking}
    counts = Counter(plain.values())
    alike = [repr(name) for name in sorted(plain, key=lambda name: (plain[name], name)) if counts[plain[name]] > 1]
    if alike:
        yield f"These names differ only in letter case, spaces or marks, and are rated apart: {listed(alike)}."
    groups = [listed([line.name for line in lines], 3) for _, lines in groupby(ranking, lambda line: line.component)]
    if len(groups) > 1:
        shown = listed([f"({group})" for group in groups], 5)
        yield f"There are {len(groups):,} disconnected groups, with no order between them: {shown}."


def _note_on_sweeps(
    unbeaten: list[str], winless: list[str], tops: list[list[str]], ratings: Ratings, *, anchored: bool
) -> Iterator[str]:
    size = _NO_LIMIT if ratings.elo else ""
    if unbeaten or winless:
        said = [
            f"{title}: {listed(who)}." for title, who in [("Unbeaten", unbeaten), ("Without a point", winless)] if who
        ]
        widens = ratings.elo and ratings.uncertainty and not anchored
        widened = " That widens every interval, unless you --anchor another agent." if widens else ""
        yield " ".join(said) + size + widened
    if not winless:
        for top in tops[:3]:
            yield f"As a group, {listed(top)} never dropped a point to the rest.{size}"


def _note_on_seats(matches: Matches, seat: SeatAdvantage | None, modelled: bool) -> Iterator[str]:
    if not were_swapped(matches):
        yield "The seats were never swapped, so strength cannot be told from a first-seat advantage."
    elif seat and is_clear(seat):
        said = (
            f"First-seat {'advantage' if seat.lead > 0 else 'disadvantage'}: it took {seat.share:.1%} of the points, "
            f"which is worth {seat.lead:+.0f} Elo [{seat.low:+.0f}, {seat.high:+.0f}]."
        )
        if modelled:
            said += " It is taken out of the ratings. If the order of a pair is no seat, pass --set first_seat=false."
        elif are_uneven(matches):
            said += " Seats were not shared evenly, which only bradley-terry allows for."
        yield said


def _notes_on_order(
    evidence: Evidence, ranking: Sequence[Standing], duels: Sequence[Sequence[str]], tau: float | None
) -> Iterator[str]:
    close = [f"{a.name} and {b.name}" for a, b in pairwise(ranking) if a.above_next is False]
    if len(close) > 4:
        total = sum(line.above_next is not None for line in ranking)
        yield f"{len(close):,} of {total:,} pairs of neighbours cannot be told apart, such as {close[0]}."
    elif close:
        yield f"Neighbours that cannot be told apart: {'; '.join(close)}."
    if duels:
        won = listed([f"{winner} clearly beat {loser}" for winner, loser in duels], 3)
        yield f"Head to head, though, {won}. The rating also counts how each did against the others."
    if tau is not None:
        units = "votes" if evidence.kind == "votes" else "tasks"
        yield f"The rankings from two halves of the {len(evidence.tasks):,} {units} agree with Kendall's tau {tau:.2f}."
