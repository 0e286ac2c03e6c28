"""Decoding with one KV cache for each shared prefix.

A reply attends to three spans: what all prompts of the batch share, the rest of its own prompt, which its
group shares, and its own tokens. Only the last is stored once per reply.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.base import Context, Sample, TokenSampler
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.prefix_tree import ROOT, PrefixTree, common_length, packs, walk
from sparring.tables.table import Ints


class KVCache:
    """Keys and values that are carried from turn to turn: an LRU prefix tree of at most `capacity` tokens.

    A token takes one slot in each *plane*: the frozen layers' output, then each layer's keys, then each layer's values.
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

    def recall(self, prompts: Sequence[Tokens], tree: PrefixTree) -> None:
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
        oldest = self._used.min()
        if oldest < self._turn:
            stale = self._used == oldest
            self._slots = {edge: slot for edge, slot in self._slots.items() if not stale[slot]}
            self._free = np.flatnonzero(stale).tolist()
        return bool(self._free)


def decoding_batches(samples: Sequence[Sample], max_new_tokens: int, budget: int) -> Iterator[list[Sample]]:
    """Batches whose cache, with its padding, holds at most `budget` tokens, or else a single sample."""
    batch: list[Sample] = []
    prompts = longest = 0
    for sample in sorted(samples, key=lambda sample: sample.prompt):
        if not batch or sample.prompt != batch[-1].prompt:
            prompts += 1
        longest = max(longest, len(sample.prompt))
        if batch:
            stem = common_length(batch[0].prompt, sample.prompt)
            if stem + prompts * (longest - stem) + (len(batch) + 1) * max_new_tokens > budget:
                yield batch
                batch, prompts, longest = [], 1, len(sample.prompt)
        batch.append(sample)
    if batch:
        yield batch


@torch.no_grad()
def decode(
    decoder: Decoder, samples: Sequence[Sample], sampler: TokenSampler, token_budget: int, kv_cache: KVCache
) -> dict[Context, tuple[Tensor, Tensor]]:
    """Generate a reply into each sample. Returns the frozen layers' output along each prompt and reply."""
    prompts = sorted({sample.prompt for sample in samples})
    number = {prompt: index for index, prompt in enumerate(prompts)}
    owner = np.array([number[sample.prompt] for sample in samples])
    tree = PrefixTree(decoder, range(decoder.depth))
    kv_cache.recall(prompts, tree)
    paths = [path for pack in packs(prompts, token_budget) for path in tree.extend(prompts[pack])]
    carried = any(sample.cache for sample in samples)
    if carried:
        kv_cache.keep(prompts, [0] * len(prompts), partial(_along_prompts, tree, paths))
    cache = _DecodingAttention(tree, paths, common_length(prompts[0], prompts[-1]), owner, sampler.max_new_tokens)
    hidden = tree.hidden[[paths[index][-1] for index in owner]]
    frozen = hidden.new_empty(len(samples), sampler.max_new_tokens, hidden.shape[1])
    live = list(range(len(samples)))
    while True:
        sampler.extend([samples[row] for row in live], decoder.head(hidden))
        going = [index for index, row in enumerate(live) if not samples[row].finish_reason]
        if carried and len(going) < len(live):
            ended = [index for index, row in enumerate(live) if samples[row].finish_reason]
            done = [samples[live[index]] for index in ended]
            planes = partial(_along_replies, cache, frozen, np.array(ended), np.array(live))
            kv_cache.keep([(*s.prompt, *s.tokens[:-1]) for s in done], [len(s.prompt) for s in done], planes)
        if not going:
            break
        if len(going) < len(live):
            live = [live[index] for index in going]
            cache.keep(np.array(going))
        rows = [samples[row] for row in live]
        inputs = torch.tensor([[s.tokens[-1], len(s.prompt) + cache.length] for s in rows], device=decoder.device)
        hidden, frozen[live, cache.length] = decoder.run(inputs[:, 0], inputs[:, 1], cache, tree.layers)
        cache.length += 1
    along = [tree.frozen[path] for path in paths]
    return {
        Context(s.prompt, tuple(s.tokens[:-1])): (along[owner[row]], frozen[row, : len(s.tokens) - 1].clone())
        for row, s in enumerate(samples)
    }


def _along_prompts(tree: PrefixTree, paths: list[list[int]], prompts: list[int], positions: list[int]) -> list[Tensor]:
    nodes = torch.tensor([paths[i][t] for i, t in zip(prompts, positions, strict=True)], device=tree.frozen.device)
    return [plane.index_select(0, nodes) for plane in tree.planes()]


