"""What every command's result can do in Python: give a data frame, show itself in a notebook, and draw a figure."""

from sparring.results.base import Result, Rows, columns_of
from sparring.results.charts import Chart, Curves, HeatMap, Intervals, Scatter

__all__ = ["Chart", "Curves", "HeatMap", "Intervals", "Result", "Rows", "Scatter", "columns_of"]
