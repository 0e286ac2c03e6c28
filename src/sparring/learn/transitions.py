"""A step table as the learners for networks see it. Only here is it decided what is bootstrapped."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.games.layout import Layout
from sparring.policies.network.rows import Rows
from sparring.tables import Steps
from sparring.tables.steps import require_actions, row_error
from sparring.tables.table import Ints, combine, first_rows


@dataclass(frozen=True)
class Transitions:
    """Each tensor starts with [rows], or for a team with [steps, agents]. "Next" is the same agent's next decision.

    Attributes:
        discount: What the next state's value is multiplied by: 0 after termination, and gamma after truncation too.
        extra: The columns that the learner has asked for.
    """

    seat: Tensor
    features: Tensor
    legal: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_features: Tensor
    next_legal: Tensor
    global_features: Tensor
    next_global_features: Tensor
    extra: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.seat)

    @property
    def now(self) -> tuple[Tensor, Tensor, Tensor]:
        """What a network's `head` takes."""
        return self.features, self.seat, self.legal

    @property
    def after(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.next_features, self.seat, self.next_legal

    def states(self) -> tuple[Tensor, Tensor]:
        """For a team, [steps, width] now and next: the global features, or else those of all agents."""
        if self.global_features.shape[-1]:
            return self.global_features[:, 0], self.next_global_features[:, 0]
        return self.features.flatten(1), self.next_features.flatten(1)

    def team_target(self, next_value: Tensor) -> Tensor:
        """[steps]: the agents' mean reward, and the team's next value unless all of them have terminated."""
        return self.reward.mean(1) + self.discount.amax(1) * next_value

    def columns(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if name != "extra"} | self.extra

    @classmethod
    def of(cls, columns: dict[str, Tensor]) -> Self:
        extra = {name: x for name, x in columns.items() if name not in cls.__dataclass_fields__}
        return cls(**{name: x for name, x in columns.items() if name not in extra}, extra=extra)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self.of({name: change(x) for name, x in self.columns().items()})

    def take(self, index: Any) -> Self:
        index = torch.as_tensor(index)
        return self.map(lambda x: x.index_select(0, index) if index.ndim == 1 else x[index])

    def sample(self, count: int, draw: torch.Generator) -> Self:
        return self.take(torch.randint(len(self), (count,), generator=draw))

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        columns = [part.columns() for part in parts]
        return cls.of({name: torch.cat([part[name] for part in columns]) for name in columns[0]})


class Trajectories:
    """Rows without an action, such as a try that was invalid, are left out.

    Attributes:
        rows: A transition for each of the `steps`.
        known: Where it is known what came next. That is false for a truncated row without `next_features`.
    """

    def __init__(self, steps: Steps, layout: Layout, gamma: float, extra: Collection[str] = ()) -> None:
        require_actions(steps)
        self.steps = steps = steps.take(~(steps.arrow["action"].is_null().to_numpy() & steps.flag("invalid")))
        self.chain, self._layout, rows = Chain.of(steps), layout, Rows(steps, layout)
        self._next = self.chain.following(np.arange(len(steps)), np.arange(len(steps)))
        ended = steps.flag("terminated") if "terminated" in steps else self.chain.last & ~steps.flag("truncated")
        self._check_ends(ended | steps.flag("truncated"))
        features, (whole, _) = rows.features, rows.vectors("global_features", required=True)
        (after, seen), (whole_after, _) = rows.vectors("next_features"), rows.vectors("next_global_features")
        self.known, last = ~self.chain.last | ended | seen, torch.from_numpy(self.chain.last)[:, None]
        self.rows = Transitions(
            seat=rows.seat,
            features=features,
            legal=rows.legal,
            action=rows.action,
            reward=torch.tensor(steps["reward"], dtype=torch.float32),
            discount=torch.tensor(gamma * ~ended, dtype=torch.float32),
            next_features=after.where(last, features[self._next]),
            next_legal=rows.mask("next_legal").where(last, rows.legal[self._next]),
            global_features=whole,
            next_global_features=whole_after.where(last, whole[self._next]),
            extra={name: _numbers(steps, name) for name in extra},
        )

    @cached_property
    def ticks(self) -> Ints:
        """[steps, agents]: the rows of the actions that were made together."""
        steps, agents, seat = self.steps, self._layout.agents, self.rows.seat.numpy()
        step = combine(steps.ids("group", "episode"), steps.ids("tick") if "tick" in steps else self.chain.index)
        rows = np.full((step.max() + 1, len(agents)), -1)
        rows[step, seat] = np.arange(len(step))
        for index, absent in np.argwhere(rows < 0):
            fault = f"has no row of {agents[absent]} beside it, in episode {steps['episode'][first_rows(step)[index]]}."
            raise row_error(steps, first_rows(step)[index], f"{fault} Here every agent must move on every tick.")
        for row in np.flatnonzero(rows[step, seat] != np.arange(len(step))):
            raise row_error(steps, row, f"is one of two moves of {agents[seat[row]]} on the same tick.")
        return rows

    def check_ticks(self) -> None:
        """Refuse a table in which some agent is missing from a step."""
        _ = self.ticks

    def usable(self, n_step: int = 1, *, team: bool = False) -> Transitions:
        """Those whose sequel is known, each spanning up to `n_step` decisions."""
        rows, end = self.rows, np.arange(len(self.rows))
        reward, discount = rows.reward, rows.discount
        for _ in range(n_step - 1):
            further = ~self.chain.last[end] & self.known[self._next[end]]
            end, moved = np.where(further, self._next[end], end), torch.from_numpy(further)
            reward = reward + moved * discount * rows.reward[end]
            discount = (discount * rows.discount[end]).where(moved, discount)
        after = {name: x[end] for name, x in vars(rows).items() if name.startswith("next_") and n_step > 1}
        spanning = replace(rows, reward=reward, discount=discount, **after)
        return spanning.take(self.ticks[self.known[self.ticks].all(1)] if team else np.flatnonzero(self.known))

    def _check_ends(self, ends: Any) -> None:
        for row in np.flatnonzero(ends & ~self.chain.last):
            fault = "ends its episode, but its agent moves again. Give each episode its own number, or name a group."
            raise row_error(self.steps, row, fault)


def _numbers(steps: Steps, name: str) -> Tensor:
    """NaN where a row has none."""
    if name not in steps:
        return torch.full((len(steps),), torch.nan)
    try:
        return torch.tensor(steps.arrow[name].cast(pa.float32(), safe=False).to_numpy())
    except pa.ArrowException as error:
        raise SparringError(f"The column {name!r} must hold numbers: {error}.") from error
