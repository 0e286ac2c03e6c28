"""What the Gymnasium and PettingZoo adapters share: the game, its single episodes, and its vector env.

Both libraries state their observations and actions as spaces, and both are driven through PettingZoo's interface.
"""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from numpy.typing import NDArray
from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.core.errors import SparringError
from sparring.games.adapters.base import Adapter, AdapterState, Source, library_seed
from sparring.games.adapters.rng_isolation import RngIsolation
from sparring.games.adapters.spaces import (
    Wording,
    as_features,
    box_of,
    check_spaces,
    choices,
    feature_count,
    legal_actions,
)
from sparring.games.base import AGENT, Action, Outcome, Scoring, View
from sparring.games.layout import Layout, one_box
from sparring.games.rng import Seeds
from sparring.games.vector import Observations, Stepped
from sparring.tables.table import Ints

DEFAULT_STEPS = 1000  # for each agent, where the library sets none
SETTINGS = """
    Args:
        env: An id, or a function that makes a new environment: itself, or as `file.py:name` or `module:name`.
        ticks: An episode is truncated after this many steps. By default the library's limit, else 1,000 for each agent.
        worst_return: The lowest return that legal play can give. A forfeit ends on it.
        scoring: win-loss or margin if the returns sum to 0, team if all get the same, else solo.
        rules: What a language model is told about the game.
        move_names: A name for each of a discrete space's actions.
        entities: How the features fall into runs, as in [["self", 1, 4], ["agents", 2, 2]].
"""
_TRIAL_STEPS = 30
ByAgent = Mapping[Any, Any]  # under the library's own names, which need not be strings


class OneAgentEnv:
    """A Gymnasium environment as a PettingZoo `ParallelEnv`."""

    agents = possible_agents = (AGENT,)

    def __init__(self, inner: Env[Any, Any]) -> None:
        self.inner, self.unwrapped, self.close = inner, inner.unwrapped, inner.close
        self.has_action_masks = False

    def action_space(self, agent: str) -> Any:
        return self.inner.action_space

    def observation_space(self, agent: str) -> Any:
        return self.inner.observation_space

    def reset(self, seed: int) -> tuple[ByAgent, ...]:
        observation, info = self.inner.reset(seed=seed)
        self.has_action_masks = self.inner.has_wrapper_attr("action_masks")
        return {AGENT: observation}, {AGENT: info}

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        observation, reward, terminated, truncated, info = self.inner.step(actions[AGENT])
        paid = reward if type(reward) is float else np.asarray(reward).item()
        return {AGENT: observation}, {AGENT: paid}, {AGENT: terminated}, {AGENT: truncated}, {AGENT: info}


class SpacedGame(Adapter):
    """A game on an environment with Gymnasium's spaces. A subclass's docstring ends with `SETTINGS`."""

    wording: type[Wording] = Wording
    parallel = True  # or else its agents take turns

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
                self.inspect(made)
                self.spaces = {str(a): (made.action_space(a), made.observation_space(a)) for a in made.possible_agents}
                words = self.wording(made.unwrapped)
                self.scoring, self.rules = scoring or words.scoring, rules or words.rules
                self.entities = entities or words.entities
                known = words.worst_return(self.ticks or DEFAULT_STEPS)
        self.worst_return = known if worst_return is None else worst_return
        self.agents = tuple(self.spaces)
        self.widths = {agent: feature_count(observations) for agent, (_, observations) in self.spaces.items()}
        for actions, observations in self.spaces.values():
            check_spaces(self.name, actions, observations if self.wording is Wording else None)
            if move_names is not None:
                self._check_names(move_names, actions)

    @abstractmethod
    def look_up(self) -> type[Wording]:
        """Find the id in the library, and say how its game is put into words."""

    @abstractmethod
    def inspect(self, env: Any) -> None:
        """Settle `ticks` and `parallel`."""

    def start(self, seed: int) -> "SpacedState":
        return ParallelState(self, seed)

    @cached_property
    def vector_env(self) -> Any:
        return partial(LibraryVectorEnv, self) if self.parallel and not self._uses_global_rng() else None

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

    def _check_names(self, names: list[str], actions: Any) -> None:
        if not isinstance(actions, spaces.Discrete) or not actions.n == len(names) == len(set(names) - {""}):
            raise SparringError(f"move_names needs one distinct name for each action, and {self.name} has {actions}.")

    def _uses_global_rng(self) -> bool:
        """Whether a short trial draws from the process-wide generators, which only single episodes keep apart."""
        box, only, rng = self.layout.box, np.zeros(1, np.int64), RngIsolation(0)
        with self.trial(), rng.entered(), closing(LibraryVectorEnv(self, 1)) as envs:
            envs.start(only, np.zeros(1, np.uint64))
            for _ in range(_TRIAL_STEPS):
                seen = envs.see(only)
                if seen.acting.any():
                    envs.step(only, np.tile(box.low, (1, len(self.agents), 1)) if box else seen.legal.argmax(-1))
        return rng.drawn_from()


