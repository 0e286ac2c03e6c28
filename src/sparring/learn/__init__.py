"""The training loop, its learners and their losses, and what trains repeatedly: comparisons and probes."""

from sparring.learn.api import Trained, train
from sparring.learn.exporting import Exported, export
from sparring.learn.probing import Meeting, Probed, probe
from sparring.learn.sweep import compare
from sparring.runs.comparison import Compared, Variant

__all__ = ["Compared", "Exported", "Meeting", "Probed", "Trained", "Variant", "compare", "export", "probe", "train"]
