"""The page of an evaluation, ours or another tool's, and the section on a run's own evaluations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparring.arena.stored import EvaluatedWith, Stored, is_stored, read_stored
from sparring.core.errors import SparringError
from sparring.report.costs import costs_section
from sparring.report.credited import Credit, CreditedEpisodes, has_numbers
from sparring.report.emergence import by_policy, emergence_section
from sparring.report.episodes import Episodes, known_means
from sparring.report.findings import Findings
from sparring.report.log import outcomes, problems
from sparring.report.page import Page
from sparring.report.text import shortened
from sparring.report.viewer import viewer
from sparring.runs import Run
from sparring.tables import Steps, first_rows
from sparring.tables.importers.base import Log
from sparring.tables.schema import OF_A_TASK
from sparring.tables.task_fields import EPISODE_METRICS, read_object

_EVALUATORS = ("Inspect", "tau-bench", "tau2-bench", "verifiers (results)")  # the other formats are of training
_MOST_MATCHES, _MOST_METRICS, _MOST_POLICIES = 4, 30, 6


def is_evaluation(log: Log) -> bool:
    """Whoever has had its advantages computed wants to see those."""
    steps = Steps(log.steps)
    return log.format in _EVALUATORS or (is_stored(steps) and not has_numbers(steps, "advantage"))


def evaluation_page(log: Log, name: str, seed: int, by: Sequence[str]) -> Page:
    steps = Steps(log.steps)
    if "group" not in steps:  # as the log says nothing of tasks, each episode counts as one
        steps = steps.with_columns({"group": steps.ids(*OF_A_TASK) if "task" in steps else steps.arrow["episode"]})
    episodes = CreditedEpisodes(steps)
    stored = read_stored(steps) if is_stored(steps) else _from_steps(episodes)
    findings = Findings(stored, episodes, by)
    subject = _subject(steps, name, stored.settings)
    summary = [f"{', '.join(subject)}.", *stored.notes] if is_stored(steps) else [f"Read as: {log.format}.", *log.notes]
    facts = {"Tasks": int(stored.results.ids("group").max()) + 1, "Episodes": len(episodes)}
    facts |= outcomes(episodes) if stored.settings.pass_at == 1 else {}
    return Page(
        kind="evaluation",
        title=f"Weakest: {findings.weakest.name}" if findings.weakest else name or subject[0],
        summary=" ".join(summary),
        facts={title: f"{count:,}" for title, count in facts.items()},
        alarms=[*problems(episodes)],
        content={
            "found": findings.content,
            "costs": costs_section(findings.costs()),
            "emergence": emergence_section(by_policy(steps), seed),
            "metrics": _mean_metrics(episodes, stored),
            "viewer": viewer([episodes], seed, evaluation=True, pinned=findings.pinned),
        },
    )


def _subject(steps: Steps, name: str, settings: EvaluatedWith) -> list[str]:
    """What was evaluated, and how: "quiz", "test split", "3 tries at each task"."""
    first = steps.arrow.select([column for column in ("game", "split") if column in steps]).slice(0, 1).to_pylist()
    about = first[0] if first else {}
    parts = [
        shortened(about.get("game") or name or "Episodes"),
        f"{shortened(about['split'])} split" if about.get("split") else "",
        f"{settings.repeats:,} tries at each task" if settings.repeats > 1 else "",
        "played greedily" if settings.greedy else "",
    ]
    return [*filter(None, parts)]


def _from_steps(episodes: Episodes) -> Stored:
    """Of another tool's log, or of `play`. Each policy is under test, or else each agent, but no non-player agent."""
    steps, starts = episodes.steps, episodes.starts
    labels = {name: steps.arrow[name].take(starts).to_pylist() for name in ("policy", "agent") if name in steps}
    agents = labels.get("agent", ["agent"] * len(starts))
    names = [str(name or agent) for name, agent in zip(labels.get("policy", agents), agents, strict=True)]
    columns = {"group": steps.ids("group")[starts], "policy": names, "evaluated": names}
    results = episodes.results.with_columns(columns | {"agent": ["agent"] * len(starts)})
    players = np.array([not name.endswith(f" as {agent}") for name, agent in zip(names, agents, strict=True)])
    results = results.take(players) if players.any() else results
    seats = results.ids("episode", "policy")  # a policy that plays several agents gets their mean
    means = pa.array(known_means(seats, results["return"].astype(float)), from_pandas=True)
    results = results.take(first_rows(seats)).with_columns({"return": means})
    return Stored(results, EvaluatedWith(repeats=int(np.bincount(results.ids("policy", "group")).max())), [])


