"""The source that plays in a vector env, where one network plays all agents, and resets to demonstrated states."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.games import ArrayGame, Game, rng
from sparring.games.array_game import ArrayVectorEnv
from sparring.games.base import GameInfo, name_of
from sparring.games.rng import Seeds
from sparring.learn.config import Config
from sparring.learn.sources.base import Source
from sparring.learn.sources.rollouts import metric_prefix
from sparring.play.config import EpisodeSpec, PolicyMapping
from sparring.play.vector import Collector, Rollout, play_vectorised
from sparring.tables import Steps
from sparring.tables.steps import row_error
from sparring.tables.table import Ints


class VectorRollouts(Source):
    """Whole episodes, played as arrays."""

    def __init__(self, games: Sequence[Game], policies: Sequence[PolicyMapping], config: Config) -> None:
        self.games, self._policies, self._config = games, policies, config

    def next(self, update: int) -> Steps:
        rollouts = self._collect(update)
        steps = Steps.joined([rollout.steps for _, rollout in rollouts])
        metrics: dict[str, float] = {
            "decisions": len(steps),
            "ended_episodes": sum(len(rollout.returns) for _, rollout in rollouts),
            "entropy": float(steps["entropy"].mean()),
        }
        for game, rollout in rollouts:
            if len(rollout.returns):
                means = zip(game.agents, rollout.returns.mean(0).tolist(), strict=True)
                metrics |= {f"{metric_prefix(game, self.games)}return/{agent}": mean for agent, mean in means}
        self.metrics = metrics
        return steps

    def _collect(self, update: int) -> list[tuple[Game, Rollout]]:
        config = self._config
        specs = self._specs((update - 1) * config.episodes, config.episodes)
        by_game = [(game, [spec for spec in specs if spec.game is game]) for game in self.games]
        return [(game, play_vectorised(own, config.max_turns, config.timeout)) for game, own in by_game if own]

    def _specs(self, first: int, count: int) -> list[EpisodeSpec]:
        config, games = self._config, list(zip(self.games, self._policies, strict=True))
        return config.training_specs(games, count, config.group_size, first)


class VectorSegments(VectorRollouts):
    """Fixed-length rollouts of one game: `segment` steps of each env, where a new episode follows each that ends."""

    def __init__(self, game: Game, policies: PolicyMapping, config: Config) -> None:
        super().__init__([game], [policies], config)
        self._game, self._begun = game, 0
        self._collector = Collector(game, policies, config.episodes, config.max_turns, config.timeout)

    def state_dict(self) -> dict[str, Any]:
        return {"begun": self._begun, **self._collector.state_dict()} if self._begun else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not state:
            return
        self._begun = state["begun"]
        specs = [spec for number in state["episodes"] for spec in self._specs(number, 1)]
        self._collector.reset(np.arange(len(specs)), specs)
        if not self._collector.replay(state):
            logging.getLogger("sparring").warning(
                "%s did not repeat its episodes in progress, so this run differs from an unbroken one.",
                name_of(self._game),
            )

    def _collect(self, update: int) -> list[tuple[Game, Rollout]]:
        envs, upcoming = self._config.episodes, self._upcoming()
        if not self._begun:
            self._collector.reset(np.arange(envs), [next(upcoming) for _ in range(envs)])
        return [(self._game, self._collector.collect(self._config.segment, upcoming))]

    def _upcoming(self) -> Iterator[EpisodeSpec]:
        while True:
            self._begun += 1
            yield from self._specs(self._begun - 1, 1)


class WithResets:
    """The game, except that this share of its episodes start at a uniform step of a uniform demonstration (FILTER).

    The episode's seed alone decides where, so a resumed run has nothing to restore.
    """

    def __init__(self, game: Any, steps: Steps, share: float) -> None:
        from sparring.learn.transitions import Trajectories  # needs torch

        restore = GameInfo(game).restore
        if not (isinstance(game, ArrayGame) and restore):
            needs = "an ArrayGame with restore(features, global_features)"
            raise SparringError(f"data.resets needs {needs}, and {name_of(game)} is none.")
        found = Trajectories(steps, game.layout, 1.0)
        if game.layout.global_width and "global_features" not in steps:
            raise SparringError(f"data.resets needs the column 'global_features' to restore {name_of(game)}.")
        rows = found.joint_steps[found.chain.index[found.joint_steps[:, 0]] < game.ticks]  # [steps, agents]
        features, first = found.rows.features.numpy()[rows], rows[:, 0]
        self._game, self._share, self._clocks = game, share, found.chain.index[first]
        self._states = np.asarray(restore(features, found.rows.global_features.numpy()[first]))
        wrong = rows[~np.isclose(game.features(self._states), features, atol=1e-4).all(-1)]
        if len(wrong):
            fault = f"has features that restore() of {name_of(game)} does not bring back."
            raise row_error(found.steps, wrong[0], fault)
        episode = found.steps.ids("group", "episode")[first]
        self._cumulative_weights = np.cumsum(1 / np.bincount(episode)[episode])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    def vector_env(self, count: int) -> ArrayVectorEnv:
        return _ResettingVectorEnv(self._game, count, self._reset_some)

    def _reset_some(self, vector_env: ArrayVectorEnv, envs: Ints, seeds: Seeds) -> None:
        whether, where = rng.uniforms(~seeds, 2).T  # the game's own RNG uses the seeds themselves
        chosen = whether < self._share
        places = np.searchsorted(self._cumulative_weights, where[chosen] * self._cumulative_weights[-1])
        vector_env.states = vector_env.states.astype(np.result_type(vector_env.states, self._states), copy=False)
        vector_env.states[envs[chosen]], vector_env.clocks[envs[chosen]] = self._states[places], self._clocks[places]


class _ResettingVectorEnv(ArrayVectorEnv):
    def __init__(self, game: ArrayGame, count: int, reset: Callable[[ArrayVectorEnv, Ints, Seeds], None]) -> None:
        super().__init__(game, count)
        self._reset_some = reset

    def start(self, envs: Ints, seeds: Seeds) -> None:
        super().start(envs, seeds)
        self._reset_some(self, envs, seeds)
