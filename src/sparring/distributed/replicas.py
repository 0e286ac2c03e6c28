"""One model in several processes, each of which scores a share of the replies.

The loss stays in the first process, which sees every score. It sends each share's slopes back, and the gradients
are summed. So no process weighs a token by what its own share holds.
"""

import atexit
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError, cause_of
from sparring.policies.lm.engines.prefix_tree import common_length
from sparring.policies.lm.logprobs import Part, Reply

if TYPE_CHECKING:
    from sparring.policies.lm.policy import LanguageModel


# The processes that `accelerate launch` has started. The first leads, and the others do what it calls for.

_PATIENCE = timedelta(days=365)  # the others wait while the first one plays; a death is noticed at once all the same


class _Answer(NamedTuple):
    value: Any = None
    failure: str | None = None


class Processes:
    """Each has one object, made from its device, whose methods the first can call in all at once."""

    def __init__(self, make: Callable[[torch.device], Any]) -> None:
        state = PartialState(cpu=not torch.cuda.is_available())
        self.count, self.leads = state.num_processes, state.is_main_process
        self._own, self._calling = make(state.device), False
        self._line = dist.new_group(backend="gloo", timeout=_PATIENCE)  # waiting on NCCL would keep a GPU busy
        atexit.register(self._hang_up)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.call_each(method, [arguments] * self.count)

    def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each process gets its own arguments. Returns their results, or raises the first one's error."""
        answers: list[Any] = [None] * self.count
        self._calling = True
        self._send([None, *((method, each) for each in arguments[1:])])
        try:
            own, error = getattr(self._own, method)(*arguments[0]), None
        except Exception as caught:  # the others' answers are taken all the same, or they would be out of step
            own, error = None, caught
        _or_lost(lambda: dist.gather_object(None, answers, dst=0, group=self._line))
        self._calling = False
        if error:
            raise error
        for index, answer in enumerate(answers[1:], 1):
            if answer.failure:
                raise SparringError(f"Process {index} of the launcher failed: {answer.failure.rstrip('.')}.")
        return [own, *(answer.value for answer in answers[1:])]

    def follow(self) -> None:
        """Answer calls in silence, until the first process ends."""
        logging.disable()
        warnings.simplefilter("ignore")
        for number in (signal.SIGINT, signal.SIGTERM):  # the first needs us to finish its update, and to save
            signal.signal(number, signal.SIG_IGN)
        with suppress(RuntimeError):  # the first has died, and its exit status says so
            while call := self._receive():
                dist.gather_object(self._answer(*call), dst=0, group=self._line)

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> _Answer:
        try:
            return _Answer(getattr(self._own, method)(*arguments))
        except Exception as error:
            return _Answer(failure=str(error) if isinstance(error, SparringError) else cause_of(error))

    def _send(self, calls: list[Any]) -> None:
        _or_lost(lambda: dist.scatter_object_list([None], calls, src=0, group=self._line))

    def _receive(self) -> Any:
        dist.scatter_object_list(received := [None], src=0, group=self._line)
        return received[0]

    def _hang_up(self) -> None:
        if self.leads and not self._calling:
            with suppress(SparringError):
                self._send([None] * self.count)
        if dist.is_initialized() and not self._calling:
            dist.destroy_process_group()


def _or_lost(exchange: Callable[[], Any]) -> None:
    try:
        exchange()
    except RuntimeError as error:
        raise SparringError("Another process of the launcher has died, perhaps for want of memory.") from error


