"""The frozen lower layers' output, kept from update to update."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from sparring.policies.lm.chat import Tokens
from sparring.policies.lm.decoder import Decoder
from sparring.policies.lm.engine import Context
from sparring.policies.lm.tree import Tree


class TrunkCache:
    """Serves contexts that have choices, and drops what was used longest ago to stay within `budget` bytes.

    Float rounding depends on the shape of a batch, and a resumed run starts with an empty cache. So a value
    is always computed in the same two passes, whatever else is asked for: the prompt's first message (the
    rules, which many prompts share), and then the rest of the prompt with all of its choices.
    """

    def __init__(self, decoder: Decoder, budget: int, ends: Collection[int]) -> None:
        self._decoder, self._budget, self._ends = decoder, budget, ends
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.size = 0

    @torch.no_grad()
    def __call__(self, context: Context) -> Tensor:
        """[tokens, width]: the trunk's output along the context."""
        assert context.choices is not None
        ends = [index + 1 for index, token in enumerate(context.prompt) if token in self._ends]
        rules = context.prompt[: ends[0]] if len(ends) > 1 else ()
        forks = tuple(sorted(context.choices.forks))
        stem: Tree = self._get(rules, lambda: self._stem(rules))
        rest, nodes = self._get((context.prompt, forks), lambda: self._rest(stem, context.prompt, forks))
        along = [rest[: len(context.prompt) - len(stem)], rest[nodes[context.reply]]]
        return torch.cat([stem.trunk, *along] if rules else along)

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0

    def _stem(self, rules: Tokens) -> tuple[Tree, int]:
        tree = Tree(self._decoder, range(self._decoder.trunk_depth))
        tree.extend([rules])
        return tree, sum(x.nbytes for x in (tree.hidden, tree.trunk, *tree.keys.values(), *tree.values.values()))

    def _rest(self, stem: Tree, prompt: Tokens, forks: tuple[Tokens, ...]) -> tuple[Any, int]:
        tree = stem.fork()
        paths = tree.extend([prompt + fork for fork in forks])
        rest = tree.trunk[len(stem) :].clone()
        nodes = {fork: [n - len(stem) for n in path[len(prompt) :]] for fork, path in zip(forks, paths, strict=True)}
        return (rest, nodes), rest.nbytes

    def _get(self, key: Hashable, compute: Callable[[], tuple[Any, int]]) -> Any:
        if key not in self._entries:
            self._entries[key] = compute()
            self.size += self._entries[key][1]
        self._entries.move_to_end(key)
        value = self._entries[key][0]
        while self.size > self._budget:
            self.size -= self._entries.popitem(last=False)[1][1]
        return value
