"""Choosing and running matches, and checking the game that they are played in."""

from sparring.arena.contracts.command import check
from sparring.arena.contracts.findings import Checked, Problem
from sparring.arena.figures import Figure
from sparring.arena.held_out import Evaluated, evaluate
from sparring.arena.populations import Standing, population
from sparring.arena.scores import Difference, Score

__all__ = [
    "Checked",
    "Difference",
    "Evaluated",
    "Figure",
    "Problem",
    "Score",
    "Standing",
    "check",
    "evaluate",
    "population",
]
