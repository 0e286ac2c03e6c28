"""The result table: one row per agent per episode."""

import numpy as np

from sparring.tables.table import Table


class Results(Table):
    """One row per agent per episode, also for an agent that never moved."""

    required = ("episode", "agent", "return")

    def split(self, column: str) -> dict[str, "Results"]:
        """One table for each value of a column."""
        values = self[column]
        return {value: self.take(values == value) for value in dict.fromkeys(values)}

    def mean_return(self) -> float:
        return float(self["return"].mean())

    def standard_error(self) -> float | None:
        """Of the mean return. A group shares one deal, so it counts once; a single group has no error."""
        groups = self.ids("group" if "group" in self else "episode")
        means = np.bincount(groups, self["return"]) / np.bincount(groups)
        return float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None

    def invalid_rate(self) -> float:
        """The share of decisions that were not a legal move."""
        return float(self["invalid_moves"].sum() / max(self["decisions"].sum(), 1))
