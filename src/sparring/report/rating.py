"""The page of a ranking."""

from collections.abc import Iterator
from typing import Any

from sparring.rate import Rated, Record
from sparring.report import alarms
from sparring.report.charts import axis_of
from sparring.report.page import Page
from sparring.report.text import shortened
from sparring.stats import Figure

_AGENTS_SHOWN = 200
_SHADES = 5  # on each side of an even score


def rating_page(rated: Rated, name: str) -> Page:
    return Page(
        kind="rating",
        title=name or "Ranking",
        summary=f"Read as: {rated.format}.",
        facts=headlines(rated),
        alarms=[*failures(rated)],
        content={"ranking": ranking(rated)},
    )


def failures(rated: Rated) -> Iterator[alarms.Alarm]:
    return alarms.failures(sum(n for cause, n in rated.left_out.items() if cause.startswith("failed")), "here", None)


def headlines(rated: Rated) -> dict[str, str]:
    best = rated.ranking[0]
    lead = {True: ", clear of the next", False: ", not clear of the next", None: ""}[best.above_next]
    return {f"First{lead}": shortened(best.name, 40), "Agents": f"{len(rated.ranking):,}", "Method": rated.method}


def ranking(rated: Rated) -> dict[str, Any]:
    lines = rated.ranking[:_AGENTS_SHOWN]
    figures = [Figure(line.rating, line.low, line.high) for line in lines]
    return {
        "rated": rated,
        "lines": list(zip(lines, figures, strict=True)),
        "axis": axis_of(figures),
        "digits": 0 if rated.unit.startswith("Elo") else 3,
        "map": _head_to_head(rated),
    }


def _head_to_head(rated: Rated) -> dict[str, Any] | None:
    met = rated.head_to_head
    if not (cells := [cell for row in met.values() for cell in row.values()]):
        return None
    payoffs, widest = cells[0].games is None, max(abs(cell.score) for cell in cells) or 1
    rows = {name: [(cell, cell and _shade(cell, widest)) for cell in map(row.get, met)] for name, row in met.items()}
    return {"rows": rows, "payoffs": payoffs}


def _shade(record: Record, widest_payoff: float) -> int:
    """From -5, for the heaviest loss, to 5. Two draws are added, so that a single win does not look like a rout."""
    if record.games is None:
        return round(_SHADES * record.score / widest_payoff)
    return round(_SHADES * (2 * record.score - 1) * record.games / (record.games + 2))
