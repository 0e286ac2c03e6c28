"""The scorer interface (a verifier or value model that guides a policy), and loading and saving one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from sparring.core import registry
from sparring.core.errors import SparringError, listed
from sparring.core.io import check_version, read_json, write_json
from sparring.core.specs import each_text
from sparring.games.base import Action, Game, View, name_of
from sparring.games.hooks import FLAG, METHOD, CachedInfo, hook
from sparring.policies import Decision, Request
from sparring.runs import find_checkpoint
from sparring.runs.contents import relocated

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
_FILE, _FOLDER = "scorer.json", "scorer"


class Ballot(NamedTuple):
    """A decision to make, and legal candidates for it. Several may have the same action."""

    request: Request
    candidates: Sequence[Decision]


class Query(NamedTuple):
    """The input of a value model: the views of one agent or of a team, and the actions of the first so many agents.

    Without an action it asks for V, and with all of them for Q.
    """

    views: tuple[tuple[str, View], ...]  # each with its agent
    actions: tuple[Action, ...] = ()

    @classmethod
    def of(cls, agent: str, view: View, *actions: Action) -> "Query":
        return cls(((agent, view),), actions)

    def first(self, count: int) -> "Query":
        return Query(self.views, self.actions[:count])


class Scorer(Protocol):
    """Ranks candidate actions. `ScorerInfo` lists what else it may have."""

    def scores(self, ballots: Sequence[Ballot]) -> Sequence[Sequence[float]]:
        """One for each candidate. Higher is better, and only those of one ballot are compared."""


class ScorerInfo(CachedInfo):
    """The optional hooks of a scorer. As a policy may, it may also have `forget` and `typical_learning_rate`."""

    # A score depends only on the agent, the view and the action, so best-of-n knows its own probabilities.
    by_move: bool = hook(FLAG, False)
    # The reward that the agent of each request can still expect, for a search.
    values: Callable[[Sequence[Request]], Sequence[float]] | None = hook(METHOD, if_wrong="ignore")
    # Whether each ballot has enough candidates. Best-of-n then samples them one at a time, and may stop before n.
    enough: Callable[[Sequence[Ballot]], Sequence[bool]] | None = hook(METHOD, if_wrong="ignore")


@runtime_checkable
class TrainableScorer(Scorer, Protocol):
    """These mean what they do for a policy."""

    def start_training(self, seed: int) -> None: ...

    def weights(self) -> Mapping[str, "Tensor"]: ...

    def learning(self) -> AbstractContextManager[None]: ...

    def save(self, folder: Path) -> dict[str, Any]: ...


class LoadedScorer(NamedTuple):
    """A scorer, and for a trained one its checkpoint and the names of its games."""

    scorer: Any
    folder: Path | None = None
    games: Sequence[str] = ()


def load_scorer(spec: Any, game: Game | None, *, any_game: bool = False, base: Any = None) -> LoadedScorer:
    """From a name such as `majority`, a run such as `RUN@best`, a table, or a scorer itself.

    A class is handed the `game`, `any_game` and the `base` policy if it asks for them.
    """
    offered = {"any_game": any_game, "base": base, **({} if game is None else {"game": game})}
    named = isinstance(spec, str) and spec.partition("(")[0].partition(":")[0] in registry.names("scorer")
    checkpoint = find_checkpoint(str(spec)) if spec and isinstance(spec, str | Path) and not named else None
    if not checkpoint:
        if not named and isinstance(spec, str) and "/" in spec and ":" not in spec and not spec.endswith(".toml"):
            raise SparringError(f"There is no run folder {spec} to take a scorer from.")
        scorer = registry.build("scorer", spec, **offered)
        if not hasattr(scorer, "scores"):
            raise SparringError(f"{spec!s:.80} is not a scorer: a scorer has `scores(ballots)`.")
        ScorerInfo(scorer).load()
        return LoadedScorer(scorer)
    path = checkpoint.path / _FILE
    if not path.is_file():
        raise SparringError(
            f"{spec} trained a policy, and no scorer. To score actions by what it has learnt, write "
            f'scorer = "progress-advantage:{spec}".'
        )
    saved = read_json(path)
    check_version(path, saved, VERSION)
    if game and not any_game:
        check_game(spec, saved["games"], game)
    folder = str(checkpoint.path / _FOLDER)  # on disk it is ".", so that a run can be moved
    table = each_text(relocated(saved["scorer"], checkpoint.path), lambda text: folder if text == "." else text)
    return LoadedScorer(registry.build("scorer", table, **offered), checkpoint.path.resolve(), saved["games"])


def check_game(scorer: Any, trained_on: Sequence[str], game: Game) -> None:
    if name_of(game) not in trained_on:
        raise SparringError(
            f"The scorer {scorer} was trained on {listed(trained_on)}, and this game is {name_of(game)}. "
            "To use it all the same, set any_game = true."
        )


def save_scorer(scorer: TrainableScorer, games: Sequence[str], checkpoint: Path) -> None:
    (checkpoint / _FOLDER).mkdir()
    write_json(checkpoint / _FILE, {"version": VERSION, "games": [*games], "scorer": scorer.save(checkpoint / _FOLDER)})
