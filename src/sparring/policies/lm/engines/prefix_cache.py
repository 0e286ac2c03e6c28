"""What sampling has computed for each token, kept by its prefix: the KV cache, and the stream for the update."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sparring.policies.lm.engines.prefix_tree import ROOT, walk

_FIRST_SIZE = 16_384


class PrefixCache:
    """An LRU prefix tree of at most `capacity` tokens. A token has one slot, which is a row in each plane.

    Attributes:
        planes: By name, [slots, ...]. They grow with use.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.planes: dict[Hashable, Tensor] = {}
        self._slots: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._used = np.zeros(capacity, np.int64)  # never later for a token than for its ancestors
        self._free: Iterator[int] = iter(range(capacity))
        self._time = self._needed = 0

    def __len__(self) -> int:
        return len(self._slots)

    def path(self, sequence: Sequence[int]) -> list[int]:
        """The slots of as much of the sequence as is here."""
        return walk(self._slots, sequence)

    def hold(self, sequences: Iterable[Sequence[int]]) -> None:
        """Until the next call, drop only what these sequences do not begin with. Before the first, drop nothing."""
        self._time += 1
        for sequence in sequences if self._slots else ():
            self._used[self.path(sequence)] = self._time

    def claim(self, path: list[int], sequence: Sequence[int]) -> range:
        """Lengthen the path along its sequence, as far as there is room. Returns the positions that must be written."""
        while len(path) < len(sequence):
            slot = self._slots.get((path[-1] if path else ROOT, sequence[len(path)]))
            if slot is None:
                break
            self._used[slot] = self._time
            path.append(slot)
        known = len(path)
        while len(path) < len(sequence) and (slot := self._free_slot()) is not None:
            self._slots[path[-1] if path else ROOT, sequence[len(path)]] = slot
            self._used[slot] = self._time
            self._needed = max(self._needed, slot + 1)
            path.append(slot)
        return range(known, len(path))

    def write(self, slots: Tensor, name: Hashable, rows: Tensor) -> Tensor:
        """Returns the whole plane."""
        plane = self.planes.get(name, rows[:0])
        if len(plane) < self._needed:
            size = min(self.capacity, max(_FIRST_SIZE, 2 * self._needed))
            self.planes[name] = rows.new_empty(size, *rows.shape[1:])
            self.planes[name][: len(plane)] = plane
        return self.planes[name].index_copy_(0, slots, rows)

    def read(self, slots: Sequence[int], name: Hashable) -> Tensor:
        return self.planes[name].index_select(0, torch.tensor(slots, device=self.planes[name].device))

    def _free_slot(self) -> int | None:
        slot = next(self._free, None)
        if slot is None and self._time and (oldest := self._used.min()) < self._time:
            stale = self._used == oldest
            self._slots = {edge: slot for edge, slot in self._slots.items() if not stale[slot]}
            self._free = iter(np.flatnonzero(stale).tolist())
            return next(self._free)
        return slot
