"""The reader of match logs: in each row two names, and who won."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import isnan
from typing import Any, NamedTuple

import numpy as np

from sparring.core.errors import SparringError, listed
from sparring.rate.data import UNBOUNDED, Evidence, Matches, by_sign, unbounded
from sparring.rate.readers.sheet import POINTS, SIDES, Reading, Sheet, check_spellings, compacted, squeezed
from sparring.tables.cells import folded
from sparring.tables.table import Floats, Ints

_MEANINGS = {"a": 1.0, "b": 0.0, "draw": 0.5, "skip": np.nan}
_WORDS = {
    1.0: "win won w winner1st disqualified2nd 1:0 a>b a>>b",
    0.0: "loss lose lost l winner2nd disqualified1st 0:1 b>a b>>a",
    0.5: "draw tie tied drawn d tie(bothbad) bothbad bothgood equal a=b 1/2:1/2 0.5:0.5 ½:½ 1/2 ½",
    np.nan: "failed error timeout aborted unfinished * na n/a #n/a nan null",
}
_WORDS_OF = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}
SELF_PLAY = "games against oneself, which say nothing of strength"
_GAME_IDS = ("episode", "game", "gameid", "gamenumber", "match", "matchid", "uuid", "run")
_WINS = [("winsa", "winsb"), ("awins", "bwins"), ("wins1", "wins2"), ("wins", "losses")]


class _Results(NamedTuple):
    """[kinds, rows]: a row of totals holds several kinds of result, and any other row holds one.

    Attributes:
        seated: Whether the first player had the first seat.
        skipped: The rows that the user said are no matches. Any other without a score is a missing result.
        pooled: The rows whose games are known only by their sum, so that wins and draws cannot be counted.
    """

    score: Floats
    games: Floats
    how: str
    seated: bool = True
    skipped: Any = False
    margin: Floats | None = None
    pooled: Any = False


def read(sheet: Sheet) -> Reading | None:
    in_seats = sheet.pair(("a", "b"), SIDES)
    sides = in_seats or sheet.pair(("winner", "loser"), [])
    if not sides:
        return None
    found = _in_seats(sheet, sides) if in_seats else _winner_first(sheet)
    if not found:
        return None
    (names, (a, b)), score, count, how = sheet.names(*sides), found.score, found.games, found.how
    check_spellings(names, np.tile(np.arange(len(a)), 2), np.r_[a, b])
    firsts = _first_actions(sheet, a, b, score[0])
    if firsts is not None:
        count, how = count * firsts, f"{how}; a row for each action, so each of the {firsts.sum():,} games counts once"
    blank = np.isnan(score) | sheet.failed
    mirror = (a == b) & ~blank
    left_out = {"matches that failed or have no result": int(count[blank].sum()), SELF_PLAY: int(count[mirror].sum())}
    due = (a != b) & (count > 0) & ~np.asarray(found.skipped)
    if not (due & ~blank).any():
        raise SparringError("No row has a result between two different agents.")
    rated = np.unique(np.stack([a, b])[:, (due & ~blank).any(0)])
    due &= np.isin(a, rated) & np.isin(b, rated)
    rows, lost = np.nonzero(due)[1], blank[due]
    names, (a, b) = compacted(names, a[rows], b[rows])
    tasks, cluster, clustered_by = _clusters(sheet, rows)
    margin = None if found.margin is None else found.margin[rows]
    if margin is not None and cluster is None and (count > 1).any():
        cluster = np.arange(len(rows))  # a margin with a count may be a mean, which hides how much the games varied
    pooled, outcome = np.broadcast_to(found.pooled, due.shape)[due], None
    if margin is not None or pooled.any():
        outcome = np.where(pooled, np.nan, by_sign(score[due] - 0.5 if margin is None else margin))
    matches = Matches(len(names), a, b, score[due], count[due], cluster, margin, outcome)
    played = matches.take(~lost)
    figures = _tokens_per_win(sheet, played, rows[~lost])
    evidence = Evidence(kind="matches", names=names, tasks=tasks, played=played, seated=found.seated, figures=figures)
    if lost.any():
        evidence = replace(evidence, completed=partial(_completed, evidence, matches, lost))
    players = f"{sheet.shown(sides[0])} against {sheet.shown(sides[1])}"
    return Reading(evidence, f"matches of {players}; {how}{clustered_by}", left_out)


def _completed(evidence: Evidence, matches: Matches, lost: Any, favour: Floats) -> Evidence:
    side = np.sign(favour[matches.a] - favour[matches.b])
    if matches.margin is None:
        return replace(evidence, played=replace(matches, score=np.where(lost, (1 + side) / 2, matches.score)))
    margin = np.where(lost, side * np.abs(matches.margin[~lost]).max(), matches.margin)
    score = unbounded(margin, matches.a, matches.b, count=matches.count)
    return replace(evidence, played=replace(matches, score=score, margin=margin))


def _in_seats(sheet: Sheet, sides: tuple[str, str]) -> _Results | None:
    outcome, payoff = sheet.find("winner", "score", "winrate"), sheet.column("payoff", "margin")
    points, wins = sheet.pair(("score_a", "score_b"), POINTS), sheet.pair(("wins_a", "wins_b"), _WINS)
    if payoff and ("payoff" in sheet.named or not (outcome or points or wins)):
        return _by_margin(sheet, payoff, sides)
    if not outcome and (orders := sheet.pair(("g1_winner", "g2_winner"), [])):
        return _in_both_orders(sheet, orders, sides)
    if wins and ("wins_a" in sheet.named or not outcome):
        columns = [*wins, *filter(None, [sheet.column("draws", "ties")])]
        counts = np.stack([sheet.counts(column) for column in columns])
        scores = np.broadcast_to(np.array([[1], [0], [0.5]])[: len(columns)], counts.shape)
        return _Results(scores, counts, f"totals in {sheet.shown(*columns)}", pooled=(counts % 1).any(0))
    if points and ("score_a" in sheet.named or not outcome):
        score = by_sign(sheet.numbers(points[0]) - sheet.numbers(points[1]))
        return _counted(sheet, score, f"the higher of {sheet.shown(*points)} wins")
    if outcome:
        score, skipped, how = _outcomes(sheet, outcome, sides)
        return _counted(sheet, score, f"{sheet.shown(outcome)}: {how}")._replace(skipped=skipped)
    if sheet.column("third") or all(map(sheet.is_numeric, sides)):
        return None  # they are two places of a vote, or two tasks or opponents of a wide table
    raise SparringError(
        f"The players are in {sheet.shown(*sides)}, but no column says who won. Name it with --column "
        "winner=NAME, or with --column score=NAME if it has the first player's points."
    )


def _by_margin(sheet: Sheet, column: str, sides: tuple[str, str]) -> _Results:
    (_, (a, b)), margin, count = sheet.names(*sides), sheet.numbers(column), sheet.counts()
    known, score = ~np.isnan(margin) & ~sheet.failed, np.full(len(sheet), np.nan)
    score[known] = unbounded(margin[known], a[known], b[known], count=count[known])
    how = f"{sheet.shown(column)} is the first one's margin, {UNBOUNDED}"
    return _Results(score[None], count[None], how, margin=margin, pooled=count > 1)


def _in_both_orders(sheet: Sheet, columns: tuple[str, str], sides: tuple[str, str]) -> _Results:
    """MT-Bench's form, in which a judge sees each pair both ways round."""
    (first, first_skipped, _), (second, second_skipped, _) = (_outcomes(sheet, column, sides) for column in columns)
    score = np.where(np.abs(first - second) > 0, 0.5, (first + second) / 2)
    how = f"judged in both orders in {sheet.shown(*columns)}, and a draw where these disagree"
    return _counted(sheet, score, how)._replace(seated=False, skipped=first_skipped | second_skipped)


