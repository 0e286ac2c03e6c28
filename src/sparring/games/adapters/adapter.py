"""What the three adapters share: their settings, their record for a resume, and the course of an episode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from sparring import catalogue
from sparring.errors import SparringError, cause_of, extras_explained
from sparring.games.adapters.surroundings import Surroundings
from sparring.games.interface import Outcome, Scoring, View
from sparring.specs import anchored

Source = str | Callable[..., Any]
_SEEDS = 2**31  # the most that every library takes


class Adapter:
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
    step_limit: int | None
    worst_return: float | None

    def __init__(self, env: Source, settings: Mapping[str, Any], **ours: Any) -> None:
        self.settings, self.factory = dict(settings), env if callable(env) else None
        if not isinstance(env, str):
            env = f"{env.__module__}:{getattr(env, '__qualname__', type(env).__name__)}"
        elif ":" in env and env.rpartition(":")[2].isidentifier():
            self.factory = catalogue.load_object(env)
            env = anchored(env, Path.cwd())
        self.source: str = env
        self._given = {key: value for key, value in ours.items() if value is not None} | self.settings
        shown = [f"{key}={_spelt(x)}" for key, x in sorted(self._given.items()) if key not in ("rules", "move_names")]
        self.name = f"{self.prefix}:{Path(env).name if self.factory else env}"
        self.name += f"({', '.join(shown)})" if shown else ""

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
        try:
            with extras_explained(), Surroundings(0, quiet=self.quiet).entered():
                yield
        except SparringError:
            raise
        except Exception as error:
            raise SparringError(f"Cannot make {self.name}. {cause_of(error).rstrip('.')}.") from error


class AdapterState(ABC):
    """Checks each move before the library sees it, as the libraries crash on a bad one or end the game their own way.

    Attributes:
        movers: Who is to move. `reset` and `advance` keep it up to date.
    """

    env: Any

    def __init__(self, game: Adapter, seed: int) -> None:
        self._game, self._steps = game, 0
        self._paid = dict.fromkeys(game.agents, 0.0)
        self.movers: Sequence[str] = ()
        seed = int(seed) % _SEEDS
        self.surroundings = Surroundings(seed, quiet=game.quiet)
        with self.surroundings.entered():
            self.reset(seed)

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Make `env`, and start it."""

    @abstractmethod
    def advance(self, moves: Mapping[str, str]) -> Outcome: ...

    @abstractmethod
    def view(self, agent: str) -> View: ...

    def to_act(self) -> Sequence[str]:
        return self.movers

    def step(self, actions: Mapping[str, str]) -> Outcome:
        if not self.movers:
            raise SparringError("The episode is over, so no move can be made.")
        for agent in self.movers:
            move, legal = actions.get(agent), self.view(agent).actions
            if not isinstance(move, str) or (legal is not None and move not in legal):
                raise SparringError(f"{agent} cannot play {move!r}. Legal: {', '.join(legal or ['any text'])}.")
        with self.surroundings.entered():
            outcome = self.advance({agent: actions[agent] for agent in self.movers})
        for agent, reward in outcome.rewards.items():
            self._paid[agent] += reward
        self._steps += 1
        cut = not outcome.terminated and (outcome.truncated or self._steps == self._game.step_limit)
        if cut or outcome.terminated:
            self.movers = ()
        return Outcome(rewards=outcome.rewards, terminated=outcome.terminated, truncated=cut, metrics=outcome.metrics)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        """These agents end on the worst return. So does their team, while opponents share what they lose."""
        game, worst = self._game, self._game.worst_return
        if worst is None:
            raise SparringError(
                f"{next(iter(agents))} made an invalid move, and nothing says what that costs in {game.name}. Give the "
                "game its lowest possible return as the setting worst_return, or set invalid=random."
            )
        losers = game.agents if game.scoring == "team" else agents
        totals = {agent: min(worst, self._paid[agent]) for agent in losers}
        if game.scoring in ("win-loss", "margin") and (others := [a for a in game.agents if a not in losers]):
            totals |= dict.fromkeys(others, -sum(totals.values()) / len(others))
        self.movers = ()
        return Outcome(rewards={agent: total - self._paid[agent] for agent, total in totals.items()}, terminated=True)

    def close(self) -> None:
        with self.surroundings.entered():
            self.env.close()


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
