"""Evaluation: `eval`, `population`, `crossplay`, tournaments and `check`. Calling this package calls `arena`."""

from sparring.arena.checks.command import Checked, check
from sparring.arena.checks.contracts import Problem
from sparring.arena.costs import Costs, PolicyCost
from sparring.arena.cross_play import CrossPlay, crossplay
from sparring.arena.eval import Evaluated, evaluate
from sparring.arena.pairings import Returns
from sparring.arena.populations import PopulationScore, population
from sparring.arena.scoreboard import Difference, Score
from sparring.arena.slices import Slice
from sparring.arena.synergy import Emergence, emergence
from sparring.arena.tournament.command import Tournament, arena
from sparring.core.callable_package import call_through
from sparring.stats import Figure

__all__ = [
    "Checked",
    "Costs",
    "CrossPlay",
    "Difference",
    "Emergence",
    "Evaluated",
    "Figure",
    "PolicyCost",
    "PopulationScore",
    "Problem",
    "Returns",
    "Score",
    "Slice",
    "Tournament",
    "arena",
    "check",
    "crossplay",
    "emergence",
    "evaluate",
    "population",
]

call_through(__name__, arena)
