"""The page of a cross-play matrix."""

from collections.abc import Iterator
from typing import Any

from sparring.arena import CrossPlay, Returns
from sparring.core.errors import listed
from sparring.report import alarms
from sparring.report.charts import axis_of
from sparring.report.credited import CreditedEpisodes
from sparring.report.head_to_head import SHADES
from sparring.report.page import Page
from sparring.report.text import counted, number, shortened
from sparring.report.viewer import viewer
from sparring.stats import Figure

_POLICIES_SHOWN = 60


def crossplay_page(found: CrossPlay, seed: int) -> Page:
    tasks = counted(found.tasks, f"{found.split} task" if found.split else "task")
    how = counted(found.repeats, "time") + " each" + ", greedily" * found.greedy
    figures = {"Self-play": found.self_play, "Cross-play": found.cross_play, _gap_title(found.gap): found.gap}
    return Page(
        kind="crossplay",
        title=found.game,
        summary=f"Each pairing played the same {tasks}, {how}. "
        f"The row plays {listed(found.agents)}, and the column {listed(found.column_agents)}.",
        facts={name: number(x.mean) for name, x in figures.items() if x} | {"Policies": f"{len(found.matrix):,}"},
        alarms=[*_problems(found)],
        content={
            "found": found,
            "sides": [_side(returns) for returns in (found, found.column_returns) if returns],
            "viewer": viewer([CreditedEpisodes(found.steps)], seed, evaluation=True) if found.steps else None,
        },
    )


def _gap_title(gap: Figure | None) -> str:
    if not gap or gap.low is None or gap.high is None:
        return "Gap"
    return "Gap, not clear of 0" if gap.low <= 0 <= gap.high else "Gap, clear of 0"


def _problems(found: CrossPlay) -> Iterator[alarms.Alarm]:
    causes = [cause for row in found.unplayed.values() for cause in row.values()]
    if causes:
        why = f"{counted(len(causes), 'pairing')} could not be played to the end. The first cause: "
        yield alarms.Alarm("Empty cells", why + shortened(causes[0], 200))
    episodes = sum(found.outcomes.values())
    yield from alarms.failures(found.outcomes.get("failed", 0), f"of {episodes:,}", next(iter(found.failures), None))
    yield from alarms.invalid_actions({"the players": found.invalid_rate}, "here")


def _side(returns: Returns) -> dict[str, Any]:
    names = [*returns.matrix][:_POLICIES_SHOWN]
    rows = {row: [returns.matrix[row][column] for column in names] for row in names}
    cells = [cell for row in rows.values() for cell in row if cell]
    low, high = min((cell.mean for cell in cells), default=0), max((cell.mean for cell in cells), default=0)
    # The colours reach as far as the intervals do, or noise alone would paint an even matrix in full.
    ends = [end for cell in cells for end in (cell.low, cell.mean, cell.high) if end is not None]
    middle = (low + high) / 2
    reach = max((abs(end - middle) for end in ends), default=0) or 1
    named = {"Self-play": returns.self_play, "Cross-play": returns.cross_play, "Gap, over tasks": returns.gap}
    figures = {name: x for name, x in (named | {"Gap, over policies": returns.gap_over_policies}).items() if x}
    return {
        "agents": listed(returns.agents),
        "rows": {
            name: [(x, x and round(SHADES * (x.mean - middle) / reach)) for x in row] for name, row in rows.items()
        },
        "middle": middle,
        "figures": figures,
        "axis": axis_of(figures.values(), 0),
    }
