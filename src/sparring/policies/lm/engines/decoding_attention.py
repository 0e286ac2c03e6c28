"""The attention of one decoding step, in which replies that begin alike read one copy of those keys and values.

A reply attends to two spans: the prefix that its group shares, and the rest, which is its own. Both are copied out of
the KV cache once, as a step that gathered them would move more bytes than the model's weights have.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparring.policies.lm.engines.prefix_tree import overlaps
from sparring.tables.table import Ints


class Sharing(NamedTuple):
    """Sorted sequences in groups, each of which has its first `depth` tokens in common, or all if it has fewer.

    Attributes:
        size: The tokens of all spans, with their padding.
    """

    size: int
    depth: int
    group: Ints


def sharing(lengths: Ints, common: Ints) -> Sharing:
    """The smallest. `common` is how many tokens each sequence shares with the one before it."""

    def at(depth: int) -> Sharing:
        repeats = (common == lengths) & (common == np.roll(lengths, 1))
        group = np.concatenate([[0], np.cumsum((common < depth)[1:] & ~repeats[1:])])
        return Sharing(int((group[-1] + 1) * depth + len(lengths) * (lengths.max() - depth)), depth, group)

    return min(map(at, np.unique(common).tolist()), key=lambda option: option.size)


class DecodingAttention:
    """Attention for one more token of each reply, `room` times at most.

    Args:
        planes: The KV cache's.
        paths: The slots of each reply's past there, in the order of the sequences.

    Attributes:
        steps: How many have been taken. The caller counts them.
    """

    def __init__(
        self, planes: Mapping[Hashable, Tensor], paths: Sequence[Sequence[int]], room: int, device: torch.device
    ) -> None:
        self.steps, self._planes, self._room, self._device = 0, planes, room, device
        _, depth, self._group = sharing(np.array(list(map(len, paths))), np.array(overlaps(paths)))
        firsts = np.unique(self._group, return_index=True)[1]
        self._shared_slots, shared_mask = self._padded([paths[first][:depth] for first in firsts])
        self._own_slots, own_mask = self._padded([path[depth:] for path in paths])
        self._start = own_mask.shape[1]
        masks = [shared_mask[self._group.tolist()], own_mask, own_mask.new_zeros(len(paths), room)]
        self._mask = torch.cat(masks, 1)[:, None, None]
        self._shared: dict[Hashable, Tensor] = {}  # [groups, kv heads, depth, d]
        self._own: dict[Hashable, Tensor] = {}  # [replies, kv heads, length, d]
        self._lay_out()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (shared_keys, keys), (shared_values, values) = (
            self._spans((layer, "key"), key),
            self._spans((layer, "value"), value),
        )
        query = query.float() * scale  # as in PyTorch's attention: bfloat16 would round a score of 30 to within 0.06
        scores = torch.cat([self._by_group(query, shared_keys.mT), query @ keys.mT], -1)
        weights = scores.add_(self._mask[..., : scores.shape[-1]]).softmax(-1)
        shared, own = weights.split([shared_keys.shape[2], keys.shape[2]], -1)
        return (own @ values).add_(self._by_group(shared, shared_values)).to(value.dtype)

    def added(self) -> dict[Hashable, Tensor]:
        """The keys and values of the steps so far, [replies, kv heads, steps, d]."""
        return {name: plane[:, :, self._start : self._start + self.steps] for name, plane in self._own.items()}

    def drop(self, ended: Sequence[int]) -> list[int]:
        """Move the last replies into the places of those that have ended. Returns the old index of each one left."""
        count = len(self._group) - len(ended)
        order, holes = np.arange(count), [index for index in ended if index < count]
        order[holes] = np.setdiff1d(np.arange(count, len(self._group)), ended)
        if holes:
            target, source = torch.tensor([holes, order[holes].tolist()], device=self._device)
            for plane in (self._mask, *(plane[:, :, : self._start + self.steps] for plane in self._own.values())):
                plane.index_copy_(0, target, plane.index_select(0, source))
        self._own = {name: plane[:count] for name, plane in self._own.items()}
        self._mask, self._group = self._mask[:count], self._group[order]
        if count:
            self._lay_out()
        return order.tolist()

    def _spans(self, name: Hashable, new: Tensor) -> Iterator[Tensor]:
        """The shared span and the own one, which now ends with `new`."""
        if not self.steps:
            plane = self._planes.get(name, new[:0])  # there is none if every prompt is a single token
            self._shared[name] = plane[self._shared_slots].transpose(1, 2).contiguous()
            self._own[name] = new.new_empty(len(new), new.shape[1], self._start + self._room, new.shape[2])
            self._own[name][:, :, : self._start] = plane[self._own_slots].transpose(1, 2)
        own = self._own[name][:, :, : self._start + self.steps + 1]
        own[:, :, -1] = new
        yield from (self._shared[name].float(), own.float())

    def _padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The slots and their mask. The padding is a slot that has been written, so that it is finite."""
        slots = np.full((len(rows), max(map(len, rows))), -1)
        for index, row in enumerate(rows):
            slots[index, : len(row)] = row
        padding = torch.from_numpy(slots < 0).to(self._device)
        slots[slots < 0] = slots.max(initial=0)
        return torch.from_numpy(slots).to(self._device), torch.where(padding, -torch.inf, 0.0)

    def _lay_out(self) -> None:
        """Give each reply a place in [groups, width], so that a group's replies share one product."""
        group, order, rank = self._group, np.argsort(self._group, kind="stable"), np.empty_like(self._group)
        rank[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
        self._width = int(rank.max()) + 1
        places, replies = group * self._width + rank, np.zeros(len(self._shared_slots) * self._width, np.int64)
        replies[places] = np.arange(len(group))
        self._places, self._replies = (torch.from_numpy(x).to(self._device) for x in (places, replies))

    def _by_group(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[replies, kv heads, heads, n] times each reply's group's [kv heads, n, m]."""
        x = x.index_select(0, self._replies).unflatten(0, (len(matrices), self._width)).transpose(1, 2).flatten(2, 3)
        product = (x @ matrices).unflatten(2, (self._width, x.shape[2] // self._width))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self._places)
