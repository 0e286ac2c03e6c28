"""The pages of a ranking, and of an arena's folder, in which games may still be going on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from sparring.rate import Rated, rate
from sparring.report import alarms
from sparring.report.charts import axis_of
from sparring.report.credited import CreditedEpisodes
from sparring.report.head_to_head import head_to_head
from sparring.report.page import Page
from sparring.report.text import shortened
from sparring.report.viewer import viewer
from sparring.runs.arena import ArenaFolder
from sparring.stats import Figure
from sparring.tables import Results, Steps

_AGENTS_SHOWN = 200
_BATCHES_READ = 8


def rating_page(rated: Rated, name: str) -> Page:
    failed = sum(count for cause, count in rated.left_out.items() if cause.startswith("failed"))
    return Page(
        kind="rating",
        title=name or "Ranking",
        summary=f"Read as: {rated.format}.",
        facts=_headlines(rated),
        alarms=[*alarms.failures(failed, "here", None)],
        content={"ranking": ranking(rated)},
    )


def _headlines(rated: Rated) -> dict[str, str]:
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
        "head_to_head": head_to_head(rated),
    }


def arena_page(folder: ArenaFolder, seed: int, rated: Rated | None = None) -> Page:
    manifest, rated = folder.manifest(), rated or rate(folder.path)
    results = cast(Results, folder.results())  # or it could not have been rated
    played = int(results.ids("game", "group", "episode").max()) + 1
    return Page(
        kind="arena",
        title=folder.path.resolve().name,
        summary=f"Read as: {rated.format}.",
        facts=_headlines(rated) | {f"Games, of {manifest.budget:,}": f"{played:,}"},
        alarms=[*_problems(results, played)],
        content={"ranking": ranking(rated), "viewer": _viewer(folder, seed)},
    )


def _problems(results: Results, played: int) -> Iterator[alarms.Alarm]:
    shares = {policy: own.invalid_rate() for policy, own in results.split("policy").items()}
    yield from alarms.invalid_actions(shares, "here")
    failed = results.take(results["outcome"] == "failed")
    cause = Counter(failed["reason"]).most_common(1)[0][0] if len(failed) and "reason" in failed else None
    yield from alarms.failures(results.outcomes().get("failed", 0), f"of {played:,}", cause)


def _viewer(folder: ArenaFolder, seed: int) -> dict[str, Any] | None:
    files = folder.step_files()
    places = np.linspace(0, len(files) - 1, min(_BATCHES_READ, len(files))).round().astype(int)
    parts = [steps for steps in (Steps.read(files[place]) for place in places) if len(steps)]
    if not parts:
        return None
    source = f"From {len(places)} of the arena's {len(files):,} batches." if len(places) < len(files) else ""
    return viewer([CreditedEpisodes(Steps.joined(parts))], seed, source)
