"""The head-to-head part of a ranking's page: the map, and the records from which the page shows any pair's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sparring.rate import Rated, Record, Records
from sparring.rate.records import MAX_PAIRS
from sparring.report.text import shortened

_AGENTS_LISTED, _AGENTS_MAPPED = 10_000, 100
_CHARACTERS = 600_000  # of all names together
SHADES = 5  # on each side of an even score


def head_to_head(rated: Rated) -> dict[str, Any]:
    records, lines = rated.records or Records.of(rated.head_to_head), rated.ranking[:_AGENTS_LISTED]
    names = _distinct_names([line.name for line in lines])
    reach = sorted(map(max, records.first, records.second))
    agents = min(records.agents, len(lines), *reach[MAX_PAIRS : MAX_PAIRS + 1])
    kept = [row for row, pair in enumerate(zip(records.first, records.second, strict=True)) if max(pair) < agents]
    columns: dict[str, Sequence[Any]] = {"first": records.first, "second": records.second, **records.figures}
    return {
        "map": _map(records, names[: min(agents, _AGENTS_MAPPED)]),
        "payoffs": records.payoffs,
        "agents": agents,
        "data": {
            "agents": [
                [name, line.rank, line.component, *map(_rounded, (line.rating, line.low, line.high))]
                for name, line in zip(names, lines, strict=True)
            ],
            "withRecords": agents,
            "records": {name: [_rounded(column[row]) for row in kept] for name, column in columns.items()},
            "payoffs": records.payoffs,
            "elo": rated.unit.startswith("Elo"),
            "nu": rated.details.get("nu", 0),
        },
    }


def _distinct_names(names: Sequence[str]) -> list[str]:
    """Short enough for a page, and still one for each, as the address names an agent by it."""
    short = [shortened(name, min(200, _CHARACTERS // len(names))) for name in names]
    counts = Counter(short)
    return [name if counts[name] == 1 else f"{name} #{place}" for place, name in enumerate(short, 1)]


def _rounded(value: float | None) -> float | None:
    """Short in JSON, but a count stays whole."""
    if value is None:
        return None
    return int(value) if value % 1 == 0 else round(value, 6) if abs(value) > 1 else float(f"{value:.6g}")


def _map(records: Records, names: Sequence[str]) -> dict[str, Any]:
    """For each agent, a record and its shade in each column. Empty if no two of them met."""
    rows = [[records.between(a, b) for b in range(len(names))] for a in range(len(names))]
    scores = [abs(record.score) for row in rows for record in row if record]
    widest = max(scores, default=0) or 1
    cells = [[(record, record and _shade(record, widest)) for record in row] for row in rows]
    return dict(zip(names, cells, strict=True)) if scores else {}


def _shade(record: Record, widest_payoff: float) -> int:
    """From -5, for the heaviest loss, to 5. Two draws are added, so that a single win does not look like a rout."""
    if record.games is None:
        return round(SHADES * record.score / widest_payoff)
    return round(SHADES * (2 * record.score - 1) * record.games / (record.games + 2))
