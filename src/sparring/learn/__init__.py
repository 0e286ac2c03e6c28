"""The training loop, its learners and their losses."""

from sparring.learn.command import Trained, train

__all__ = ["Trained", "train"]
