"""Policies: what chooses an agent's actions."""

from sparring.policies.base import Decision, Policy, Request
from sparring.policies.loading import load_policy

__all__ = ["Decision", "Policy", "Request", "load_policy"]
