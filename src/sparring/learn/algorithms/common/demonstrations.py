"""Any policy's rows, as if the policy in training had made the same actions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.credit.tokens import token_counts
from sparring.games import Game, View
from sparring.games.base import players_of
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.common.network_learner import check_agents, taught_layout
from sparring.learn.algorithms.common.views import Row, Views, is_recorded
from sparring.learn.model import MicroBatch, TrainableModel
from sparring.learn.transitions import Trajectories
from sparring.policies.base import HasLogits, Request, Trainable
from sparring.policies.network.policy import Network
from sparring.tables import Steps
from sparring.tables.steps import row_error
from sparring.tables.table import Ints

_SCORED = ("observation", "action", "legal", "prompt_tokens", "tokens", "forced_tokens", "blank")
_SHOWN = ("view", "messages", "prompt_tokens", "action", "response")


def repeated(policy: HasLogits, steps: Steps, games: Sequence[Game]) -> Steps:
    """The rows that the policy can score, trajectory by trajectory. Each of those is an `episode`.

    A `blank` row, which is `invalid` too, stands only for its state: the one after a truncated row, where the table
    has it, or one in which an action was made that the policy cannot make.
    """
    chain, repeater, own = Chain.of(steps), _Repeater(policy, steps, games), []
    for number, rows in enumerate(np.split(chain.order, np.flatnonzero(chain.last[chain.order])[:-1] + 1)):
        own += [row | {"episode": number} for row in repeater.along(rows)]
    if not own:
        raise SparringError("Every move in the data is invalid. There is nothing to learn from.")
    return Steps(own)


class _Repeater:
    def __init__(self, policy: HasLogits, steps: Steps, games: Sequence[Game]) -> None:
        self._policy, self._steps, self._views, self._agent = policy, steps, Views(games), players_of(games[0])[0]
        self._invalid, self._cut = steps.flag("invalid"), steps.cut_off()
        self._ended = steps.flag("terminated") if "terminated" in steps else ~self._cut

    def along(self, places: Any) -> Iterator[dict[str, Any]]:
        rows = self._steps.arrow.take(places).to_pylist()
        if len(rows) == 1 and self._invalid[places[0]] and not any(rows[0].get(name) for name in _SHOWN):
            return  # the context was full before the first action
        about = {"agent": str(rows[0].get("agent", self._agent)).strip(), "recorded": is_recorded(rows[0])}
        view, memory = None, None
        for place, row in zip(places, rows, strict=True):
            row |= about | {"invalid": bool(self._invalid[place])}
            last = place == places[-1]
            try:
                if not last and (row.get("terminated") or self._cut[place]):
                    raise SparringError("ends its episode, but its agent moves again. Give each its own number.")
                view = self._views.of(row, view) if view or place == places[0] else None  # a chat can have no gaps
                own, memory = self._repeat(view, row, memory)
            except SparringError as error:
                raise row_error(self._steps, place, str(error)) from error
            yield own | {"reward": float(row["reward"]), "terminated": bool(last and self._ended[place])}
        if not self._ended[places[-1]]:
            with suppress(SparringError):  # what came next is then not known
                yield self._sequel(rows[-1], view, memory) | {"reward": 0.0, "terminated": False}

    def _sequel(self, row: Row, view: View | None, memory: Any) -> dict[str, Any]:
        after = {name: row.get(f"next_{name}") for name in ("observation", "legal", "prompt_tokens")}
        following = view and self._views.of(row, view, "next_")
        if (view.actions if view else row.get("legal")) and not (following.actions if following else after["legal"]):
            raise SparringError("does not say which moves were legal next.")
        return self._repeat(following, after | {"agent": row["agent"], "invalid": True}, memory)[0]

    def _repeat(self, view: View | None, row: Row, memory: Any) -> tuple[dict[str, Any], Any]:
        request = Request(view=view, agent=row["agent"], memory=memory) if view else None
        decision = self._policy.repeat(request, row, memory)
        if decision.truncated:
            raise SparringError(
                f"is too long. {decision.truncated} Raise policy.max_context, lower policy.max_new_tokens, or leave "
                "its episode out."
            )
        own = {name: decision.columns[name] for name in _SCORED if name in decision.columns}
        return own | {"agent": row["agent"], "invalid": row["invalid"]}, decision.memory


# The valid actions of a step table, in the form in which a policy scores them.


class Encoded:
    """For a network, which is so quick that reading a table at every step would be most of the work.

    Attributes:
        sizes: At how many positions of each row the policy has a say.
    """

    def __init__(self, policy: Network, steps: Steps, context: LearnerContext) -> None:
        trajectories = check_agents(Trajectories(steps, taught_layout(policy, context), 1.0), context)
        rows = trajectories.rows.take(_valid_rows(trajectories.steps))
        self._policy, self._columns, self.sizes = policy, (*rows.now, rows.action), np.ones(len(rows), np.int64)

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


class Repeated:
    """The same for a language model or a table."""

    def __init__(self, policy: HasLogits, steps: Steps, context: LearnerContext) -> None:
        own = repeated(policy, steps, context.games)
        self._steps = own.take(_valid_rows(own))
        _report_long_replies(policy, self._steps)
        owners = np.repeat(np.arange(len(self._steps)), token_counts(self._steps))
        self.sizes = np.bincount(owners[policy.open_positions(self._steps)], minlength=len(self._steps))

    def backward(self, model: TrainableModel, rows: Ints, divisor: int) -> float:
        return nll_backward(model, self._steps.take(rows), divisor)

    def total_logprob(self, model: TrainableModel) -> float:
        return model.forward(self._steps).logprob.sum().item()


def nll_backward(model: TrainableModel, steps: Steps, divisor: int) -> float:
    """Add the gradient of the actions' negative log-likelihood, over `divisor`. Returns that loss."""

    def nll(batch: MicroBatch) -> tuple[Tensor, dict[str, float]]:
        loss = -batch.logprob.sum() / divisor
        return loss, {"loss": loss.item()}

    return model.forward_backward(steps, nll).metrics["loss"]


def demonstrations(policy: Trainable, steps: Steps, context: LearnerContext) -> Encoded | Repeated:
    if isinstance(policy, Network):
        return Encoded(policy, steps, context)
    if isinstance(policy, HasLogits):
        return Repeated(policy, steps, context)
    raise SparringError("Only hf:NAME, network and trainable-table learn from data.")


def _report_long_replies(policy: HasLogits, steps: Steps) -> None:
    """A model that has learnt them would be cut off, which is an invalid action."""
    lengths, limit = token_counts(steps), getattr(policy, "max_new_tokens", None)
    if limit and (count := int((lengths > limit).sum())):
        logging.getLogger(__name__).warning(
            f"{count:,} of {len(lengths):,} replies are longer than the {limit} tokens that this model may write in "
            f"play. Set policy.max_new_tokens={lengths.max()}."
        )


def _valid_rows(steps: Steps) -> Ints:
    if not len(rows := np.flatnonzero(~steps.flag("invalid"))):
        raise SparringError("Every move in the data, or in its held-out part, is invalid. There is nothing to imitate.")
    return rows