class Replicas:
    """The first process's handle on the copies of one model."""

    def __init__(self, processes: Processes, number: int) -> None:
        self._processes, self._number = processes, number

    @classmethod
    def of(cls, models: Sequence["LanguageModel"], processes: Processes) -> list["Replicas"]:
        """Have the others load these, in place of any earlier ones."""
        tables = [model.blueprint() for model in models]
        own, *others = processes.call_each("load", [(models,), *[(tables,)] * (processes.count - 1)])
        if any(shapes != own for shapes in others):
            raise SparringError("The processes have loaded different models. Each must find the same files.")
        return [cls(processes, number) for number in range(len(models))]

    def score(self, replies: Sequence[Reply], **what: bool) -> Iterator[Part]:
        """As `score_replies`, but a part's gradient must be taken before the next is asked for, and all be read."""
        processes, shares = self._processes, share_out(replies, self._processes.count)
        processes.call_each("begin", [(self._number, [replies[i] for i in share], what) for share in shares])
        slopes: list[Tensor | None] = [None] * processes.count
        sent_slopes = False
        while any(parts := processes.call_each("advance", [(each, torch.is_grad_enabled()) for each in slopes])):
            given = {rank: part for rank, part in enumerate(parts) if part}
            scores = torch.cat([values.detach() for _, values in given.values()], 1)
            scores.requires_grad_(any(values.requires_grad for _, values in given.values()))
            yield [shares[rank][index] for rank, (indices, _) in given.items() for index in indices], scores
            slopes = [None] * processes.count
            if scores.grad is not None:
                sent_slopes, widths = True, [values.shape[1] for _, values in given.values()]
                for rank, each in zip(given, scores.grad.split(widths, 1), strict=True):
                    slopes[rank] = each.clone()  # a view would be pickled with all that it is a view of
        if sent_slopes:
            processes.call("add_up", set().union(*processes.call("stage")))


class Replica:
    """What one process does. Whatever can fail is done in another call than an exchange, which would hang."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._leads = device, dist.get_rank() == 0

    def load(self, models: Sequence[Any]) -> list[list[Any]]:
        """The first process is given its models, and the others their tables. Returns what the weights are like."""
        self._models = list(models) if self._leads else list(map(_built, models))
        return [[(name, x.shape, x.dtype) for name, x in model.weights().items()] for model in self._models]

    def begin(self, number: int, replies: Sequence[Reply], what: Mapping[str, bool]) -> None:
        """The weights travel every time, as a reference's or a sampler's may have been swapped in."""
        model = self._models[number]
        self._weights: dict[str, Tensor] = model.weights()
        weights = [weight.data.to(self._device) for weight in self._weights.values()]
        _exchange(lambda x: dist.broadcast(x, 0, async_op=True), weights)
        for weight, received in () if self._leads else zip(self._weights.values(), weights, strict=True):
            weight.data, weight.grad = received.to(weight.device), None
        self._parts: Iterator[Part] = model.score_here(replies, **what)
        self._last: Part | None = None

    def advance(self, slopes: Tensor | None, with_graph: bool) -> Part | None:
        """Take the last part's gradient, and score the next."""
        if slopes is not None and self._last and (scores := self._last[1]).requires_grad:
            scores.backward(slopes.to(scores))
        self._last = None  # its graph would live through the next pass
        with torch.set_grad_enabled(with_graph):
            self._last = next(self._parts, None)
        if not self._last:
            return None
        indices, scores = self._last
        return indices, scores.detach().cpu().requires_grad_(scores.requires_grad)

    def stage(self) -> set[str]:
        """Returns the weights that have a gradient. One that has none anywhere must keep none, or Adam moves it."""
        self._gradients = {
            name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).to(self._device).contiguous()
            for name, weight in self._weights.items()
        }
        return {name for name, weight in self._weights.items() if weight.grad is not None}

    def add_up(self, names: set[str]) -> None:
        gradients, self._gradients = {name: x for name, x in self._gradients.items() if name in names}, {}
        _exchange(lambda x: dist.reduce(x, 0, async_op=True), list(gradients.values()))
        for name, gradient in gradients.items():
            self._weights[name].grad = gradient.to(self._weights[name].device) if self._leads else None


def share_out(replies: Sequence[Reply], count: int) -> list[list[int]]:
    """Runs of the sorted replies, so that prefixes stay together, with about as many tokens to compute in each."""
    if not replies:
        return [[] for _ in range(count)]
    tokens = [reply.prompt + reply.tokens for reply in replies]
    order = sorted(range(len(replies)), key=tokens.__getitem__)
    # The first is set against the last: what all have in common, every process computes.
    neighbours = pairwise(tokens[index] for index in order[-1:] + order)
    costs = np.array([1 + len(own) - common_length(before, own) for before, own in neighbours])
    owners = (np.cumsum(costs) - costs / 2) * count // costs.sum()
    return [np.array(order)[owners == rank].tolist() for rank in range(count)]


def _built(table: Mapping[str, Any]) -> "LanguageModel":
    model = registry.build("policy", table)
    model.start_training(0)  # its own weights are never used
    return model


def _exchange(start: Callable[[Tensor], Any], tensors: Sequence[Tensor]) -> None:
    for work in [start(tensor) for tensor in tensors]:
        work.wait()
