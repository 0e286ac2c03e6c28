"""Any game of ours as a PettingZoo AEC environment, in which the agents take turns.

PettingZoo needs a fixed action space, while a game of ours lists its actions only turn by turn. So they are numbered.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from sparring.core.errors import Outage, SparringError
from sparring.core.seeding import derive
from sparring.games import Game, View, load_game
from sparring.games.adapters.openspiel import OpenSpielGame
from sparring.games.base import GameInfo, name_of
from sparring.play.batch import score_group
from sparring.play.config import EpisodeSpec, RolloutConfig, episode_specs
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.policies import Decision, Request
from sparring.policies.baselines import Uniform

_SURVEY = 32  # episodes in each of two rounds
_SURVEY_TURNS = 200


class AnyText(spaces.Text):
    """Gymnasium's own `Text` holds only the characters that it lists. Here they serve only to draw samples."""

    def __init__(self) -> None:
        super().__init__(2**31 - 1, min_length=0)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return super().sample(mask or (None if probability else (8, None)), probability)

    def __repr__(self) -> str:
        return "AnyText()"


@dataclass
class Numbering:
    """A discrete action space. Known actions have fixed numbers; those above are lent to others for one turn."""

    known: dict[str, int]
    size: int

    def legal(self, state: Any, agent: str, view: View) -> dict[int, str]:
        spare, actions = iter(range(len(self.known), self.size)), {}
        for action in view.actions or ():
            number = self.known[action] if action in self.known else next(spare, None)
            if number is None:
                raise SparringError(
                    f"The action {action!r} has no number. Give to_pettingzoo every action, as moves=[...]."
                )
            actions[number] = action
        return actions

    def mask(self, legal: Iterable[int]) -> Any:
        mask = np.zeros(self.size, np.int8)
        mask[list(legal)] = 1
        return mask


class _OpenSpielNumbering(Numbering):
    def legal(self, state: Any, agent: str, view: View) -> dict[int, str]:
        return {number: action for action, number in state.legal(state.game.agents.index(agent)).items()}


class _Surveyor(Uniform):
    """Plays at random, and notes what it is offered."""

    def __init__(self) -> None:
        self.offers: dict[str, list[Sequence[str] | None]] = {}

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        for request in requests:
            self.offers.setdefault(request.agent, []).append(request.view.actions)
        return super().act(requests)

    def play(self, game: Game, episodes: int, seed: int) -> dict[str, dict[str, None]]:
        """The actions so far of each agent that was never asked for free text."""
        policies = dict.fromkeys(game.agents, ("random", self))
        play_out(episode_specs([(game, policies)], episodes, 1, seed), RolloutConfig(max_turns=_SURVEY_TURNS))
        return {
            agent: dict.fromkeys(action for offer in offers for action in offer or ())
            for agent, offers in self.offers.items()
            if None not in offers
        }


def _action_numberings(game: Game, actions: Sequence[str] | None) -> dict[str, Numbering | None]:
    """None stands for an agent whose actions are texts, which can express any action."""
    if actions is not None:
        distinct = {action for action in actions if isinstance(action, str)}
        if isinstance(actions, str) or not distinct or len(distinct) < len(actions):
            raise SparringError("`moves` must be a list of the names of the actions, with none twice.")
        return dict.fromkeys(game.agents, _numbered(actions, spare=0))
    if isinstance(game, OpenSpielGame):
        return dict.fromkeys(game.agents, _OpenSpielNumbering({}, game.spiel.num_distinct_actions()))
    surveyor = _Surveyor()
    if not surveyor.play(game, 1, 0) and surveyor.offers:  # a task's tools and rewards may be costly
        return dict.fromkeys(game.agents)
    early, found = surveyor.play(game, _SURVEY, 1), surveyor.play(game, _SURVEY, 2)
    numberings: dict[str, Numbering | None] = dict.fromkeys(game.agents)
    for agent, names in found.items():
        widest = max(len(offer or ()) for offer in surveyor.offers[agent])
        numberings[agent] = _numbered(names, spare=0 if names == early.get(agent) else 2 * widest)
    return numberings


def _numbered(actions: Iterable[str], spare: int) -> Numbering:
    known = {action: number for number, action in enumerate(actions)}
    return Numbering(known, len(known) + spare)


