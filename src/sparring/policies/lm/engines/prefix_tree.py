"""A prefix tree of tokens that have been through the model, so that each prefix is computed once."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.base import attention_backends
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.llama import FusedLayer

ROOT = -1
Given = Callable[[int, int], Tensor]  # from a sequence's index and a position, the stream from there to its end


class PrefixTree:
    """Grows by one forward pass at a time. New nodes attend to old ones, and gradients flow back to them.

    Attributes:
        grows: False if it is extended only once. It then stores no keys, so a layer may be run again.
        planes: The keys and the values of each layer that is run, [nodes, kv heads, d].
        hidden, stream: The nodes' final hidden states and their stream, as the decoder gives them.
    """

    def __init__(self, decoder: Decoder, layers: range, *, grows: bool = True) -> None:
        self._decoder, self.layers, self.grows = decoder, layers, grows
        self._children: dict[tuple[int, int], int] = {}
        self.planes: dict[Hashable, Tensor] = {}
        self._fused: dict[int, FusedLayer] | None = {} if grows else None
        self.hidden = self.stream = torch.empty(0)

    def __len__(self) -> int:
        return len(self._children)

    def fork(self) -> "PrefixTree":
        """A tree that starts with this one's nodes and grows on its own."""
        fork = copy.copy(self)
        fork._children, fork.planes = dict(self._children), dict(self.planes)
        return fork

    def path(self, sequence: Tokens) -> list[int]:
        """The nodes of as much of `sequence` as is in the tree."""
        return walk(self._children, sequence)

    def missing(self, sequences: Sequence[Tokens]) -> int:
        """How many nodes these sorted sequences would add."""
        return sum(len(s) - max(len(self.path(s)), n) for s, n in zip(sequences, overlaps(sequences), strict=True))

    def extend(self, sequences: Sequence[Tokens], given: Given | None = None) -> list[list[int]]:
        """Add sorted sequences, and return each one's nodes. Above the frozen layers, their stream must be `given`."""
        first, paths, starts = len(self), [], []
        new: list[tuple[int, int]] = []  # token and position
        for index, sequence in enumerate(sequences):
            path = self.path(sequence)
            if len(path) < len(sequence):
                starts.append((index, len(path)))
            for token in sequence[len(path) :]:
                node = self._children[path[-1] if path else ROOT, token] = first + len(new)
                new.append((token, len(path)))
                path.append(node)
            paths.append(path)
        if new:
            device = self._decoder.device
            tokens, positions = torch.tensor(new, device=device).T
            attend = TreeAttention(paths, range(first, len(self)), self._store if self.grows else None, device)
            stream = _joined((given(index, start) for index, start in starts), len(new)) if given else None
            hidden, stream = self._decoder.run(tokens, positions, attend, self.layers, stream, fused=self._fused)
            self.hidden = torch.cat([self.hidden, hidden]) if first else hidden
            self.stream = torch.cat([self.stream, stream]) if first else stream
        return paths

    def _store(self, name: Hashable, new: Tensor) -> Tensor:
        self.planes[name] = torch.cat([self.planes[name], new]) if name in self.planes else new
        return self.planes[name]


