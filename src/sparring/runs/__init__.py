"""Run folders on disk: configuration, metrics, step tables and checkpoints."""

from sparring.runs.checkpoint import Checkpoint
from sparring.runs.folder import Run, find_checkpoint

__all__ = ["Checkpoint", "Run", "find_checkpoint"]
