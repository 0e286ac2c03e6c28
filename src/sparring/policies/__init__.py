"""What plays a seat."""

from sparring.policies.interface import Decision, Policy, Request
from sparring.policies.loading import load_policy

__all__ = ["Decision", "Policy", "Request", "load_policy"]
