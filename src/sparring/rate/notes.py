"""The sentences that say what the data cannot support."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from sparring.errors import listed
from sparring.rate import seats
from sparring.rate.findings import SeatAdvantage, Standing
from sparring.rate.matches import Matches


def on_cycles(clear: Sequence[Sequence[str]], doubtful: Sequence[Sequence[str]]) -> Iterator[str]:
    for cycle in clear or doubtful:
        title = "A cycle, which no ranking can show" if clear else "A cycle that may be chance"
        yield f"{title}: {' beats '.join([*cycle, cycle[0]])}."


def on_duels(duels: Sequence[Sequence[str]]) -> Iterator[str]:
    if duels:
        won = listed([f"{winner} clearly beat {loser}" for winner, loser in duels], 3)
        yield f"Head to head, though, {won}. The rating also counts how each did against the others."


def on_halves(tau: float | None, count: int, units: str) -> Iterator[str]:
    if tau is not None:
        yield f"The rankings from two halves of the {count:,} {units} agree with Kendall's tau {tau:.2f}."


def on_names(names: Sequence[str]) -> Iterator[str]:
    plain = [re.sub(r"[\s*_`\0-]+", "", name.casefold()) for name in names]
    counts = Counter(plain)
    if alike := [repr(name) for key, name in sorted(zip(plain, names, strict=True)) if counts[key] > 1]:
        yield f"These names differ only in letter case, spaces or marks, and are rated apart: {listed(alike)}."


def on_components(ranking: Sequence[Standing]) -> Iterator[str]:
    groups = [listed([line.name for line in lines], 3) for _, lines in groupby(ranking, lambda line: line.component)]
    if len(groups) > 1:
        shown = listed([f"({group})" for group in groups], 5)
        yield f"There are {len(groups):,} disconnected groups, with no order between them: {shown}."


def on_sweeps(unbeaten: list[str], winless: list[str], tops: list[list[str]], elo: bool, widens: bool) -> Iterator[str]:
    size = " The data sets no limit to such a gap, so its size comes from the method's prior or step." if elo else ""
    if unbeaten or winless:
        said = [
            f"{title}: {listed(who)}." for title, who in [("Unbeaten", unbeaten), ("Without a point", winless)] if who
        ]
        widened = " That widens every interval, unless you --anchor another agent." if widens else ""
        yield " ".join(said) + size + widened
    for top in [] if winless else tops[:3]:
        yield f"As a group, {listed(top)} never dropped a point to the rest.{size}"


def on_seats(matches: Matches, seat: SeatAdvantage | None, modelled: bool) -> Iterator[str]:
    if not seats.were_swapped(matches):
        yield "The seats were never swapped, so strength cannot be told from a first-seat advantage."
    elif seat and seats.is_clear(seat):
        said = (
            f"First-seat {'advantage' if seat.lead > 0 else 'disadvantage'}: it took {seat.share:.1%} of the points, "
            f"which is worth {seat.lead:+.0f} Elo [{seat.low:+.0f}, {seat.high:+.0f}]."
        )
        if modelled:
            said += " It is taken out of the ratings. If the order of a pair is no seat, pass --set first_seat=false."
        elif seats.are_uneven(matches):
            said += " Seats were not shared evenly, which only bradley-terry allows for."
        yield said


def on_neighbours(ranking: Sequence[Standing]) -> Iterator[str]:
    close = [f"{a.name} and {b.name}" for a, b in pairwise(ranking) if a.above_next is False]
    if len(close) > 4:
        total = sum(line.above_next is not None for line in ranking)
        yield f"{len(close):,} of {total:,} pairs of neighbours cannot be told apart, such as {close[0]}."
    elif close:
        yield f"Neighbours that cannot be told apart: {'; '.join(close)}."
