"""GEM's games, each played as a conversation."""

import inspect
import logging
import warnings
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.games.adapters.base import Adapter, AdapterState, Source
from sparring.games.base import AGENT, Outcome, View
from sparring.games.messages import Message
from sparring.games.tasks.views import chat_view

_FORMAT_ERROR = -0.1  # what ends each of the library's games after a reply that it cannot read
_DOWNLOADING = ("game:Hangman-", "game:Wordle-")
_DATA_SETS = ("code:", "eval:", "logic:", "math:", "qa:")


class GemState(AdapterState):
    """One episode. The environment gets the whole reply, and finds the action in it."""

    def reset(self, seed: int) -> None:
        self._messages = [_told(*self.env.reset(seed=seed))]
        self.acting = (AGENT,)

    def view(self, agent: str) -> View:
        return chat_view("", self._messages)

    def advance(self, actions: Mapping[str, str]) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(actions[AGENT])
        self._messages += [
            Message("assistant", actions[AGENT]),
            _told(observation, {} if terminated or truncated else info),
        ]
        return Outcome(rewards={AGENT: float(reward)}, terminated=bool(terminated), truncated=bool(truncated))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            super().close()


def _told(observation: Any, info: Mapping[str, Any]) -> Message:
    """The board is often in the suffix, which the library's own wrapper adds."""
    parts = (str(part).strip("\n") for part in (info.get("prefix", ""), observation, info.get("suffix", "")))
    return Message("user", "\n".join(filter(None, parts)))


class GemGame(Adapter):
    """A game of GEM, as in gem:game:GuessTheNumber-v0-easy.

    Settings that are not listed go to the game.

    Args:
        env: An id, or a function that makes a new environment.
        internet: Allow a game that downloads data.
        ticks: An episode is truncated after this many actions. By default 1,000.
        worst_return: What a forfeit ends on. In the library's own games it is -0.1.
    """

    prefix = "gem"
    quiet = True
    agents = (AGENT,)
    scoring = "solo"

    @validate_call
    def __init__(
        self,
        env: Source,
        internet: bool = False,
        ticks: PositiveInt | None = None,
        worst_return: FiniteFloat | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(env, settings, ticks=ticks, worst_return=worst_return, internet=internet or None)
        if not self.factory:
            self._check_id(internet)
        with self.trial():
            self._try()
        self.ticks = ticks or 1000
        self.worst_return = _FORMAT_ERROR if worst_return is None and not self.factory else worst_return

    def names_function(self, env: str) -> bool:
        return not env.startswith(("game:", "rg:", *_DATA_SETS)) and super().names_function(env)

    def start(self, seed: int) -> GemState:
        return GemState(self, seed)

    def make(self) -> Any:
        library = load_gem()
        env = self.factory(**self.settings) if self.factory else library.make(self.source, **self.settings)
        if not isinstance(env, library.Env):
            raise SparringError(f"{self.name} must give a gem.Env, but gave {type(env).__name__}.")
        return env

    def _check_id(self, internet: bool) -> None:
        known = load_gem().envs.registration.ENV_REGISTRY
        if self.source not in known:
            games = [name for name in known if name.startswith("game:")]
            raise unknown("GEM game", self.source, games)
        if self.source.startswith("rg:"):
            raise SparringError(
                f"{self.name} repeats 500 questions, and holds none out. Use reasoning-gym:{self.source[3:]}."
            )
        if self.source.startswith(_DATA_SETS):
            raise SparringError(
                f"{self.name} is a data set, which GEM would load for each episode, with no test split. Make a task "
                f"of the rows of {known[self.source].kwargs['dataset_name']}."
            )
        if self.source.startswith(_DOWNLOADING) and not internet:
            raise SparringError(f"{self.name} downloads NLTK's data. To allow that, give it the setting internet=true.")
        self._check_settings(known[self.source])

    def _check_settings(self, spec: Any) -> None:
        """The library's games take any setting, and ignore those that they do not know."""
        if self.settings:
            entry = spec.entry_point
            maker = registry.load_object(entry) if isinstance(entry, str) else entry
            taken = [p.name for p in inspect.signature(maker).parameters.values() if p.kind != p.VAR_KEYWORD]
            if stray := self.settings.keys() - set(taken):
                raise unknown(f"{self.prefix}:{self.source} setting", min(stray), taken)

    def _try(self) -> None:
        try:
            GemState(self, 0).close()
        except LookupError as error:
            if "nltk.download" not in str(error):
                raise
            raise SparringError(f"{self.name} needs NLTK's words. Run: python -m nltk.downloader words") from error


@cache
def load_gem() -> Any:
    """Its import would make every library in the process log at the level INFO."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    root.addHandler(placeholder)  # `basicConfig` leaves a logger alone that has a handler
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            return import_module("gem")
    finally:
        root.removeHandler(placeholder)
