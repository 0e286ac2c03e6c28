"""The two tables that everything travels in: steps and results."""

from sparring.tables.results import Results
from sparring.tables.steps import Steps
from sparring.tables.table import Floats, Ints, combine, first_rows, sum_by  # noqa: F401 (private, but used everywhere)

__all__ = ["Results", "Steps"]
