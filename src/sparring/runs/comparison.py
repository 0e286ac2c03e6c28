"""A comparison's folder (a manifest, and a run for each variant and seed), and the summary of its runs."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from sparring.core.errors import SparringError, unknown
from sparring.core.io import read_json
from sparring.core.specs import texts_in
from sparring.results import Chart, Curves, Intervals, Result, Rows, columns_of
from sparring.runs.contents import Links, named_then
from sparring.runs.folder import Run, named_in_first_release
from sparring.runs.inputs import Inputs
from sparring.runs.workspace import LOCK, Described
from sparring.stats import Figure, holm, p_value

Direction = Literal["higher", "lower"]
_BETTER: dict[Direction, str] = {
    "lower": r"(.+/)?(exploitability|nash_conv|invalid_rate(/.+)?)",
    "higher": r"score|(.+/)?(return|value)(/.+)?",
}
_FIGURES = {
    "final": "final",
    "average": "average",
    "final_difference": "final, minus the first variant's",
    "average_difference": "average, minus the first variant's",
}


class Cell(BaseModel):
    """One combination of the varied settings."""

    name: str
    folder: str = Field(pattern=r"^\w[\w.-]*$")
    settings: dict[str, Any]


class Grid(BaseModel):
    """All that decides what a comparison's runs learn. It holds the recipe itself, whose file may change."""

    recipe: dict[str, Any]
    settings: dict[str, Any]
    variants: list[Cell]

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()


class ComparisonManifest(Links):
    """The content of `comparison.json`. `max_cost` is for all runs together, if a resume has changed the grid's."""

    seeds: PositiveInt
    metric: str
    grid: Grid
    max_cost: NonNegativeFloat | None = None


class ComparedRun(Run):
    """A run of a comparison. The user did not choose its folder, so it starts among any files that were left there."""

    def check_free(self, *, force: bool) -> None:
        pass


class Comparison(Described[ComparisonManifest]):
    """The folder of a comparison."""

    holds, version, model = "comparison", 1, ComparisonManifest
    mark, file = "sparring-comparison", "comparison.json"

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        self.runs = self.path / "runs"

    @classmethod
    def around(cls, run: Run) -> Self:
        """Where a run's comparison is, if it has one. Only its place says so, which lets the folder be moved."""
        return cls(run.path.parent.parent.parent)

    def run(self, cell: Cell, seed: int) -> Run:
        return ComparedRun(self.runs / cell.folder / f"seed-{seed}")

    def started_runs(self, cell: Cell) -> dict[int, Run]:
        """A variant's runs, by seed."""
        names = (path.name.removeprefix("seed-") for path in (self.runs / cell.folder).glob("seed-*"))
        seeds = sorted(int(name) for name in names if name.removeprefix("-").isdecimal())
        runs = {seed: self.run(cell, seed) for seed in seeds}
        return {seed: run for seed, run in runs.items() if run.started()}

    def manifest(self) -> ComparisonManifest:
        manifest = super().manifest()
        if read_json(self.path / self.file).get("digest") != manifest.grid.digest():
            raise SparringError(
                f"The grid in {self.path / self.file} was changed after the comparison began. "
                "Undo the change, or start a new comparison."
            )
        return manifest

    def link_first_release(self, manifest: ComparisonManifest) -> None:
        """Copy what runs of release 0.1.0 stand on, so that the runs to come stand on the same."""
        if configs := [run.config() for run in self.own_runs() if not run.is_linked()]:
            named = named_in_first_release([manifest.grid.model_dump(), configs])
            known = {link.name for link in manifest.inputs}
            for name in {*texts_in(configs)} - known - named.keys():
                named_then(name)  # raises if it is lost
            new = {name: path for name, path in named.items() if name not in known}
            manifest.inputs += Inputs(self.path).links(self.path, new).inputs

    def commit(self, stage: Self) -> None:
        for run in self.own_runs():
            run.keep_first_release(stage.path / run.path.relative_to(self.path))
        super().commit(stage)

    def write_manifest(self, manifest: ComparisonManifest, **more: Any) -> None:
        super().write_manifest(manifest, digest=manifest.grid.digest(), **more)

    def own_runs(self) -> list[Run]:
        """The runs of the grid, and no other that a user has put among them."""
        with suppress(SparringError):  # without a manifest that can be read, none is known to be ours
            manifest = super().manifest()
            first = int(manifest.grid.settings.get("seed", manifest.grid.recipe.get("seed", 0)))
            runs = (self.run(cell, first + n) for cell in manifest.grid.variants for n in range(manifest.seeds))
            return [run for run in runs if run.started()]
        return []

    def variant_of(self, run: Run) -> str | None:
        """The name of a run's variant, if it is one of the grid's runs."""
        if run.path not in (own.path for own in self.own_runs()):
            return None
        return next(cell.name for cell in super().manifest().grid.variants if cell.folder == run.path.parent.name)

    def own_files(self) -> list[Path]:
        of_runs = [file for run in self.own_runs() for file in (*run.own_files(), run.path / LOCK)]
        return [*super().own_files(), *Inputs(self.path).own_files(), *of_runs]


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
    final: Figure
    average: Figure
    final_difference: Figure | None
    average_difference: Figure | None
    curve: dict[int, Figure] = field(repr=False)


