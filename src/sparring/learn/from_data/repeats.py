"""Any policy's rows, as if the policy in training had made the same moves."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from sparring.credit.chain import Chain
from sparring.errors import SparringError
from sparring.games import Game, View
from sparring.games.interface import players_of
from sparring.learn.from_data.views import Row, Views, is_recorded
from sparring.policies.interface import HasLogits, Request
from sparring.tables import Steps
from sparring.tables.steps import row_error

_SCORED = ("observation", "action", "legal", "prompt_tokens", "tokens", "forced_tokens", "blank")
_SHOWN = ("view", "messages", "prompt_tokens", "action", "response")


def repeated(policy: HasLogits, steps: Steps, games: Sequence[Game]) -> Steps:
    """The rows that the policy can score, trajectory by trajectory. Each of those is an `episode`.

    A `blank` row, which is `invalid` too, stands only for its state: the one after a truncated row, where the table
    has it, or one in which a move was made that the policy cannot make.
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
            return  # the context was full before the first move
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
