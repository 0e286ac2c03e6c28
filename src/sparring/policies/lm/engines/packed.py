"""The packed engine: prefix sharing, with sequences packed into prefix trees in sampling and in the update."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparring.policies.chat.renderer import Tokens
from sparring.policies.lm.engines.base import Context, Features, Sample, TokenSampler
from sparring.policies.lm.engines.budgets import is_out_of_memory
from sparring.policies.lm.engines.decoder import Decoder, Unsupported
from sparring.policies.lm.engines.decoding import STREAM, Generation, Recording
from sparring.policies.lm.engines.linear import pack_frozen_weights
from sparring.policies.lm.engines.padded import Padded, activation_checkpointing
from sparring.policies.lm.engines.prefix_cache import PrefixCache
from sparring.policies.lm.engines.prefix_tree import Given, PrefixTree, packs

_MOST_REPLAYED = 2  # times the token budget


class _Entry(NamedTuple):
    value: Any
    size: int  # in bytes


class FrozenLayerCache:
    """An LRU cache, of `budget` bytes, of the frozen lower layers' output for contexts that have choices.

    Float rounding depends on the shape of a batch, and a resumed run starts with an empty cache. So a value
    is always computed in the same two passes, whatever else is asked for: the prompt's first message (the
    rules, which many prompts share), and then the rest of the prompt with all of its choices.
    """

    def __init__(self, decoder: Decoder, budget: int, ends: Collection[int]) -> None:
        self._decoder, self._budget, self._ends = decoder, budget, ends
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self.size = 0

    @torch.no_grad()
    def __call__(self, context: Context) -> Tensor:
        """[tokens, 1, width]: the frozen layers' output along the context."""
        assert context.choices is not None
        ends = [index + 1 for index, token in enumerate(context.prompt) if token in self._ends]
        rules = context.prompt[: ends[0]] if len(ends) > 1 else ()
        forks = tuple(sorted(context.choices.forks))
        stem: PrefixTree = self._get(rules, lambda: self._stem(rules))
        rest, nodes = self._get((context.prompt, forks), lambda: self._rest(stem, context.prompt, forks))
        along = [rest[: len(context.prompt) - len(stem)], rest[nodes[context.reply]]]
        return torch.cat([stem.stream, *along] if rules else along)

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0

    def _stem(self, rules: Tokens) -> _Entry:
        tree = PrefixTree(self._decoder, range(self._decoder.frozen_depth))
        tree.extend([rules])
        return _Entry(tree, sum(x.nbytes for x in (tree.hidden, tree.stream, *tree.planes.values())))

    def _rest(self, stem: PrefixTree, prompt: Tokens, forks: tuple[Tokens, ...]) -> _Entry:
        tree = stem.fork()
        paths = tree.extend([prompt + fork for fork in forks])
        rest = tree.stream[len(stem) :].clone()
        nodes = {fork: [n - len(stem) for n in path[len(prompt) :]] for fork, path in zip(forks, paths, strict=True)}
        return _Entry((rest, nodes), rest.nbytes)

    def _get(self, key: Hashable, compute: Callable[[], _Entry]) -> Any:
        if key not in self._entries:
            self._entries[key] = compute()
            self.size += self._entries[key].size
        self._entries.move_to_end(key)
        value = self._entries[key].value
        while self.size > self._budget:
            _, oldest = self._entries.popitem(last=False)
            self.size -= oldest.size
        return value


