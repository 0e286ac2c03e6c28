"""Scorers that need no training: self-consistency by majority vote, and by token probabilities."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import numpy as np
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.policies import Decision, load_policy
from sparring.policies.base import Trainable, forget
from sparring.policies.loading import describe_policy, label
from sparring.steer.likelihood import Proposal, token_logprobs
from sparring.steer.scorer import Ballot

Aggregate = Literal["mean", "min", "product"]


class Majority:
    """The action that was proposed most often. It knows nothing of reward.

    Free texts count as the same if they differ only in spaces and letter case.

    Paper: self-consistency, arXiv:2203.11171.
    Follows: our own reading, as a vote on each action.
    """

    def scores(self, ballots: Sequence[Ballot]) -> list[list[int]]:
        return [_votes(ballot) for ballot in ballots]


def _votes(ballot: Ballot) -> list[int]:
    actions = [str(candidate.action) for candidate in ballot.candidates]
    if ballot.request.view.actions is None:
        actions = [" ".join(action.casefold().split()) for action in actions]
    counts = Counter(actions)
    return [counts[action] for action in actions]


@dataclass(eq=False, config=STRICT)
class SoftSelfConsistency:
    """The candidate whose tokens are likeliest, for where all candidates differ and a vote says nothing.

        mean: mean p_t,  min: min p_t,  product: exp(mean log p_t)

    It sharpens a policy, and knows nothing of reward. Of a listed action, only the tokens at which there was a choice
    count.

    Paper: arXiv:2402.13212.
    Follows: the authors' code, without their adaptive number of tries.

    Attributes:
        model: Scores the bare actions, as an API needs. By default the base's own probabilities of its whole reply.
    """

    model: Any = None
    _: KW_ONLY
    aggregate: Aggregate = "mean"
    game: Any = None

    def __post_init__(self) -> None:
        self._model = None if self.model is None else load_policy(self.model, self.game)
        if not isinstance(self._model, Trainable | None):
            raise SparringError(f"{label(self.model)} cannot score tokens. Use hf:NAME.")

    def scores(self, ballots: Sequence[Ballot]) -> list[list[float]]:
        if self._model is None:
            found = iter([_own_logprobs(x) for ballot in ballots for x in ballot.candidates])
        else:
            actions = [Proposal(request.agent, request.view, x.action) for request, own in ballots for x in own]
            logprobs, owner = token_logprobs(self._model, actions)
            found = iter(np.split(logprobs, np.searchsorted(owner, np.arange(1, len(actions)))))
        return [[self._score(next(found), listed=bool(r.view.actions)) for _ in own] for r, own in ballots]

    def forget(self) -> None:
        if self._model:
            forget(self._model)

    def as_table(self) -> dict[str, Any]:
        model = {"model": describe_policy(self._model, self.model)} if self._model else {}
        return {"aggregate": self.aggregate, **model}

    def _score(self, logprobs: Any, *, listed: bool) -> float:
        return consistency(logprobs[logprobs < 0] if listed and logprobs.any() else logprobs, self.aggregate)


def consistency(logprobs: Any, aggregate: Aggregate) -> float:
    if aggregate == "product":
        return float(np.exp(np.mean(logprobs)))
    return float(np.exp(logprobs).mean() if aggregate == "mean" else np.exp(logprobs).min())


def _own_logprobs(candidate: Decision) -> Any:
    logprobs = candidate.columns.get("token_logprobs") or [candidate.columns.get("logprob")]
    if None in logprobs:
        raise SparringError(
            "This base gives no log-probabilities. Name a model to score with: soft-self-consistency(model=hf:NAME)."
        )
    return np.array(logprobs)