def _winner_first(sheet: Sheet) -> _Results:
    if sheet.column("result", "outcome", "draw", "tie"):
        raise SparringError(
            "Beside a winner and a loser there is an outcome. Name the two players with --column a=NAME "
            "and b=NAME, and the outcome with --column result=NAME."
        )
    return _counted(sheet, np.ones(len(sheet)), "the first won")._replace(seated=False)


def _counted(sheet: Sheet, score: Floats, how: str) -> _Results:
    """A share with a count is a mean, and hides how much the games varied. As wins and losses they vary the most."""
    count = sheet.counts()
    if column := sheet.find("count"):
        how += f"; {sheet.shown(column)} is each row's number of games"
        if ((score * 2 % 1 > 0) & (count > 1)).any():
            shares = np.nan_to_num(np.stack([score, 1 - score]), nan=0.5)
            how += ", taken as wins and losses"
            return _Results(np.array([[1], [0]]) + 0 * score, shares * count, how, pooled=True)
    return _Results(score[None], count[None], how)


def _first_actions(sheet: Sheet, a: Ints, b: Ints, score: Floats) -> Ints | None:
    """A log of actions repeats each game's result on all of its rows. Gives 1 for one row of each game."""
    actions = sheet.column("movenumber", "move", "ply", "turn")
    if not actions:
        return None
    ids = list(filter(None, map(sheet.column, _GAME_IDS)))
    if not ids:
        if squeezed(actions) == "turn":  # as in a chat, whose turns are judged one by one
            return None
        raise SparringError(
            f"With the column {actions!r} this looks like a row for each action, but no column tells the games apart. "
            f"Name one with --column episode=NAME, or if each row is a whole game, pass --ignore {actions}."
        )
    _, codes = sheet.labels(*ids)
    keys = np.stack([a, b, *codes], axis=1)
    _, first, game = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    repeated = len(first) < len(a) and np.array_equal(score[first][game], score, equal_nan=True)
    return np.bincount(first, minlength=len(a)) if repeated else None


