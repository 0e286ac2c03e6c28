"""Policies that improve a frozen one as it plays, and the scorers that guide them."""

from sparring.steer.scorer import Ballot, Scorer

__all__ = ["Ballot", "Scorer"]
