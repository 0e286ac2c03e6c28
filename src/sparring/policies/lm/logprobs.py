"""Log-probabilities of replies, with the output head applied only where a token is scored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sparring.policies.chat.renderer import Choices, Renderer, Tokens
from sparring.policies.lm.engines.base import Context, Engine, Features
from sparring.policies.lm.engines.linear import float32_weight
from sparring.policies.softmax import log_distribution, logprob_and_entropy, logprob_and_value

_LOGITS_AT_ONCE = 2**22
Part = tuple[list[int], Tensor]  # some replies' indices, and [2, their tokens]
_Measure = Callable[[Tensor, Tensor], Tensor]  # from logits and the chosen columns to [2, rows]


class Reply(NamedTuple):
    """Tokens to score after a prompt: among the `choices` if there are any, or else over the whole vocabulary."""

    prompt: Tokens
    tokens: Tokens
    choices: Choices | None = None
    forced: Tokens = ()  # positions

    @classmethod
    def of_row(cls, row: Mapping[str, Any], renderer: Renderer) -> "Reply":
        """A row of a step table. If it lists its `legal` actions, those are its choices."""
        choices = renderer.choices(tuple(row["legal"])) if row.get("legal") else None
        return cls(tuple(row["prompt_tokens"]), tuple(row["tokens"]), choices, tuple(row.get("forced_tokens") or ()))

    def open_positions(self) -> Sequence[int]:
        """Where the model had a say. Any other token was the only way on, and has probability 1."""
        positions = range(len(self.tokens))
        if self.choices:
            return [t for t in positions if self.tokens[:t] in self.choices.forks]
        return [t for t in positions if t not in self.forced] if self.forced else positions


def score_replies(
    engine: Engine,
    replies: Sequence[Reply],
    temperature: float,
    *,
    entropy: bool = True,
    values: bool = False,
    sampling: bool = False,
) -> Iterator[Part]:
    """Yield some replies' indices and [2, their tokens]: the log-probability at each, and its entropy or its value."""

    def measure(logits: Tensor, chosen: Tensor) -> Tensor:
        if values:
            return logprob_and_value(logits, temperature, chosen)
        return logprob_and_entropy(log_distribution(logits, temperature), chosen, entropy=entropy)

    readers: dict[Context, list[int]] = {}
    forced = []
    for index, reply in enumerate(replies):
        if positions := reply.open_positions():
            readers.setdefault(Context(reply.prompt, reply.tokens[: positions[-1]], reply.choices), []).append(index)
        else:
            forced.append(index)
    if forced:
        yield forced, torch.zeros(2, sum(len(replies[index].tokens) for index in forced))
    listed = [context for context in readers if context.choices]
    free = [context for context in readers if not context.choices]
    for features in chain.from_iterable(engine.forward(part, sampling=sampling) for part in (listed, free) if part):
        pairs = [(i, rows) for c, rows in zip(features.contexts, features.rows, strict=True) for i in readers[c]]
        plain = None if entropy or values else temperature
        scores = _score(features, [(replies[index], rows) for index, rows in pairs], measure, plain)
        del features  # or the padded engine's logits would live through the next forward pass
        yield [index for index, _ in pairs], scores


def _score(
    features: Features, replies: list[tuple[Reply, Sequence[int]]], measure: _Measure, temperature: float | None
) -> Tensor:
    """The `temperature` is given where `measure` gives no more than the log-probability."""
    rows, targets, options, places, length = [], [], [], [], 0
    for reply, reply_rows in replies:
        for t in reply.open_positions():
            rows.append(reply_rows[t])
            targets.append(reply.tokens[t])
            places.append(length + t)
            if reply.choices:
                options.append(reply.choices.forks[reply.tokens[:t]])
        length += len(reply.tokens)
    device = features.values.device
    # Here and elsewhere `index_select`, since the gradient of plain indexing sums in no fixed order.
    values = features.values.index_select(0, torch.tensor(rows, device=device))
    if options:
        chosen = torch.tensor([row.index(target) for row, target in zip(options, targets, strict=True)], device=device)
        scores = measure(_logits_of(options, values, features.head), chosen)
    elif temperature and values.requires_grad and _is_frozen(features.head):
        scores = _fused_head(values, features.head, torch.tensor(targets, device=device), temperature)
    else:
        scores = _among_all(values, features.head, torch.tensor(targets, device=device), measure)
    return scores.new_zeros(2, length).index_copy(1, torch.tensor(places, device=device), scores)


def _logits_of(options: list[Tokens], values: Tensor, head: nn.Linear | None) -> Tensor:
    """Each row's logits for its own options, padded with -inf. Only those rows of the head are used."""
    width = max(map(len, options))
    tokens = torch.tensor([(*row, *[-1] * (width - len(row))) for row in options], device=values.device)
    columns = tokens.clamp(min=0)
    if head is not None:
        used, columns = columns.unique(return_inverse=True)
        bias = None if head.bias is None else head.bias.index_select(0, used).float()
        values = nn.functional.linear(values.float(), head.weight.index_select(0, used).float(), bias)
    return values.gather(1, columns).masked_fill(tokens < 0, -torch.inf)


def _among_all(values: Tensor, head: nn.Linear | None, targets: Tensor, measure: _Measure) -> Tensor:
    def score(values: Tensor, targets: Tensor) -> Tensor:
        return measure(values if head is None else head(values), targets)

    if head is None:
        return score(values, targets)
    # The backward pass recomputes each chunk's logits, so only one chunk of them exists at a time.
    chunks = _chunks(values, targets, head)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks], 1)


def _is_frozen(head: nn.Linear | None) -> TypeGuard[nn.Linear]:
    return head is not None and not any(weight.requires_grad for weight in head.parameters())


def _fused_head(values: Tensor, head: nn.Linear, targets: Tensor, temperature: float) -> Tensor:
    """Each log-probability, with its gradient worked out at once, so that no logits are kept or computed twice.

    That gradient is the target's row of the head, minus the mean row under the distribution.
    """
    weight, bias = float32_weight(head), None if head.bias is None else head.bias.float() / temperature

    @torch.no_grad()
    def score(rows: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        logits = nn.functional.linear(rows.float() / temperature, weight, bias)
        picked = logits.sub_(logits.amax(1, keepdim=True)).gather(1, chosen[:, None])
        total = logits.exp_().sum(1, keepdim=True)
        return (picked - total.log())[:, 0], (weight[chosen] - logits @ weight / total) / temperature

    logprobs, gradients = zip(*starmap(score, _chunks(values, targets, head)), strict=True)
    logprob = torch.cat(logprobs) + ((values - values.detach()) * torch.cat(gradients)).sum(1)
    return torch.stack([logprob, torch.zeros_like(logprob)])


def _chunks(values: Tensor, targets: Tensor, head: nn.Linear) -> Iterator[tuple[Tensor, Tensor]]:
    size = max(160 if values.is_cpu else 512, _LOGITS_AT_ONCE // head.out_features)
    return zip(values.split(size), targets.split(size), strict=True)
