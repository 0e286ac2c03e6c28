"""A row for each match: two names, and who won."""

from typing import Any

import numpy as np

from sparring.errors import SparringError
from sparring.rate.evidence import Evidence
from sparring.rate.layouts.outcomes import scores_of
from sparring.rate.layouts.sheet import POINTS, SIDES, Reading, Sheet, compacted
from sparring.rate.matches import Matches
from sparring.tables import cells
from sparring.tables.table import Floats, Ints

SELF_PLAY = "games against oneself, which say nothing of strength"
_GAME_IDS = ("episode", "game", "gameid", "gamenumber", "match", "matchid", "uuid", "run")


def read(sheet: Sheet) -> Reading | None:
    in_seats, ordered = sheet.pair(("a", "b"), SIDES), sheet.pair(("winner", "loser"), [])
    if not (sides := in_seats or ordered) or (not (found := _scores(sheet, sides, seated=bool(in_seats)))):
        return None
    names, a, b, score, how = found
    count, moves = sheet.counts(), sheet.column("movenumber", "move", "turn", "ply")
    if moves:
        count = count * _once_for_each_game(sheet, moves, a, b)
        how += f"; a row for each {moves}, so each game counts once"
    if failed := sheet.find("failed"):
        score = np.where(cells.flags(failed, sheet.table[failed]).fill_null(False).to_numpy(), np.nan, score)
    blank, mirror = np.isnan(score), (a == b) & ~np.isnan(score)
    left_out = {"matches that failed or have no result": int(count[blank].sum()), SELF_PLAY: int(count[mirror].sum())}
    kept = ~blank & ~mirror & (count > 0)
    if not kept.any():
        raise SparringError("No row has a result between two different agents.")
    rows: Any = slice(None) if kept.all() else kept
    names, (a, b) = compacted(names, a[rows], b[rows])
    tasks, cluster, clustered_by = _clusters(sheet, rows)
    played = Matches(len(names), a, b, score[rows], count[rows], cluster)
    figures = _tokens_per_win(sheet, played, rows)
    evidence = Evidence(kind="matches", names=names, tasks=tasks, played=played, seated=bool(in_seats), figures=figures)
    counted = f"; each row counts {sheet.shown(column)} times" if (column := sheet.find("count")) else ""
    return Reading(
        evidence,
        f"matches of {sheet.shown(sides[0])} against {sheet.shown(sides[1])}; {how}{counted}{clustered_by}",
        left_out,
    )


def _scores(sheet: Sheet, sides: tuple[str, str], *, seated: bool) -> tuple[list[str], Ints, Ints, Floats, str] | None:
    outcome = sheet.find("winner", "score") if seated else sheet.column("result", "outcome")
    points, payoff = sheet.pair(("score_a", "score_b"), POINTS), sheet.column("payoff", "margin")
    if points and ("score_a" in sheet.named or not outcome) and "payoff" not in sheet.named:
        score = (1 + np.sign(sheet.numbers(points[0]) - sheet.numbers(points[1]))) / 2
        how = f"the higher of {sheet.shown(*points)} wins"
    elif payoff and ("payoff" in sheet.named or not outcome):
        margin = sheet.numbers(payoff)
        widest = np.nanmax(np.abs(margin), initial=0) or 1
        score, how = (
            0.5 + margin / widest / 2,
            f"{sheet.shown(payoff)} is the first one's margin, and {widest:g} a whole win",
        )
    elif outcome and seated:
        names, (a, b) = sheet.names(*sides)
        score, how = scores_of(sheet, outcome, sides, names, a, b)
        return names, a, b, score, f"{sheet.shown(outcome)}: {how}"
    elif not seated:
        if outcome or sheet.column("draw", "tie"):
            raise SparringError(
                "Beside a winner and a loser there is an outcome. Name the two players with --column a=NAME "
                "and b=NAME, and the outcome with --column result=NAME."
            )
        score, how = np.ones(len(sheet)), "the first won"
    elif sheet.column("third") or all(map(sheet.is_numeric, sides)):
        return None  # they are two places of a vote, or two tasks or opponents of a wide table
    else:
        raise SparringError(
            f"The players are in {sheet.shown(*sides)}, but no column says who won. Name it with --column "
            "winner=NAME, or with --column score=NAME if it has the first player's points."
        )
    names, (a, b) = sheet.names(*sides)
    return names, a, b, score, how


def _once_for_each_game(sheet: Sheet, moves: str, a: Ints, b: Ints) -> Any:
    """In a log of moves, each row repeats its game's result."""
    if not (ids := [column for name in _GAME_IDS if (column := sheet.column(name))]):
        raise SparringError(
            f"With the column {moves!r} this looks like a row for each move, but no column tells the games apart. "
            "Name one with --column episode=NAME, or rename that column if each row is a whole game."
        )
    keys = np.stack([a, b, *(sheet.labels(column)[1][0] for column in ids)], axis=1)
    return np.bincount(np.unique(keys, axis=0, return_index=True)[1], minlength=len(a))


def _clusters(sheet: Sheet, rows: Any) -> tuple[list[str], Ints | None, str]:
    """A row with no task is a cluster of its own."""
    for column in sorted(filter(None, [sheet.find("task"), sheet.find("seed")]), key=lambda x: x not in sheet.named):
        tasks, [task] = sheet.labels(column)
        task = task[rows]
        if len(np.flatnonzero(np.bincount(task + 1)[1:])) > 1:
            loose = np.flatnonzero(task < 0)
            task[loose] = len(tasks) + np.arange(len(loose))
            tasks, [task] = compacted([*tasks, *(f"no task {x}" for x in range(len(loose)))], task)
            return tasks, task, f"; clustered by {sheet.shown(column)} ({len(tasks):,})"
    return [], None, ""


def _tokens_per_win(sheet: Sheet, played: Matches, rows: Any) -> dict[str, Floats]:
    if not (columns := sheet.pair(("tokens_a", "tokens_b"), [("tokens1", "tokens2"), ("atokens", "btokens")])):
        return {}
    who, count = np.r_[played.a, played.b], np.tile(played.count, 2)
    tokens = np.concatenate([sheet.numbers(column)[rows] for column in columns])
    won = np.r_[played.score > 0.5, played.score < 0.5] & ~np.isnan(tokens)
    wins = np.bincount(who, won * count)
    return {"tokens_per_win": np.bincount(who, np.nan_to_num(tokens) * count) / np.where(wins, wins, np.nan)}
