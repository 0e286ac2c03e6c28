"""The terms of the policy-gradient objective: one policy loss, and any further terms such as a KL penalty."""

from sparring.learn.losses.base import Loss, Positions, Term

__all__ = ["Loss", "Positions", "Term"]