def _clusters(sheet: Sheet, rows: Any) -> tuple[list[str], Ints | None, str]:
    """A row with no task is a cluster of its own."""
    for column in sorted(filter(None, [sheet.find("task"), sheet.find("seed")]), key=lambda x: x not in sheet.named):
        tasks, [task] = sheet.labels(column)
        task = task[rows]
        if len(np.flatnonzero(np.bincount(task + 1)[1:])) > 1:
            loose, own = np.unique(rows[task < 0], return_inverse=True)
            task[task < 0] = len(tasks) + own
            tasks, [task] = compacted([*tasks, *(f"no task {x}" for x in range(len(loose)))], task)
            return tasks, task, f"; clustered by {sheet.shown(column)} ({len(tasks):,})"
    return [], None, ""


def _tokens_per_win(sheet: Sheet, played: Matches, rows: Any) -> dict[str, Floats]:
    columns = sheet.pair(("tokens_a", "tokens_b"), [("tokens1", "tokens2"), ("atokens", "btokens")])
    if not columns:
        return {}
    who, count = np.r_[played.a, played.b], np.tile(played.count, 2)
    tokens = np.concatenate([sheet.numbers(column)[rows] for column in columns])
    lead = played.score - 0.5 if played.margin is None else played.margin
    won = np.r_[lead > 0, lead < 0] & ~np.isnan(tokens)
    wins = np.bincount(who, won * count)
    return {"tokens_per_win": np.bincount(who, np.nan_to_num(tokens) * count) / np.where(wins, wins, np.nan)}


