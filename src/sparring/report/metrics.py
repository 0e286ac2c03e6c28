"""Which of a run's metrics are drawn, and which share a chart."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparring.report.charts import Curves, curves
from sparring.report.text import shortened
from sparring.runs import Run
from sparring.stats import Figure

Rows = Sequence[Mapping[str, Any]]
_MOST_CHARTS = 24
_IN_TRAINING = r"(?!.*vs_|(?:.+/)?eval/(?:return|game)/)"
_LOSS = "Loss"  # drawn only for a run on data: that of RL says little about its progress
# In order of interest. The first group of a pattern is the game or role, if it is named.
_CHARTS = {
    r"(.+/)?exploitability": "Exploitability (exact; 0 is an equilibrium)",
    r"(.+/)?normalized_return": "Return (0 is uniform, 1 the expert)",
    r"(.+/)?expert_kl": "Divergence from the expert (nats)",
    r"(.+/)?weight/.+": "Weights of the reward's terms",
    r"(.+/)?held_out_logprob": "Log-probability of held-out actions",
    r"(?!.*game/)(.+/)?value/.+": "Return (exact)",
    r"(.+/)?(?:eval|vs_self)/return(?:/.+)?": "Return in evaluation",
    r"(.+/)?vs_(?!self/)(.+)/return(?:/.+)?": "Return against {}",
    rf"{_IN_TRAINING}(.+/)?return/.+": "Return in training",
    r"(?!.*game/)(.+/)?loss": _LOSS,
    r"()pool/rating": "Rating in the pool (Elo scale)",
    r"()failed_episodes": "Failed episodes",
    r"(.+/)?entropy": "Entropy per decision (nats)",
    r"()invalid_rate": "Share of invalid actions",
    r"(.+/)?groups_without_signal": "Groups without a signal",
    rf"{_IN_TRAINING}(.+/)?game/(.+)": "{} in training",
    r"(.+/)?value_loss": "The critic's loss",
    r"(.+/)?kl": "Divergence from the starting policy",
    r"(?!.*game/)(.+/)?response_tokens": "Tokens per decision",
}


def logged_numbers(run: Run) -> Rows:
    """A run's metric rows, without whatever cannot be drawn."""
    return [{name: value for name, value in row.items() if isinstance(value, int | float)} for row in run.metrics()]


def metric_charts(rows: Rows) -> list[Curves]:
    """A run's charts, without any whose metrics are 0 throughout."""
    names = dict.fromkeys(name for row in rows for name in row)
    found: dict[str, list[str]] = {}
    for pattern, title in _CHARTS.items():
        if title == _LOSS and "decisions" in names:
            continue
        for name in names:
            if match := re.fullmatch(pattern, name):
                game = f"{shortened(match[1][:-1])}: " if match[1] else ""
                found.setdefault(game + title.format(*map(shortened, match.groups()[1:])), []).append(name)
    shown = [(title, own) for title, own in found.items() if any(row.get(name) for row in rows for name in own)]
    return [_chart(title, own, rows) for title, own in shown[:_MOST_CHARTS]]


def _chart(title: str, names: Sequence[str], rows: Rows) -> Curves:
    if len(names) == 2 and names[1].startswith(f"{names[0]}/"):  # the mean over one agent is that agent's
        names = names[:1]
    lines = {_label(name, names): {row["update"]: _figure(row, name) for row in rows if name in row} for name in names}
    never_negative = all(figure.mean >= 0 for line in lines.values() for figure in line.values())
    return curves(title, lines, zero=never_negative and not re.search("return|value/|rating", names[0]))


def _label(name: str, names: Sequence[str]) -> str:
    leaf = name.rpartition("/")[2]
    return "all agents" if leaf == "return" and len(names) > 1 else leaf


def _figure(row: Mapping[str, Any], name: str) -> Figure:
    """A match's return is logged with the ends of its interval, or by release 0.1.0 with only its standard error."""
    if not name.endswith("/return"):
        return Figure(row[name])
    match = name.removesuffix("return")
    if f"{match}low" not in row and row.get(f"{match}stderr"):
        return Figure.normal(row[name], row[f"{match}stderr"])
    return Figure(row[name], row.get(f"{match}low"), row.get(f"{match}high"))
