"""Repeated matrix games: the iterated prisoner's dilemma, and any payoff table from a file or from nested lists."""

import re
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games.base import View
from sparring.games.social.repeated import Floor, Position, RepeatedGame, Rule, Settled
from sparring.tables import io

Pair = tuple[float, float]


class PayoffTable(NamedTuple):
    actions: tuple[tuple[str, ...], tuple[str, ...]]  # of the row player, and of the column player
    cells: dict[tuple[str, ...], Pair]


class _Grid(NamedTuple):
    """A payoff table as it was written."""

    cells: list[list[Any]]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    decimal: str | None


def read_payoffs(source: Any, move_names: tuple[str, ...] = ()) -> PayoffTable:
    """A cell has both payoffs. If every cell has one number, it is the row player's in a symmetric game."""
    grid, rows, columns, decimal = (
        _from_file(Path(source).expanduser()) if isinstance(source, str) else _from_lists(source, move_names)
    )
    with io.naming(source):
        for names in (rows, columns):
            for name in names:
                if not name or names.count(name) > 1:
                    raise SparringError(f"Each action needs a name of its own, and {name!r} is empty or repeated.")
        if min(len(rows), len(columns)) < 2:
            raise SparringError("A payoff table needs two rows and two columns of actions, or more.")
        numbers = {
            (a, b): _numbers(x, a, b, decimal)
            for a, line in zip(rows, grid, strict=True)
            for b, x in zip(columns, line, strict=True)
        }
        single = [cell for cell, own in numbers.items() if len(own) == 1]
        if single and (len(single) < len(numbers) or set(rows) != set(columns)):
            raise SparringError(
                f"The cell in row {single[0][0]!r}, column {single[0][1]!r} has one payoff. Give both, as in 3/0. "
                "Single numbers are for a symmetric game, with the same actions down and across."
            )
    cells: dict[tuple[str, ...], Pair] = {
        (a, b): (own[0], numbers[b, a][0] if single else own[1]) for (a, b), own in numbers.items()
    }
    return PayoffTable((rows, rows if set(rows) == set(columns) else columns), cells)


def _from_file(path: Path) -> _Grid:
    raw = io.read_raw(path, ())
    lines = [[*row] for row in zip(*(column.to_pylist() for column in raw.table.columns), strict=True)]
    rows, columns = tuple(str(line[0] or "").strip() for line in lines), raw.table.column_names[1:]
    for name in raw.table.column_names:
        if re.fullmatch(r"[-(\d.]+[/,; ]+[-)\d.]+", name):
            raise SparringError(
                f"{path}: the first row has the payoffs {name!r}. It must name the actions, as the first column does."
            )
    spelt = {name.casefold(): name for name in rows}
    same = {name.casefold() for name in columns} == spelt.keys() and len(spelt) == len(rows)
    respelt = tuple(spelt[x.casefold()] if same else x for x in columns)
    return _Grid([line[1:] for line in lines], rows, respelt, raw.decimal)


def _from_lists(grid: Any, move_names: tuple[str, ...]) -> _Grid:
    if not (isinstance(grid, list | tuple) and grid and all(isinstance(line, list | tuple) for line in grid)):
        raise SparringError("payoffs is the name of a file, or a list of rows, as in [[3, 0], [5, 1]].")
    for number, line in enumerate(grid, 1):
        if len(line) != len(grid[0]):
            raise SparringError(f"Row {number} of payoffs has {len(line)} cells, and row 1 has {len(grid[0])}.")
    names, most = move_names or tuple(ascii_uppercase), max(len(grid), len(grid[0]))
    if len(names) < most or len(move_names) > most:
        raise SparringError(f"payoffs has {most} actions, so `move_names` needs as many names.")
    return _Grid(list(map(list, grid)), names[: len(grid)], names[: len(grid[0])], ".")


def _numbers(cell: Any, row: str, column: str, decimal: str | None) -> list[float]:
    """Without commas between the cells, `1,5` could be one number or two."""
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    parts = cell if isinstance(cell, list | tuple) else re.split(r"\s*[/;|]\s*|,\s+|\s+", text.strip("()[] "))
    if len(parts) == 1 and text.count(",") == 1 and (decimal == "." or text[0] in "(["):
        parts = parts[0].split(",")
    elif len(parts) == 1 and "," in text:
        raise SparringError(
            f"The cell in row {row!r}, column {column!r} is {text!r}: one number, or two? "
            "Use a decimal point, and a / between payoffs."
        )
    try:
        numbers = [float(str(part).replace(",", ".") if decimal != "." else str(part)) for part in parts]
    except ValueError:
        numbers = []
    in_brackets = isinstance(cell, str) and text.startswith("(")  # round one number, they may mean a minus
    thousands = re.fullmatch(r"-?\d{1,3}[, ]\d{3}(\.\d*)?", text)  # or two payoffs
    if thousands or not 1 + in_brackets <= len(numbers) <= 2 or not all(abs(x) < 1e100 for x in numbers):
        shown = "empty" if cell is None else repr(cell)[:40]
        raise SparringError(
            f"The cell in row {row!r}, column {column!r} is {shown}. Write two finite payoffs, as in 3/0."
        )
    return numbers


