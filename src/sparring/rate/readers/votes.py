"""The reader of ranked votes: each ranks some of the agents, best first."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.core.limits import VOTES
from sparring.rate.data import Evidence, TaskScores
from sparring.rate.readers.sheet import Reading, Sheet, numbered, squeezed
from sparring.tables import cells
from sparring.tables.table import Floats, Ints

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_PLACE = re.compile(r"(?:rank|place|choice)(\d+)|(\d+)(?:st|nd|rd|th)(?:place|choice)?")


def read(sheet: Sheet) -> Reading | None:
    agent, rank = sheet.find("agent"), sheet.find("rank")
    vote = sheet.find("task", "vote", "voter", "ballot", "judge", "game", "episode")
    if agent and rank and vote and ("rank" in sheet.named or not sheet.find("score")):
        (names, [who]), (votes, [ballot]), place = sheet.names(agent), sheet.names(vote), sheet.numbers(rank)
        ranked, counts = ~np.isnan(place) & ~sheet.failed, np.zeros(len(votes))
        np.maximum.at(counts, ballot, sheet.counts())
        how = f"{sheet.shown(rank)} of {sheet.shown(agent)} in each {sheet.shown(vote)}, lowest first"
        return _reading(names, who[ranked], ballot[ranked], place[ranked], counts, how)
    column, places = sheet.find("ranking"), [name for _, name in sorted(_places(sheet))]
    if column and not sheet.is_numeric(column):
        ballots = [_levels(cell, row) for row, cell in enumerate(sheet.table[column].to_pylist())]
        how = sheet.shown(column)
    elif len(places) > 1:
        columns = [sheet.table[name].to_pylist() for name in places]
        ballots = [[[x] for x in row] for row in zip(*columns, strict=True)]
        how = sheet.shown(*places)
    else:
        return None
    entries = [
        (str(x), row, place)
        for row, levels in enumerate(ballots)
        for place, level in enumerate(levels)
        for x in level
        if x is not None
    ]
    names, [who] = numbered(pa.array([name for name, _, _ in entries], pa.string()))
    rows, levels = np.array([(row, place) for _, row, place in entries], np.int64).reshape(-1, 2)[who >= 0].T
    return _reading(names, who[who >= 0], rows, levels * 1.0, sheet.counts(), f"{how}, best first")


def _places(sheet: Sheet) -> Iterator[tuple[int, str]]:
    for name in sheet.table.column_names:
        if found := _PLACE.fullmatch(squeezed(name)):
            yield int(found[1] or found[2]), name
        elif (word := squeezed(name).removesuffix("place").removesuffix("choice")) in _ORDINALS:
            yield _ORDINALS.index(word) + 1, name


def _levels(cell: Any, row: int) -> list[list[Any]]:
    """From a list, in which an inner list is a tie, or from `a > b = c`."""
    if isinstance(cell, str) and cell.strip().startswith("["):
        try:
            cell = cells.structure(cell.strip())
        except ValueError:
            raise SparringError(
                f"Row {row + 1} has a ranking that is not a JSON list. Write it as a > b > c."
            ) from None
    if isinstance(cell, list):
        return [level if isinstance(level, list) else [level] for level in cell]
    text = str(cell or "")
    if not re.search("[>=]", text) and re.search("[,;|<]", text):
        raise SparringError(f"Row {row + 1} has the ranking {text[:60]!r}. Write it best first, as a > b = c.")
    return [re.split(r"=(?![^(]*\))", level) for level in text.split(">")]  # not in mcts(iterations=10)


def _reading(names: list[str], who: Ints, ballot: Ints, place: Floats, counts: Floats, how: str) -> Reading:
    keys, repeats = np.unique(ballot * len(names) + who, return_counts=True)
    if (repeats > 1).any():
        vote, repeated = divmod(keys[repeats > 1][0], len(names))
        raise SparringError(f"Vote {vote + 1} ranks {names[repeated]!r} twice. Keep one.")
    if (counts % 1).any():
        raise SparringError("The counts of votes must be whole numbers.")
    VOTES.check(counts.sum(), "The table has")
    # Votes are numbered by their content, so that the order of the rows plays no part.
    content: list[list[tuple[float, int]]] = [[] for _ in counts]
    for row, entry in zip(ballot.tolist(), zip(place.tolist(), who.tolist(), strict=True), strict=True):
        content[row].append(entry)
    votes = sorted(
        sorted(own) for own, count in zip(content, counts, strict=True) if len(own) > 1 for _ in range(int(count))
    )
    if not votes:
        raise SparringError("No vote ranks two agents or more.")
    places, agents = np.array([entry for own in votes for entry in own]).T
    used, agent = np.unique(agents.astype(np.int64), return_inverse=True)
    scored = TaskScores(agent, np.repeat(np.arange(len(votes)), [len(own) for own in votes]), -places)
    names, tasks = [names[x] for x in used], [str(vote) for vote in range(len(votes))]
    evidence = Evidence(kind="votes", names=names, tasks=tasks, scored=scored)
    left_out = {"votes with fewer than two agents": int(counts.sum()) - len(votes)}
    return Reading(evidence, f"{len(votes):,} votes in {how}", left_out)
