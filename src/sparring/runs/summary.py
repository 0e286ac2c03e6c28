"""What the runs of a comparison show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from sparring.errors import unknown
from sparring.runs.comparison import Comparison, Manifest
from sparring.runs.folder import Run
from sparring.stats import Estimate, holm, p_value

Direction = Literal["higher", "lower"]
_BETTER: dict[Direction, str] = {
    "lower": r"(.+/)?(exploitability|nash_conv|invalid_rate(/.+)?)",
    "higher": r"score|(.+/)?(return|value)(/.+)?",
}


@dataclass(frozen=True)
class Variant:
    """One combination of settings, over all seeds.

    Attributes:
        settings: The values of the varied keys.
        runs: A run folder for each seed.
        final: The metric's last value.
        average: Its mean over the updates that logged it, which rewards learning early.
        final_difference, average_difference: This variant minus the first, paired by seed. None for the first.
        curve: The metric at each update that logged it.
    """

    name: str
    settings: dict[str, Any]
    runs: list[Path] = field(repr=False)
    final: Estimate
    average: Estimate
    final_difference: Estimate | None
    average_difference: Estimate | None
    curve: dict[int, Estimate] = field(repr=False)


@dataclass(frozen=True)
class Compared:
    """A finished comparison.

    Attributes:
        path: Its folder, which holds `report.html`.
        better: Which way the metric improves. None for one such as `entropy`, where neither way does.
        findings: Sentences that say which differences from the first variant are within noise. They allow for
            the number of variants, by Holm's method.
    """

    path: Path
    metric: str
    better: Direction | None
    seeds: list[int]
    variants: list[Variant]
    findings: list[str]


def read_curve(run: Run, metric: str) -> dict[int, float]:
    rows = run.metrics()
    if curve := {row["update"]: row[metric] for row in rows if metric in row}:
        return curve
    raise unknown("--metric", metric, {name for row in rows for name in row})


def summarise(folder: Comparison, manifest: Manifest, seeds: Sequence[int]) -> Compared:
    variants: list[Variant] = []
    for cell in manifest.grid.variants:
        runs = [folder.run(cell, seed) for seed in seeds]
        curves = [read_curve(run, manifest.metric) for run in runs]
        final = Estimate.of(curve[max(curve)] for curve in curves)
        average = Estimate.of(fmean(curve.values()) for curve in curves)
        shared = [update for update in curves[0] if all(update in curve for curve in curves)]
        variant = Variant(
            name=cell.name,
            settings=cell.settings,
            runs=[run.path for run in runs],
            final=final,
            average=average,
            final_difference=final.minus(variants[0].final) if variants else None,
            average_difference=average.minus(variants[0].average) if variants else None,
            curve={update: Estimate.of(curve[update] for curve in curves) for update in shared},
        )
        variants.append(variant)
    better = next((way for way, names in _BETTER.items() if re.fullmatch(names, manifest.metric)), None)
    return Compared(folder.path, manifest.metric, better, list(seeds), variants, _findings(variants, better))


def _findings(variants: Sequence[Variant], better: Direction | None) -> list[str]:
    if len(variants[0].runs) == 1:
        return ["One seed gives no interval, so no difference can be told from noise. Resume with more --seeds."]
    final = _verdicts([variant.final_difference for variant in variants if variant.final_difference], better)
    average = _verdicts([variant.average_difference for variant in variants if variant.average_difference], better)
    return [
        f"{variant.name} against {variants[0].name}: {at_end} at the end, {overall} on average."
        for variant, at_end, overall in zip(variants[1:], final, average, strict=True)
    ]


def _verdicts(differences: Sequence[Estimate], better: Direction | None) -> list[str]:
    # A difference that no seed changes owes nothing to them, so it needs no test.
    clear = holm([0.0 if own.low == own.high != 0 else p_value(own.values) for own in differences])
    return [_verdict(own, better, clear=beyond) for own, beyond in zip(differences, clear, strict=True)]


def _verdict(difference: Estimate, better: Direction | None, *, clear: bool) -> str:
    if not any(difference.values):
        return "identical"
    if not clear:
        return "within noise"
    way = "higher" if difference.mean > 0 else "lower"
    return way if better is None else "better" if way == better else "worse"
