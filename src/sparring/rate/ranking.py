"""From a method's ratings to a ranking that says what it cannot support."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sparring.errors import SparringError, unknown
from sparring.rate import doubts, missing, notes, seats
from sparring.rate.evidence import Evidence
from sparring.rate.findings import Rated, Record, Standing
from sparring.rate.layouts.sheet import Reading
from sparring.rate.matches import Matches
from sparring.rate.method import MIDDLE, Method
from sparring.rate.uncertainty import Anchor, Fitted
from sparring.stats import ALPHA
from sparring.tables.table import Floats, sum_by

_FEW = 10  # agents among which even a cycle that may be chance is worth a word
_HEAD_TO_HEAD = 30
_DUELS = 3  # the most that a note names


def rank(reading: Reading, method: Method, name: str, anchor: str | None = None) -> Rated:
    evidence, names = reading.evidence, reading.evidence.names
    fixed = None if anchor is None else find_anchor(anchor, names)
    fitted = Fitted(evidence, method, fixed)
    ratings = fitted.ratings
    if fixed and not ratings.elo:
        raise SparringError("Only ratings on the Elo scale can be anchored. Leave out --anchor, or use bradley-terry.")
    matches = evidence.matches if evidence.pairable else Matches.of_wins(np.zeros((len(names),) * 2, np.float32))
    pairs, sampled = doubts.HeadToHead(matches), evidence.payoff is None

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
    seat = seats.advantage(matches) if modelled or (evidence.seated and seats.were_swapped(matches)) else None
    tau = doubts.split_half(evidence, method)
    left_out = {cause: count for cause, count in reading.left_out.items() if count}
    said = [
        *reading.notes,
        *(f"Left out: {count:,} {cause}." for cause, count in left_out.items()),
        *(
            ["Intervals and verdicts allow for the missing results at their worst and best."]
            if evidence.completed
            else ()
        ),
        *notes.on_names(names),
        *notes.on_components(ranking),
        *notes.on_sweeps(unbeaten, winless, tops, ratings.elo, ratings.elo and bool(ratings.spread) and not fixed),
        *notes.on_cycles(cycles, named(pairs.cycles(clear=False)) if len(names) <= _FEW else []),
        *(notes.on_seats(matches, seat, modelled) if evidence.seated else ()),
        *notes.on_neighbours(ranking),
        *notes.on_duels(named(duels)),
        *notes.on_halves(tau, len(evidence.tasks), "votes" if evidence.kind == "votes" else "tasks"),
        *ratings.notes,
    ]
    return Rated(
        method=name,
        unit=ratings.unit + (f", with {names[fixed.agent]} at {fixed.rating:g}" if fixed else ""),
        format=reading.layout,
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
    """`NAME` or `NAME=RATING`. A name may itself hold an equals sign."""
    name, _, rating = anchor.rpartition("=") if anchor not in names and "=" in anchor else (anchor, "", str(MIDDLE))
    if name not in names:
        raise unknown("anchor", name, names)
    if not re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", rating):
        raise SparringError(f"The anchor's rating must be a number, as in {name}=1000, not {rating!r}.")
    return Anchor(names.index(name), float(rating))


def _holds_at_worst(evidence: Evidence, winner: int, loser: int) -> bool:
    if not evidence.completed:
        return True
    pair = np.array([winner]), np.array([loser])
    return bool(doubts.HeadToHead(missing.against(evidence, *pair).matches).p_values(*pair)[0] <= ALPHA)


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
        a, b, games, *_ = evidence.played.pairs
        return sum_by(np.r_[a, b], np.tile(games, 2), len(evidence.names))
    return np.bincount(evidence.scored.agent) * 1.0 if evidence.scored else np.full(len(evidence.names), np.nan)
