"""A game in which some of the legal moves are hidden."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass as plain_dataclass
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.games.base import Action, GameInfo, Outcome, View, check_actions, players_of
from sparring.games.layout import Layout, layout_of, random_views
from sparring.games.vector import Observations
from sparring.games.wrappers.base import GameWrapper, StateWrapper
from sparring.tables import Ints

# These hooks would judge or solve the game with all its moves.
_DROPPED = {"exact_metrics", "restore", "all_states", "reward_terms"}


@dataclass(eq=False, config=registry.STRICT)
class Allowed(GameWrapper):
    """Any game with listed moves, in which the players have only some of them.

    Where none of those is legal, nothing is hidden. The rules are told as they were.

    Attributes:
        base: The game.
        only: The moves that stay.
        players: Those who lose the other moves. By default all.
    """

    base: Any
    only: Annotated[tuple[str, ...], Field(min_length=1)]
    players: tuple[str, ...] = ()

    keeps = GameInfo.hooks().keys() - _DROPPED

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name, self.agents, self._limited = self.base_name, self.game.agents, self.players or players_of(self.game)
        if strangers := {*self.players} - {*self.agents}:
            raise unknown(f"agent of {self.name},", min(strangers), self.agents)
        self._check_moves(GameInfo(self.game))

    def wrap(self, state: Any, seed: int) -> "AllowedState":
        return AllowedState(state, self.only, self._limited)

    def _check_moves(self, info: GameInfo) -> None:
        known = set(info.layout.actions if isinstance(info.layout, Layout) else info.moves)
        for _, view, _ in () if known or info.side_effects else random_views(self.game):
            known.update(view.actions or ())
            if known >= {*self.only}:
                break
        if not known:
            raise SparringError(f"Only listed moves can be hidden. If {self.name} has any, name them in its `moves`.")
        if strangers := {*self.only} - known:
            raise unknown(f"move of {self.name},", min(strangers), known)

    def around_vector_env(self, hook: Callable[[int], Any], count: int) -> "_AllowedVectorEnv":
        layout = layout_of(self)
        kept = np.isin(layout.actions, self.only) | ~np.isin(layout.agents, self._limited)[:, None]
        return _AllowedVectorEnv(hook(count), kept)


@plain_dataclass(eq=False)
class AllowedState(StateWrapper):
    state: Any
    only: Sequence[str]
    limited: Sequence[str]

    def view(self, agent: str) -> View:
        view = self.state.view(agent)
        kept = [action for action in view.actions or () if action in self.only]
        return replace(view, actions=kept) if kept and agent in self.limited else view

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        views = {agent: self.view(agent) for agent in self.state.to_act()}
        check_actions(actions, {agent: view.box or view.actions for agent, view in views.items()})
        return self.state.step(actions)

    def around_successors(self, hook: Callable[[Any], Any], actions: Any) -> Iterator[tuple[float, Self, Outcome]]:
        return ((chance, replace(self, state=state), outcome) for chance, state, outcome in hook(actions))


class _AllowedVectorEnv:
    def __init__(self, env: Any, kept: Any) -> None:
        self.start, self.step, self.close = env.start, env.step, env.close
        self._env, self._kept = env, kept  # [agents, actions]

    def see(self, envs: Ints) -> Observations:
        seen = self._env.see(envs)
        legal = seen.legal & self._kept
        return seen._replace(legal=np.where(legal.any(-1, keepdims=True), legal, seen.legal))
