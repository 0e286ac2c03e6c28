"""The training loop, its learners and their losses, and what trains repeatedly: comparisons and probes."""

from sparring.learn.command import train
from sparring.learn.comparison import compare
from sparring.learn.exporting import Exported, export
from sparring.learn.job import Trained
from sparring.learn.probing import Meeting, Probed, probe
from sparring.runs.summary import Compared, Variant

__all__ = ["Compared", "Exported", "Meeting", "Probed", "Trained", "Variant", "compare", "export", "probe", "train"]