def to_pettingzoo(
    game: Any, *, moves: Sequence[str] | None = None, invalid: str = "forfeit", max_turns: int = 10_000
) -> AECEnv:
    """A game as a PettingZoo AEC environment. Non-player agents, such as a simulated user, act like any other.

    An observation has `text`, and an `action_mask` where the actions are numbers. The `info` of the agent to act
    has its whole `view`, and `moves`: the name of each legal action. An action's name works as an action too.

    Args:
        game: A name such as `kuhn`, or a game.
        moves: Every action that the game can offer, in the order of the actions. By default they are found by
            playing it at random, and an agent that is asked for free text gets a space of texts.
        invalid: What follows an action that is not legal: `forfeit` or a `random` action.
        max_turns: An episode is truncated after this many decisions.
    """
    rollout_config, game = RolloutConfig.of(invalid=invalid, max_turns=max_turns, timeout=0), load_game(game)
    return GameEnv(game, _action_numberings(game, moves), rollout_config)


class _Caller:
    """The policy of every agent, standing in for whoever steps the environment."""

    def act(self, requests: Sequence[Request]) -> Sequence[Decision]:
        raise NotImplementedError

    def ended(self, agent: str, view: View, total: float) -> None:
        """For a policy with this method, an episode keeps the last views before it closes the game."""


class GameEnv(AECEnv):
    """Agents that act at once are asked one by one, and the game gets no action until it gets them all."""

    def __init__(self, game: Game, numberings: dict[str, Numbering | None], rollout_config: RolloutConfig) -> None:
        super().__init__()
        self.metadata = {"name": name_of(game), "render_modes": ["ansi"], "is_parallelizable": False}
        self.render_mode, self.possible_agents = "ansi", list(game.agents)
        self._game, self._numberings, self._rollout_config = game, numberings, rollout_config
        self._seed = secrets.randbits(63)
        self._episode: Any = None
        self.action_spaces, self.observation_spaces = {}, {}
        for agent, numbering in numberings.items():
            self.action_spaces[agent] = spaces.Discrete(numbering.size) if numbering else AnyText()
            mask = {"action_mask": spaces.MultiBinary(numbering.size)} if numbering else {}
            self.observation_spaces[agent] = spaces.Dict({"text": AnyText(), **mask})

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.close()
        self._seed = derive(self._seed, "next") if seed is None else int(seed)
        policies = dict.fromkeys(self.possible_agents, ("pettingzoo", _Caller()))
        self._episode = Episode(EpisodeSpec(self._game, policies, 0, 0, self._seed), self._rollout_config)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._advance()

    def observe(self, agent: str) -> dict[str, Any]:
        episode = self._started()
        if self._request and self._request.agent == agent:
            view, legal = self._request.view, self._legal
        else:
            view, legal = episode.last_views.get(agent) or episode.state.view(agent), {}
        observation: dict[str, Any] = {"text": view.observation}
        if numbering := self._numberings[agent]:
            observation["action_mask"] = numbering.mask(legal)
        return observation

    def step(self, action: Any) -> None:
        episode, agent = self._started(), self.agent_selection
        if not self.agents:
            raise SparringError("The episode is over. Call reset() for another.")
        if self._request is None:
            self._was_dead_step(action)
            return
        if not isinstance(action, str):
            if action is None or action not in self.action_spaces[agent]:
                raise SparringError(f"{agent} cannot play {action!r}, which is not in {self.action_spaces[agent]}.")
            action = self._legal.get(int(action))
        episode.record(self._request, Decision(action))
        self._cumulative_rewards[agent] = 0.0
        self._advance()

    def render(self) -> str:
        """What the selected agent sees."""
        return self.observe(self.agent_selection)["text"]

    def close(self) -> None:
        if self._episode:
            self._episode.close()
            self._episode = None

    def _started(self) -> Episode:
        if not self._episode:
            raise SparringError("No episode is in progress. Call reset() first.")
        return self._episode

    def _advance(self) -> None:
        episode, before = self._episode, dict(self._episode.returns)
        episode.advance()
        if episode.outcome and GameInfo(self._game).score_group:
            score_group([episode])
        if episode.outcome:
            episode.close()
        if episode.failed or episode.fault:  # the caller's own loop decides what that costs
            self._episode = None
            raise episode.crash or Outage(episode.reason)
        self.rewards = {agent: episode.returns[agent] - before[agent] for agent in self.agents}
        self._accumulate_rewards()
        self.truncations = dict.fromkeys(self.agents, episode.outcome == "truncated")
        self.terminations = dict.fromkeys(self.agents, episode.outcome in ("finished", "forfeit"))
        self._select(None if episode.outcome else episode.requests()[0])

    def _select(self, request: Request | None) -> None:
        episode = self._episode
        self._request, self.agent_selection = request, request.agent if request else self.agents[0]
        if request is None:
            self.infos = {a: {"view": episode.last_views[a], "metrics": dict(episode.metrics)} for a in self.agents}
            return
        numbering = self._numberings[request.agent]
        self._legal = numbering.legal(episode.state, request.agent, request.view) if numbering else {}
        self.infos = {agent: {} for agent in self.agents}
        self.infos[request.agent] = {"view": request.view, "moves": dict(self._legal)}
