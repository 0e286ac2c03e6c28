"""The processes that `accelerate launch` has started. The first leads, and the others do what it calls for."""

import atexit
import logging
import signal
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate import PartialState

from sparring.errors import SparringError, cause_of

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
