"""The page of an audit."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from sparring.core.errors import listed
from sparring.exact.auditing import ORACLE
from sparring.exact.findings import Audited, Finding
from sparring.report.alarms import Alarm
from sparring.report.charts import Point, Scatter, axis_of, extent, logarithmic, through_zero
from sparring.report.page import Page
from sparring.report.text import counted, number, shortened

_SMALL_BIAS = 1e-3
_FIGURES = ("alignment", "bias", "scale", "noise")


def audit_page(audited: Audited) -> Page:
    rows = [_row(found) for found in sorted(audited.methods, key=lambda found: -(found.alignment or 0))]
    best = next((row["name"] for row in rows if row["name"] != ORACLE), None)
    policy = ", ".join(shortened(name, 60) for name in dict.fromkeys(audited.policies.values()))
    return Page(
        kind="audit",
        title=f"Audit on {audited.game}",
        summary=f"Each estimator against the exact policy gradient, on the same {audited.batches:,} batches of "
        f"{counted(audited.episodes, 'episode')} in groups of {audited.group_size}. {audited.warmup_note}".strip(),
        facts=({"Best aligned estimator": shortened(best, 40)} if best else {})
        | ({"Policy audited": policy} if policy else {})
        | {"Methods": str(len(rows)), "Clearly biased": str(sum(row["biased"] for row in rows))},
        alarms=[*_alarms(audited)],
        content={
            "audited": audited,
            "rows": rows,
            "axis": axis_of(row["alignment"] for row in rows if row["alignment"]),
            "scatter": _scatter(rows),
        },
    )


def no_gradient(agents: Sequence[str]) -> str:
    return f"The exact gradient of {', '.join(agents)} is 0, as at an equilibrium, so there is none to estimate."


def _row(found: Finding) -> dict[str, Any]:
    figures = {name: found.figure(name) for name in _FIGURES}
    return figures | {
        "name": found.method,
        "biased": found.biased,
        "bias_form": f"{{:z.{found.bias_decimals}f}}",
        "difference": found.difference.figure("alignment"),
    }


def _scatter(rows: Sequence[dict[str, Any]]) -> Scatter | None:
    points = [row for row in rows if row["bias"] and row["noise"] and row["noise"].mean > 0]
    if not points:
        return None
    biases = [row["bias"] for row in points]
    error = median(bias.mean - bias.low if bias.low is not None else 0 for bias in biases)  # not to be magnified
    y = through_zero(extent(biases), max(error, _SMALL_BIAS))
    x = logarithmic([row["noise"].mean for row in points])
    return Scatter(
        title="Bias against noise",
        note="Bias is 1 - cos(mean estimate, exact gradient), and noise is the variance over the squared mean. "
        "Both axes are logarithmic, that of bias except near 0. Bars are 95% intervals.",
        x=x,
        y=y,
        labels=("Noise", "Bias"),
        groups=("Not clearly biased", "Clearly biased"),
        points=[*map(_point, points)],
    )


def _point(row: dict[str, Any]) -> Point:
    reading = f"bias {number(row['bias'].mean, 2)}, noise {number(row['noise'].mean)}"
    return Point(row["name"], row["noise"], row["bias"], flagged=row["biased"], reading=reading)


def _alarms(audited: Audited) -> Iterator[Alarm]:
    if audited.zero_gradient:
        yield Alarm("No gradient", f"{no_gradient(audited.zero_gradient)} Audit another policy.")
    lost = [found.method for found in audited.methods if found.bias is None]
    if lost:
        yield Alarm("Lost in noise", f"The mean estimate of {listed(lost)} cannot be told from 0. Try more batches.")
    for found in audited.methods:
        sizes = {claim: f" (off by {size:.2g})" for claim, size in found.violations.items() if size}
        broken = [claim + sizes.get(claim, "") for claim, held in found.invariances.items() if not held]
        if broken:
            yield Alarm(
                "A claim does not hold", f"{found.method} claims an invariance that it lacks: {listed(broken)}."
            )
