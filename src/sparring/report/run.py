"""The page of a run, which may still be training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from sparring.core.errors import SparringError, cause_of
from sparring.games import Game
from sparring.report import alarms
from sparring.report.comparison import link
from sparring.report.credited import CreditedEpisodes
from sparring.report.emergence import emergence_section
from sparring.report.evaluation import run_evaluations
from sparring.report.metrics import Rows, logged_numbers, metric_charts
from sparring.report.page import Page
from sparring.report.reward import reward_section
from sparring.report.strategy import solvable_games, strategy_section
from sparring.report.text import counted, number, shortened
from sparring.report.viewer import viewer
from sparring.runs import Run
from sparring.runs.comparison import Comparison
from sparring.tables import Steps

_Part = TypeVar("_Part")
_TRIES = 3


def write_report(run: Run, trained_on: Sequence[Game]) -> None:
    """Write a run's report when training ends. A fault in it is only a warning, as the run is saved."""
    try:
        _page(run, trained_on, run.report, seed=0).refresh(run.report)
    except Exception as error:
        logging.getLogger("sparring").warning(
            "The run is saved, but its report is not: %s Try again with: sparring report %s", cause_of(error), run.path
        )


def run_so_far(run: Run, out: Path, seed: int, by: Sequence[str] = ()) -> Page:
    config = run.config()
    finished = run.finished(config["updates"])  # asked first, as it may finish while the page is made
    return replace(_page(run, [*solvable_games(config)], out, seed, by), snapshot=not finished)


def _page(run: Run, games: Sequence[Game], out: Path, seed: int, by: Sequence[str] = ()) -> Page:
    config, rows, unread = run.config(), logged_numbers(run), list[alarms.Alarm]()
    batches = _retried(lambda: _batches(run, config), unread) or {}
    best = _retried(run.best, unread)
    cause = next(filter(None, (batch.commonest_error() for batch in batches.values())), None)
    source = f"From update{'s' if len(batches) > 1 else ''} {' and '.join(map(str, batches))}."
    evaluations = run_evaluations(run, by) if by else _retried(lambda: run_evaluations(run), unread)
    show = evaluations.viewer if evaluations else viewer
    place = Run(run.path.resolve())
    comparison = Comparison.around(place)
    variant = comparison.variant_of(place)
    content = {
        "comparison": link(comparison.report, out) if variant else None,
        "evaluations": evaluations,
        "charts": metric_charts(rows),
        "emergence": emergence_section({f"update {n}": batch.steps for n, batch in batches.items()}, seed),
        "strategies": _retried(lambda: strategy_section(run, games), unread) or [],
        "reward": _retried(lambda: reward_section(run), unread),
        "viewer": show([*batches.values()], seed, source) if batches or evaluations else None,
        "config": tomli_w.dumps(_shown(config)).splitlines(),
    }
    return Page(
        kind="run",
        title=f"{variant}, seed {config['seed']}" if variant else place.path.name,
        summary=_summary(config, rows),
        facts=_headlines(config, rows) | ({"Best checkpoint": str(best.update)} if best else {}),
        alarms=[*alarms.of_training(rows, config, cause), *dict.fromkeys(unread)],
        content=content,
    )


def _shown(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without an empty list of opponents, which would puzzle one who trains on a task."""
    evaluate = {key: value for key, value in config.get("evaluate", {}).items() if value or key != "opponents"}
    return {**config, "evaluate": evaluate}


def _retried(read: Callable[[], _Part], unread: list[alarms.Alarm]) -> _Part | None:
    """Training deletes old files as it goes, so a read that fails is tried again. Damage costs only one part."""
    for _ in range(_TRIES - 1):
        with suppress(SparringError):
            return read()
    try:
        return read()
    except SparringError as error:
        unread.append(alarms.Alarm("A part of this page is missing", str(error)))
        return None


def _batches(run: Run, config: Mapping[str, Any]) -> dict[int, CreditedEpisodes]:
    """The first and the last that are stored, by their update."""
    files, learner = run.step_files(), config.get("learner")
    # Where every role has its own learner, a resume writes the unused default here, as a bare name.
    estimator = _kind(learner.get("estimator", learner)) if isinstance(learner, dict) else "each role's learner"
    tables = {int(file.stem): Steps.read(file) for file in dict.fromkeys(files[:1] + files[-1:])}
    return {update: CreditedEpisodes(steps, estimator) for update, steps in tables.items() if len(steps)}


def _summary(config: Mapping[str, Any], rows: Rows) -> str:
    policy, games = config.get("policy", {}), config.get("game", [])
    who = policy.get("model") or _kind(policy) or " and ".join(config.get("roles", ()))
    where = ", ".join(map(_kind, games if isinstance(games, list) else [games])) or "its data"
    batch = f", {counted(config['episodes'], 'episode')} in each update" if rows and "decisions" in rows[-1] else ""
    segment = f", {config['segment']} steps at a time" if config.get("segment") else ""
    return f"{who} on {where}{batch}{segment}, seed {config['seed']}."


def _kind(spec: Any) -> str:
    return shortened(spec.get("name") or spec.get("kind", "") if isinstance(spec, dict) else spec)


def _headlines(config: Mapping[str, Any], rows: Rows) -> dict[str, str]:
    facts, done = {}, rows[-1]["update"] if rows else 0
    scored = [row for row in rows if "score" in row]
    if scored:
        first, last = scored[0], scored[-1]
        name = "exploitability" if all(row.get("exploitability") == -row["score"] for row in scored) else "score"
        facts[f"{name.capitalize()}, from {number(round(first[name], 4))}"] = number(last[name])
    return facts | {"Updates" + (f", of {config['updates']:,}" if done < config["updates"] else ""): f"{done:,}"}
