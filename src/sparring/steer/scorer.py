"""What a scorer must offer, and how one is found by its name or its run."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from sparring.core import registry
from sparring.core.errors import SparringError, listed
from sparring.core.io import check_version, read_json, write_json
from sparring.games import Game
from sparring.games.base import name_of
from sparring.policies import Decision, Request
from sparring.runs import find_checkpoint
from sparring.runs.contents import relocated

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
_FILE, _FOLDER = "scorer.json", "scorer"


class Ballot(NamedTuple):
    """A decision to make, and legal candidates for it. Several may make the same action."""

    request: Request
    candidates: Sequence[Decision]


class Scorer(Protocol):
    """Says which candidates are better.

    It may also have:
        by_move: True if a score depends only on the agent, the view and the action. Best-of-n then knows its own
            probabilities, wherever its base does.
        values(requests): The reward that each agent can still expect, for a search.
        forget(): Drops caches that could change the rounding of later results.
    """

    def scores(self, ballots: Sequence[Ballot]) -> Sequence[Sequence[float]]:
        """One for each candidate. Higher is better, and only those of one ballot are compared."""


@runtime_checkable
class TrainableScorer(Scorer, Protocol):
    """These mean what they do for a policy."""

    def start_training(self, seed: int) -> None: ...

    def weights(self) -> Mapping[str, "Tensor"]: ...

    def learning(self) -> AbstractContextManager[None]: ...

    def save(self, folder: Path) -> dict[str, Any]: ...


class Found(NamedTuple):
    """A scorer, and for a trained one its checkpoint and the names of its games."""

    scorer: Any
    folder: Path | None = None
    games: Sequence[str] = ()


def load_scorer(spec: Any, game: Game | None, *, any_game: bool = False, base: Any = None) -> Found:
    """From a name such as `majority`, a run such as `RUN@best`, a table, or a scorer itself.

    A class is handed the `game`, `any_game` and the `base` policy if it asks for them.
    """
    offered, known = (
        {"any_game": any_game, "base": base, **({} if game is None else {"game": game})},
        registry.names("scorer"),
    )
    named = isinstance(spec, str) and spec.partition("(")[0].partition(":")[0] in known
    if named or not (spec and isinstance(spec, str | Path)) or not (checkpoint := find_checkpoint(str(spec))):
        if not named and isinstance(spec, str) and "/" in spec and ":" not in spec and not spec.endswith(".toml"):
            raise SparringError(f"There is no run folder {spec} to take a scorer from.")
        if not hasattr(scorer := registry.build("scorer", spec, **offered), "scores"):
            raise SparringError(f"{spec!s:.80} is not a scorer: a scorer has `scores(ballots)`.")
        return Found(scorer)
    if not (path := checkpoint.path / _FILE).is_file():
        raise SparringError(
            f"{spec} trained a policy, and no scorer. To score moves by what it has learnt, write "
            f'scorer = "progress-advantage:{spec}".'
        )
    check_version(path, saved := read_json(path), VERSION)
    if game and not any_game:
        check_game(spec, saved["games"], game)
    table = _within(relocated(saved["scorer"], checkpoint.path), checkpoint.path / _FOLDER)
    return Found(registry.build("scorer", table, **offered), checkpoint.path.resolve(), saved["games"])


def check_game(scorer: Any, trained_on: Sequence[str], game: Game) -> None:
    if name_of(game) not in trained_on:
        raise SparringError(
            f"The scorer {scorer} was trained on {listed(trained_on)}, and this game is {name_of(game)}. "
            "To use it all the same, set any_game = true."
        )


def save_scorer(scorer: TrainableScorer, games: Sequence[str], checkpoint: Path) -> None:
    (checkpoint / _FOLDER).mkdir()
    write_json(checkpoint / _FILE, {"version": VERSION, "games": [*games], "scorer": scorer.save(checkpoint / _FOLDER)})


def _within(table: Any, folder: Path) -> Any:
    """On disk "." stands for the scorer's folder, so a run can be moved."""
    if isinstance(table, Mapping):
        return {key: _within(value, folder) for key, value in table.items()}
    return str(folder) if table == "." else table
