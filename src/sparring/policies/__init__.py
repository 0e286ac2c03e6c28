"""Policies: what chooses an agent's actions."""

from typing import TYPE_CHECKING

from sparring.core.lazy import on_first_use
from sparring.policies.base import Decision, Policy, Request, Situations
from sparring.policies.loading import describe_policy, load_policy
from sparring.policies.q_table import QTable, TableState

if TYPE_CHECKING:
    from sparring.policies.network.choosing import ChoosingNetwork
    from sparring.policies.network.critics import Critics
    from sparring.policies.network.distributions import Categorical
    from sparring.policies.network.layers import AgentMLP, MLPShape
    from sparring.policies.network.policy import Network, decisions, situations_of
    from sparring.policies.network.relational import EntityNetwork, Scene

__all__ = [
    "AgentMLP",
    "Categorical",
    "ChoosingNetwork",
    "Critics",
    "Decision",
    "EntityNetwork",
    "MLPShape",
    "Network",
    "Policy",
    "QTable",
    "Request",
    "Scene",
    "Situations",
    "TableState",
    "decisions",
    "describe_policy",
    "load_policy",
    "situations_of",
]

_NEED_TORCH = {
    "policies.network.choosing": ("ChoosingNetwork",),
    "policies.network.critics": ("Critics",),
    "policies.network.distributions": ("Categorical",),
    "policies.network.layers": ("AgentMLP", "MLPShape"),
    "policies.network.policy": ("Network", "decisions", "situations_of"),
    "policies.network.relational": ("EntityNetwork", "Scene"),
}

__getattr__ = on_first_use(__name__, _NEED_TORCH)
