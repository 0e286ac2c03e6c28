from collections.abc import Mapping

import torch
from torch import Tensor

from sparring.learn.transitions import Transitions


class ReplayBuffer:
    """The latest transitions, first in and first out. It takes memory only as it fills.

    Attributes:
        added: How many there have ever been.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.added = capacity, 0
        self._columns: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> None:
        places = (self.added + torch.arange(len(transitions)))[-self.capacity :] % self.capacity
        self.added += len(transitions)
        for name, new in transitions.columns().items():
            column = self._columns.get(name, new[:0])
            if len(column) < len(self):
                room = min(2 * len(self), self.capacity) - len(column)
                column = torch.cat([column, new.new_zeros(room, *new.shape[1:])])
            self._columns[name] = column.index_copy_(0, places, new[-self.capacity :])

    def sample(self, count: int, draw: torch.Generator) -> Transitions:
        return Transitions.of(self._columns).take(torch.randint(len(self), (count,), generator=draw))

    def state_dict(self) -> dict[str, Tensor]:
        return {"added": torch.tensor(self.added), **{name: x[: len(self)] for name, x in self._columns.items()}}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.added = int(state["added"])
        self._columns = {name: column.clone() for name, column in state.items() if name != "added"}
