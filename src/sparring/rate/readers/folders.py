"""The games in an arena's folder, or in a run's."""

from pathlib import Path

import numpy as np

from sparring.core.errors import SparringError
from sparring.rate.data import Evidence, Matches
from sparring.rate.readers.episodes import NothingToCompare, from_results, from_steps
from sparring.rate.readers.sheet import Reading
from sparring.runs import Run
from sparring.runs.arena import ArenaFolder
from sparring.tables import Steps, io


def holds_games(path: Path) -> bool:
    return path.is_dir() and (ArenaFolder(path).started() or Run(path).started())


def read(path: Path) -> Reading:
    if (arena := ArenaFolder(path)).started():
        if not (results := arena.results()):
            raise SparringError(f"No game has ended yet in {path}. Go on with: sparring arena --resume {path}")
        with io.naming(path):
            return from_results(results)
    run = Run(path)
    run.config()
    if run.checkpoints() and run.checkpoint().pool.is_file() and (reading := _pool(run)):
        return reading
    try:
        if files := run.step_files():
            return from_steps(Steps.joined([Steps.read(file) for file in files]))
    except NothingToCompare:
        pass
    raise SparringError(
        f"In the run {path}, no two policies met as rivals. To rate its checkpoints, play them: "
        f"sparring arena GAME {path}@0 {path} --budget 1000"
    )


def _pool(run: Run) -> Reading | None:
    """A pool keeps only each pair's points, so they are taken as wins and losses. That can only widen an interval."""
    checkpoint, fixed = run.checkpoint(), run.config()["pool"]["fixed"]
    labels = {f"fixed:{place}": f"fixed:{place} ({policy['kind']})" for place, policy in enumerate(fixed)}

    def name(member: int | str) -> str:
        return labels.get(str(member)) or f"{run.path.name}@{checkpoint.update if member == 'current' else member}"

    games = [(name(row["of"]), name(row["against"]), row["points"], row["games"]) for row in run.pool_games(checkpoint)]
    if not (names := sorted({member for row in games if row[0] != row[1] for member in row[:2]})):
        return None
    wins = np.zeros((len(names), len(names)))
    for own, other, points, count in (row for row in games if row[0] != row[1]):
        wins[names.index(own), names.index(other)] += points
        wins[names.index(other), names.index(own)] += count - points
    layout = "the games of a run's pool, each credited to the checkpoint that the learner became next"
    return Reading(Evidence(kind="matches", names=names, played=Matches.of_wins(wins)), layout)
