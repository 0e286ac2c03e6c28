"""`ArrayGame`: rules that are written once, for arrays, and serve both single episodes and a vector env."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.core.errors import SparringError
from sparring.games import rng
from sparring.games.base import Action, Box, Entities, Outcome, View, check_actions, forfeit_at, name_of, scoring_of
from sparring.games.layout import Layout
from sparring.games.rng import Seeds
from sparring.games.vector import Observations, Stepped
from sparring.tables.table import Floats, Ints

Array = NDArray[Any]
_ONLY = np.zeros(1, np.int64)


class ArrayGame(ABC):
    """A game in which all agents act at once, on every step. The first axis of each array counts episodes.

    Attributes:
        moves, box: The names of the actions, or the box that they lie in.
        ticks: An episode is truncated after this many steps.
        worst_return: No legal play ends on less. A forfeit ends on it.
        entities: As in a `View`.
        hides_nothing: Every agent can tell the whole state from its view. A search may then copy it.

    `GameInfo` lists what else it may have.
    """

    agents: Sequence[str]
    moves: Sequence[str] = ()
    box: Box | None = None
    ticks: int = 1000
    rules: str = ""
    worst_return: float | None = None
    entities: Entities = ()
    hides_nothing = False
    simultaneous = True
    uniforms = staticmethod(rng.uniforms)

    @abstractmethod
    def initial(self, seeds: Seeds) -> Array:
        """A state for each seed. `self.uniforms(seeds, count)` gives each of them `count` random numbers."""

    @abstractmethod
    def advance(self, states: Array, actions: Array, seeds: Seeds) -> tuple[Array, Array, Array]:
        """The next states, the [episodes, agents] rewards, and which episodes have terminated.

        `actions` are [episodes, agents] indices into `moves`, or [episodes, agents, size] points of the box.
        """

    @abstractmethod
    def features(self, states: Array) -> Array:
        """[episodes, agents, width]: what each agent may know."""

    def legal(self, states: Array) -> Array:
        """[episodes, agents, actions]"""
        return np.ones((len(states), len(self.agents), len(self.moves)), bool)

    def global_features(self, states: Array) -> Array:
        """[episodes, width], for a critic. Without any it reads all agents' features."""
        return np.zeros((len(states), 0))

    def describe(self, state: Array, seat: int) -> str:
        """One agent's observation as text."""
        return " ".join(f"{x:g}" for x in self.features(state[None])[0, seat].tolist())

    def start(self, seed: int) -> "ArrayState":
        return (OpenState if self.hides_nothing else ArrayState)(self, seed)

    def vector_env(self, count: int) -> "ArrayVectorEnv":
        return ArrayVectorEnv(self, count)

    @cached_property
    def layout(self) -> Layout:
        if bool(self.moves) == bool(self.box):
            raise SparringError(f"{name_of(self)} needs either `moves` or a `box`.")
        states = np.asarray(self.initial(np.zeros(2, np.uint64)))
        shape = np.shape(self.features(states))
        if len(shape) != 3 or shape[:2] != (2, len(self.agents)):
            wanted = f"(2, {len(self.agents)}, width)"
            raise SparringError(f"For 2 states, features() of {name_of(self)} gave the shape {shape}, not {wanted}.")
        widths, menus = dict.fromkeys(self.agents, int(shape[2])), dict.fromkeys(self.agents, tuple(self.moves))
        return Layout(widths, menus, self.box, np.shape(self.global_features(states))[1], entities=self.entities)


