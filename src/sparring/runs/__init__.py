"""The folders of runs, comparisons and arenas on disk. Their format is public; this code is not."""

from sparring.runs.checkpoint import Checkpoint as Checkpoint
from sparring.runs.folder import Run as Run
from sparring.runs.folder import find_checkpoint as find_checkpoint
