"""Gymnasium's environments as games of one agent."""

from functools import cached_property, partial
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from sparring.errors import SparringError, unknown
from sparring.games.adapters.gymnasium_words import WORDINGS
from sparring.games.adapters.lanes import ByAgent, LibraryLanes
from sparring.games.adapters.spaced import DEFAULT_TICKS, SpacedGame, SpacedState
from sparring.games.adapters.wording import Wording
from sparring.games.interface import Outcome
from sparring.games.solo import AGENT


class GymGame(SpacedGame):
    """A Gymnasium environment, as in gym:FrozenLake-v1(is_slippery=false) or gym:file.py:make.

    Settings that are not listed go to the environment.
    """

    prefix = "gym"

    def start(self, seed: int) -> "GymState":
        return GymState(self, seed)

    @cached_property
    def lanes(self) -> Any:
        return partial(GymLanes, self) if GymLanes.suit(self) else None

    def look_up(self) -> type[Wording]:
        module, _, name = self.source.rpartition(":")
        if module:  # which registers the id
            import_module(module)
        if name not in gymnasium.registry:
            raise unknown("Gymnasium environment", name, gymnasium.registry)
        spec = self._spec = gymnasium.registry[name]
        self._defaults = {"disable_env_checker": True, "max_episode_steps": self.ticks}
        return Wording if spec.additional_wrappers else WORDINGS.get(str(spec.entry_point), Wording)

    def make(self) -> Any:
        if not self.factory:
            return gymnasium.make(self._spec.id, **self._defaults | self.settings)
        if not isinstance(env := self.factory(**self.settings), gymnasium.Env):
            raise SparringError(f"{self.name} must give a single gymnasium.Env, but gave {type(env).__name__}.")
        return env

    def inspect(self, env: Any) -> dict[str, tuple[Any, Any]]:
        self.ticks = self.ticks or _time_limit(env) or DEFAULT_TICKS
        return {AGENT: (env.action_space, env.observation_space)}


class GymState(SpacedState):
    def begin(self, seed: int) -> None:
        self.movers = (AGENT,)
        observation, info = self.env.reset(seed=seed)
        self.see(AGENT, observation, info, self.env.action_space)

    def act(self, actions: dict[str, Any]) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(actions[AGENT])
        self.see(AGENT, observation, info, None if terminated or truncated else self.env.action_space)
        rewards = {AGENT: float(np.asarray(reward).item())}
        return Outcome(rewards=rewards, terminated=bool(terminated), truncated=bool(truncated))


class GymLanes(LibraryLanes):
    def reset(self, env: Any, seed: int) -> tuple[ByAgent, ByAgent]:
        observation, info = env.reset(seed=seed)
        return {AGENT: observation}, {AGENT: info}

    def act(self, env: Any, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        observation, reward, terminated, truncated, info = env.step(actions[AGENT])
        paid = reward if type(reward) is float else np.asarray(reward).item()
        return {AGENT: observation}, {AGENT: paid}, {AGENT: terminated}, {AGENT: truncated}, {AGENT: info}


def _time_limit(env: Any) -> int | None:
    """An environment that was not registered has no `spec` to say so."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
