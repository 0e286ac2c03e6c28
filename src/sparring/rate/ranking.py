"""Builds the ranking from a method's ratings, with notes on what the data cannot support."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from sparring.core.errors import SparringError, listed, unknown
from sparring.rate.data import Evidence, Matches
from sparring.rate.diagnostics import HeadToHead, split_half
from sparring.rate.findings import Rated, Record, SeatAdvantage, Standing
from sparring.rate.methods.base import MIDDLE, Method
from sparring.rate.methods.bradley_terry import advantage, are_uneven, is_clear, were_swapped
from sparring.rate.readers.sheet import Reading
from sparring.rate.uncertainty import Anchor, Fitted, against
from sparring.stats import ALPHA
from sparring.tables.table import Floats, sum_by

_FEW = 10  # agents among which even a cycle that may be chance is worth a word
_HEAD_TO_HEAD = 30
_DUELS = 3  # the most that a note names
_MISSING = "Intervals and verdicts allow for the missing results at their worst and best."


def rank(reading: Reading, method: Method, name: str, anchor: str | None = None) -> Rated:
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
    duels = pairs.duels(close, np.array([place[line.name] for line in ranking])) if sampled and len(names) > 2 else []
    duels = [duel for duel in duels[:_DUELS] if _holds_at_worst(evidence, *duel)]
    modelled = "first_seat" in ratings.details
    seat = advantage(matches) if modelled or (evidence.seated and were_swapped(matches)) else None
    tau = split_half(evidence, method)
    left_out = {cause: count for cause, count in reading.left_out.items() if count}
    said = [
        *reading.notes,
        *(f"Left out: {count:,} {cause}." for cause, count in left_out.items()),
        *([_MISSING] if evidence.completed else []),
        *_note_on_names(names),
        *_note_on_components(ranking),
        *_note_on_sweeps(unbeaten, winless, tops, ratings.elo, ratings.elo and bool(ratings.spread) and not fixed),
        *_note_on_cycles(cycles, named(pairs.cycles(clear=False)) if len(names) <= _FEW else []),
        *(_note_on_seats(matches, seat, modelled) if evidence.seated else ()),
        *_note_on_neighbours(ranking),
        *_note_on_duels(named(duels)),
        *_note_on_halves(tau, len(evidence.tasks), "votes" if evidence.kind == "votes" else "tasks"),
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
        head_to_head=_head_to_head(evidence, matches, [place[line.name] for line in ranking[:_HEAD_TO_HEAD]]),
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
        line: dict[str, Any] = {
            "name": evidence.names[agent],
            "component": int(part[agent]),
            "above_next": above.get(agent),
        }
        ranking.append(Standing(rank=ranking[-1].rank if tied else int(place - starts[place]) + 1, **line, **known))
    return ranking


def _head_to_head(evidence: Evidence, matches: Matches, agents: list[int]) -> dict[str, dict[str, Record]]:
    names, points = [evidence.names[agent] for agent in agents], matches.wins[agents][:, agents].toarray()
    games, records = (points + points.T).round(9), {name: dict[str, Record]() for name in names}
    for a, b in np.argwhere(games):
        if evidence.payoff is None:
            records[names[a]][names[b]] = Record(score=float(points[a, b] / games[a, b]), games=float(games[a, b]))
        elif not np.isnan(payoff := evidence.payoff[agents[a], agents[b]]):
            records[names[a]][names[b]] = Record(score=float(payoff), games=None)
    return records


def _games(evidence: Evidence) -> Floats:
    if evidence.played:
        pairs = evidence.played.pairs
        return sum_by(np.r_[pairs.a, pairs.b], np.tile(pairs.games, 2), len(evidence.names))
    return np.bincount(evidence.scored.agent) * 1.0 if evidence.scored else np.full(len(evidence.names), np.nan)


def _note_on_cycles(clear: Sequence[Sequence[str]], possible: Sequence[Sequence[str]]) -> Iterator[str]:
    for cycle in clear or possible:
        title = "A cycle, which no ranking can show" if clear else "A cycle that may be chance"
        yield f"{title}: {' beats '.join([*cycle, cycle[0]])}."


def _note_on_duels(duels: Sequence[Sequence[str]]) -> Iterator[str]:
    if duels:
        won = listed([f"{winner} clearly beat {loser}" for winner, loser in duels], 3)
        yield f"Head to head, though, {won}. The rating also counts how each did against the others."


def _note_on_halves(tau: float | None, count: int, units: str) -> Iterator[str]:
    if tau is not None:
        yield f"The rankings from two halves of the {count:,} {units} agree with Kendall's tau {tau:.2f}."


def _note_on_names(names: Sequence[str]) -> Iterator[str]:
    plain = [re.sub(r"[\s*_`\0-]+", "", name.casefold()) for name in names]
    counts = Counter(plain)
    alike = [repr(name) for key, name in sorted(zip(plain, names, strict=True)) if counts[key] > 1]
    if alike:
        yield f"These names differ only in letter case, spaces or marks, and are rated apart: {listed(alike)}."


def _note_on_components(ranking: Sequence[Standing]) -> Iterator[str]:
    groups = [listed([line.name for line in lines], 3) for _, lines in groupby(ranking, lambda line: line.component)]
    if len(groups) > 1:
        shown = listed([f"({group})" for group in groups], 5)
        yield f"There are {len(groups):,} disconnected groups, with no order between them: {shown}."


def _note_on_sweeps(
    unbeaten: list[str], winless: list[str], tops: list[list[str]], elo: bool, widens: bool
) -> Iterator[str]:
    size = " The data sets no limit to such a gap, so its size comes from the method's prior or step." if elo else ""
    if unbeaten or winless:
        said = [
            f"{title}: {listed(who)}." for title, who in [("Unbeaten", unbeaten), ("Without a point", winless)] if who
        ]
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


def _note_on_neighbours(ranking: Sequence[Standing]) -> Iterator[str]:
    close = [f"{a.name} and {b.name}" for a, b in pairwise(ranking) if a.above_next is False]
    if len(close) > 4:
        total = sum(line.above_next is not None for line in ranking)
        yield f"{len(close):,} of {total:,} pairs of neighbours cannot be told apart, such as {close[0]}."
    elif close:
        yield f"Neighbours that cannot be told apart: {'; '.join(close)}."
