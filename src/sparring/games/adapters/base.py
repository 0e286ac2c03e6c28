"""What the adapters share: their settings, their record for a resume, and the course of an episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from sparring.core import registry
from sparring.core.errors import SparringError, crashes_explained, extras_explained
from sparring.core.specs import anchored
from sparring.games.adapters.rng_isolation import RngIsolation
from sparring.games.base import Action, Outcome, Scoring, View, check_actions, forfeit_at

Source = str | Callable[..., Any]
_SEEDS = 2**31  # the most that every library takes
_UNNAMED = ("rules", "move_names")  # settings that are too long for a game's name


class Adapter(ABC):
    """A game that is made from a library's id or from a function.

    Attributes:
        factory: The function, if it is not made from an id.
        settings: What the environment is made with.
        worst_return: No legal play ends on less. None if that is not known.
    """

    prefix: str
    quiet = False
    agents: tuple[str, ...]
    scoring: Scoring
    ticks: int | None
    worst_return: float | None

    def __init__(self, env: Source, settings: Mapping[str, Any], **ours: Any) -> None:
        self.settings, self.factory = dict(settings), env if callable(env) else None
        if not isinstance(env, str):
            env = f"{env.__module__}:{getattr(env, '__qualname__', type(env).__name__)}"
        elif self.names_function(env):
            self.factory = registry.load_object(env)
            env = anchored(env, Path.cwd())
        self.source: str = env
        self._given = {key: value for key, value in ours.items() if value is not None} | self.settings
        shown = [f"{key}={_spelt(x)}" for key, x in sorted(self._given.items()) if key not in _UNNAMED]
        self.name = f"{self.prefix}:{Path(env).name if self.factory else env}"
        self.name += f"({', '.join(shown)})" if shown else ""

    def names_function(self, env: str) -> bool:
        """Whether it is `file.py:name` or `module:name`, and not one of the library's ids."""
        return ":" in env and env.rpartition(":")[2].isidentifier()

    @abstractmethod
    def make(self) -> Any:
        """A new environment. Each episode gets its own, as some are not reproducible once they have been used."""

    def as_table(self) -> dict[str, Any]:
        try:
            tomli_w.dumps(self._given)
        except TypeError as error:
            raise SparringError(
                f"Cannot record {self.name} for a later resume: {error}. Make the environment in a function instead."
            ) from error
        return {"env": self.source, **self._given}

    @contextmanager
    def trial(self) -> Iterator[None]:
        """A first use of the environment, so that one that cannot work is refused before any episode."""
        with (
            crashes_explained(f"Cannot make {self.name}."),
            extras_explained(),
            RngIsolation(0, quiet=self.quiet).entered(),
        ):
            yield


class AdapterState(ABC):
    """One episode in a library's environment.

    It checks each action first, as the libraries crash on a bad one or end the game their own way.

    Attributes:
        acting: Who is to act. `reset` and `advance` keep it up to date.
    """

    def __init__(self, game: Adapter, seed: int) -> None:
        self.game, self._steps = game, 0
        self._paid = dict.fromkeys(game.agents, 0.0)
        self.acting: Sequence[str] = ()
        seed = library_seed(seed)
        self.rng = RngIsolation(seed, quiet=game.quiet)
        with self.rng.entered():
            self.env = game.make()
            self.reset(seed)

    @abstractmethod
    def reset(self, seed: int) -> None: ...

    @abstractmethod
    def advance(self, actions: Mapping[str, Action]) -> Outcome: ...

    @abstractmethod
    def view(self, agent: str) -> View: ...

    def to_act(self) -> Sequence[str]:
        return self.acting

    def step(self, actions: Mapping[str, Action]) -> Outcome:
        views = {agent: self.view(agent) for agent in self.acting}
        check_actions(actions, {agent: view.box or view.actions for agent, view in views.items()})
        with self.rng.entered():
            outcome = self.advance({agent: actions[agent] for agent in self.acting})
        for agent, reward in outcome.rewards.items():
            self._paid[agent] += reward
        self._steps += 1
        truncated = not outcome.terminated and (outcome.truncated or self._steps == self.game.ticks)
        if truncated or outcome.terminated:
            self.acting = ()
        return replace(outcome, truncated=truncated)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        outcome = forfeit_at(self.game.worst_return, agents, self._paid, self.game.scoring, self.game.name)
        self.acting = ()
        return outcome

    def close(self) -> None:
        with self.rng.entered():
            self.env.close()


def library_seed(seed: int) -> int:
    return int(seed) % _SEEDS


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
