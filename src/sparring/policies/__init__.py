"""Policies: what chooses an agent's actions."""

from typing import TYPE_CHECKING

from sparring.core.lazy import on_first_use
from sparring.policies.base import Decision, Policy, Request, Situations
from sparring.policies.loading import load_policy

if TYPE_CHECKING:
    from sparring.policies.network.layers import AgentMLP, MLPShape
    from sparring.policies.network.policy import Network

__all__ = ["AgentMLP", "Decision", "MLPShape", "Network", "Policy", "Request", "Situations", "load_policy"]

_NEED_TORCH = {
    "policies.network.layers": ("AgentMLP", "MLPShape"),
    "policies.network.policy": ("Network",),
}

__getattr__ = on_first_use(__name__, _NEED_TORCH)