class Packed:
    """The engine with prefix sharing. Raises `Unsupported` for a model on which it would not match padded rows."""

    def __init__(self, padded: Padded, cache_bytes: int, ends: Collection[int], *, sharded: bool = False) -> None:
        """A `sharded` model's weights come and go, so they are not copied, and no layer is run out of its turn."""
        self._padded, self._budget, self._cache_bytes = padded, padded.token_budget, cache_bytes
        self._decoder = decoder = Decoder(padded.model)
        if not sharded:
            pack_frozen_weights(decoder.linear_groups)
        self._all, self._top = range(decoder.depth), range(decoder.frozen_depth, decoder.depth)
        self._frozen_budget = cache_bytes if decoder.frozen_depth else 0
        self._replays = decoder.fused and not sharded
        self._keeps_graph = padded.longest_stored >= self._budget  # one that grows turn by turn cannot be run again
        self.frozen_cache = FrozenLayerCache(decoder, self._frozen_budget, ends)
        self.reset()
        try:
            self._check_head()
            self._check_tree()
        except Unsupported:
            raise
        except Exception as error:  # a model's own code can raise anything, and the padded engine may still work
            if is_out_of_memory(error):
                raise
            raise Unsupported(f"its layers cannot be run on a tree ({error!r})") from error

    def reset(self, *, learning: bool = False) -> None:
        self._learning = learning
        # What sampling has computed at these weights. While learning it has a graph, which the update uses.
        self._kept = PrefixTree(self._decoder, self._top if self._frozen_budget else self._all)
        records = learning and (self._replays or self._decoder.frozen_depth > 0)
        width = self._decoder.head.in_features * self._padded.model.dtype.itemsize
        self._streams = PrefixCache(
            self._cache_bytes // (width * (1 + len(self._top) * self._replays)) if records else 0
        )
        recording = Recording(self._streams, self._replays) if self._streams.capacity else None
        self._generation = Generation(self._decoder, self._budget, self._padded.kv_budget, recording)

    def forward(self, contexts: Sequence[Context], *, sampling: bool = False) -> Iterator[Features]:
        beyond_window = [context for context in contexts if len(context.tokens) > self._decoder.reach]
        contexts = sorted((c for c in contexts if len(c.tokens) <= self._decoder.reach), key=lambda c: c.tokens)
        if self._learning and torch.is_grad_enabled() and not sampling:
            self._learning = False  # the weights are about to change, so this works once
            self._generation = Generation(self._decoder, self._budget, self._padded.kv_budget)  # to free its KV cache
            contexts = yield from self._use_kept(contexts)
            contexts = yield from self._replay(contexts)
        for pack in packs([context.tokens for context in contexts], self._budget):
            yield self._sample(contexts[pack]) if sampling else self._score(contexts[pack])
        yield from self._padded.forward(beyond_window)

    def generate(self, samples: Sequence[Sample], sampler: TokenSampler) -> None:
        longest = self._decoder.reach - sampler.max_new_tokens
        self._padded.generate([sample for sample in samples if len(sample.prompt) > longest], sampler)
        if within_window := [sample for sample in samples if len(sample.prompt) <= longest]:
            try:
                self._generation(within_window, sampler)
            except BaseException:
                self.reset(learning=self._learning)
                raise

    def _use_kept(self, contexts: list[Context]) -> Generator[Features, None, list[Context]]:
        """Serve what sampling has left a graph for, and return the other contexts."""
        tree, self._kept = self._kept, PrefixTree(self._decoder, self._kept.layers)
        paths = {context: tree.path(context.tokens) for context in contexts if self._keeps_graph}
        whole = {context: path for context, path in paths.items() if len(path) == len(context.tokens)}
        if whole:
            yield self._features(tree, list(whole), list(whole.values()))
        return [context for context in contexts if context not in whole]

    def _replay(self, contexts: list[Context]) -> Generator[Features, None, list[Context]]:
        """Serve what generation has recorded each layer's output for, and return the other contexts.

        One layer's activations exist at a time, so a pass has room for more tokens, and shares more prefixes.
        """
        whole = [context for context in contexts if self._replays and self._was_generated(context)]
        for pack in packs([context.tokens for context in whole], self._budget * min(_MOST_REPLAYED, len(self._top))):
            tree = PrefixTree(self._decoder, self._top, grows=False)
            paths = tree.extend([context.tokens for context in whole[pack]], partial(self._recorded, whole[pack]))
            yield self._features(tree, whole[pack], paths)
        served = set(whole)
        return [context for context in contexts if context not in served]

    def _sample(self, contexts: Sequence[Context]) -> Features:
        sequences = [context.tokens for context in contexts]
        fits = len(self._kept) + self._kept.missing(sequences) <= self._budget
        tree = self._kept.fork()
        with torch.set_grad_enabled(fits and self._learning and self._keeps_graph):
            paths = tree.extend(sequences, self._frozen_outputs(contexts))
        if fits:
            self._kept = tree
        return self._features(tree, contexts, paths)

    def _score(self, contexts: Sequence[Context]) -> Features:
        frozen, sequences = self._frozen_outputs(contexts), [context.tokens for context in contexts]
        tree = PrefixTree(self._decoder, self._top if frozen else self._all, grows=False)
        with activation_checkpointing(self._padded.model, wanted=tree.missing(sequences) > self._padded.longest_stored):
            paths = tree.extend(sequences, frozen)
        return self._features(tree, contexts, paths)

    def _frozen_outputs(self, contexts: Sequence[Context]) -> Given | None:
        if self._frozen_budget and all(context.choices for context in contexts):
            return lambda index, start: self.frozen_cache(contexts[index])[start:]
        if self._frozen_budget and all(map(self._was_generated, contexts)):
            return lambda index, start: self._recorded(contexts, index, start)[:, :1]
        return None

    def _was_generated(self, context: Context) -> bool:
        return len(self._streams.path(context.tokens)) == len(context.tokens)

    def _recorded(self, contexts: Sequence[Context], index: int, start: int) -> Tensor:
        return self._streams.read(self._streams.path(contexts[index].tokens)[start:], STREAM)

    def _features(self, tree: PrefixTree, contexts: Sequence[Context], paths: Sequence[list[int]]) -> Features:
        rows = [path[len(context.prompt) - 1 :] for context, path in zip(contexts, paths, strict=True)]
        return Features(contexts, rows, tree.hidden, self._decoder.head)

    @torch.no_grad()
    def _check_head(self) -> None:
        """This engine calls the head alone. A cap or a scale after it may show only on large logits."""
        head, model = self._decoder.head, self._padded.model
        large = torch.linspace(-1000, 1000, head.out_features, device=model.device)
        with head.register_forward_hook(lambda module, inputs, output: large.expand_as(output).clone()):
            logits = model(input_ids=torch.tensor([[5]], device=model.device), use_cache=False).logits
        if not torch.equal(logits.flatten(), large):
            raise Unsupported("it caps or scales its logits")

    @torch.no_grad()
    def _check_tree(self) -> None:
        """Compare the two engines on a small tree, which catches what no list of architectures could.

        It has 65 nodes if the window allows, as attention kernels have gone wrong just past a multiple of 64.
        """
        decoder = self._decoder
        long = tuple(8 + index % 7 for index in range(int(min(63, decoder.reach)) - 1))
        contexts = [Context((5,), (6, 7)), Context((5,), long)]
        sequences = [context.tokens for context in contexts]
        below, above = PrefixTree(decoder, range(decoder.frozen_depth)), PrefixTree(decoder, self._top)
        paths = below.extend(sequences)
        above.extend(sequences, lambda index, start: below.stream[paths[index][start:]])
        expected = torch.cat([features.values for context in contexts for features in self._padded.forward([context])])
        logits = decoder.head(above.hidden[paths[0] + paths[1]])
        tolerance = max(1e-4, 8 * torch.finfo(above.hidden.dtype).eps) * expected.abs().max()
        if not (logits - expected).abs().max() <= tolerance:
            raise Unsupported("a tree gives other logits than padded rows do")
