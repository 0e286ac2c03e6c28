"""Teacher forcing: another policy's rows, as if the policy in training had taken the same actions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.tokens import token_counts
from sparring.games import Game, View
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.common.decisions import Row, Views, trajectory_rows
from sparring.learn.algorithms.common.network_learner import check_agents, training_layout
from sparring.learn.model import TrainableModel, nll_backward
from sparring.learn.transitions import Trajectories
from sparring.policies.base import HasLogits, PolicyInfo, Request, Trainable
from sparring.policies.network.policy import Network
from sparring.tables import Steps
from sparring.tables.steps import row_error
from sparring.tables.table import Ints

_SCORED = ("observation", "action", "legal", "prompt_tokens", "tokens", "forced_tokens", "blank")
_SHOWN = ("view", "messages", "prompt_tokens", "action", "response")


def teacher_forced(policy: HasLogits, steps: Steps, games: Sequence[Game]) -> Steps:
    """The rows that the policy can score, trajectory by trajectory. Each of those is an `episode`.

    A `blank` row, which is `invalid` too, stands only for its state: the one after a truncated row, where the table
    has it, or one in which an action was made that the policy cannot make.
    """
    views, own = Views(games), []
    for number, rows in enumerate(trajectory_rows(steps, games)):
        own += [row | {"episode": number} for row in _forced(policy, steps, rows, views)]
    if not own:
        raise SparringError("Every action in the data is invalid. There is nothing to learn from.")
    return Steps(own)


def _forced(policy: HasLogits, steps: Steps, rows: Sequence[Row], views: Views) -> Iterator[dict[str, Any]]:
    first, last = rows[0], rows[-1]
    if first is last and first["invalid"] and not any(first.get(name) for name in _SHOWN):
        return  # the context was full before the first action
    view, memory = None, None
    for row in rows:
        try:
            view = views.of(row, view) if view or row is first else None  # a chat can have no gaps
            own, memory = _repeat(policy, view, row, memory)
        except SparringError as error:
            raise row_error(steps, row["place"], str(error)) from error
        yield own | {"reward": float(row["reward"]), "terminated": row["terminated"]}
    if last["terminated"]:
        return
    after = {name: last.get(f"next_{name}") for name in ("observation", "legal", "prompt_tokens")}
    with suppress(SparringError):  # what came next is then not known
        following = view and views.of(last, view, "next_")
        listed_before = view.actions if view else last.get("legal")
        listed_after = following.actions if following else after["legal"]
        if listed_after or not listed_before:
            own, _ = _repeat(policy, following, after | {"agent": last["agent"], "invalid": True}, memory)
            yield own | {"reward": 0.0, "terminated": False}


def _repeat(policy: HasLogits, view: View | None, row: Row, memory: Any) -> tuple[dict[str, Any], Any]:
    request = Request(view=view, agent=row["agent"], memory=memory) if view else None
    decision = policy.repeat(request, row, memory)
    if decision.truncated:
        raise SparringError(
            f"is too long. {decision.truncated} Raise policy.max_context, lower policy.max_new_tokens, or leave its "
            "episode out."
        )
    own = {name: decision.columns[name] for name in _SCORED if name in decision.columns}
    return own | {"agent": row["agent"], "invalid": row["invalid"]}, decision.memory


class NetworkDemonstrations:
    """A table's valid actions as tensors. A network is so quick that reading the table would be most of a step.

    Attributes:
        sizes: At how many positions of each row the policy has a say.
    """

    def __init__(self, policy: Network, steps: Steps, context: LearnerContext) -> None:
        trajectories = check_agents(Trajectories(steps, training_layout(policy, context), 1.0), context)
        rows = trajectories.rows.take(_valid_rows(trajectories.steps))
        self._policy, self._columns, self.sizes = policy, (*rows.inputs, rows.action), np.ones(len(rows), np.int64)

    def backward(self, model: TrainableModel, rows: Ints, divisor: int) -> float:
        """Add the gradient of minus these rows' total log-probability, over `divisor`. Returns that loss."""
        loss = -self._logprobs(rows).sum() / divisor
        loss.backward()
        return loss.item()

    @torch.no_grad()
    def total_logprob(self, model: TrainableModel) -> float:
        return self._logprobs(np.arange(len(self.sizes))).sum().item()

    def _logprobs(self, rows: Ints) -> Tensor:
        *inputs, action = (column.index_select(0, torch.from_numpy(rows)) for column in self._columns)
        return self._policy.head(*inputs).log_prob(action)


class TokenDemonstrations:
    """A table's valid actions as the teacher-forced rows of a language model or a table, with the same methods."""

    def __init__(self, policy: HasLogits, steps: Steps, context: LearnerContext) -> None:
        own = teacher_forced(policy, steps, context.games)
        self._steps = own.take(_valid_rows(own))
        _report_long_replies(policy, self._steps)
        owners = np.repeat(np.arange(len(self._steps)), token_counts(self._steps))
        self.sizes = np.bincount(owners[policy.open_positions(self._steps)], minlength=len(self._steps))

    def backward(self, model: TrainableModel, rows: Ints, divisor: int) -> float:
        return nll_backward(model, self._steps.take(rows), divisor)

    def total_logprob(self, model: TrainableModel) -> float:
        return model.forward(self._steps).logprob.sum().item()


def demonstrations(
    policy: Trainable, steps: Steps, context: LearnerContext
) -> NetworkDemonstrations | TokenDemonstrations:
    if isinstance(policy, Network):
        return NetworkDemonstrations(policy, steps, context)
    if isinstance(policy, HasLogits):
        return TokenDemonstrations(policy, steps, context)
    raise SparringError("Only hf:NAME, network and trainable-table learn from data.")


def _report_long_replies(policy: HasLogits, steps: Steps) -> None:
    """Warn of replies past `max_new_tokens`. A model that has learnt them would be cut off, and so invalid."""
    lengths, limit = token_counts(steps), PolicyInfo(policy).max_new_tokens
    count = int((lengths > limit).sum()) if limit else 0
    if count:
        logging.getLogger(__name__).warning(
            f"{count:,} of {len(lengths):,} replies are longer than the {limit} tokens that this model may write in "
            f"play. Set policy.max_new_tokens={lengths.max()}."
        )


def _valid_rows(steps: Steps) -> Ints:
    rows = np.flatnonzero(~steps.flag("invalid"))
    if not len(rows):
        raise SparringError(
            "Every action in the data, or in its held-out part, is invalid. There is nothing to imitate."
        )
    return rows
