"""A library's environments side by side, read as arrays and never put into words."""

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

_TRIAL_TICKS = 30
ByAgent = Mapping[Any, Any]


@dataclass(slots=True)
class _Episode:
    env: Any
    words: Any
    ticks: int = 0
    seats: dict[Any, int] = field(default_factory=dict)  # of those who are to move, under the library's own names
    gone: set[Any] = field(default_factory=set)


class LibraryLanes(ABC):
    """Each episode gets a new environment, as some do not repeat themselves once they have been used."""

    def __init__(self, game: SpacedGame, count: int) -> None:
        self._game, self._layout = game, (layout := game.layout)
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
        for lane, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            self._close(lane)
            env = self._game.make()
            self._episodes[lane] = _Episode(env, self._game.wording(env.unwrapped))
            self._take_in(lane, *self.reset(env, library_seed(seed)))

    def see(self, envs: Ints) -> Observations:
        return Observations(self._features[envs], self._legal[envs], np.zeros((len(envs), 0)), self._acting[envs])

    def step(self, envs: Ints, actions: NDArray[Any]) -> Stepped:
        outcomes = np.zeros((*actions.shape[:2], 3))
        for row, (env, moves) in enumerate(zip(envs.tolist(), actions.tolist(), strict=True)):
            episode = self._episodes[env]
            episode.words.prepare()
            episode.ticks += 1
            made = {agent: self._action(seat, moves[seat]) for agent, seat in episode.seats.items()}
            observations, paid, ended, stopped, infos = self.act(episode.env, made)
            for agent, seat in episode.seats.items():
                terminated, cut = ended.get(agent, False), stopped.get(agent) or episode.ticks == self._game.ticks
                outcomes[row, seat] = paid.get(agent, 0.0), terminated, cut and not terminated
                if terminated or cut:
                    episode.gone.add(agent)
            self._take_in(env, observations, infos)
        return Stepped(outcomes[..., 0], outcomes[..., 1] > 0, outcomes[..., 2] > 0)

    def close(self) -> None:
        for env in range(len(self._episodes)):
            self._close(env)

    @classmethod
    def suit(cls, game: SpacedGame) -> bool:
        """False if a short trial draws from the process-wide generators, which only single episodes keep apart."""
        layout, only = game.layout, np.zeros(1, np.int64)
        surroundings = RngIsolation(0, quiet=game.quiet)
        with game.trial(), surroundings.entered(), closing(cls(game, 1)) as envs:
            envs.start(only, np.zeros(1, np.uint64))
            for _ in range(_TRIAL_TICKS):
                if (seen := envs.see(only)).acting.any():
                    box, seats = layout.box, len(layout.agents)
                    envs.step(only, np.tile(box.low, (1, seats, 1)) if box else seen.legal.argmax(-1))
        return not surroundings.drawn_from()

    def _action(self, seat: int, action: Any) -> Any:
        if self._layout.box:
            space = self._game.spaces[self._layout.agents[seat]][0]
            return np.array(action, space.dtype).reshape(space.shape)
        return self._actions[seat][action]

    def _take_in(self, env: int, observations: ByAgent, infos: ByAgent) -> None:
        episode, acting = self._episodes[env], {}
        for agent, observation in observations.items():
            if (seat := self._seats.get(name := str(agent))) is None:
                continue
            actions, space = self._game.spaces[name]
            features = as_features(space, observation)
            self._features[env, seat, : len(features)] = features
            mask = None if self._layout.box else mask_in(observation, infos.get(agent), episode.env)
            if mask is None:
                self._legal[env, seat] = self._layout.allowed[seat]
            else:  # a truncated episode's last mask still says which moves its value may count on
                legal = choices(actions, mask) if agent in episode.gone else legal_actions(agent, actions, mask)
                names = [self._game.name_move(episode.words, agent, action) for action in legal]
                self._legal[env, seat] = np.isin(self._layout.moves, names)
            if agent not in episode.gone:
                acting[agent] = seat
        if acting != episode.seats:
            episode.seats, self._acting[env] = acting, np.isin(np.arange(len(self._seats)), [*acting.values()])

    def _close(self, lane: int) -> None:
        if (env := self._episodes[lane].env) is not None:
            self._episodes[lane].env = None
            env.close()
