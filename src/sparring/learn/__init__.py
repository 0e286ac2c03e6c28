"""The training loop, its learners and their losses, and what trains repeatedly: comparisons and probes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparring.core.errors import extras_explained
from sparring.learn.algorithms.base import Learner, LearnerContext, configurable
from sparring.learn.api import Trained, train
from sparring.learn.exporting import Exported, export
from sparring.learn.probing import Meeting, Probed, probe
from sparring.learn.schedule import Schedule
from sparring.learn.sweep import compare
from sparring.runs.comparison import Compared, Variant

if TYPE_CHECKING:
    from sparring.learn.algorithms.common.network_learner import NetworkLearner, OffPolicyLearner
    from sparring.learn.model import MicroBatch, TrainableModel
    from sparring.learn.transitions import ReplayBuffer, Transitions
    from sparring.policies.network.layers import QNetwork, TargetNetwork

__all__ = [
    "Compared",
    "Exported",
    "Learner",
    "LearnerContext",
    "Meeting",
    "MicroBatch",
    "NetworkLearner",
    "OffPolicyLearner",
    "Probed",
    "QNetwork",
    "ReplayBuffer",
    "Schedule",
    "TargetNetwork",
    "TrainableModel",
    "Trained",
    "Transitions",
    "Variant",
    "compare",
    "configurable",
    "export",
    "probe",
    "train",
]

_NEED_TORCH = {
    "learn.algorithms.common.network_learner": ("NetworkLearner", "OffPolicyLearner"),
    "learn.model": ("MicroBatch", "TrainableModel"),
    "learn.transitions": ("ReplayBuffer", "Transitions"),
    "policies.network.layers": ("QNetwork", "TargetNetwork"),
}


def __getattr__(name: str) -> Any:
    """What needs torch is imported on first use, as the base install has none."""
    for module, names in _NEED_TORCH.items():
        if name in names:
            with extras_explained():
                return getattr(import_module(f"sparring.{module}"), name)
    raise AttributeError(f"module 'sparring.learn' has no attribute {name!r}")
