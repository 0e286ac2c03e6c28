"""Transitions as tensors, and their replay buffer. Only here is it decided what the networks' learners bootstrap."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.games.layout import Layout
from sparring.policies.network.rows import EncodedRows, refuse_rows
from sparring.tables import Steps
from sparring.tables.steps import require_actions, row_error
from sparring.tables.table import Ints, combine, first_rows

_ACTS_AFTER_THE_END = "ends its episode, but its agent acts again. Give each episode its own number, or name a group."


@dataclass(frozen=True)
class Transitions:
    """A batch of (s, a, r, s') transitions, where s' is the same agent's next decision.

    Each tensor starts with [rows], or for a team with [steps, agents].

    Attributes:
        seat: The agent's index among the game's agents.
        features, next_features: [..., width] what it observes.
        legal, next_legal: [..., actions] which listed actions are legal.
        action: An index among the listed actions, or [..., size] a point of the box, scaled to lie within -1 and 1.
        reward: What the agent gets until s'. A learner may give it one more axis, for the reward's parts.
        discount: What the value of s' is multiplied by: 0 after termination, and gamma after truncation too.
        global_features, next_global_features: [..., width] the game's state, if it gives one.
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
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The features, seat and legal actions, which a network's `head` takes."""
        return self.features, self.seat, self.legal

    @property
    def next_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The same for the next state."""
        return self.next_features, self.seat, self.next_legal

    def states(self) -> tuple[Tensor, Tensor]:
        """For a team, [steps, width] now and next: the global features, or else those of all agents."""
        if self.global_features.shape[-1]:
            return self.global_features[:, 0], self.next_global_features[:, 0]
        return self.features.flatten(1), self.next_features.flatten(1)

    def team_target(self, next_value: Tensor) -> Tensor:
        """[steps]: the agents' mean reward, and the team's next value unless all of them have terminated.

        Where the reward has parts, it and `next_value` are [parts, steps].
        """
        return self.reward.mean(1).t() + self.discount.amax(1) * next_value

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

    def sample(self, count: int, generator: torch.Generator) -> Self:
        return self.take(torch.randint(len(self), (count,), generator=generator))

    @classmethod
    def joined(cls, *parts: Self) -> Self:
        columns = [part.columns() for part in parts]
        return cls.of({name: torch.cat([part[name] for part in columns]) for name in columns[0]})


class Trajectories:
    """A step table as one transition for each row. Rows without an action, such as invalid tries, are left out.

    Attributes:
        rows: A transition for each of the `steps`.
        chain: Their order along each agent's trajectory: `split()` gives the rows of each, and `index` a row's place.
        known: Where it is known what came next. That is false for a truncated row without `next_features`.
    """

    def __init__(self, steps: Steps, layout: Layout, gamma: float, extra: Collection[str] = ()) -> None:
        require_actions(steps)
        self.steps = steps = steps.take(~(steps.arrow["action"].is_null().to_numpy() & steps.flag("invalid")))
        self.chain, self._layout, rows = Chain.of(steps), layout, EncodedRows(steps, layout)
        self._next = self.chain.following(np.arange(len(steps)), np.arange(len(steps)))
        ended, features = terminal_rows(steps, self.chain), rows.features
        state, _ = rows.vectors("global_features", required=True)
        final_features, has_final = rows.vectors("next_features")
        final_state, _ = rows.vectors("next_global_features")
        self.known = ~self.chain.last | ended | has_final
        last = torch.from_numpy(self.chain.last)[:, None]
        self.rows = Transitions(
            seat=rows.seat,
            features=features,
            legal=rows.legal,
            action=rows.action,
            reward=torch.tensor(steps["reward"], dtype=torch.float32),
            discount=torch.tensor(gamma * ~ended, dtype=torch.float32),
            next_features=final_features.where(last, features[self._next]),
            next_legal=rows.mask("next_legal").where(last, rows.legal[self._next]),
            global_features=state,
            next_global_features=final_state.where(last, state[self._next]),
            extra={name: _numbers(steps, name) for name in extra},
        )

    @cached_property
    def joint_steps(self) -> Ints:
        """[steps, agents]: the rows of the actions that were taken together."""
        steps, agents, seat = self.steps, self._layout.agents, self.rows.seat.numpy()
        step = combine(steps.ids("group", "episode"), steps.ids("tick") if "tick" in steps else self.chain.index)
        rows = np.full((step.max() + 1, len(agents)), -1)
        rows[step, seat] = np.arange(len(step))
        if (rows < 0).any():
            index, absent = np.argwhere(rows < 0)[0]
            row = first_rows(step)[index]
            fault = f"has no row of {agents[absent]} beside it, in episode {steps['episode'][row]}."
            raise row_error(steps, row, f"{fault} Here every agent must act in every step.")
        doubled = rows[step, seat] != np.arange(len(step))
        refuse_rows(steps, doubled, lambda row: f"is one of two actions of {agents[seat[row]]} in the same step.")
        return rows

    def transitions(self, n_step: int = 1, *, team: bool = False) -> Transitions:
        """The n-step transitions of the rows whose next state is known."""
        rows, end = self.rows, np.arange(len(self.rows))
        reward, discount = rows.reward, rows.discount
        for _ in range(n_step - 1):
            further = ~self.chain.last[end] & self.known[self._next[end]]
            end, extended = np.where(further, self._next[end], end), torch.from_numpy(further)
            reward = reward + (extended * discount * rows.reward[end].t()).t()  # it may be [rows, parts]
            discount = (discount * rows.discount[end]).where(extended, discount)
        after = {name: x[end] for name, x in vars(rows).items() if name.startswith("next_") and n_step > 1}
        spanning = replace(rows, reward=reward, discount=discount, **after)
        return spanning.take(
            self.joint_steps[self.known[self.joint_steps].all(1)] if team else np.flatnonzero(self.known)
        )


def terminal_rows(steps: Steps, chain: Chain) -> NDArray[np.bool_]:
    """The rows at which a trajectory terminates: without that column, each last one that is not truncated."""
    ended = steps.flag("terminated") if "terminated" in steps else chain.last & ~steps.flag("truncated")
    refuse_rows(steps, (ended | steps.flag("truncated")) & ~chain.last, lambda row: _ACTS_AFTER_THE_END)
    return ended


def _numbers(steps: Steps, name: str) -> Tensor:
    """A numeric column, with NaN where a row has no value."""
    if name not in steps:
        return torch.full((len(steps),), torch.nan)
    try:
        return torch.tensor(steps.arrow[name].cast(pa.float32(), safe=False).to_numpy())
    except pa.ArrowException as error:
        raise SparringError(f"The column {name!r} must hold numbers: {error}.") from error


class ReplayBuffer:
    """A first-in, first-out replay buffer of transitions. It takes memory only as it fills.

    Attributes:
        added: How many transitions it has ever been given.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.added = capacity, 0
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> None:
        """Add these, over the oldest if it is full."""
        places = (self.added + torch.arange(len(transitions)))[-self.capacity :] % self.capacity
        self.added += len(transitions)
        for name, new in transitions.columns().items():
            column = self._columns.get(name, new[:0])
            if len(column) < len(self):
                room = min(2 * len(self), self.capacity) - len(column)
                column = torch.cat([column, new.new_zeros(room, *new.shape[1:])])
            self._columns[name] = column.index_copy_(0, places, new[-self.capacity :])

    def sample(self, count: int, generator: torch.Generator) -> Transitions:
        """Draw so many uniformly, with replacement."""
        return Transitions.of(self._columns).take(torch.randint(len(self), (count,), generator=generator))

    def state_dict(self) -> dict[str, Tensor]:
        return {"added": torch.tensor(self.added), **{name: x[: len(self)] for name, x in self._columns.items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.added = int(state["added"])
        self._columns = {name: column.clone() for name, column in state.items() if name != "added"}
