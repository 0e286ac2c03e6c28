"""A library's environments side by side, read as arrays and never put into words."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.games.adapters.adapter import library_seed
from sparring.games.adapters.spaced import SpacedGame
from sparring.games.adapters.spaces import as_features, choices, mask_in
from sparring.games.adapters.surroundings import Surroundings
from sparring.games.lanes import Seen, Stepped
from sparring.games.luck import Seeds
from sparring.tables.table import Ints

_TRIAL_TICKS = 30
ByAgent = Mapping[Any, Any]


class LibraryLanes(ABC):
    """Each episode gets a new environment, as some do not repeat themselves once they have been used."""

    def __init__(self, game: SpacedGame, count: int) -> None:
        self._game, self._layout = game, (layout := game.layout)
        self._envs: list[Any] = [None] * count
        self._words: list[Any] = [None] * count
        self._clocks = np.zeros(count, np.int64)
        self._seats = {agent: seat for seat, agent in enumerate(layout.agents)}
        self._actions = [[game.menus[agent].get(move) for move in layout.moves] for agent in layout.agents]
        self._features = np.zeros((count, len(self._seats), layout.width), np.float32)
        self._legal = np.repeat(layout.allowed[None], count, 0)
        self._live: list[list[Any]] = [[] for _ in range(count)]  # under the library's own names
        self._acting = np.zeros((count, len(self._seats)), bool)

    @abstractmethod
    def reset(self, env: Any, seed: int) -> tuple[ByAgent, ByAgent]:
        """Observations and infos."""

    @abstractmethod
    def act(self, env: Any, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Observations, rewards, terminations, truncations and infos."""

    def start(self, lanes: Ints, seeds: Seeds) -> None:
        for lane, seed in zip(lanes.tolist(), seeds.tolist(), strict=True):
            self._close(lane)
            self._envs[lane] = env = self._game.make()
            self._words[lane], self._clocks[lane] = self._game.wording(env.unwrapped), 0
            self._take_in(lane, *self.reset(env, library_seed(seed)), left=set())

    def see(self, lanes: Ints) -> Seen:
        return Seen(self._features[lanes], self._legal[lanes], np.zeros((len(lanes), 0)), self._acting[lanes])

    def step(self, lanes: Ints, actions: NDArray[Any]) -> Stepped:
        rewards, terminated, cut = (np.zeros(actions.shape[:2], kind) for kind in (float, bool, bool))
        self._clocks[lanes] += 1
        for row, lane in enumerate(lanes.tolist()):
            self._words[lane].prepare()
            moves = {agent: self._action(str(agent), actions[row]) for agent in self._live[lane]}
            observations, paid, ended, stopped, infos = self.act(self._envs[lane], moves)
            at_limit = self._clocks[lane] == self._game.step_limit
            for agent in moves:
                place = row, self._seats[str(agent)]
                rewards[place], terminated[place] = paid.get(agent, 0.0), ended.get(agent, False)
                cut[place] = at_limit or stopped.get(agent, False)
            left = {agent for agent in observations if at_limit or ended.get(agent) or stopped.get(agent)}
            self._take_in(lane, observations, infos, left)
        return Stepped(rewards, terminated, cut & ~terminated)

    def close(self) -> None:
        for lane in range(len(self._envs)):
            self._close(lane)

    @classmethod
    def suit(cls, game: SpacedGame) -> bool:
        """False if a short trial draws from the process-wide generators, which only single episodes keep apart."""
        layout, only = game.layout, np.zeros(1, np.int64)
        surroundings = Surroundings(0, quiet=game.quiet)
        with game.trial(), surroundings.entered(), closing(cls(game, 1)) as lanes:
            lanes.start(only, np.zeros(1, np.uint64))
            for _ in range(_TRIAL_TICKS):
                if (seen := lanes.see(only)).acting.any():
                    box, seats = layout.box, len(layout.agents)
                    lanes.step(only, np.tile(box.low, (1, seats, 1)) if box else seen.legal.argmax(-1))
        return not surroundings.drawn_from()

    def _action(self, agent: str, actions: NDArray[Any]) -> Any:
        seat, space = self._seats[agent], self._game.spaces[agent][0]
        if self._layout.box:
            return actions[seat].astype(space.dtype).reshape(space.shape)
        return self._actions[seat][actions[seat]]

    def _take_in(self, lane: int, observations: ByAgent, infos: ByAgent, left: set[Any]) -> None:
        self._live[lane], self._acting[lane] = (
            [a for a in observations if a not in left and str(a) in self._seats],
            False,
        )
        for agent, observation in observations.items():
            if (seat := self._seats.get(str(agent))) is None:
                continue
            actions, space = self._game.spaces[str(agent)]
            features = as_features(space, observation)
            self._features[lane, seat, : len(features)], self._acting[lane, seat] = features, agent not in left
            if (mask := mask_in(observation, infos.get(agent))) is not None:
                names = [self._game.name_move(self._words[lane], agent, x) for x in choices(actions, mask)]
                self._legal[lane, seat] = np.isin(self._layout.moves, names)

    def _close(self, lane: int) -> None:
        if self._envs[lane] is not None:
            self._envs[lane].close()
            self._envs[lane] = None
