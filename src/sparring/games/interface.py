"""What a game must offer, and what it may."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from sparring import catalogue
from sparring.errors import SparringError

Scoring = Literal["win-loss", "margin", "solo", "team"]


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """All that one agent may know.

    Attributes:
        observation: The current state as this agent knows it, without the rules.
        actions: The names of the legal moves, or None where any text is a move.
        rules: How the game is played. Text that is the same in every view is computed only once.
    """

    observation: str
    actions: Sequence[str] | None = None
    rules: str = ""

    def __post_init__(self) -> None:
        if self.actions is not None and not isinstance(self.actions, tuple):
            object.__setattr__(self, "actions", tuple(self.actions))  # views are cache keys


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What one step brought. An agent that `rewards` leaves out gets 0; `metrics` join the results."""

    rewards: Mapping[str, float] = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


class State(Protocol):
    """One episode in progress.

    It may also have `forfeit(agents) -> Outcome`, which ends the episode after their invalid moves, and
    `branch(agent, seed) -> State`, a copy in which all that the agent cannot see is drawn afresh.
    """

    def to_act(self) -> Sequence[str]:
        """One agent, several that move at once, or none at the end."""

    def view(self, agent: str) -> View: ...

    def step(self, actions: Mapping[str, str]) -> Outcome: ...


class Game(Protocol):
    """Starts episodes. It may also have a `name`, and say how it is scored with `scoring`."""

    @property
    def agents(self) -> Sequence[str]: ...

    def start(self, seed: int) -> State:
        """A new episode, whose luck depends on `seed` alone."""


class EnumerableState(State, Protocol):
    def successors(self, actions: Mapping[str, str]) -> Iterable[tuple[float, "EnumerableState", Outcome]]:
        """Every way that `step(actions)` could go, with its probability. This state stays as it is."""

    def key(self) -> Hashable:
        """Equal for states with the same future, in which every agent knows the same."""

    def information_key(self, agent: str) -> Hashable:
        """Equal for states that the agent cannot tell apart, even if it forgets nothing."""


@runtime_checkable
class EnumerableGame(Game, Protocol):
    """A game that can be solved exactly. An `estimate_size()` lets a huge one be refused at once."""

    def starts(self) -> Iterable[tuple[float, EnumerableState]]:
        """Every way that an episode can start, with its probability."""


def load_game(spec: Any) -> Game:
    """The game that `spec` names, such as `kuhn` or `openspiel:liars_dice`. A game is returned as it is."""
    game = catalogue.build("game", spec)
    if not (getattr(game, "agents", None) and hasattr(game, "start")):
        raise SparringError(f"{spec} is not a game: a game has `agents` and `start(seed)`.")
    return game


def name_of(game: Game) -> str:
    return getattr(game, "name", type(game).__name__)


def scoring_of(game: Game) -> Scoring:
    return getattr(game, "scoring", "solo")