class TreeAttention:
    """Attention of a tree's new nodes over their ancestors, in blocks.

    One mask over the whole tree would cost the square of its size. In depth-first order, a run of nodes has few
    ancestors outside itself, and giving each block only those makes the cost linear.

    Args:
        paths: The nodes along each of some sorted sequences.
        new: Those that are run now, in the order in which they first appear.
        store: Takes a plane's name and its entries for the new nodes, and returns the whole plane. None if all are new.
    """

    def __init__(
        self,
        paths: Sequence[Sequence[int]],
        new: Sequence[int],
        store: Callable[[Hashable, Tensor], Tensor] | None,
        device: torch.device,
    ) -> None:
        self._store = store
        along = np.concatenate(paths).astype(np.int64)
        _, first = np.unique(along, return_index=True)
        _, from_end = np.unique(along[::-1], return_index=True)
        order, sequence = np.argsort(first), np.repeat(np.arange(len(paths)), list(map(len, paths)))
        # In depth-first order: each node, and the first and the last sequence that go through it.
        nodes, begins, ends = along[first[order]], sequence[first[order]], sequence[::-1][from_end[order]]
        queries = np.flatnonzero(np.isin(nodes, new))
        size = max(128 if device.type == "cpu" else 1024, max(map(len, paths)) // 4)
        blocks = (queries - queries[0]) * -(-(np.ptp(queries) + 1) // size) // (np.ptp(queries) + 1)
        self._masks: list[Tensor] = []
        visible = []
        for block in np.split(queries, np.flatnonzero(np.diff(blocks)) + 1):
            keys = np.flatnonzero(ends[: block[-1] + 1] >= begins[block[0]])
            query, begin = torch.from_numpy(np.stack([block, begins[block]])).to(device)[:, :, None]
            key, end = torch.from_numpy(np.stack([keys, ends[keys]])).to(device)
            self._masks.append(torch.where((key <= query) & (begin <= end), 0.0, -torch.inf))
            visible.append(nodes[keys])
        self._visible = torch.from_numpy(np.concatenate(visible)).to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._store:
            key, value = self._store((layer, "key"), key), self._store((layer, "value"), value)
        keys, values = (x.index_select(0, self._visible).split([m.shape[1] for m in self._masks]) for x in (key, value))
        outputs = []
        for q, k, v, mask in zip(query.split([len(m) for m in self._masks]), keys, values, self._masks, strict=True):
            # The kv heads serve as the batch, so that a group of query heads shares one without a copy.
            k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[2], -1, -1) for x in (k, v))
            if q.device.type != "cpu":  # with a stride of 0 and a mask, CUDA's kernel can read the wrong row of it
                k, v = k.contiguous(), v.contiguous()
            with attention_backends(q.device):
                output = scaled_dot_product_attention(q.permute(1, 2, 0, 3), k, v, mask.to(q.dtype), scale=scale)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs)


def _joined(parts: Iterator[Tensor], rows: int) -> Tensor:
    """`torch.cat`, without all of its parts in memory at once."""
    first = next(parts)
    whole, end = first.new_empty(rows, *first.shape[1:]), 0
    for part in chain([first], parts):
        whole[end : end + len(part)] = part
        end += len(part)
    return whole


def walk(children: Mapping[tuple[int, int], int], sequence: Sequence[int]) -> list[int]:
    """The nodes along a sequence, as far as they go. `children` has each node by its parent and token."""
    nodes, node = [], ROOT
    for token in sequence:
        child = children.get((node, token))
        if child is None:
            break
        nodes.append(child)
        node = child
    return nodes


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def overlaps(sequences: Sequence[Sequence[int]]) -> list[int]:
    """How many leading tokens each sequence shares with the one before it."""
    return [common_length(a, b) for a, b in zip([(), *sequences], sequences, strict=False)]


def packs(sequences: Sequence[Tokens], budget: int) -> Iterator[slice]:
    """Cut sorted sequences into trees of at most `budget` nodes, or of one sequence where that is longer.

    A sequence takes along those that it begins with, so the turns of a conversation are computed as one.
    What is shared across a cut is computed twice, so each cut is made where that share is smallest.
    """
    shared, start = [*overlaps(sequences), 0], 0
    while start < len(sequences):
        size, cut, waste = len(sequences[start]), start + 1, 1.0
        for end in range(start + 1, len(sequences) + 1):
            if shared[end] / size <= waste:
                cut, waste = end, shared[end] / size
            if end == len(sequences):
                break
            size += len(sequences[end]) - shared[end]
            if size > max(budget, len(sequences[end])):
                break
        yield slice(start, cut)
        start = cut