def _outcomes(sheet: Sheet, column: str, sides: tuple[str, str]) -> tuple[Floats, Any, str]:
    """What `a` scored in each row, or NaN for no result; the rows that the user said to skip; and how it was read."""
    (names, (a, b)), (values, [code]) = sheet.names(*sides), sheet.labels(column)
    said = _said(sheet.outcomes, values)
    is_winner = squeezed(column).endswith(("winner", "label", "preference", "verdict"))
    vocabulary = _vocabulary(sides)
    meanings = [
        said[value] if value in said else _meaning(value, vocabulary, numbers=not is_winner) for value in values
    ]
    place = {name: index for index, name in enumerate(names)}
    loosely = {folded(name): index for name, index in place.items()}
    if len(loosely) == len(names):  # then a winner's name may be in any letter case, unless it is a side too
        unknown = [value for value, meaning in zip(values, meanings, strict=True) if meaning is None]
        place |= {value: loosely.get(folded(value), -1) for value in unknown}
    # A value is a name only where a score cannot be meant, and only if every such value names one of its own row.
    named = [
        -1 if value in said or (_number(value) is not None and not is_winner) else place.get(value, -1)
        for value in values
    ]
    winner = np.array([*named, -1])[code]
    strangers = (winner >= 0) & (winner != a) & (winner != b)
    if strangers.any() and all(meanings[value] is not None for value in np.unique(code[winner >= 0])):
        named, winner = [-1] * len(values), np.full(len(code), -1)
    elif strangers.any():
        row = strangers.argmax()
        raise SparringError(f"Row {row + 1} has the winner {values[code[row]]!r}, who is neither of its two players.")
    counts = np.bincount(code[code >= 0], minlength=len(values))
    strange = [x for x in np.argsort(-counts, kind="stable") if meanings[x] is None and named[x] < 0]
    if strange:
        shown = listed([f"{values[x][:40]!r} in {counts[x]:,} row(s)" for x in strange], 10)
        raise SparringError(
            f"The column {sheet.shown(column)!r} has outcomes that are not known: {shown}. Say what each means with "
            "--outcome VALUE=a, b, draw or skip. For margins or payoffs, name the column with --column payoff=NAME."
        )
    score = np.where(winner >= 0, winner == a, np.array([*meanings, np.nan], float)[code])
    weights = sheet.counts()
    counts = np.bincount(code + 1, weights, len(values) + 1)[1:].round().astype(int)
    told = [_told(values[x], meanings[x], counts[x], sheet, sides) for x in range(len(values)) if named[x] < 0]
    by_name = [f"the winner's name ({weights[winner >= 0].sum():,.0f})"] if winner.max() >= 0 else []
    skipped = np.isin(code, [place for place, value in enumerate(values) if isnan(said.get(value, 0))])
    return score, skipped, listed([*by_name, *told], 8)


def _said(outcomes: Mapping[Any, str], values: Sequence[str]) -> dict[str, float]:
    for value, meaning in outcomes.items():
        if meaning not in _MEANINGS:
            raise SparringError(f"--outcome {value}={meaning}: the meaning must be a, b, draw or skip.")
    meanings = {_plain(str(value)): _MEANINGS[meaning] for value, meaning in outcomes.items()}
    return {value: meanings[_plain(value)] for value in values if _plain(value) in meanings}


def _vocabulary(sides: tuple[str, str]) -> dict[str, float]:
    """A side goes by its column's name or by a usual one. `player1` is first or second, as the columns have it."""
    pairs = [pair for pair in SIDES if not pair[0].endswith(("0", "1")) and pair[1] != "opponent"]
    own = (squeezed(sides[0]), squeezed(sides[1]))
    ends = [
        (who + own[0][-1], who + own[1][-1]) for who in ("p", "player") if own[0][-1:] + own[1][-1:] in ("01", "12")
    ]
    words = {
        word + end: 1.0 - side
        for pair in [*pairs, *ends, own]
        for side, word in enumerate(pair)
        for end in ("", "win", "wins", "won")
    }
    letters = {"home": {"h": 1.0, "a": 0.0, "d": 0.5}, "left": {"l": 1.0, "r": 0.0}}.get(own[0][:4])
    return {word: x for word, x in (words | _WORDS_OF).items() if not letters or len(word) > 1} | (letters or {})


def _meaning(value: str, vocabulary: Mapping[str, float], *, numbers: bool) -> float | None:
    number = _number(value)
    if number is not None:  # as a winner, 0 could be the first seat or a draw
        return number if numbers and 0 <= number <= 1 else None
    if numbers and value.casefold() in ("true", "false"):
        return float(value.casefold() == "true")
    dashes = value.replace("-", ":").replace("\N{EN DASH}", ":").replace(" ", "")
    return vocabulary.get(dashes, vocabulary.get(squeezed(value)))


def _number(value: str) -> float | None:
    with suppress(ValueError):
        number = float(value.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if not isnan(number):
            return number
    return None


def _plain(value: str) -> str | float:
    number = _number(value)
    return value.strip().casefold() if number is None else number


def _told(value: str, meaning: Any, count: int, sheet: Sheet, sides: tuple[str, str]) -> str:
    words = {1.0: f"{sheet.shown(sides[0])} wins", 0.0: f"{sheet.shown(sides[1])} wins", 0.5: "a draw"}
    return f"{value} = {words.get(meaning, 'no result' if isnan(meaning) else 'a share of the win')} ({count:,})"
