"""Builds a trainer's parts from a recipe."""

from sparring.learn.config import Config
from sparring.learn.grouping import with_group_size as with_group_size
from sparring.learn.trainer import Trainer
from sparring.runs import Checkpoint


def build_trainer(config: Config, checkpoint: Checkpoint | None = None) -> Trainer:
    """Nothing is written, so bad settings cost nothing."""
    return Trainer(config, checkpoint)
