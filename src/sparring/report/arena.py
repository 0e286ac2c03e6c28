"""The page of an arena's folder, in which games may still be going on."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from sparring.rate import Rated, rate
from sparring.report import alarms
from sparring.report.credits import credits
from sparring.report.episodes import Episodes
from sparring.report.page import Page
from sparring.report.rating import headlines, ranking
from sparring.report.viewer import Batch, viewer
from sparring.runs.arena import ArenaFolder
from sparring.tables import Results, Steps

_BATCHES_READ = 8


def arena_page(folder: ArenaFolder, seed: int, rated: Rated | None = None) -> Page:
    manifest, rated = folder.manifest(), rated or rate(folder.path)
    results = cast(Results, folder.results())  # or it could not have been rated
    played = int(results.ids("game", "group", "episode").max()) + 1
    return Page(
        kind="arena",
        title=folder.path.resolve().name,
        summary=f"Read as: {rated.format}.",
        facts=headlines(rated) | {f"Games, of {manifest.budget:,}": f"{played:,}"},
        alarms=[*_mishaps(results, played)],
        content={"ranking": ranking(rated), "viewer": _viewer(folder, seed)},
    )


def _mishaps(results: Results, played: int) -> Iterator[alarms.Alarm]:
    shares = {policy: own.invalid_rate() for policy, own in results.split("policy").items()}
    yield from alarms.invalid_moves(shares, "here")
    failed = results.take(results["outcome"] == "failed")
    cause = Counter(failed["reason"]).most_common(1)[0][0] if len(failed) and "reason" in failed else None
    yield from alarms.failures(results.outcomes().get("failed", 0), f"of {played:,}", cause)


def _viewer(folder: ArenaFolder, seed: int) -> dict[str, Any] | None:
    files = folder.step_files()
    places = np.unique(np.linspace(0, len(files) - 1, _BATCHES_READ).round().astype(int)) if files else []
    if not (parts := [steps for place in places if len(steps := Steps.read(files[place]))]):
        return None
    steps = Steps.joined(parts)
    source = f"From {len(places)} of the arena's {len(files):,} batches." if len(places) < len(files) else ""
    return viewer([Batch(Episodes(steps), credits(steps))], seed, source)