class SpacedState(AdapterState):
    """One episode. A subclass hands each observation to `see`, and gets the environment's own actions in `act`."""

    game: SpacedGame

    def __init__(self, game: SpacedGame, seed: int) -> None:
        self.views: dict[str, View] = {}
        self._menus: dict[str, Any] = {}  # the actions by name, or a space of texts
        self._truncated = False
        super().__init__(game, seed)

    @abstractmethod
    def act(self, actions: dict[str, Any]) -> Outcome: ...

    @cached_property
    def _words(self) -> Wording:
        return self.game.wording(self.env.unwrapped)

    def view(self, agent: str) -> View:
        view = self.views.get(agent) or View(observation="You are not in play.", rules=self.game.rules)
        return view if agent in self.acting else replace(view, actions=(), box=None)

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        texts = {a: self._menus[a] for a in self.acting if isinstance(self._menus[a], spaces.Text) and a in actions}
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
            legal = legal_actions(agent, space, _mask_in(observation, info, self.env))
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

    def outcome(self, rewards: ByAgent) -> Outcome:
        """The episode is over once every agent has left, and truncated if any was that without being terminated."""
        paid, over = {str(agent): float(reward) for agent, reward in rewards.items()}, not self.acting
        return Outcome(rewards=paid, terminated=over and not self._truncated, truncated=over and self._truncated)

    def _action(self, agent: str, action: Action) -> Any:
        menu, view = self._menus[agent], self.views[agent]
        if view.box:
            return np.array(view.box.read(action), menu.dtype).reshape(menu.shape)
        return action if view.actions is None else menu[action]


class ParallelState(SpacedState):
    def reset(self, seed: int) -> None:
        observations, infos = self.env.reset(seed=seed)
        self._take_in(observations, infos, left=set())

    def act(self, actions: dict[str, Any]) -> Outcome:
        observations, rewards, terminated, truncated, infos = self.env.step({a: actions[str(a)] for a in self._live})
        self._truncated |= any(cut and not terminated.get(agent) for agent, cut in truncated.items())
        self._take_in(observations, infos, left={a for flags in (terminated, truncated) for a in flags if flags[a]})
        return self.outcome(rewards)

    def _take_in(self, observations: ByAgent, infos: ByAgent, left: set[Any]) -> None:
        self._live = [agent for agent in self.env.agents if agent not in left]
        self.acting = tuple(map(str, self._live))
        for agent in self.env.possible_agents:
            if agent in self._live:
                self.see(agent, observations[agent], infos.get(agent), self.env.action_space(agent))
            elif agent in observations:
                self.see(agent, observations[agent])


@dataclass(slots=True)
class _Episode:
    env: Any
    words: Wording
    steps: int = 0
    acting: dict[Any, int] = field(default_factory=dict)  # each agent that is to act, with its column in the arrays
    gone: set[Any] = field(default_factory=set)


