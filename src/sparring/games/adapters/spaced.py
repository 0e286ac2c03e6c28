"""Gymnasium's and PettingZoo's environments, which state their observations and actions as spaces."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from gymnasium import spaces
from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.errors import SparringError
from sparring.games.adapters.adapter import Adapter, AdapterState, Source
from sparring.games.adapters.spaces import choices, mask_in, objection
from sparring.games.adapters.wording import Wording
from sparring.games.interface import Outcome, Scoring, View

STEP_LIMIT = 1000  # for each agent, where the library sets none


class SpacedGame(Adapter):
    """Settings that are not named here go to the environment.

    Args:
        env: An id, or a function that makes a new environment: itself, or as `file.py:name` or `module:name`.
        step_limit: An episode is truncated after this many steps.
        worst_return: The lowest return that legal play can give. A forfeit ends on it.
        scoring: win-loss or margin if the returns sum to 0, team if all get the same, else solo.
        rules: What a language model is told about the game.
        move_names: A name for each of a discrete space's actions.
    """

    wording: type[Wording] = Wording

    @validate_call
    def __init__(
        self,
        env: Source,
        step_limit: PositiveInt | None = None,
        worst_return: FiniteFloat | None = None,
        scoring: Scoring | None = None,
        rules: str | None = None,
        move_names: list[str] | None = None,
        **settings: Any,
    ) -> None:
        ours = {"step_limit": step_limit, "worst_return": worst_return, "scoring": scoring, "rules": rules}
        super().__init__(env, settings, **ours, move_names=move_names)
        self.step_limit, self.move_names = step_limit, move_names
        with self.trial():
            if not self.factory:  # whereas a function may wrap a known environment into a different game
                self.wording = self.look_up()
            with closing(self.make()) as made:
                seats = self.inspect(made)
                words = self.wording(made.unwrapped)
                self.scoring, self.rules = scoring or words.scoring, rules or words.rules
                known = words.worst_return(self.step_limit or STEP_LIMIT)
        self.worst_return = known if worst_return is None else worst_return
        self.agents = tuple(seats)
        for actions, observations in seats.values():
            self._check(actions, observations if self.wording is Wording else None)

    @abstractmethod
    def look_up(self) -> type[Wording]:
        """Find the id in the library, and say how its game is put into words."""

    @abstractmethod
    def make(self) -> Any: ...

    @abstractmethod
    def inspect(self, env: Any) -> dict[str, tuple[Any, Any]]:
        """Settle `step_limit`, and give each agent's action space and observation space."""

    def _check(self, actions: Any, observations: Any) -> None:
        if reason := objection(actions, observations):
            raise SparringError(f"{self.name} cannot be played: {reason}.")
        if (names := self.move_names) is None:
            return
        if not isinstance(actions, spaces.Discrete) or not actions.n == len(names) == len(set(names) - {""}):
            raise SparringError(f"move_names needs one distinct name for each action, and {self.name} has {actions}.")


class SpacedState(AdapterState):
    """A subclass hands each observation to `see`, and gets its moves as the environment's own actions."""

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
        return view if agent in self.movers else View(observation=view.observation, actions=(), rules=view.rules)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        texts = {a: self._menus[a] for a in self.movers if self.views[a].actions is None and a in actions}
        offenders = [agent for agent, space in texts.items() if actions[agent] not in space]
        return self.forfeit(offenders) if offenders else super().step(actions)

    def advance(self, moves: Mapping[str, str]) -> Outcome:
        self._words.prepare()
        return self.act(
            {a: move if self.views[a].actions is None else self._menus[a][move] for a, move in moves.items()}
        )

    def see(self, agent: Any, observation: Any, info: Any = None, space: Any = None) -> None:
        """`space` holds the actions of an agent that is to move."""
        names = None
        if isinstance(space, spaces.Text):
            self._menus[str(agent)] = space
        elif space is not None:
            legal, given = choices(space, mask_in(observation, info)), self.game.move_names
            if not legal:
                raise ValueError(f"{agent} is to move, but its action_mask allows nothing")
            names = [given[x - space.start] if given else self._words.name(agent, x) for x in legal]
            self._menus[str(agent)] = dict(zip(names, legal, strict=True))
        text = self._words.observe(agent, observation)
        self.views[str(agent)] = View(observation=text, actions=names, rules=self.game.rules)
