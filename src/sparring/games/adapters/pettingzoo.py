"""PettingZoo's environments, in which agents take turns (AEC) or move at once (parallel)."""

from collections.abc import Mapping
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import pettingzoo
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from sparring.errors import SparringError, unknown
from sparring.games.adapters.lanes import ByAgent, LibraryLanes
from sparring.games.adapters.pettingzoo_words import WORDINGS
from sparring.games.adapters.spaced import DEFAULT_TICKS, SpacedGame, SpacedState
from sparring.games.adapters.wording import Wording
from sparring.games.interface import Outcome, View


class PettingZooGame(SpacedGame):
    """A PettingZoo environment, as in pettingzoo:classic/go-v6(board_size=9) or pettingzoo:file.py:make.

    Settings that are not listed go to the environment. An id that has both forms is played in the parallel one.
    """

    prefix = "pettingzoo"

    def start(self, seed: int) -> SpacedState:
        return ParallelState(self, seed) if self._parallel else TurnsState(self, seed)

    @property
    def layout(self) -> Any:
        """Where agents take turns, the name of a move can depend on the position, so only play can find them."""
        return super().layout if self._parallel else None

    @cached_property
    def lanes(self) -> Any:
        return partial(ParallelLanes, self) if self._parallel and ParallelLanes.suit(self) else None

    def look_up(self) -> type[Wording]:
        if self.source.startswith("mpe/"):
            import_module("mpe2")  # which registers its ids
        for form in ("parallel", "aec"):
            try:
                self._form, self._spec = form, pettingzoo.spec(form, self.source)
            except PettingZooRegistryError:
                continue
            return WORDINGS.get(self._spec.id, Wording)
        raise unknown("PettingZoo environment", self.source, pettingzoo.aec_registry | pettingzoo.parallel_registry)

    def make(self) -> Any:
        env = (
            self.factory(**self.settings) if self.factory else pettingzoo.make(self._form, self._spec, **self.settings)
        )
        if not isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
            raise SparringError(f"{self.name} must give an AECEnv or a ParallelEnv, but gave {type(env).__name__}.")
        return env

    def inspect(self, env: Any) -> dict[str, tuple[Any, Any]]:
        if not (agents := getattr(env, "possible_agents", None)):
            raise SparringError(f"{self.name} has no `possible_agents`, so its seats cannot be filled in advance.")
        self._parallel = isinstance(env, pettingzoo.ParallelEnv)
        cycles = getattr(env.unwrapped, "max_cycles", None) or DEFAULT_TICKS
        self.ticks = self.ticks or cycles * (1 if self._parallel else len(agents))
        return {str(agent): (env.action_space(agent), env.observation_space(agent)) for agent in agents}


class _State(SpacedState):
    """The episode is over once every agent has left. It is truncated if any of them was, without being terminated."""

    _cut = False

    def outcome(self, rewards: Mapping[Any, Any]) -> Outcome:
        paid, over = {str(agent): float(reward) for agent, reward in rewards.items()}, not self.movers
        return Outcome(rewards=paid, terminated=over and not self._cut, truncated=over and self._cut)


class ParallelState(_State):
    def begin(self, seed: int) -> None:
        observations, infos = self.env.reset(seed=seed)
        self._take_in(observations, infos, left=set())

    def act(self, actions: dict[str, Any]) -> Outcome:
        observations, rewards, terminated, truncated, infos = self.env.step({a: actions[str(a)] for a in self._live})
        self._cut |= any(cut and not terminated.get(agent) for agent, cut in truncated.items())
        self._take_in(observations, infos, left={a for flags in (terminated, truncated) for a in flags if flags[a]})
        return self.outcome(rewards)

    def _take_in(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], left: set[Any]) -> None:
        self._live = [agent for agent in self.env.agents if agent not in left]
        self.movers = tuple(map(str, self._live))
        for agent in self.env.possible_agents:
            if agent in self._live:
                self.see(agent, observations[agent], infos.get(agent), self.env.action_space(agent))
            elif agent in observations:
                self.see(agent, observations[agent])


class ParallelLanes(LibraryLanes):
    def reset(self, env: Any, seed: int) -> tuple[ByAgent, ByAgent]:
        return env.reset(seed=seed)

    def act(self, env: Any, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        return env.step(actions)


class TurnsState(_State):
    def begin(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self._find_mover()

    def act(self, actions: dict[str, Any]) -> Outcome:
        self.env.step(*actions.values())
        rewards = dict(self.env.rewards)  # now, as a finished agent's last step clears them
        self._find_mover()
        return self.outcome(rewards)

    def view(self, agent: str) -> View:
        if agent in self._unseen:
            with self.surroundings.entered():
                waiting = self._unseen.pop(agent)
                self.see(waiting, self.env.observe(waiting))
        return super().view(agent)

    def _find_mover(self) -> None:
        """A finished agent is selected once more, and must be stepped with None."""
        env, self.movers = self.env, ()
        while env.agents and not self.movers:
            agent, (observation, _, terminated, truncated, info) = env.agent_selection, env.last()
            if terminated or truncated:
                self._cut |= not terminated
                self.see(agent, observation)
                env.step(None)
                if agent in env.agents:
                    raise ValueError(f"{agent} has finished, but step(None) did not remove it from `agents`")
            else:
                self.see(agent, observation, info, env.action_space(agent))
                self.movers = (str(agent),)
        self._unseen = {str(agent): agent for agent in env.agents if str(agent) not in self.movers}