class LibraryVectorEnv:
    """A `VectorEnv` of parallel environments, which are read as arrays and never put into words."""

    def __init__(self, game: SpacedGame, count: int) -> None:
        layout = game.layout
        self._game, self._layout = game, layout
        self._episodes: dict[int, _Episode] = {}
        self._columns = {agent: column for column, agent in enumerate(layout.agents)}
        self._actions = [[game.menus[agent].get(action) for action in layout.actions] for agent in layout.agents]
        self._features = np.zeros((count, len(self._columns), layout.width), np.float32)
        self._legal, self._allowed = np.repeat(layout.allowed[None], count, 0), [*layout.allowed]
        self._acting = np.zeros((count, len(self._columns)), bool)

    def start(self, envs: Ints, seeds: Seeds) -> None:
        for index, seed in zip(envs.tolist(), seeds.tolist(), strict=True):
            if index in self._episodes:
                self._episodes.pop(index).env.close()
            env = self._game.make()
            self._episodes[index] = _Episode(env, self._game.wording(env.unwrapped))
            self._take_in(index, *env.reset(seed=library_seed(seed)))

    def see(self, envs: Ints) -> Observations:
        return Observations(self._features[envs], self._legal[envs], np.zeros((len(envs), 0)), self._acting[envs])

    def step(self, envs: Ints, actions: NDArray[Any]) -> Stepped:
        outcomes = []
        for index, chosen in zip(envs.tolist(), actions.tolist(), strict=True):
            episode, row = self._episodes[index], [(0.0, False, False)] * len(chosen)
            episode.words.prepare()
            episode.steps += 1
            made = {agent: self._action(column, chosen[column]) for agent, column in episode.acting.items()}
            observations, paid, ended, stopped, infos = episode.env.step(made)
            for agent, column in episode.acting.items():
                terminated, cut = ended.get(agent, False), stopped.get(agent) or episode.steps == self._game.ticks
                row[column] = paid.get(agent, 0.0), terminated, cut and not terminated
                if terminated or cut:
                    episode.gone.add(agent)
            outcomes.append(row)
            self._take_in(index, observations, infos)
        table = np.array(outcomes, float)
        return Stepped(table[..., 0], table[..., 1] > 0, table[..., 2] > 0)

    def close(self) -> None:
        while self._episodes:
            _, episode = self._episodes.popitem()
            episode.env.close()

    def _action(self, column: int, action: Any) -> Any:
        if self._layout.box:
            space = self._game.spaces[self._layout.agents[column]][0]
            return np.array(action, space.dtype).reshape(space.shape)
        return self._actions[column][action]

    def _take_in(self, index: int, observations: ByAgent, infos: ByAgent) -> None:
        episode, acting = self._episodes[index], {}
        for agent, observation in observations.items():
            name = str(agent)
            column = self._columns.get(name)
            if column is None:
                continue
            actions, space = self._game.spaces[name]
            features = as_features(space, observation)
            self._features[index, column, : len(features)] = features
            mask = None if self._layout.box else _mask_in(observation, infos.get(agent), episode.env)
            if mask is None:
                self._legal[index, column] = self._allowed[column]
            else:  # a truncated episode's last mask still says which actions its value may count on
                legal = choices(actions, mask) if agent in episode.gone else legal_actions(agent, actions, mask)
                names = [self._game.name_action(episode.words, agent, action) for action in legal]
                self._legal[index, column] = np.isin(self._layout.actions, names)
            if agent not in episode.gone:
                acting[agent] = column
        if acting != episode.acting:
            episode.acting, self._acting[index] = acting, np.isin(np.arange(len(self._columns)), [*acting.values()])


def _mask_in(observation: Any, info: Any, env: Any) -> Any:
    """An environment may put its action mask in either place, give it by sb3-contrib's method, or have none."""
    for holder in (observation, info):
        if hasattr(holder, "keys") and "action_mask" in holder:
            return holder["action_mask"]
    if isinstance(env, OneAgentEnv) and env.has_action_masks:
        method = env.inner.get_wrapper_attr("action_masks")
        return method() if callable(method) else None
    return None
