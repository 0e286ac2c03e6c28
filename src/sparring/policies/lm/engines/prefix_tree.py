"""A prefix tree of tokens that have been through the model, so that each prefix is computed once."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.decoder import Decoder
from sparring.tables.table import Ints

ROOT = -1


class PrefixTree:
    """Grows by one forward pass at a time. New nodes attend to old ones, and gradients flow back to them.

    Attributes:
        grows: False if it is extended only once. It then stores no keys, so a layer may be run again.
        keys, values: For each layer that is run, [nodes, kv heads, d].
        hidden, frozen: [nodes, width], the model's final hidden states and the frozen layers' output.
    """

    def __init__(self, decoder: Decoder, layers: range, *, grows: bool = True) -> None:
        self._decoder, self.layers, self.grows = decoder, layers, grows
        self._children: dict[tuple[int, int], int] = {}
        self.keys: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.hidden = self.frozen = torch.empty(0)

    def __len__(self) -> int:
        return len(self._children)

    def fork(self) -> "PrefixTree":
        """A tree that starts with this one's nodes and grows on its own."""
        fork = copy.copy(self)
        fork._children, fork.keys, fork.values = dict(self._children), dict(self.keys), dict(self.values)
        return fork

    def path(self, sequence: Tokens) -> list[int]:
        """The nodes of as much of `sequence` as is in the tree."""
        return walk(self._children, sequence)

    def planes(self) -> list[Tensor]:
        """All that later tokens need of the nodes."""
        return [self.frozen, *self.keys.values(), *self.values.values()]

    def adopt(self, children: dict[tuple[int, int], int], planes: Sequence[Tensor]) -> None:
        """Start with nodes that were computed elsewhere. Their hidden states are not known, and read as 0."""
        self._children, self.frozen, depth = children, planes[0], len(self.layers)
        self.keys = dict(zip(self.layers, planes[1 : 1 + depth], strict=True))
        self.values = dict(zip(self.layers, planes[1 + depth :], strict=True))
        self.hidden = self.frozen.new_zeros(len(children), self._decoder.head.in_features)

    def missing(self, sequences: Sequence[Tokens]) -> int:
        """How many nodes these sorted sequences would add."""
        return sum(len(s) - max(len(self.path(s)), n) for s, n in zip(sequences, _overlaps(sequences), strict=True))

    def extend(self, sequences: Sequence[Tokens], frozen: Callable[[int], Tensor] | None = None) -> list[list[int]]:
        """Add sorted sequences, and return each one's nodes.

        If the tree starts above the frozen layers, `frozen(i)` gives the frozen layers' output along sequence i.
        """
        first, paths, given = len(self), [], []
        new: list[tuple[int, int, int]] = []  # token, position, and a sequence that it lies on
        for index, sequence in enumerate(sequences):
            path = self.path(sequence)
            if frozen and len(path) < len(sequence):
                given.append(frozen(index)[len(path) :])
            for token in sequence[len(path) :]:
                node = first + len(new)
                new.append((token, len(path), index))
                self._children[path[-1] if path else ROOT, token] = node
                path.append(node)
            paths.append(path)
        if new:
            tokens, positions, owners = torch.tensor(new).T.contiguous()
            device = self._decoder.device
            attend = _TreeAttention(self, first, paths, owners.numpy(), device)
            hidden, below = self._decoder.run(
                tokens.to(device), positions.to(device), attend, self.layers, torch.cat(given) if given else None
            )
            self.hidden = torch.cat([self.hidden, hidden]) if first else hidden
            self.frozen = torch.cat([self.frozen, below]) if first else below
        return paths


class _TreeAttention:
    """Attention of the new nodes over their ancestors, in blocks.

    One mask over the whole tree would cost the square of its size. The nodes are in depth-first order, so a
    block of them has few ancestors outside itself, and giving each block only those makes the cost linear.
    """

    def __init__(
        self, tree: PrefixTree, first: int, paths: list[list[int]], owners: Ints, device: torch.device
    ) -> None:
        self._stores = (tree.keys, tree.values) if tree.grows else None
        longest = max(map(len, paths))
        padded, depth = np.full((len(paths), longest), len(tree)), np.zeros(len(tree), np.int64)
        for index, path in enumerate(paths):
            padded[index, : len(path)], depth[path] = path, np.arange(len(path))
        size = max(128 if device.type == "cpu" else 1024, longest // 4)
        self._masks: list[Tensor] = []
        visible = []
        for block in np.array_split(np.arange(first, len(tree)), -(-len(owners) // size)):
            lines = padded[owners[block - first]]  # [block, depth]: the path that each node lies on
            keys = np.unique(lines[lines <= block[:, None]])
            mask = (lines[:, depth[keys]] == keys) & (keys <= block[:, None])
            self._masks.append(torch.from_numpy(np.where(mask, 0, -np.inf).astype(np.float32, "C")).to(device))
            visible.append(keys)
        self._visible = torch.from_numpy(np.concatenate(visible)).to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        blocks = []
        for store, new in zip(self._stores or ({}, {}), (key, value), strict=True):
            store[layer] = torch.cat([store[layer], new]) if layer in store else new
            blocks.append(store[layer].index_select(0, self._visible).split([m.shape[1] for m in self._masks]))
        outputs = []
        for q, k, v, mask in zip(query.split([len(m) for m in self._masks]), *blocks, self._masks, strict=True):
            # The kv heads serve as the batch, so that a group of query heads shares one without a copy.
            k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[2], -1, -1) for x in (k, v))
            if q.device.type != "cpu":  # with a stride of 0 and a mask, CUDA's kernel can read the wrong row of it
                k, v = k.contiguous(), v.contiguous()
            output = scaled_dot_product_attention(q.permute(1, 2, 0, 3), k, v, mask.to(q.dtype), scale=scale)
            outputs.append(output.permute(2, 0, 1, 3))
        return torch.cat(outputs)


def walk(children: Mapping[tuple[int, int], int], sequence: Tokens) -> list[int]:
    """The nodes along a sequence, as far as they go. `children` has each node by its parent and token."""
    nodes, node = [], ROOT
    for token in sequence:
        child = children.get((node, token))
        if child is None:
            break
        nodes.append(child)
        node = child
    return nodes


def common_length(a: Tokens, b: Tokens) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _overlaps(sequences: Sequence[Tokens]) -> list[int]:
    """How many leading tokens each sequence shares with the one before it."""
    return [common_length(a, b) for a, b in zip([(), *sequences], sequences, strict=False)]


def packs(sequences: Sequence[Tokens], budget: int) -> Iterator[slice]:
    """Cut sorted sequences into trees of at most `budget` nodes, or of one sequence where that is longer.

    A sequence takes along those that it begins with, so the turns of a conversation are computed as one.
    What is shared across a cut is computed twice, so each cut is made where that share is smallest.
    """
    shared, start = [*_overlaps(sequences), 0], 0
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
