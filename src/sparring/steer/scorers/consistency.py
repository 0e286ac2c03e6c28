"""Scorers that need no training: self-consistency by majority vote, and by token probabilities."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from math import comb
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.policies import Decision, load_policy
from sparring.policies.base import Trainable, forget
from sparring.policies.loading import describe_policy, label
from sparring.steer.likelihood import Proposal, token_logprobs
from sparring.steer.scorer import Ballot

Aggregate = Literal["mean", "min", "product"]
_Enough = Callable[[Sequence[Ballot]], list[bool]]


@dataclass(frozen=True, config=STRICT)
class Majority:
    """The action that was proposed most often. It knows nothing of reward.

    Free texts count as the same if they differ only in spaces and letter case. With a `confidence` it is adaptive, and
    asks for no more tries once the two leading actions have a and b votes with

        P(p > 1/2) >= confidence,  p ~ Beta(a + 1, b + 1)

    Paper: self-consistency, arXiv:2203.11171, and Adaptive-Consistency, arXiv:2305.11860.
    Follows: our own reading, as a vote on each action.

    Attributes:
        confidence: The authors have 0.95, which four equal votes reach. By default all n tries are made.
    """

    confidence: Annotated[float, Field(gt=0.5, lt=1)] | None = None

    @property
    def enough(self) -> _Enough | None:
        confidence = self.confidence
        return None if confidence is None else lambda ballots: [_lead(x) >= confidence for x in ballots]

    def scores(self, ballots: Sequence[Ballot]) -> list[list[int]]:
        return [_votes(ballot) for ballot in ballots]


def _answers(ballot: Ballot) -> list[str]:
    actions = [str(candidate.action) for candidate in ballot.candidates]
    if ballot.request.view.actions is None:
        return [" ".join(action.casefold().split()) for action in actions]
    return actions


def _votes(ballot: Ballot) -> list[int]:
    answers = _answers(ballot)
    counts = Counter(answers)
    return [counts[answer] for answer in answers]


def _lead(ballot: Ballot) -> float:
    """The chance that the leading action is truly likelier than the second. The Beta's tail is a binomial sum."""
    first, second, *_ = [*sorted(Counter(_answers(ballot)).values(), reverse=True), 0]
    flips = first + second + 1
    return sum(comb(flips, heads) for heads in range(first + 1)) / 2**flips


@dataclass(eq=False, config=STRICT)
class SoftSelfConsistency:
    """The candidate whose tokens are likeliest, for where all candidates differ and a vote says nothing.

        mean: mean p_t,  min: min p_t,  product: exp(mean log p_t)

    It sharpens a policy, and knows nothing of reward. Of a listed action, only the tokens at which there was a choice
    count.

    Paper: arXiv:2402.13212.
    Follows: the authors' code.

    Attributes:
        model: Scores the bare actions, as an API needs. By default the base's own probabilities of its whole reply.
        threshold: Makes it adaptive: it asks for no more tries once their `min` scores add up to this. The authors have
            3.5 for ALFWorld.
    """

    model: Any = None
    _: KW_ONLY
    aggregate: Aggregate = "mean"
    threshold: PositiveFloat | None = None
    game: Any = None

    def __post_init__(self) -> None:
        self._model = None if self.model is None else load_policy(self.model, self.game)
        self._known: dict[Proposal, Any] = {}
        if not isinstance(self._model, Trainable | None):
            raise SparringError(f"{label(self.model)} cannot score tokens. Use hf:NAME.")

    @property
    def enough(self) -> _Enough | None:
        threshold = self.threshold
        if threshold is None:
            return None
        return lambda ballots: [sum(own) >= threshold for own in self._scores(ballots, "min")]

    def scores(self, ballots: Sequence[Ballot]) -> list[list[float]]:
        return self._scores(ballots, self.aggregate)

    def _scores(self, ballots: Sequence[Ballot], aggregate: Aggregate) -> list[list[float]]:
        if self._model is None:
            found = iter([_own_logprobs(x) for ballot in ballots for x in ballot.candidates])
        else:
            found = iter(self._logprobs([Proposal(r.agent, r.view, x.action) for r, own in ballots for x in own]))
        return [[_score(next(found), aggregate, listed=bool(r.view.actions)) for _ in own] for r, own in ballots]

    def _logprobs(self, proposals: Sequence[Proposal]) -> list[Any]:
        """Those of the last call are kept, as adaptive sampling asks about them again after each try."""
        known = {x: self._known[x] for x in proposals if x in self._known}
        if new := [x for x in dict.fromkeys(proposals) if x not in known]:
            logprobs, owner = token_logprobs(self._model, new)
            known.update(zip(new, np.split(logprobs, np.searchsorted(owner, np.arange(1, len(new)))), strict=True))
        self._known = known if self.threshold else {}
        return [known[x] for x in proposals]

    def forget(self) -> None:
        self._known = {}
        if self._model:
            forget(self._model)

    def as_table(self) -> dict[str, Any]:
        model = {"model": describe_policy(self._model, self.model)} if self._model else {}
        return {"aggregate": self.aggregate, **model} | ({"threshold": self.threshold} if self.threshold else {})


def _score(logprobs: Any, aggregate: Aggregate, *, listed: bool) -> float:
    return consistency(logprobs[logprobs < 0] if listed and logprobs.any() else logprobs, aggregate)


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
