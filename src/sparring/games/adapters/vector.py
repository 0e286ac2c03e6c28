"""A `VectorEnv` of a library's environments, which are read as arrays and never put into words."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.games.adapters.base import library_seed
from sparring.games.adapters.farama import SpacedGame
from sparring.games.adapters.rng_isolation import RngIsolation
from sparring.games.adapters.spaces import as_features, choices, legal_actions, mask_in
from sparring.games.rng import Seeds
from sparring.games.vector import Observations, Stepped
from sparring.tables.table import Ints

_TRIAL_STEPS = 30
ByAgent = Mapping[Any, Any]


@dataclass(slots=True)
class _Episode:
    env: Any
    words: Any
    steps: int = 0
    seats: dict[Any, int] = field(default_factory=dict)  # of those who are to act, under the library's own names
    gone: set[Any] = field(default_factory=set)


class LibraryVectorEnv(ABC):
    """Each episode gets a new environment, as some are not reproducible once they have been used."""

    def __init__(self, game: SpacedGame, count: int) -> None:
        layout = game.layout
        self._game, self._layout = game, layout
        self._episodes = [_Episode(None, None) for _ in range(count)]
        self._seats = {agent: seat for seat, agent in enumerate(layout.agents)}
        self._actions = [[game.menus[agent].get(action) for action in layout.moves] for agent in layout.agents]
        self._features = np.zeros((count, len(self._seats), layout.width), np.float32)
        self._legal = np.repeat(layout.allowed[None], count, 0)
        self._acting = np.zeros((count, len(self._seats)), bool)

    @abstractmethod
    def reset(self, env: Any, seed: int) -> tuple[ByAgent, ByAgent]:
        """Observations and infos."""

    @abstractmethod
    def act(self, env: Any, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Observations, rewards, terminations, truncations and infos."""

    def start(self, envs: Ints, seeds: Seeds) -> None:
        for index, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            self._close(index)
            env = self._game.make()
            self._episodes[index] = _Episode(env, self._game.wording(env.unwrapped))
            self._take_in(index, *self.reset(env, library_seed(seed)))

    def see(self, envs: Ints) -> Observations:
        return Observations(self._features[envs], self._legal[envs], np.zeros((len(envs), 0)), self._acting[envs])

    def step(self, envs: Ints, actions: NDArray[Any]) -> Stepped:
        outcomes = np.zeros((*actions.shape[:2], 3))
        for row, (index, chosen) in enumerate(zip(envs.tolist(), actions.tolist(), strict=True)):
            episode = self._episodes[index]
            episode.words.prepare()
            episode.steps += 1
            made = {agent: self._action(seat, chosen[seat]) for agent, seat in episode.seats.items()}
            observations, paid, ended, stopped, infos = self.act(episode.env, made)
            for agent, seat in episode.seats.items():
                terminated, cut = ended.get(agent, False), stopped.get(agent) or episode.steps == self._game.ticks
                outcomes[row, seat] = paid.get(agent, 0.0), terminated, cut and not terminated
                if terminated or cut:
                    episode.gone.add(agent)
            self._take_in(index, observations, infos)
        return Stepped(outcomes[..., 0], outcomes[..., 1] > 0, outcomes[..., 2] > 0)

    def close(self) -> None:
        for index in range(len(self._episodes)):
            self._close(index)

    @classmethod
    def suit(cls, game: SpacedGame) -> bool:
        """False if a short trial draws from the process-wide generators, which only single episodes keep apart."""
        layout, only = game.layout, np.zeros(1, np.int64)
        rng = RngIsolation(0, quiet=game.quiet)
        with game.trial(), rng.entered(), closing(cls(game, 1)) as envs:
            envs.start(only, np.zeros(1, np.uint64))
            for _ in range(_TRIAL_STEPS):
                seen = envs.see(only)
                if seen.acting.any():
                    box, seats = layout.box, len(layout.agents)
                    envs.step(only, np.tile(box.low, (1, seats, 1)) if box else seen.legal.argmax(-1))
        return not rng.drawn_from()

    def _action(self, seat: int, action: Any) -> Any:
        if self._layout.box:
            space = self._game.spaces[self._layout.agents[seat]][0]
            return np.array(action, space.dtype).reshape(space.shape)
        return self._actions[seat][action]

    def _take_in(self, index: int, observations: ByAgent, infos: ByAgent) -> None:
        episode, acting = self._episodes[index], {}
        for agent, observation in observations.items():
            name = str(agent)
            seat = self._seats.get(name)
            if seat is None:
                continue
            actions, space = self._game.spaces[name]
            features = as_features(space, observation)
            self._features[index, seat, : len(features)] = features
            mask = None if self._layout.box else mask_in(observation, infos.get(agent), episode.env)
            if mask is None:
                self._legal[index, seat] = self._layout.allowed[seat]
            else:  # a truncated episode's last mask still says which actions its value may count on
                legal = choices(actions, mask) if agent in episode.gone else legal_actions(agent, actions, mask)
                names = [self._game.name_action(episode.words, agent, action) for action in legal]
                self._legal[index, seat] = np.isin(self._layout.moves, names)
            if agent not in episode.gone:
                acting[agent] = seat
        if acting != episode.seats:
            episode.seats, self._acting[index] = acting, np.isin(np.arange(len(self._seats)), [*acting.values()])

    def _close(self, index: int) -> None:
        env = self._episodes[index].env
        if env is not None:
            self._episodes[index].env = None
            env.close()
