"""Gymnasium's and PettingZoo's environments, which state their observations and actions as spaces."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.core.errors import SparringError
from sparring.games.adapters.base import Adapter, AdapterState, Source
from sparring.games.adapters.spaces import (
    Wording,
    as_features,
    box_of,
    check_sizes,
    choices,
    feature_count,
    legal_actions,
    mask_in,
    objection,
)
from sparring.games.base import Action, Outcome, Scoring, View
from sparring.games.layout import Layout, one_box

DEFAULT_STEPS = 1000  # for each agent, where the library sets none


class SpacedGame(Adapter):
    """A game on an environment with Gymnasium's spaces. Settings that are not named here go to the environment.

    Args:
        env: An id, or a function that makes a new environment: itself, or as `file.py:name` or `module:name`.
        ticks: An episode is truncated after this many steps.
        worst_return: The lowest return that legal play can give. A forfeit ends on it.
        scoring: win-loss or margin if the returns sum to 0, team if all get the same, else solo.
        rules: What a language model is told about the game.
        move_names: A name for each of a discrete space's actions.
        entities: How the features fall into runs, as in [["self", 1, 4], ["agents", 2, 2]].
    """

    wording: type[Wording] = Wording

    @validate_call
    def __init__(
        self,
        env: Source,
        ticks: PositiveInt | None = None,
        worst_return: FiniteFloat | None = None,
        scoring: Scoring | None = None,
        rules: str | None = None,
        move_names: list[str] | None = None,
        entities: list[tuple[str, int, int]] | None = None,
        **settings: Any,
    ) -> None:
        ours = {"ticks": ticks, "worst_return": worst_return, "scoring": scoring, "rules": rules}
        super().__init__(env, settings, **ours, move_names=move_names, entities=entities)
        self.ticks, self.move_names = ticks, move_names
        with self.trial():
            if not self.factory:  # whereas a function may wrap a known environment into a different game
                self.wording = self.look_up()
            with closing(self.make()) as made:
                agent_spaces = self.inspect(made)
                words = self.wording(made.unwrapped)
                self.scoring, self.rules = scoring or words.scoring, rules or words.rules
                self.entities = entities or words.entities
                known = words.worst_return(self.ticks or DEFAULT_STEPS)
        self.worst_return = known if worst_return is None else worst_return
        self.agents, self.spaces = tuple(agent_spaces), agent_spaces
        self.widths = {agent: feature_count(observations) for agent, (_, observations) in agent_spaces.items()}
        for actions, observations in agent_spaces.values():
            self._check(actions, observations if self.wording is Wording else None)

    @abstractmethod
    def look_up(self) -> type[Wording]:
        """Find the id in the library, and say how its game is put into words."""

    @abstractmethod
    def make(self) -> Any: ...

    @abstractmethod
    def inspect(self, env: Any) -> dict[str, tuple[Any, Any]]:
        """Settle `ticks`, and give each agent's action space and observation space."""

    @cached_property
    def menus(self) -> dict[str, dict[str, Any]]:
        """Each agent's actions by name. Empty for a Box."""
        with self.trial(), closing(self.make()) as made:
            words = self.wording(made.unwrapped)
            listed = {a: [] if box_of(space) else choices(space) for a, (space, _) in self.spaces.items()}
            return {a: {self.name_action(words, a, x): x for x in actions} for a, actions in listed.items()}

    @property
    def layout(self) -> Layout:
        if not all(self.widths.values()) or any(isinstance(space, spaces.Text) for space, _ in self.spaces.values()):
            raise SparringError(
                f"A network cannot play {self.name}: it needs numbers to read, and actions that are no text."
            )
        box = one_box({box_of(actions) for actions, _ in self.spaces.values()}, self.name)
        return Layout(
            self.widths, {agent: tuple(menu) for agent, menu in self.menus.items()}, box, entities=self.entities
        )

    def name_action(self, words: Wording, agent: Any, action: Any) -> str:
        if self.move_names:
            return self.move_names[action - self.spaces[str(agent)][0].start]
        return words.name(agent, action)

    def _check(self, actions: Any, observations: Any) -> None:
        if reason := objection(actions):
            raise SparringError(f"{self.name} cannot be played: {reason}.")
        check_sizes(self.name, actions, observations)
        if (names := self.move_names) is None:
            return
        if not isinstance(actions, spaces.Discrete) or not actions.n == len(names) == len(set(names) - {""}):
            raise SparringError(f"move_names needs one distinct name for each action, and {self.name} has {actions}.")


class SpacedState(AdapterState):
    """A subclass hands each observation to `see`, and gets its actions as the environment's own actions."""

    def __init__(self, game: SpacedGame, seed: int) -> None:
        self.game = game
        self.views: dict[str, View] = {}
        self._menus: dict[str, Any] = {}  # the actions by name, or a space of texts
        super().__init__(game, seed)

    @abstractmethod
    def begin(self, seed: int) -> None: ...

    @abstractmethod
    def act(self, actions: dict[str, Any]) -> Outcome: ...

    def reset(self, seed: int) -> None:
        self.env = self.game.make()
        self._words = self.game.wording(self.env.unwrapped)
        self.begin(seed)

    def view(self, agent: str) -> View:
        view = self.views.get(agent) or View(observation="You are not in play.", rules=self.game.rules)
        return view if agent in self.movers else replace(view, actions=(), box=None)

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        texts = {a: self._menus[a] for a in self.movers if isinstance(self._menus[a], spaces.Text) and a in actions}
        offenders = [agent for agent, space in texts.items() if actions[agent] not in space]
        return self.forfeit(offenders) if offenders else super().step(actions)

    def advance(self, actions: Mapping[str, Action]) -> Outcome:
        self._words.prepare()
        return self.act({agent: self._action(agent, action) for agent, action in actions.items()})

    def see(self, agent: Any, observation: Any, info: Any = None, space: Any = None) -> None:
        """`space` holds the actions of an agent that is to act."""
        game, name, names, box = self.game, str(agent), None, box_of(space)
        if box or isinstance(space, spaces.Text):
            self._menus[name] = space
        elif space is not None:
            legal = legal_actions(agent, space, mask_in(observation, info, self.env))
            names = [game.name_action(self._words, agent, action) for action in legal]
            self._menus[name] = dict(zip(names, legal, strict=True))
        self.views[name] = View(
            observation=self._words.observe(agent, observation),
            actions=names,
            box=box,
            rules=f"{game.rules} A move is a list of numbers: {box}." if box else game.rules,
            features=tuple(as_features(game.spaces[name][1], observation).tolist()) if game.widths[name] else (),
            entities=game.entities,
        )

    def _action(self, agent: str, action: Action) -> Any:
        menu, view = self._menus[agent], self.views[agent]
        if view.box:
            return np.array(view.box.read(action), menu.dtype).reshape(menu.shape)
        return action if view.actions is None else menu[action]
