"""The attention of one decoding step, in which replies that begin alike read one copy of those keys and values.

A reply attends to two spans: the prefix that its group shares, and the rest, which is its own. Both are copied out of
the KV cache once, as a step that gathered them would move more bytes than the model's weights have.
"""

from collections.abc import Hashable, Mapping, Sequence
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
        self._mask = torch.cat(masks, 1)[:, None]
        self._shared: dict[Hashable, Tensor] = {}  # [groups * kv heads, depth, d]
        self._own: dict[Hashable, Tensor] = {}  # [replies, kv heads, length, d]
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of kv heads

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        shared_keys, keys = self._spans((layer, "key"), key)
        shared_values, values = self._spans((layer, "value"), value)
        replies, kv_heads, heads, _ = query.shape
        # In float32, as in PyTorch's attention: bfloat16 would round a score of 30 to within 0.06.
        query = (query.float() * scale).reshape(len(keys), heads, -1)
        scores = torch.cat([self._by_group(query, shared_keys.mT, kv_heads), query.bmm(keys.mT)], -1)
        length = scores.shape[-1]
        scores.view(replies, -1, length).add_(self._mask.narrow(2, 0, length))
        shared, own = scores.softmax(-1).split([shared_keys.shape[1], keys.shape[1]], -1)
        output = self._by_group(shared, shared_values, kv_heads).baddbmm_(own, values)
        return output.view(replies, kv_heads, heads, -1).to(value.dtype)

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
        self._layouts.clear()
        return order.tolist()

    def _spans(self, name: Hashable, new: Tensor) -> tuple[Tensor, Tensor]:
        """The shared span and the own one, which now ends with `new`. Both have the kv heads in their first axis."""
        if not self.steps:
            plane = self._planes.get(name, new[:0])  # there is none if every prompt is a single token
            self._shared[name] = _gathered(plane, self._shared_slots).contiguous().flatten(0, 1)
            self._own[name] = new.new_empty(len(new), new.shape[1], self._start + self._room, new.shape[2])
            self._own[name][:, :, : self._start] = _gathered(plane, self._own_slots)
        own, last = self._own[name], self._start + self.steps
        own.select(2, last).copy_(new)
        return self._shared[name].float(), own.flatten(0, 1).narrow(1, 0, last + 1).float()

    def _padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The slots and their mask. The padding is a slot that has been written, so that it is finite."""
        slots = np.full((len(rows), max(map(len, rows))), -1)
        for index, row in enumerate(rows):
            slots[index, : len(row)] = row
        padding = torch.from_numpy(slots < 0).to(self._device)
        slots[slots < 0] = slots.max(initial=0)
        return torch.from_numpy(slots).to(self._device), torch.where(padding, -torch.inf, 0.0)

    def _by_group(self, x: Tensor, matrices: Tensor, kv_heads: int) -> Tensor:
        """[replies * kv heads, heads, n] times each reply's group's [n, m]. A group's replies share one product."""
        if kv_heads not in self._layouts:
            self._layouts[kv_heads] = self._layout(kv_heads)
        sources, places = self._layouts[kv_heads]
        heads, (count, inner, outer) = x.shape[1], matrices.shape
        product = x.index_select(0, sources).view(count, len(sources) // count * heads, inner).bmm(matrices)
        return product.view(len(sources), heads, outer).index_select(0, places)

    def _layout(self, kv_heads: int) -> tuple[Tensor, Tensor]:
        """The maps from [groups, kv heads, the largest group's replies] to [replies, kv heads], and back."""
        group, order, rank = self._group, np.argsort(self._group, kind="stable"), np.empty_like(self._group)
        rank[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
        width = rank.max() + 1
        places = ((group[:, None] * kv_heads + np.arange(kv_heads)) * width + rank[:, None]).ravel()
        sources = np.zeros(len(self._shared_slots) * kv_heads * width, np.int64)
        sources[places] = np.arange(len(places))
        return torch.from_numpy(sources).to(self._device), torch.from_numpy(places).to(self._device)


def _gathered(plane: Tensor, slots: Tensor) -> Tensor:
    """[rows, kv heads, length, d] for [rows, length] slots."""
    return plane.index_select(0, slots.flatten()).view(*slots.shape, *plane.shape[1:]).transpose(1, 2)
