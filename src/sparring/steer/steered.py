"""The base of the steered policies: a frozen base policy, a scorer, and the count of what they spend."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.games.base import name_of
from sparring.policies import Decision, load_policy
from sparring.policies.base import PolicyInfo, forget
from sparring.policies.loading import describe_policy
from sparring.policies.wrappers import spent
from sparring.steer.scorer import Ballot, LoadedScorer, ScorerInfo, TrainableScorer, load_scorer, save_scorer

if TYPE_CHECKING:
    from torch import Tensor

SCORER_ONLY = "Of a steered policy only the scorer is trained, by a learner such as step-q."
_REPLY_COLUMNS = ("legal", "messages", "response", "reasoning", "finish_reason", "cached")


@dataclass(kw_only=True, eq=False, config=registry.STRICT)
class Steered:
    """A frozen policy that a scorer steers as it plays. A run trains the scorer, and never the base.

    Attributes:
        base: Any policy. It proposes the actions.
        scorer: A run that has trained one, or the name of one that needs no training.
        any_game: Use a scorer even if it was trained on another game.
    """

    stops_early: ClassVar[bool] = False

    base: Any
    scorer: Any
    any_game: bool = False
    game: Any = None

    def __post_init__(self) -> None:
        self.policy = load_policy(self.base, self.game)
        if PolicyInfo(self.policy).ended:
            raise SparringError("A person, or a policy that learns between episodes, cannot be the base of another.")
        self._named_scorer = self.scorer
        self.scorer, self._folder, games = self.find_scorer()
        if self.scorer is not None and ScorerInfo(self.scorer).enough and not self.stops_early:
            raise SparringError("Only best-of-n stops sampling when its scorer has enough. Leave out that setting.")
        self.trained_on = [*games] or ([name_of(self.game)] if self.game else [])

    def find_scorer(self) -> LoadedScorer:
        return load_scorer(self.scorer, self.game, any_game=self.any_game, base=self.policy)

    def scored(self, ballots: list[Ballot]) -> list[list[float]]:
        scores = [[*map(float, row)] for row in self.scorer.scores(ballots)] if ballots else []
        if [*map(len, scores)] != [len(x.candidates) for x in ballots] or any(isnan(x) for row in scores for x in row):
            raise SparringError(f"{type(self.scorer).__name__}.scores must give a number for each candidate.")
        return scores

    def forget(self) -> None:
        forget(self.policy)
        forget(self.scorer)

    def as_table(self) -> dict[str, Any]:
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "game"}
        settings["base"] = describe_policy(self.policy, self.base)
        if self.scorer is not None:
            named = registry.describe("scorer", self.scorer, self._named_scorer) if self._folder is None else {}
            settings["scorer"] = {key: value for key, value in named.items() if key != "game"} or str(self._folder)
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def typical_learning_rate(self) -> float | None:
        return PolicyInfo(self.scorer).typical_learning_rate

    def start_training(self, seed: int) -> None:
        if not isinstance(self.scorer, TrainableScorer):
            raise SparringError(
                "This steered policy has nothing to train. To train against it, name it as the `policy` of a role."
            )
        self.scorer.start_training(seed)

    def weights(self) -> Mapping[str, "Tensor"]:
        return self.scorer.weights()

    def learning(self) -> AbstractContextManager[None]:
        forget(self.policy)
        return self.scorer.learning()

    def score(self, *arguments: Any, **options: Any) -> NoReturn:
        raise SparringError(SCORER_ONLY)

    follow = score

    def save(self, folder: Path) -> dict[str, Any]:
        save_scorer(self.scorer, self.trained_on, folder)
        return registry.describe("policy", self) | {"scorer": "."}


def with_usage(chosen: Decision, calls: Iterable[Mapping[str, Any]], scorer_calls: int, **columns: Any) -> Decision:
    """The base's decision as a steered policy's: with what all tries cost, and without the base's probabilities."""
    reply, used = {name: chosen.columns[name] for name in _REPLY_COLUMNS if name in chosen.columns}, spent(calls)
    used["scorer_calls"] = used.get("scorer_calls", 0) + scorer_calls
    return replace(chosen, columns=reply | used | columns)
