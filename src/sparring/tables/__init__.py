"""The two tables that everything travels in: steps and results."""

from sparring.tables.results import Results
from sparring.tables.steps import Steps

__all__ = ["Results", "Steps"]