def _along_replies(
    cache: "_DecodingAttention", frozen: Tensor, ended: Ints, live: Ints, replies: list[int], positions: list[int]
) -> list[Tensor]:
    rows = ended[replies]
    keys = [key[rows.tolist(), :, positions] for key, _ in cache.own.values()]
    values = [value[rows.tolist(), :, positions] for _, value in cache.own.values()]
    return [frozen[live[rows].tolist(), positions], *keys, *values]


class _SharedSpan:
    """Keys and values [owners, kv heads, length, d] that several replies read. Each reply has one owner."""

    def __init__(self, nodes: Sequence[Sequence[int]], owner: Ints, device: torch.device) -> None:
        length = max(map(len, nodes))
        self._nodes = torch.tensor([[*row, *[-1] * (length - len(row))] for row in nodes], device=device)
        self._padding = (self._nodes < 0)[:, None, None] if min(map(len, nodes)) < length else None
        self._keys: dict[int, Tensor] = {}
        self._values: dict[int, Tensor] = {}
        self.assign(owner)

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._keys[layer], self._values[layer] = (x[self._nodes].transpose(1, 2).contiguous() for x in (keys, values))

    def assign(self, owner: Ints) -> None:
        """Lay the replies out as [owners, width], so that an owner's replies share one product."""
        self.owner, order, rank = owner, np.argsort(owner, kind="stable"), np.empty_like(owner)
        rank[order] = np.arange(len(owner)) - np.searchsorted(owner[order], owner[order])
        self._width = int(rank.max()) + 1
        slots, replies = owner * self._width + rank, np.zeros(len(self._nodes) * self._width, np.int64)
        replies[slots] = np.arange(len(owner))
        self._slots, self._replies = (torch.from_numpy(x).to(self._nodes.device) for x in (slots, replies))

    def scores(self, layer: int, query: Tensor) -> Tensor:
        scores = self._by_owner(query) @ self._keys[layer].float().mT
        return self._by_reply(scores if self._padding is None else scores.masked_fill_(self._padding, -torch.inf))

    def mix(self, layer: int, weights: Tensor) -> Tensor:
        return self._by_reply(self._by_owner(weights) @ self._values[layer].float())

    def _by_owner(self, x: Tensor) -> Tensor:
        """[replies, kv heads, group, n] -> [owners, kv heads, width * group, n]"""
        return x.index_select(0, self._replies).unflatten(0, (-1, self._width)).transpose(1, 2).flatten(2, 3)

    def _by_reply(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self._width, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._slots)


class _DecodingAttention:
    """The attention of one decoding step. It takes the prompts' keys and values out of `tree`."""

    def __init__(self, tree: PrefixTree, paths: list[list[int]], stem: int, owner: Ints, room: int) -> None:
        self.length = 0
        spans = [([paths[0][:stem]], np.zeros_like(owner)), ([path[stem:] for path in paths], owner)]
        self._shared = [_SharedSpan(nodes, who, tree.hidden.device) for nodes, who in spans if any(nodes)]
        self.own: dict[int, list[Tensor]] = {}  # keys and values, [replies, kv heads, room, d]
        for layer in tree.layers:
            keys, values = tree.keys.pop(layer), tree.values.pop(layer)
            self.own[layer] = [x.new_empty(len(owner), x.shape[1], room, x.shape[2]) for x in (keys, values)]
            for span in self._shared:
                span.store(layer, keys, values)

    def keep(self, rows: Ints) -> None:
        """Drop the other replies, which have finished."""
        for span in self._shared:
            span.assign(span.owner[rows])
        for pair in self.own.values():
            for index, x in enumerate(pair):
                x[: len(rows), :, : self.length] = x[rows, :, : self.length]
                pair[index] = x[: len(rows)]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = (x[:, :, : self.length + 1] for x in self.own[layer])
        keys[:, :, -1], values[:, :, -1] = key, value
        query = query.float() * scale  # as in PyTorch's attention: bfloat16 would round a score of 30 to within 0.06
        scores = [query @ keys.float().mT, *(span.scores(layer, query) for span in self._shared)]
        own, *shared = torch.cat(scores, -1).softmax(-1).split([x.shape[-1] for x in scores], -1)
        output = own @ values.float()
        for span, part in zip(self._shared, shared, strict=True):
            output += span.mix(layer, part)
        return output.to(values.dtype)
