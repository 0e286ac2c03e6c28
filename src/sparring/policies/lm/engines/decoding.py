"""Generation with continuous batching and prefix caching.

It goes in rounds. A round admits as many replies as fit the budget, runs what the KV cache lacks of their prompts, and
decodes. It ends when its room is used up, or when a quarter of its replies have ended and others wait. So no reply
reserves `max_new_tokens`, and one that has to make way keeps its tokens.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.decoding_attention import DecodingAttention, sharing
from sparring.policies.lm.engines.llama import FusedLayer
from sparring.policies.lm.engines.prefix_cache import PrefixCache
from sparring.policies.lm.engines.prefix_tree import TreeAttention, overlaps

STREAM = "stream"
_LEAST_ROOM = 64  # tokens that a round may add to each reply


class Recording(NamedTuple):
    """Where the decoder's stream is kept for the update, and whether it is that of every trained layer."""

    cache: PrefixCache
    every_layer: bool


@dataclass(eq=False)
class _Row:
    """A reply in a round. All but the last token of its sequence have been run."""

    sample: Sample
    sequence: list[int]
    slots: list[int] = field(default_factory=list)  # in the KV cache
    recorded: list[int] = field(default_factory=list)  # in the recording

    @property
    def past(self) -> Tokens:
        return tuple(self.sequence[:-1])


@dataclass
class Generation:
    """Generates replies for as long as the weights stay the same. After an error, its caches are not to be used."""

    decoder: Decoder
    token_budget: int
    kv_budget: int
    recording: Recording | None = None
    kv_cache: PrefixCache = field(default_factory=lambda: PrefixCache(0))

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample], sampler: TokenSampler) -> None:
        capacity = max(self.kv_budget, max(len(sample.prompt) for sample in samples) + sampler.max_new_tokens)
        if self.kv_cache.capacity < capacity:
            # One long reply runs alone, and a conversation should not outgrow its cache soon.
            self.kv_cache = PrefixCache(capacity if capacity == self.kv_budget else capacity * 5 // 4)
        self.kv_cache.hold({sample.prompt for sample in samples})
        waiting = sorted(samples, key=lambda sample: sample.prompt)
        while waiting:
            written = max(len(sample.tokens) for sample in waiting)
            room = min(max(_LEAST_ROOM, written // 2), sampler.max_new_tokens - min(len(s.tokens) for s in waiting))
            rows = self._admitted(waiting, room)
            self._prefill(rows)
            self._decode(rows, sampler, room, leave_at=len(rows) * 3 // 4 if len(rows) < len(waiting) else 0)
            waiting = [sample for sample in waiting if not sample.finish_reason]

    def _admitted(self, waiting: Sequence[Sample], room: int) -> list[_Row]:
        """The first ones, as many as fit with their padding and at least one, in the order of their sequences."""
        rows = [_Row(sample, [*sample.prompt, *sample.tokens]) for sample in waiting[: self.kv_budget // room + 1]]
        order = np.array(sorted(range(len(rows)), key=lambda index: rows[index].past))
        pasts = [rows[index].past for index in order]
        lengths, common = np.array(list(map(len, pasts))), np.array(overlaps(pasts))

        def size(count: int) -> int:
            chosen = np.flatnonzero(order < count)
            with_previous = np.minimum.reduceat(common[: chosen[-1] + 1], [0, *(chosen[:-1] + 1)])
            return sharing(lengths[chosen], with_previous).size + count * room

        count = max(1, bisect_right(range(1, len(rows) + 1), self.kv_budget, key=size))
        return [rows[index] for index in order[order < count]]

    def _prefill(self, rows: Sequence[_Row]) -> None:
        """Run what the KV cache lacks, `token_budget` tokens at a time."""
        self.kv_cache.hold(row.past for row in rows)
        new = [(row, at) for row in rows for at in self.kv_cache.claim(row.slots, row.past)]
        passes = -(-len(new) // self.token_budget)
        for index in range(passes):
            places = new[index * len(new) // passes : (index + 1) * len(new) // passes]
            paths = [row.slots[: at + 1] for row, at in dict(places).items()]
            slots = [row.slots[at] for row, at in places]
            store = partial(self.kv_cache.write, torch.tensor(slots, device=self.decoder.device))
            self._run(places, TreeAttention(paths, slots, store, self.decoder.device))

    def _decode(self, rows: list[_Row], sampler: TokenSampler, room: int, leave_at: int) -> None:
        attention = DecodingAttention(self.kv_cache.planes, [row.slots for row in rows], room, self.decoder.device)
        fused: dict[int, FusedLayer] = {}
        while len(rows) > leave_at and attention.steps < room:
            hidden = self._run([(row, len(row.sequence) - 1) for row in rows], attention, fused)
            attention.steps += 1
            sampler.extend([row.sample for row in rows], self.decoder.head(hidden))
            for row in rows:
                row.sequence.append(row.sample.tokens[-1])
            if ended := [index for index, row in enumerate(rows) if row.sample.finish_reason]:
                self._cache_replies(rows, [index for index in ended if rows[index].sample.cache], attention)
                rows = [rows[index] for index in attention.drop(ended)]
        self._cache_replies(rows, range(len(rows)), attention)

    def _run(
        self,
        places: Sequence[tuple[_Row, int]],
        attend: TreeAttention | DecodingAttention,
        fused: dict[int, FusedLayer] | None = None,
    ) -> Tensor:
        """The final hidden states at these positions of these rows."""
        decoder, recording = self.decoder, self.recording
        tokens, positions = torch.tensor([(row.sequence[at], at) for row, at in places], device=decoder.device).T
        record = bool(recording and recording.every_layer)
        hidden, stream = decoder.run(tokens, positions, attend, range(decoder.depth), record=record, fused=fused)
        if recording:
            last = dict(places)
            claimed = {row: recording.cache.claim(row.recorded, row.sequence[: at + 1]) for row, at in last.items()}
            if new := [(index, row.recorded[at]) for index, (row, at) in enumerate(places) if at in claimed[row]]:
                indices, slots = torch.tensor(new, device=decoder.device).T
                recording.cache.write(slots, STREAM, stream if len(new) == len(stream) else stream[indices])
        return hidden

    def _cache_replies(self, rows: Sequence[_Row], indices: Sequence[int], attention: DecodingAttention) -> None:
        """Copy what this round has added to some rows into the KV cache."""
        new = []
        for index in indices:
            row, start = rows[index], len(rows[index].slots)
            new += [(index, at - start, row.slots[at]) for at in self.kv_cache.claim(row.slots, row.past)]
        if new:
            which, steps, slots = torch.tensor(new, device=self.decoder.device).T
            for name, plane in attention.added().items():
                self.kv_cache.write(slots, name, plane[which, :, steps])
