"""Scorers by the log-probability ratio of a trained model to its reference: an implicit Q-value."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games import load_game
from sparring.games.base import name_of
from sparring.policies.base import PolicyInfo, Trainable, forget
from sparring.policies.loading import build_policy, describe_policy, label
from sparring.runs import find_checkpoint
from sparring.steer.likelihood import Proposal, logprobs
from sparring.steer.scorer import Ballot, check_game

if TYPE_CHECKING:
    from torch import Tensor

_ROUNDING = 1e-3  # two copies of one model differ by less, which must not decide between actions


@dataclass(eq=False, config=STRICT)
class LogRatio:
    """The step-level Q-value model: by how much training has made an action likelier. `step-q` trains it.

        Q(s, a) = beta * (log model(a | s) - log reference(a | s))

    It ranks the actions of one decision, and is no return. Only the action is scored, and not the reasoning before it.

    Paper: arXiv:2409.09345.
    Follows: the paper, and not the authors' code, which scores by another quantity than it trains.

    Attributes:
        model: `trainable-table`, `network` or `hf:NAME`. It need not be the policy that is steered.
        reference: By default the model as it is before training.
    """

    by_move = True

    model: Any = "trainable-table"
    _: KW_ONLY
    reference: Any = None
    beta: PositiveFloat = 0.1
    game: Any = None

    def __post_init__(self) -> None:
        self.reference = self.model if self.reference is None else self.reference
        self.learnt, self.frozen = self._load(self.model), self._load(self.reference)
        if self.learnt is self.frozen:
            raise SparringError("A log-ratio needs two models. Give the `model` by its name, or add a `reference`.")

    def scores(self, ballots: Sequence[Ballot]) -> list[list[float]]:
        proposals = [[Proposal(request.agent, request.view, x.action) for x in own] for request, own in ballots]
        different = list(dict.fromkeys(proposal for own in proposals for proposal in own))
        ratios = logprobs(self.learnt, different) - logprobs(self.frozen, different)
        q = dict(zip(different, (self.beta * ratios * (abs(ratios) > _ROUNDING)).tolist(), strict=True))
        return [[q[proposal] for proposal in own] for own in proposals]

    def forget(self) -> None:
        forget(self.learnt)
        forget(self.frozen)

    @property
    def typical_learning_rate(self) -> float | None:
        return PolicyInfo(self.learnt).typical_learning_rate

    def start_training(self, seed: int) -> None:
        self.learnt.start_training(0)  # the seed of an untrained network, so that it starts as its reference

    def weights(self) -> Mapping[str, "Tensor"]:
        return self.learnt.weights()

    def learning(self) -> AbstractContextManager[None]:
        forget(self.frozen)
        return self.learnt.learning()

    def as_table(self) -> dict[str, Any]:
        model, reference = describe_policy(self.learnt, self.model), describe_policy(self.frozen, self.reference)
        return {"model": model, "reference": reference, "beta": self.beta}

    def save(self, folder: Path) -> dict[str, Any]:
        return {"kind": "log-ratio", **self.as_table(), "model": self.learnt.save(folder)}

    def _load(self, spec: Any) -> Trainable:
        model = build_policy(spec, self.game)
        if not isinstance(model, Trainable):
            raise SparringError(f"{label(spec)} cannot score actions. Use trainable-table, network or hf:NAME.")
        return model


class ProgressAdvantageScorer:
    """The same ratio for any run that has trained a policy, against its first checkpoint. It needs no more training.

    As in progress-advantage:RUN.

    Paper: arXiv:2606.26080.
    Follows: the authors' code, which we read but did not run, with the sum over an action's tokens.
    """

    by_move = True
    internal = ("first",)

    def __init__(self, run: str, *, first: str | None = None, any_game: bool = False, game: Any = None) -> None:
        checkpoint = find_checkpoint(str(run))
        start = find_checkpoint(first or f"{_folder_of(str(run))}@0") if checkpoint else None
        if not (checkpoint and start):
            raise SparringError(f"There is no run folder {run} for progress-advantage.")
        self.run, self.first = str(checkpoint.path.resolve()), str(start.path.resolve())
        specs = checkpoint.config.get("game", [])
        if game and specs and not any_game:
            check_game(run, [name_of(load_game(x)) for x in (specs if isinstance(specs, list) else [specs])], game)
        ratio = LogRatio(checkpoint.policy, reference=start.policy, beta=1.0, game=game)
        self.scores, self.forget = ratio.scores, ratio.forget


def _folder_of(run: str) -> str:
    """Of `RUN@best`, or of a checkpoint's path. It goes by the name, which may stand for a copy elsewhere."""
    path = Path(run)
    return str(path.parent.parent) if path.parent.name == "checkpoints" else re.sub(r"@(best|last|\d+)$", "", run)
