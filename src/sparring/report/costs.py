"""The section of an evaluation's page on cost against score."""

from typing import Any

from sparring.arena.costs import Costs
from sparring.report.charts import Point, Scatter, axis_of, extent, logarithmic
from sparring.report.text import number

_WIDE = 20  # times the lowest cost, from which the axis is logarithmic


def costs_section(costs: Costs | None) -> dict[str, Any] | None:
    if costs is None:
        return None
    scatter = _scatter(costs) if len(costs.policies) > 1 else None
    return {"found": costs, "form": f"{{:,.{costs.decimals}f}}", "scatter": scatter}


def _scatter(costs: Costs) -> Scatter:
    spent = [own.cost for own in costs.policies]
    least, most = min(extent(spent)), max(extent(spent))
    points = [
        Point(
            own.policy,
            own.cost,
            own.mean_return,
            flagged=not own.on_frontier,
            reading=f"cost {number(own.cost.mean)}, return {number(own.mean_return.mean)}",
        )
        for own in costs.policies
    ]
    return Scatter(
        title="Cost against score",
        note=f"The cost of an episode is in {costs.unit}. The line joins the frontier. Bars are 95% intervals.",
        x=logarithmic([least, most]) if 0 < _WIDE * least < most else axis_of(spent, 0),
        y=axis_of(own.mean_return for own in costs.policies),
        labels=(f"Cost in {costs.unit}", "Mean return"),
        groups=("On the frontier", "Behind it"),
        points=points,
        line=[(point.x.mean, point.y.mean) for point in points if not point.flagged],
    )
