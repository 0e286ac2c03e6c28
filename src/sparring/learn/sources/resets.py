"""Training episodes that begin part-way through a demonstration, as in FILTER."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.games import ArrayGame, rng
from sparring.games.array_game import Array, ArrayVectorEnv
from sparring.games.base import name_of
from sparring.games.rng import Seeds
from sparring.learn.algorithms.common.transitions import Trajectories
from sparring.tables import Steps
from sparring.tables.steps import row_error
from sparring.tables.table import Ints


class WithResets:
    """The game, except that this share of its lanes start at a uniform step of a uniform demonstration.

    The episode's seed alone decides where, so a resumed run has nothing to restore.
    """

    def __init__(self, game: Any, steps: Steps, share: float) -> None:
        if not (isinstance(game, ArrayGame) and hasattr(game, "restore")):
            needs = "an ArrayGame with restore(features, global_features)"
            raise SparringError(f"data.resets needs {needs}, and {name_of(game)} is none.")
        found = Trajectories(steps, game.layout, 1.0)
        if game.layout.global_width and "global_features" not in steps:
            raise SparringError(f"data.resets needs the column 'global_features' to restore {name_of(game)}.")
        ticks = found.ticks[found.chain.index[found.ticks[:, 0]] < game.ticks]
        features, first = found.rows.features.numpy()[ticks], ticks[:, 0]
        self._game, self._share, self._clocks = game, share, found.chain.index[first]
        self._states = np.asarray(game.restore(features, found.rows.global_features.numpy()[first]))
        for row in ticks[~np.isclose(game.features(self._states), features, atol=1e-4).all(-1)]:
            raise row_error(found.steps, row, f"has features that restore() of {name_of(game)} does not bring back.")
        episode = found.steps.ids("group", "episode")[first]
        self._totals = np.cumsum(1 / np.bincount(episode)[episode])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    def vector_env(self, count: int) -> ArrayVectorEnv:
        return _ResettingLanes(self._game, count, self._drawn)

    def _drawn(self, seeds: Seeds) -> tuple[Array, Array, Ints]:
        """Which of these episodes are reset, and the states and clocks of those."""
        whether, where = rng.uniforms(~seeds, 2).T  # the game draws its own luck from the seeds themselves
        places = np.searchsorted(self._totals, where[whether < self._share] * self._totals[-1])
        return whether < self._share, self._states[places], self._clocks[places]


class _ResettingLanes(ArrayVectorEnv):
    def __init__(self, game: ArrayGame, count: int, drawn: Callable[[Seeds], tuple[Array, Array, Ints]]) -> None:
        super().__init__(game, count)
        self._drawn = drawn

    def start(self, envs: Ints, seeds: Seeds) -> None:
        super().start(envs, seeds)
        reset, states, clocks = self._drawn(seeds)
        self.states = self.states.astype(np.result_type(self.states, states), copy=False)
        self.states[envs[reset]], self.clocks[envs[reset]] = states, clocks
