"""The training loop, its learners and their losses, and what trains repeatedly: comparisons and probes."""

from typing import TYPE_CHECKING

from sparring.core.lazy import on_first_use
from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Learner, LearnerContext, Metrics, build_learner, configurable
from sparring.learn.api import Trained, train
from sparring.learn.exporting import Exported, export
from sparring.learn.probing import Meeting, Probed, probe
from sparring.learn.schedule import Schedule
from sparring.learn.sources.transformed import RewardTransform
from sparring.learn.sweep import compare
from sparring.runs.comparison import Compared, Variant

if TYPE_CHECKING:
    from sparring.learn.algorithms.common.network_learner import NetworkLearner, OffPolicyLearner
    from sparring.learn.algorithms.offline.fql import FQL, FlowLearner
    from sparring.learn.algorithms.offline.iql import IQL, expectile_loss
    from sparring.learn.algorithms.offline.safe_fql import safety_offset
    from sparring.learn.algorithms.online.ppo import PPO
    from sparring.learn.algorithms.online.qmix import QMIX
    from sparring.learn.algorithms.online.sac import SAC
    from sparring.learn.model import MicroBatch, TrainableModel
    from sparring.learn.transitions import ReplayBuffer, Trajectories, Transitions
    from sparring.policies.network.layers import QNetwork, TargetNetwork

__all__ = [
    "FQL",
    "IQL",
    "PPO",
    "QMIX",
    "SAC",
    "Compared",
    "Exported",
    "FlowLearner",
    "Fraction",
    "Learner",
    "LearnerContext",
    "Meeting",
    "Metrics",
    "MicroBatch",
    "NetworkLearner",
    "OffPolicyLearner",
    "Probed",
    "QNetwork",
    "ReplayBuffer",
    "RewardTransform",
    "Schedule",
    "TargetNetwork",
    "TrainableModel",
    "Trained",
    "Trajectories",
    "Transitions",
    "Variant",
    "build_learner",
    "compare",
    "configurable",
    "expectile_loss",
    "export",
    "probe",
    "safety_offset",
    "train",
]

_NEED_TORCH = {
    "learn.algorithms.common.network_learner": ("NetworkLearner", "OffPolicyLearner"),
    "learn.algorithms.offline.fql": ("FQL", "FlowLearner"),
    "learn.algorithms.offline.iql": ("IQL", "expectile_loss"),
    "learn.algorithms.offline.safe_fql": ("safety_offset",),
    "learn.algorithms.online.ppo": ("PPO",),
    "learn.algorithms.online.qmix": ("QMIX",),
    "learn.algorithms.online.sac": ("SAC",),
    "learn.model": ("MicroBatch", "TrainableModel"),
    "learn.transitions": ("ReplayBuffer", "Trajectories", "Transitions"),
    "policies.network.layers": ("QNetwork", "TargetNetwork"),
}

__getattr__ = on_first_use(__name__, _NEED_TORCH)
