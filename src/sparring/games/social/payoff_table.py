"""A table of two agents' payoffs, from a file or from nested lists."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from sparring.errors import SparringError
from sparring.tables import storage

Pair = tuple[float, float]


class PayoffTable(NamedTuple):
    moves: tuple[tuple[str, ...], tuple[str, ...]]  # of the row player, and of the column player
    cells: dict[tuple[str, ...], Pair]


def read_payoffs(source: Any, move_names: tuple[str, ...] = ()) -> PayoffTable:
    """A cell has both payoffs. If every cell has one number, it is the row player's in a symmetric game."""
    grid, rows, columns, decimal = (
        _from_file(Path(source).expanduser()) if isinstance(source, str) else _from_lists(source, move_names)
    )
    with storage.naming(source):
        for names in (rows, columns):
            for name in (name for name in names if not name or names.count(name) > 1):
                raise SparringError(f"Each move needs a name of its own, and {name!r} is empty or repeated.")
        if min(len(rows), len(columns)) < 2:
            raise SparringError("A payoff table needs two rows and two columns of moves, or more.")
        numbers = {
            (a, b): _numbers(x, a, b, decimal)
            for a, line in zip(rows, grid, strict=True)
            for b, x in zip(columns, line, strict=True)
        }
        single = [cell for cell, own in numbers.items() if len(own) == 1]
        if single and (len(single) < len(numbers) or set(rows) != set(columns)):
            raise SparringError(
                f"The cell in row {single[0][0]!r}, column {single[0][1]!r} has one payoff. Give both, as in 3/0. "
                "Single numbers are for a symmetric game, with the same moves down and across."
            )
    cells: dict[tuple[str, ...], Pair] = {
        (a, b): (own[0], numbers[b, a][0] if single else own[1]) for (a, b), own in numbers.items()
    }
    return PayoffTable((rows, rows if set(rows) == set(columns) else columns), cells)


def _from_file(path: Path) -> tuple[list[list[Any]], tuple[str, ...], tuple[str, ...], str | None]:
    raw = storage.read_raw(path, ())
    lines = [[*row] for row in zip(*(column.to_pylist() for column in raw.table.columns), strict=True)]
    rows, columns = tuple(str(line[0] or "").strip() for line in lines), raw.table.column_names[1:]
    for name in (x for x in raw.table.column_names if re.fullmatch(r"[-(\d.]+[/,; ]+[-)\d.]+", x)):
        raise SparringError(
            f"{path}: the first row has the payoffs {name!r}. It must name the moves, as the first column does."
        )
    spelt = {name.casefold(): name for name in rows}
    same = {name.casefold() for name in columns} == spelt.keys() and len(spelt) == len(rows)
    return [line[1:] for line in lines], rows, tuple(spelt[x.casefold()] if same else x for x in columns), raw.decimal


def _from_lists(
    grid: Any, move_names: tuple[str, ...]
) -> tuple[list[list[Any]], tuple[str, ...], tuple[str, ...], str]:
    if not (isinstance(grid, list | tuple) and grid and all(isinstance(line, list | tuple) for line in grid)):
        raise SparringError("payoffs is the name of a file, or a list of rows, as in [[3, 0], [5, 1]].")
    for number, line in enumerate(grid, 1):
        if len(line) != len(grid[0]):
            raise SparringError(f"Row {number} of payoffs has {len(line)} cells, and row 1 has {len(grid[0])}.")
    names, most = move_names or tuple(ascii_uppercase), max(len(grid), len(grid[0]))
    if len(names) < most or len(move_names) > most:
        raise SparringError(f"payoffs has {most} moves, so `move_names` needs as many names.")
    return list(map(list, grid)), names[: len(grid)], names[: len(grid[0])], "."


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
