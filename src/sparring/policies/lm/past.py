"""Keys and values that are carried from one turn of a conversation to the next."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from sparring.policies.lm.chat import Tokens
from sparring.policies.lm.tree import ROOT, Tree, walk


class Past:
    """A prefix tree of at most `capacity` tokens, which drops what was used longest ago.

    A token takes one slot in each *plane*: the trunk's output, then each layer's keys, then each layer's values.
    """

    def __init__(self, capacity: int) -> None:
        self._slots: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._planes: list[Tensor] = []
        self._used = np.zeros(capacity, np.int64)  # never later for a token than for its ancestors
        self._free = list(range(capacity))[::-1]
        self._turn = 0

    def __len__(self) -> int:
        return len(self._slots)

    def next_turn(self, prompts: Iterable[Tokens]) -> None:
        """Nothing that these prompts begin with is dropped until the turn after."""
        self._turn += 1
        for prompt in prompts:
            self._used[walk(self._slots, prompt)] = self._turn

    def recall(self, prompts: Sequence[Tokens], tree: Tree) -> None:
        """Start an empty tree with what is known of the prompts. A last token is left out, as its output is needed."""
        paths = [walk(self._slots, prompt) for prompt in prompts]
        last = {path[-1] for path, prompt in zip(paths, prompts, strict=True) if len(path) == len(prompt)}
        nodes, children = {ROOT: ROOT}, {}
        for path, prompt in zip(paths, prompts, strict=True):
            for parent, slot, token in zip([ROOT, *path], path, prompt, strict=False):
                if slot in last:
                    break
                children[nodes[parent], token] = nodes.setdefault(slot, len(nodes) - 1)
        if children:
            slots = torch.tensor(list(nodes)[1:], device=self._planes[0].device)
            tree.adopt(children, [plane.index_select(0, slots) for plane in self._planes])

    def keep(
        self, sequences: Sequence[Tokens], starts: Sequence[int], planes: Callable[[list[int], list[int]], list[Tensor]]
    ) -> None:
        """Add each sequence from its start on, as far as there is room. `planes` takes sequences and offsets."""
        new = [
            (index, position - start, slot)
            for index, (sequence, start) in enumerate(zip(sequences, starts, strict=True))
            for position, slot in self._claim(sequence, start)
        ]
        if new:
            indices, offsets, slots = map(list, zip(*new, strict=True))
            values = planes(indices, offsets)
            self._planes = self._planes or [x.new_empty(len(self._used), *x.shape[1:]) for x in values]
            places = torch.tensor(slots, device=values[0].device)
            for plane, x in zip(self._planes, values, strict=True):
                plane.index_copy_(0, places, x)

    def _claim(self, sequence: Tokens, start: int) -> list[tuple[int, int]]:
        path = walk(self._slots, sequence)
        self._used[path], known = self._turn, len(path)
        while start <= len(path) < len(sequence) and (self._free or self._make_room()):
            slot = self._slots[path[-1] if path else ROOT, sequence[len(path)]] = self._free.pop()
            self._used[slot] = self._turn
            path.append(slot)
        return list(enumerate(path))[known:]

    def _make_room(self) -> bool:
        if (oldest := self._used.min()) < self._turn:
            stale = self._used == oldest
            self._slots = {edge: slot for edge, slot in self._slots.items() if not stale[slot]}
            self._free = np.flatnonzero(stale).tolist()
        return bool(self._free)
