"""The page of a comparison, which may still be training."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sparring.core.errors import SparringError, listed
from sparring.report import alarms
from sparring.report.charts import Curves, axis_of, curves
from sparring.report.metrics import logged_numbers
from sparring.report.page import Page
from sparring.runs import Run
from sparring.runs.comparison import Compared, Comparison, summarise
from sparring.stats import Figure

Runs = Mapping[str, Mapping[int, Run]]  # by variant and seed


def write_comparison(folder: Comparison, compared: Compared) -> None:
    comparison_page(folder, folder.report, compared).refresh(folder.report)


def begin_comparison(folder: Comparison) -> None:
    """Write a first page, as the pages of finished runs link to it."""
    if not folder.report.exists():
        with suppress(SparringError):  # it must not stop the training, which ends with the real page
            comparison_page(folder, folder.report).write(folder.report)


def comparison_page(folder: Comparison, out: Path, compared: Compared | None = None) -> Page:
    """The page. Until the end, only the seeds that every variant has finished count, so differences stay paired."""
    manifest = folder.manifest()
    runs = {cell.name: folder.started_runs(cell) for cell in manifest.grid.variants}
    done = [{seed for seed, run in own.items() if run.finished(run.config()["updates"])} for own in runs.values()]
    paired = compared.seeds if compared else sorted(set.intersection(*done))
    compared = compared or (summarise(folder, manifest, paired) if paired else None)
    planned, finished = len(runs) * manifest.seeds, sum(map(len, done))
    better = f"; {compared.better} is better" if compared and compared.better else ""
    shared = json.dumps(manifest.grid.model_dump(exclude={"variants"}), indent=2, ensure_ascii=False)
    return Page(
        kind="comparison",
        title=folder.path.resolve().name,
        summary=f"Variants by their {manifest.metric}{better}.",
        facts={
            "Variants": str(len(runs)),
            "Seeds" + (f" that all have finished, of {manifest.seeds}" if finished < planned else ""): str(len(paired)),
            "Runs" + (f" finished, of {planned}" if finished < planned else ""): str(finished),
        },
        alarms=[*_alarms(runs)],
        snapshot=finished < planned,
        content={
            "compared": compared,
            "metric": manifest.metric,
            "axis": axis_of(variant.final for variant in compared.variants) if compared else None,
            "charts": [*_charts(compared)] if compared else [_first_runs(runs, manifest.metric)],
            "seeds": sorted({seed for own in runs.values() for seed in own}),
            "runs": {
                name: {s: _cell(run, manifest.metric, out) for s, run in own.items()} for name, own in runs.items()
            },
            "config": shared.splitlines(),
        },
    )


def link(page: Path, out: Path) -> str:
    """From the page `out` to another. It is relative, so that a folder with both can be moved."""
    return quote(Path(os.path.relpath(page.resolve(), out.resolve().parent)).as_posix())


def _charts(compared: Compared) -> Iterator[Curves]:
    variants, first = compared.variants, compared.variants[0].curve
    yield curves(compared.metric, {x.name: x.curve for x in variants})
    if len(variants) > 1:
        gaps = {x.name: {u: point.minus(first[u]) for u, point in x.curve.items() if u in first} for x in variants}
        yield curves("Difference from the first variant, paired by seed", gaps)


def _first_runs(runs: Runs, metric: str) -> Curves:
    logs = {name: logged_numbers(own[min(own)]) for name, own in runs.items() if own}
    lines = {name: {row["update"]: Figure(row[metric]) for row in rows if metric in row} for name, rows in logs.items()}
    return curves(f"{metric} so far, on the first seed", lines)


def _cell(run: Run, metric: str, out: Path) -> dict[str, Any]:
    rows, updates = logged_numbers(run), run.config()["updates"]
    return {
        "last": next((row[metric] for row in rows[::-1] if metric in row), None),
        "link": link(run.report, out) if run.report.exists() else None,
        "progress": "" if run.finished(updates) else f"update {rows[-1]['update'] if rows else 0:,} of {updates:,}",
    }


def _alarms(runs: Runs) -> Iterator[alarms.Alarm]:
    """Each kind once, with the runs that it is about, in the words for the first of them."""
    found: dict[str, dict[str, str]] = {}
    for name, own in runs.items():
        for seed, run in own.items():
            for title, text in alarms.of_training(logged_numbers(run), run.config()):
                found.setdefault(title, {})[f"{name} (seed {seed})"] = text
    for title, texts in found.items():
        [(first, text), *others] = texts.items()
        yield alarms.Alarm(
            title, f"{first}: {text}" + (f" Likewise: {listed([x for x, _ in others])}." if others else "")
        )