def _mean_metrics(episodes: Episodes, stored: Stored) -> dict[str, dict[str, float | None]]:
    """By metric, each policy's mean over its episodes that have it and did not fail."""
    steps = episodes.steps
    if EPISODE_METRICS not in steps:
        return {}
    held = steps.arrow[EPISODE_METRICS].is_valid().to_numpy() & episodes.sound
    cells = [read_object(cell) for cell in steps.arrow[EPISODE_METRICS].filter(held).to_pylist()]
    tables = list(stored.results.split("evaluated").items())[:_MOST_POLICIES]
    played = {policy: np.isin(episodes.of_row[held], results["episode"]) for policy, results in tables}
    means = {}
    for name in list(dict.fromkeys(name for cell in cells for name in cell))[:_MOST_METRICS]:
        values = np.array([x if isinstance(x := cell.get(name), int | float) else np.nan for cell in cells], float)
        means[name] = {policy: _mean(values[own]) for policy, own in played.items()}
    return means


def _mean(values: Any) -> float | None:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else None


@dataclass(frozen=True)
class RunEvaluations:
    """A run's first and last stored evaluations, as one more batch for its viewer.

    Attributes:
        matches: The findings against each opponent in each game, by the start of their metrics' names.
    """

    batch: CreditedEpisodes
    updates: list[int]
    matches: dict[str, Findings]

    def viewer(self, training: Sequence[CreditedEpisodes], seed: int, source: str) -> dict[str, Any]:
        """The viewer of these episodes after those of `training`. These were not learnt from, so they get no credit."""
        credits, none = training[-1].credits if training else {}, np.full(len(self.batch.steps), np.nan)
        self.batch.credits = {name: Credit(credit.meaning, none) for name, credit in credits.items()}
        plural, updates = "s" * (len(self.updates) > 1), " and ".join(map(str, self.updates))
        own = f"the evaluation{plural} at update{plural} {updates}"
        source = f"{source} Episodes named eval-N are from {own}." if training else f"From {own}."
        pinned = [number for findings in self.matches.values() for number in findings.pinned]
        return viewer([*training, self.batch], seed, source, evaluation=not training, pinned=pinned)


def run_evaluations(run: Run, by: Sequence[str] = ()) -> RunEvaluations | None:
    """None for a run that stored none, as its games are judged exactly, or an earlier release wrote it."""
    files = run.evaluation_files()
    if by and not files:
        raise SparringError(f"--by slices a run's evaluation episodes, and {run.path} has stored none. Leave it out.")
    if not files:
        return None
    tables = {int(file.stem): Steps.read(file) for file in dict.fromkeys([files[0], files[-1]])}
    steps = Steps.joined([*tables.values()])
    # Training's episodes are on the same page, and have numbers too.
    ids = {"episode": steps.ids("update", "episode"), "group": steps["group"]}
    steps = steps.with_columns({name: pa.array([f"eval-{x}" for x in own.tolist()]) for name, own in ids.items()})
    batch, matches = CreditedEpisodes(steps), [*dict.fromkeys(steps["matchup"])][:_MOST_MATCHES]
    found = {name: Findings(read_stored(steps, steps["matchup"] == name), batch, by, latest=True) for name in matches}
    return RunEvaluations(batch, [*tables], found)
