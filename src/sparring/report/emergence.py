"""The section on emergent coordination, for a repeated game whose agents each name a number."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from sparring.arena.synergy import Emergence, emergence
from sparring.core.errors import SparringError
from sparring.tables import Steps

_MOST_TABLES, _MOST_AGENTS = 4, 32
_ROWS = 10_000  # about as many are read of each table, as each draw goes through them


def emergence_section(tables: Mapping[str, Steps], seed: int) -> dict[str, Emergence]:
    """By name, for those of the tables to which it applies."""
    found = {}
    for name, steps in list(tables.items())[:_MOST_TABLES]:
        if "round" in steps and len(steps) and steps.ids("agent").max() < _MOST_AGENTS:
            with suppress(SparringError):
                found[name] = emergence(_first_episodes(steps), seed=seed)
    return found


def by_policy(steps: Steps) -> dict[str, Steps]:
    """The episodes of each policy under test, where there are rounds."""
    if "round" not in steps:
        return {}
    if "evaluated" not in steps:
        return {"": steps}
    names = steps["evaluated"]
    return {str(name): steps.take(names == name) for name in list(dict.fromkeys(names))[:_MOST_TABLES]}


def _first_episodes(steps: Steps) -> Steps:
    episode = steps.ids("group", "episode")
    return steps.take(episode <= np.searchsorted(np.cumsum(np.bincount(episode)), _ROWS))