class _Matrix(RepeatedGame):
    recall: int

    def _set_up(self, table: PayoffTable) -> None:
        self._actions, self._cells = table
        pairs = self._cells.values()
        totals = [sum(pair) for pair in pairs]
        if all(a == b for a, b in pairs):
            self.scoring = "team"
        elif max(totals) - min(totals) < 1e-9:
            self.scoring = "margin"
        self._rules = [self._rules_for(player) for player in range(2)]
        self._width = max(map(len, self._actions))

    @property
    def return_bounds(self) -> tuple[float, float]:
        payoffs = [payoff for pair in self._cells.values() for payoff in pair]
        return self.rounds * min(payoffs), self.rounds * max(payoffs)

    def describe(self, position: Position, player: int) -> View:
        past = [(actions[player], actions[1 - player]) for actions in position.past]
        lines = [_in_words(len(past) - n, own, other) for n, (own, other) in enumerate(past)]
        features = [0.0] * (2 * self._width * self.recall)  # the latest round first: one's own action, then the other's
        played = [x for pair in past[::-1] for x in zip((player, 1 - player), pair, strict=True)]
        for slot, (side, action) in enumerate(played):
            features[slot * self._width + self._actions[side].index(action)] = 1
        opening = "This is the first round." if self.recall else "Make your move."
        return View(
            rules=self._rules[player],
            observation="\n".join(lines) or opening,
            actions=self._actions[player],
            features=features,
        )

    def settle(self, position: Position, actions: tuple[str, ...]) -> Settled:
        past = (*position.past, actions)[-self.recall :] if self.recall else ()
        return Settled(self._cells[actions], past, self._metrics(actions))

    def floor(self, player: int) -> Floor:
        """The other gets what it could make sure of, or in a game of rivals or partners what goes with the worst."""
        worst = min(self._cells.values(), key=lambda pair: pair[player])
        replies = [
            [pair[1 - player] for cell, pair in self._cells.items() if cell[1 - player] == x]
            for x in self._actions[1 - player]
        ]
        return Floor(worst[player], max(map(min, replies)) if self.scoring == "solo" else worst[1 - player])

    def _metrics(self, actions: tuple[str, ...]) -> dict[str, float]:
        return {f"plays/{name}": actions.count(name) / 2 for name in dict.fromkeys(sum(self._actions, ()))}

    def _last(self, view: View) -> tuple[int, int] | None:
        """The indices of one's own and the other's last actions."""
        marks = [slot % self._width for slot, x in enumerate(view.features[: 2 * self._width]) if x]
        return (marks[0], marks[1]) if marks else None

    def _copy(self, view: View) -> str:
        _, other = self._last(view) or (0, 0)
        return self._actions[0][other]

    def _rules_for(self, player: int) -> str:
        cases = sorted(self._cells.items(), key=lambda cell: self._actions[player].index(cell[0][player]))
        lines = [
            f"If you play {actions[player]} and the other plays {actions[1 - player]}, "
            f"you get {pair[player]:g} and the other gets {pair[1 - player]:g}."
            for actions, pair in cases
        ]
        return " ".join(
            [
                "You play many rounds with the same other player. In each, both move at once.",
                *lines,
                "Get as many points as you can in total.",
            ]
        )


@dataclass(config=STRICT, eq=False)
class Matrix(_Matrix):
    """Any repeated game of two from its payoff table, as in matrix:FILE.csv.

    Attributes:
        payoffs: A file with the actions down and across, or a list of rows.
        move_names: The names of the actions in such a list. By default A, B, C...
        recall: How many earlier rounds are shown.
    """

    payoffs: Any
    _: KW_ONLY
    move_names: tuple[str, ...] = ()
    rounds: PositiveInt = 10
    recall: NonNegativeInt = 1
    name: str = "matrix"

    def __post_init__(self) -> None:
        if isinstance(self.payoffs, str | Path):
            self.payoffs = str(Path(self.payoffs).expanduser().resolve())
        self._set_up(read_payoffs(self.payoffs, self.move_names))
        shared = [action for action in self._actions[0] if action in self._actions[1]]
        self.bots = {f"always-{action}": Rule(partial(_always, action)) for action in shared}
        if self._actions[0] == self._actions[1] and self.recall:
            self.bots["tit-for-tat"] = Rule(self._copy)


@dataclass(config=STRICT, eq=False, kw_only=True)
class IPD(_Matrix):
    """The iterated prisoner's dilemma: A cooperates and B defects, for 3 each, 1 each, or 5 and 0.

    Attributes:
        recall: How many earlier rounds are shown.
    """

    rounds: PositiveInt = 10
    recall: PositiveInt = 1
    name = "ipd"

    def __post_init__(self) -> None:
        self._set_up(read_payoffs([[3, 0], [5, 1]]))
        self.bots = {
            "always-cooperate": Rule(partial(_always, "A")),
            "always-defect": Rule(partial(_always, "B")),
            "tit-for-tat": Rule(self._copy),
            "grim-trigger": Rule(lambda view: "B" if any(self._last(view) or ()) else "A"),
            "win-stay-lose-shift": Rule(lambda view: "B" if self._last(view) in ((0, 1), (1, 0)) else "A"),
        }

    def _metrics(self, actions: tuple[str, ...]) -> dict[str, float]:
        return {"cooperation": actions.count("A") / 2, "mutual_cooperation": actions == ("A", "A")}


def _always(action: str, view: View) -> str:
    return action


def _in_words(ago: int, own: str, other: str) -> str:
    """The other's action comes first. In second place it hardly reached a small model's last layers."""
    opening = "The other's last move was" if ago == 1 else f"{ago} rounds ago the other's move was"
    return f"{opening} {other}, and yours was {own}."
