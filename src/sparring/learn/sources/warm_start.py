"""Which of a teacher's episodes are worth imitating, for `clone` and for a warm start."""

import logging
from collections.abc import Sequence

from sparring.games import Game
from sparring.games.base import players_of, scoring_of
from sparring.tables import Steps
from sparring.tables.table import Floats, sum_by


def returns_of(steps: Steps) -> Floats:
    """One for each trajectory."""
    return sum_by(steps.trajectories(), steps["reward"]).round(9)  # ten rewards of 0.1 reach 1


def report_left_out(returns: Floats, min_return: float) -> None:
    if failed := int((returns < min_return).sum()):
        logging.getLogger(__name__).warning(
            f"{failed:,} of {len(returns):,} demonstrations have a return below {min_return:g}, and are left out."
        )


def report_failures(returns: Floats, games: Sequence[Game], setting: str) -> None:
    """Where rivals play for points the best play often ends behind, so only a lost game is a failure."""
    if any(len(players_of(game)) > 1 and scoring_of(game) != "team" for game in games):
        decisive = all(scoring_of(game) == "win-loss" for game in games)
        failed, fault = decisive & (returns < 0), "lost their game"
    elif returns.max() < 0:  # all are costs, so nothing says which failed
        failed, fault = returns < returns.max(), f"fall short of the best, with returns down to {returns.min():g}"
    else:
        failed, fault = returns <= 0, "failed, with a return of 0 or less"
    if failed.any():
        fix = "" if failed.all() else f" To leave them out, set {setting}={returns[~failed].min()}."
        logging.getLogger(__name__).warning(
            f"{failed.sum():,} of {len(returns):,} demonstrations {fault}, and are imitated.{fix}"
        )
