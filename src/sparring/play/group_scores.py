"""Rewards that a game pays for the ended episodes of a group, seen together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sparring.errors import CRASH, Fatal, Outage, SparringError, crashes_ignored
from sparring.play.episode import Episode


def score_group(group: Sequence[Episode]) -> None:
    """Pay ended episodes of one group by their game's `score_group`. Only those that make it raise bear the crash."""
    if not (group := [episode for episode in group if not episode.fault and not episode.failed]):
        return
    game: Any = group[0].plan.game
    try:
        outcomes = list(game.score_group([episode.state for episode in group]))
    except CRASH as error:
        culprits = [] if isinstance(error, Outage | Fatal) else [e for e in group if _crashes_alone(game, e)]
        for episode in culprits or group:
            episode.crashed(error)
        score_group(group)
        return
    if len(outcomes) != len(group):
        raise SparringError(f"score_group gave {len(outcomes)} outcomes for {len(group)} episodes.")
    for episode, outcome in zip(group, outcomes, strict=True):
        episode.guarded(partial(episode.pay, outcome))


def _crashes_alone(game: Any, episode: Episode) -> bool:
    with crashes_ignored():
        list(game.score_group([episode.state]))
        return False
    return True
