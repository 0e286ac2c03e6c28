"""The result table: one row per agent per episode."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparring.results.charts import MEANS, Chart, Intervals
from sparring.stats import Figure, Span, limits_of, mean_of, span_of
from sparring.tables.schema import OF_A_TASK
from sparring.tables.table import Floats, Ints, Table, first_rows

USAGE = ("cached_tokens", "reasoning_tokens", "cost", "seconds", "calls", "scorer_calls")  # summed over the rows
CUT_BY = {limit: f"cut_by_{limit}" for limit in ("max_new_tokens", "max_tokens")}  # a local model's, and an API's
BOUNDS = ("worst_return", "best_return")
_COUNTS = ("decisions", "invalid_moves", "input_tokens", "output_tokens", "cached_replies", *CUT_BY.values())
_OURS = {"game", "group", "episode", "task", "seed", "agent", "policy", "return", *BOUNDS, *_COUNTS, *USAGE}


class Results(Table):
    """One row per agent per episode, also for an agent that never acted. No statistic counts a failed episode."""

    required = ("episode", "agent", "return")

    def split(self, column: str) -> dict[str, "Results"]:
        """One table for each value of a column."""
        values = self[column]
        return {value: self.take(values == value) for value in dict.fromkeys(values)}

    def sound(self) -> Self:
        """Without the episodes that failed."""
        return self.take(self["outcome"] != "failed") if "outcome" in self else self

    def outcomes(self) -> dict[str, int]:
        """How many episodes ended in each way."""
        return {outcome: len(part) for outcome, part in self._by_episode().split("outcome").items()}

    def mean_return(self) -> float:
        """The mean return over all rows, so select one agent's first where they are rivals."""
        return float(self.sound()["return"].mean())

    def return_interval(self) -> Figure:
        """The mean return over tasks, with a confidence interval that allows for failed episodes."""
        sound, most = self.sound(), int(np.bincount(self._task_ids()).max())
        span = self.span()
        figure = mean_of(sound._means(sound["return"].astype(float)).tolist(), most, span)
        if not self.unresolved().any():
            return figure
        worst, best = (self._means(self.filled(end)).tolist() for end in self.limits())
        return figure.widened(mean_of(worst, most, span), mean_of(best, most, span))

    def span(self) -> Span | None:
        """The span of its returns, if they are wins and losses, or passes and fails."""
        return span_of(np.unique(self.sound()["return"]).tolist(), self["scoring"][0] if "scoring" in self else None)

    def limits(self) -> Span:
        """The worst and the best that a failed episode could have returned: the game's bounds, if it states them."""
        seen = np.unique(self.sound()["return"]).tolist()
        if all(name in self for name in BOUNDS):
            worst, best = float(np.nanmin(self["worst_return"])), float(np.nanmax(self["best_return"]))
            return min([worst, *seen]), max([best, *seen])
        return limits_of(seen, self.span())

    def filled(self, missing: float) -> Floats:
        """The returns, with this one for each unresolved episode."""
        return np.where(self.unresolved(), missing, self["return"].astype(float))

    def unresolved(self) -> NDArray[np.bool_]:
        """The rows whose episode could have ended in any way: it failed, or the limit on turns left it undecided."""
        rows = self["outcome"] == "failed" if "outcome" in self else np.zeros(len(self), bool)
        return rows | self.arrow["undecided"].fill_null(False).to_numpy() if "undecided" in self else rows

    def standard_error(self) -> float | None:
        """The standard error of the mean return. A task or a group counts once, and a single one has no error."""
        sound = self.sound()
        means = sound._means(sound["return"])
        return float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None

    def invalid_rate(self) -> float:
        """The share of decisions that were not a legal action."""
        sound = self.sound()
        return float(sound["invalid_moves"].sum() / max(sound["decisions"].sum(), 1))

    def metrics(self) -> dict[str, float]:
        """The mean of each of the game's own metrics, over the episodes that have it."""
        episodes = self.sound()._by_episode().arrow
        own = [field.name for field in episodes.schema if field.name not in _OURS and pa.types.is_floating(field.type)]
        means = {name: pc.mean(episodes[name]).as_py() for name in own}
        return {name: mean for name, mean in means.items() if mean is not None}

    def usage(self) -> dict[str, float]:
        """Tokens by kind, cost, and replies from a cache, in total. Failed episodes count, as they were paid for."""
        return self._totals("input_tokens", "output_tokens", *USAGE, "cached_replies")

    def cut_replies(self) -> dict[str, int]:
        """How many replies were invalid as they reached a token limit, by the setting that holds the limit."""
        totals = self._totals(*CUT_BY.values())
        return {limit: totals[name] for limit, name in CUT_BY.items() if name in totals}

    def reply_counts(self) -> dict[str, int]:
        """How many replies were cut off and how many came from a cache, under their columns' names."""
        return self._totals(*CUT_BY.values(), "cached_replies")

    def reasons(self, outcome: str) -> dict[str, int]:
        """How many episodes had this outcome for each reason, the commonest first."""
        if "reason" not in self:
            return {}
        episodes = self.take(self["outcome"] == outcome)._by_episode()
        return dict(Counter(filter(None, episodes.arrow["reason"].to_pylist())).most_common())

    def returns_by(self, column: str) -> dict[str, Figure]:
        """The mean return with its interval for each value of a column, but those whose episodes all failed."""
        return {str(value): own.return_interval() for value, own in self.split(column).items() if len(own.sound())}

    def _charts(self) -> dict[str, Chart]:
        figures = {column: self.returns_by(column) for column in ("agent", "policy") if column in self}
        return {column: returns_chart(own, column) for column, own in figures.items() if own}

    def _totals(self, *columns: str) -> dict[str, Any]:
        """The sum of each of these columns, without those that are absent or 0."""
        totals = {name: pc.sum(self.arrow[name]).as_py() for name in columns if name in self}
        return {name: total for name, total in totals.items() if total}

    def _task_ids(self) -> Ints:
        return self.ids(*OF_A_TASK) if "task" in self else self.ids("group" if "group" in self else "episode")

    def _means(self, returns: Floats) -> Floats:
        """The mean return of each task or group."""
        tasks = self._task_ids()
        return np.bincount(tasks, returns) / np.bincount(tasks)

    def _by_episode(self) -> Self:
        return self.take(first_rows(self.ids("game", "group", "episode")))


def returns_chart(figures: Mapping[str, Figure], by: str) -> Intervals:
    return Intervals(title=f"Return by {by}", x_label="return per episode", y_label=by, series={MEANS: figures})


def cut_notes(cut_replies: Mapping[str, int]) -> list[str]:
    """A sentence for each token limit that replies reached."""
    return [
        f"The token limit `{limit}` cut off {count:,} of the replies, which are invalid. Raise it to allow more."
        for limit, count in cut_replies.items()
        if count
    ]