@dataclass(frozen=True)
class Compared(Result):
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

    def _facts(self) -> dict[str, Any]:
        finals = {variant.name: variant.final.mean for variant in self.variants}
        return {"path": self.path, "metric": self.metric, "seeds": len(self.seeds), "final": finals}

    def _rows(self) -> Rows:
        rows = []
        for variant in self.variants:
            row = {"variant": variant.name, **variant.settings}
            for name in _FIGURES:
                row |= columns_of(getattr(variant, name), name)
            rows.append(row)
        return rows

    def _charts(self) -> dict[str, Chart]:
        title = f"Over {len(self.seeds)} seeds, with 95% intervals" if self.seeds[1:] else "On one seed"
        metric = self.metric + (f" ({self.better} is better)" if self.better else "")
        lines = {variant.name: variant.curve for variant in self.variants}
        charts: dict[str, Chart] = {"curve": Curves(title=title, x_label="update", y_label=metric, lines=lines)}
        for name, label in _FIGURES.items():
            if own := {variant.name: figure for variant in self.variants if (figure := getattr(variant, name))}:
                zero = 0 if name.endswith("difference") else None
                charts[name] = Intervals(
                    title=title, x_label=metric, y_label="variant", series={label: own}, reference=zero
                )
        return charts

    def _notes(self) -> list[str]:
        return self.findings


def read_curve(run: Run, metric: str) -> dict[int, float]:
    rows = run.metrics()
    curve = {row["update"]: row[metric] for row in rows if metric in row}
    if not curve:
        raise unknown("--metric", metric, {name for row in rows for name in row})
    return curve


def summarise(folder: Comparison, manifest: ComparisonManifest, seeds: Sequence[int]) -> Compared:
    variants: list[Variant] = []
    for cell in manifest.grid.variants:
        runs = [folder.run(cell, seed) for seed in seeds]
        curves = [read_curve(run, manifest.metric) for run in runs]
        final = Figure.of(curve[max(curve)] for curve in curves)
        average = Figure.of(fmean(curve.values()) for curve in curves)
        shared = [update for update in curves[0] if all(update in curve for curve in curves)]
        variant = Variant(
            name=cell.name,
            settings=cell.settings,
            runs=[run.path for run in runs],
            final=final,
            average=average,
            final_difference=final.minus(variants[0].final) if variants else None,
            average_difference=average.minus(variants[0].average) if variants else None,
            curve={update: Figure.of(curve[update] for curve in curves) for update in shared},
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


def _verdicts(differences: Sequence[Figure], better: Direction | None) -> list[str]:
    # A difference that no seed changes owes nothing to them, so it needs no test.
    clear = holm([0.0 if own.low == own.high != 0 else p_value(own.values) for own in differences])
    return [_verdict(own, better, clear=beyond) for own, beyond in zip(differences, clear, strict=True)]


def _verdict(difference: Figure, better: Direction | None, *, clear: bool) -> str:
    if not any(difference.values):
        return "identical"
    if not clear:
        return "within noise"
    way = "higher" if difference.mean > 0 else "lower"
    if better is None:
        return way
    return "better" if way == better else "worse"
