"""The result table: one row per agent per episode."""

from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.stats import Figure, limits_of, mean_of, span_of
from sparring.tables.table import Floats, Ints, Table, first_rows

USAGE = ("cached_tokens", "reasoning_tokens", "cost", "seconds", "calls", "scorer_calls")  # summed over the rows
_COUNTS = ("decisions", "invalid_moves", "input_tokens", "output_tokens")
_OURS = {"game", "group", "episode", "task", "seed", "agent", "policy", "return", *_COUNTS, *USAGE}


class Results(Table):
    """One row per agent per episode, also for an agent that never moved. No statistic counts a failed episode."""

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
        """Over all rows, so take one agent's first where they are rivals."""
        return float(self.sound()["return"].mean())

    def return_interval(self) -> Figure:
        """The mean return over tasks, with an interval that allows for failed episodes at their worst and best."""
        sound = self.sound()
        returns = sound["return"].astype(float)
        span = span_of(returns.tolist(), self["scoring"][0] if "scoring" in self else None)
        most = int(np.bincount(self._deals()).max())
        figure = mean_of(sound._means(returns).tolist(), most, span)
        if len(sound) == len(self):
            return figure
        failed = self["outcome"] == "failed"
        filled = (np.where(failed, end, self["return"]).astype(float) for end in limits_of(returns.tolist(), span))
        return figure.widened(*(mean_of(self._means(own).tolist(), most, span) for own in filled))

    def standard_error(self) -> float | None:
        """Of the mean return. A task or a group shares one deal, so it counts once; a single one has no error."""
        sound = self.sound()
        means = sound._means(sound["return"])
        return float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None

    def invalid_rate(self) -> float:
        """The share of decisions that were not a legal move."""
        sound = self.sound()
        return float(sound["invalid_moves"].sum() / max(sound["decisions"].sum(), 1))

    def metrics(self) -> dict[str, float]:
        """The mean of each of the game's own metrics, over the episodes that have it."""
        episodes = self.sound()._by_episode().arrow
        own = [field.name for field in episodes.schema if field.name not in _OURS and pa.types.is_floating(field.type)]
        return {name: mean for name in own if (mean := pc.mean(episodes[name]).as_py()) is not None}

    def usage(self) -> dict[str, float]:
        """Tokens by kind and cost, in total. Failed episodes count here, as they were paid for."""
        names = [name for name in ("input_tokens", "output_tokens", *USAGE) if name in self]
        return {name: total for name in names if (total := pc.sum(self.arrow[name]).as_py())}

    def _deals(self) -> Ints:
        return self.ids(next((name for name in ("task", "group") if name in self), "episode"))

    def _means(self, returns: Floats) -> Floats:
        """For each task or group."""
        deals = self._deals()
        return np.bincount(deals, returns) / np.bincount(deals)

    def _by_episode(self) -> Self:
        return self.take(first_rows(self.ids("game", "group", "episode")))
