"""What every command's result can do in Python: give a data frame, show itself in a notebook, and draw a figure."""

from sparring.results.base import Result, Rows, columns_of  # noqa: F401
from sparring.results.charts import Chart, Curves, HeatMap, Intervals, Scatter  # noqa: F401

__all__ = ["Result"]
