"""The training loop, its learners and their losses, and comparisons of runs."""

from sparring.learn.command import Trained, train
from sparring.learn.comparison import compare
from sparring.runs.summary import Compared

__all__ = ["Compared", "Trained", "compare", "train"]