class ArrayVectorEnv:
    def __init__(self, game: ArrayGame, count: int) -> None:
        self._game, self._seeds = game, np.zeros(count, np.uint64)
        self.states: Any = None
        self.clocks = np.zeros(count, np.int64)

    def start(self, envs: Ints, seeds: Seeds) -> None:
        states = np.asarray(self._game.initial(rng.mixed(seeds, 0)))
        if self.states is None:
            self.states = np.zeros((len(self.clocks), *states.shape[1:]), states.dtype)
        self.states[envs], self._seeds[envs], self.clocks[envs] = states, seeds, 0

    def see(self, envs: Ints) -> Observations:
        game, states = self._game, self.states[envs]
        features, whole = (np.asarray(x(states), np.float32) for x in (game.features, game.global_features))
        return Observations(features, np.asarray(game.legal(states), bool), whole, np.ones(features.shape[:2], bool))

    def step(self, envs: Ints, actions: Array) -> Stepped:
        clocks, shape = self.clocks[envs] + 1, actions.shape[:2]
        states, rewards, ended = self._game.advance(self.states[envs], actions, rng.mixed(self._seeds[envs], clocks))
        if np.shape(rewards) != shape:
            game = name_of(self._game)
            raise SparringError(f"advance() of {game} gave rewards of the shape {np.shape(rewards)}, not {shape}.")
        self.states = self.states.astype(np.result_type(self.states, states), copy=False)  # whole numbers at first
        self.states[envs], self.clocks[envs] = states, clocks
        terminated = np.zeros(shape, bool) | np.reshape(ended, (-1, 1)).astype(bool)
        return Stepped(np.asarray(rewards, float), terminated, ~terminated & (clocks >= self._game.ticks)[:, None])

    def copied(self, seeds: Seeds) -> "ArrayVectorEnv":
        """The same episodes, with other random numbers to come."""
        twin = copy.copy(self)
        twin.states, twin.clocks, twin._seeds = self.states.copy(), self.clocks.copy(), seeds
        return twin

    def close(self) -> None:
        """Arrays need no closing."""


class ArrayState:
    """One episode, for the policies and commands that work with views."""

    def __init__(self, game: ArrayGame, seed: int) -> None:
        self._game, self._layout, self._env, self._over = game, game.layout, game.vector_env(1), False
        self._paid = dict.fromkeys(game.agents, 0.0)
        self._env.start(_ONLY, np.array([seed % 2**64], np.uint64))
        self._observed = self._env.see(_ONLY)

    def to_act(self) -> Sequence[str]:
        return () if self._over else tuple(self._game.agents)

    def view(self, agent: str) -> View:
        game, index = self._game, self._game.agents.index(agent)
        return View(
            observation=game.describe(self._env.states[0], index),
            actions=None if game.box else self._legal(index),
            box=game.box,
            rules=game.rules,
            features=tuple(self._observed.features[0, index].tolist()),
            entities=game.entities,
        )

    def global_features(self) -> Floats:
        return self._observed.global_features[0]

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        game = self._game
        check_actions(actions, {agent: game.box or self._legal(i) for i, agent in enumerate(self.to_act())})
        encoded = [game.box.read(actions[a]) if game.box else self._layout.indices[actions[a]] for a in game.agents]
        paid, terminated, truncated = (x[0].tolist() for x in self._env.step(_ONLY, np.array([encoded])))
        self._observed, self._over = self._env.see(_ONLY), terminated[0] or truncated[0]
        rewards = dict(zip(self._game.agents, paid, strict=True))
        self._paid = {agent: total + rewards[agent] for agent, total in self._paid.items()}
        return Outcome(rewards=rewards, terminated=terminated[0], truncated=truncated[0])

    def forfeit(self, agents: Collection[str]) -> Outcome:
        self._over = True
        return forfeit_at(self._game.worst_return, agents, self._paid, scoring_of(self._game), name_of(self._game))

    def _legal(self, index: int) -> list[str]:
        return [action for action, legal in zip(self._game.moves, self._observed.legal[0, index], strict=True) if legal]


class OpenState(ArrayState):
    """The state of a game that hides nothing, which a search may copy."""

    def branch(self, agent: str, seed: int) -> "OpenState":
        twin = copy.copy(self)
        twin._env = self._env.copied(np.array([seed % 2**64], np.uint64))
        return twin
