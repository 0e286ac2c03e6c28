"""The page of a step table, or of another tool's log."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.rate import rate
from sparring.report import alarms
from sparring.report.charts import Curves, axis_of, curves
from sparring.report.credited import RECORDED, CreditedEpisodes, has_numbers
from sparring.report.emergence import by_policy, emergence_section
from sparring.report.episodes import Episodes, known_means
from sparring.report.page import Page
from sparring.report.rating import ranking
from sparring.report.viewer import viewer
from sparring.stats import Figure
from sparring.tables import Ints, Steps, combine, first_rows
from sparring.tables.importers.base import Log

_AGENTS_SHOWN = 24


def log_page(log: Log, name: str, seed: int) -> Page:
    steps = Steps(log.steps)
    episodes = CreditedEpisodes(steps)
    players, entropy = _players(episodes), _entropy(episodes)
    charts = list(_returns_by_update(episodes))
    if entropy:
        charts.append(curves("Entropy per decision (nats)", {"entropy": entropy}))
    facts = {"Episodes": len(episodes), "Groups": int(steps.ids("group").max()) + 1, "Turns": len(steps)}
    facts |= outcomes(episodes)
    return Page(
        kind="log",
        title=name or "Episodes",
        summary=" ".join([f"Read as: {log.format}.", *log.notes]),
        facts={title: f"{count:,}" for title, count in facts.items()},
        alarms=[
            *_no_signal(episodes),
            *alarms.collapse([entropy[update].mean for update in sorted(entropy)]),
            *problems(episodes),
        ],
        content={
            "players": players,
            "all_players": int(steps.ids("game", "agent", "policy").max()) + 1,
            "axis": axis_of([player["return"] for player in players if player["return"]], 0),
            "charts": charts,
            "emergence": emergence_section(by_policy(steps), seed),
            "ranking": _ranking(steps),
            "viewer": viewer([episodes], seed),
        },
    )


def outcomes(episodes: Episodes) -> dict[str, int]:
    """A reader takes "0 failed" to mean that every task was solved, so an outage is called missing data."""
    returns, counts = episodes.returns, {}
    if len(returns) == len(episodes) and episodes.scoring is None:
        counts = {"Passed": np.count_nonzero(returns == 1), "Not passed": np.count_nonzero(returns == 0)}
    rare = {"Truncated": episodes.truncated.sum(), "Missing data": episodes.failed.sum()}
    return {name: int(count) for name, count in (counts | {k: n for k, n in rare.items() if n}).items()}


def problems(episodes: Episodes) -> Iterator[alarms.Alarm]:
    steps = episodes.steps
    column = "policy" if steps.ids("policy").any() else "agent"
    who = steps.ids(column)
    shares = known_means(who, np.where(episodes.sound, steps.flag("invalid"), np.nan))
    names = steps.arrow[column].take(first_rows(who)).to_pylist() if column in steps else ["the agent"]
    yield from alarms.invalid_actions(dict(zip(map(str, names), shares.tolist(), strict=True)), "here")
    yield from alarms.failures(episodes.failed.sum(), f"of {len(episodes):,}", episodes.commonest_error())


def _no_signal(episodes: CreditedEpisodes) -> Iterator[alarms.Alarm]:
    """By the log's own advantages, or else by GRPO's. A group that failed altogether is another matter."""
    name = RECORDED if RECORDED in episodes.credits else "grpo"
    if name in episodes.credits and episodes.sound.any():
        group = episodes.steps.ids("group")
        sound = np.bincount(group, episodes.sound) > 0
        silent = np.bincount(group, np.abs(episodes.credits[name].values) > 0)[sound] == 0
        where = f"the {len(silent):,} groups" if len(silent) > 1 else "the groups"
        where += "" if name == RECORDED else f" under {name}"
        yield from alarms.no_signal(silent.mean(), where, alone=episodes.alone)


def _players(episodes: Episodes) -> list[dict[str, Any]]:
    steps, player = episodes.steps, episodes.steps.ids("game", "agent", "policy")
    names = [
        name for name in ("game", "agent", "policy") if name in steps and (name != "game" or steps.ids(name).any())
    ]
    labels = {name: steps.arrow[name].take(first_rows(player)[:_AGENTS_SHOWN]).to_pylist() for name in names}
    returns, counts = _mean_returns(episodes, player, _AGENTS_SHOWN), np.bincount(player[episodes.starts])
    invalid = known_means(player, np.where(episodes.sound, steps.flag("invalid"), np.nan))
    return [
        {
            "name": " · ".join(str(own[place]) for own in labels.values()) or "agent",
            "episodes": counts[place],
            "turns": np.count_nonzero(player == place) / counts[place],
            "invalid": invalid[place] if "invalid" in steps and place in returns else None,
            "return": returns.get(place),
        }
        for place in range(min(len(counts), _AGENTS_SHOWN))
    ]


def _returns_by_update(episodes: Episodes) -> Iterator[Curves]:
    steps = episodes.steps
    clock = _update_column(episodes)
    if not clock:
        return
    cell = steps.ids(clock, "agent")
    first, lines = first_rows(cell), dict[str, dict[float, Figure]]()
    updates, agents = steps[clock][first], steps["agent"][first] if "agent" in steps else ["return"] * len(first)
    for place, figure in _mean_returns(episodes, cell).items():
        lines.setdefault(str(agents[place]), {})[float(updates[place])] = figure
    yield curves("Mean return", lines, clock)


def _entropy(episodes: Episodes) -> dict[float, Figure]:
    """The entropy by update. The mean of -logprob over sampled actions estimates it."""
    steps, clock = episodes.steps, _update_column(episodes)
    column = next((name for name in ("entropy", "logprob") if has_numbers(steps, name)), None)
    if not (clock and column):
        return {}
    update = steps.ids(clock)
    means = known_means(update, steps[column].astype(float)) * (1 if column == "entropy" else -1)
    each = zip(steps[clock][first_rows(update)].tolist(), means.tolist(), strict=True)
    return {x: Figure(mean) for x, mean in each if np.isfinite(mean)}


def _update_column(episodes: Episodes) -> str | None:
    """The column that counts updates. Other tools call it `step`, which may also count an episode's turns."""
    steps = episodes.steps
    for name in ("update", "step"):
        counts = has_numbers(steps, name) and np.isfinite(steps[name]).all() and steps.ids(name).any()
        if counts and combine(episodes.of_row, steps.ids(name)).max() < len(episodes):
            return name
    return None


def _mean_returns(episodes: Episodes, cell: Ints, most: int | None = None) -> dict[int, Figure]:
    """For each cell of rows that has a finished episode, with the interval that `eval` would give."""
    results, cell = episodes.results, cell[episodes.starts]
    order = np.argsort(cell, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(cell[order])) + 1)
    sound = episodes.sound[episodes.starts]
    return {int(cell[rows[0]]): results.take(rows).return_interval() for rows in parts[:most] if sound[rows].any()}


def _ranking(steps: Steps) -> dict[str, Any] | None:
    """A ranking of the table's policies, if they can be compared."""
    with suppress(SparringError):
        return ranking(rate(steps)) if "agent" in steps and steps.ids("policy").any() else None
    return None
