"""The ranks of `accelerate launch` or `torchrun`: each runs the same program, and these are its collectives.

Every collective begins with the same `all_gather`, into which a rank that has failed puts its error. So wherever the
others are, they hear of it at their next one, and none waits for ever. Without a launcher there is one rank, and torch
is not imported.
"""

import atexit
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from sparring.core.errors import Interrupted, SparringError, cause_of, extras_explained

if TYPE_CHECKING:
    from torch import Tensor

_P = ParamSpec("_P")
_T = TypeVar("_T")
_SHARDING = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}
_TIMEOUT = timedelta(days=365)  # the others wait while the first rank plays; a death is noticed at once all the same
_DIED = "Another process of the launcher has died, perhaps for want of memory."


class _World:
    """The launcher's process group.

    Attributes:
        failed: Every rank has heard that the present job has failed.
    """

    def __init__(self) -> None:
        with extras_explained():
            import torch
            from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available())
        self.rank, self.size, self.failed = state.process_index, state.num_processes, False
        self._dist, self._broken = torch.distributed, False
        self._gloo = self._dist.new_group(backend="gloo", timeout=_TIMEOUT)  # waiting on NCCL would keep a GPU busy
        atexit.register(lambda: self._dist.is_initialized() and self._dist.destroy_process_group())

    def all_gather(self, place: str, value: Any) -> list[Any]:
        """Raises instead if a rank has sent an error, or is at another `place` in the program."""
        gathered: list[Any] = [None] * self.size
        with self._connection():
            self._dist.all_gather_object(gathered, (place, value), group=self._gloo)
        places, values = zip(*gathered, strict=True)
        self.failed = len(set(places)) > 1 or "error" in places
        if "error" in places:
            raise values[places.index("error")]()
        if self.failed:
            raise SparringError(
                f"The processes are out of step, at {' and '.join(places)}. Each must run the same code."
            )
        return list(values)

    def broadcast(self, place: str, value: Any) -> Any:
        message = [pickle.dumps(value)]  # first, as it may fail
        self.all_gather(place, None)
        with self._connection():
            self._dist.broadcast_object_list(message, src=0, group=self._gloo)
        return pickle.loads(message[0]) if self.rank else value

    def all_reduce(self, tensors: Sequence["Tensor"]) -> None:
        self.all_gather("all_reduce", None)
        with self._connection():
            sums = [self._dist.all_reduce(x, group=self._gloo if x.is_cpu else None, async_op=True) for x in tensors]
            for work in sums:
                work.wait()

    @contextmanager
    def _connection(self) -> Iterator[None]:
        """A collective that was broken off leaves the group unusable."""
        if self._broken:
            raise SparringError(_DIED)
        self._broken = True
        try:
            yield
        except RuntimeError as error:
            raise SparringError(_DIED) from error
        self._broken = False


_join = cache(_World)
_WORLD: ContextVar[_World | None] = ContextVar("world", default=None)


def rank() -> int:
    world = _WORLD.get()
    return world.rank if world else 0


def world_size() -> int:
    world = _WORLD.get()
    return world.size if world else 1


def all_gather(value: _T) -> list[_T]:
    """Every rank's value, in the order of the ranks."""
    world = _WORLD.get()
    return world.all_gather("all_gather", value) if world else [value]


def all_reduce(tensors: Sequence["Tensor"]) -> None:
    """Sum each tensor over the ranks, in place."""
    if world := _WORLD.get():
        world.all_reduce(tensors)


def on_first_rank(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Only the first rank runs the function, as if it were alone. Every rank gets the result, which must pickle."""

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        world = _WORLD.get()
        if world is None:
            return function(*args, **kwargs)
        with _in_world(None):
            result = None if world.rank else function(*args, **kwargs)
        return world.broadcast(function.__name__, result)

    return run


@contextmanager
def first_rank_context(manager: AbstractContextManager[_T]) -> Iterator[_T]:
    """Only the first rank enters the context, such as a folder's lock. Every rank gets its value."""
    with ExitStack() as stack:
        yield on_first_rank(stack.enter_context)(manager)


@contextmanager
def together(*, reraise: bool = True) -> Iterator[None]:
    """Span a job that every rank of a launcher runs. An error on one ends it on all, and only the first prints.

    The other ranks raise the error too, so that a script which catches it stays in step, unless `reraise` is false.
    """
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    try:
        _refuse_sharding()
        with _job(_join()):
            yield
    except BaseException as error:
        if os.environ["RANK"] == "0":
            raise
        if reraise:
            _exit_quietly_if_uncaught(error)
            raise


@contextmanager
def _job(world: _World) -> Iterator[None]:
    world.failed = False
    with ExitStack() as stack:
        # Or a job or a process that this one starts would take itself for one of the launcher's.
        stack.callback(os.environ.update, LOCAL_RANK=os.environ.pop("LOCAL_RANK"))
        stack.enter_context(_in_world(world))
        if world.rank:
            _silence(stack)
        try:
            yield
        except BaseException as error:
            if world.failed:
                raise
            with suppress(SparringError, Interrupted):
                world.all_gather("error", _error_for_others(error, world.rank))
            if world.rank:
                raise _error_for_others(error, world.rank)() from error
            raise
        world.all_gather("the end", None)


@contextmanager
def _in_world(world: _World | None) -> Iterator[None]:
    token = _WORLD.set(world)
    try:
        yield
    finally:
        _WORLD.reset(token)


def _error_for_others(error: BaseException, rank: int) -> Callable[[], BaseException]:
    """What builds it, as an exception need not pickle."""
    if isinstance(error, KeyboardInterrupt):
        return partial(Interrupted, str(error), getattr(error, "signal", signal.SIGINT))
    cause = str(error) if isinstance(error, SparringError) else cause_of(error)
    return partial(SparringError, f"Process {rank} of the launcher failed: {cause.rstrip('.')}.")


def _silence(stack: ExitStack) -> None:
    """The first rank speaks for all. It also needs the others until it has saved, so no signal ends them."""
    nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123, SIM115
    stack.enter_context(redirect_stdout(nowhere))
    stack.enter_context(redirect_stderr(nowhere))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable()
    for number in (signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))


def _exit_quietly_if_uncaught(error: BaseException) -> None:
    """With any status but 0, the launcher would end the first rank before that has printed the error."""
    report = sys.excepthook
    sys.excepthook = lambda kind, raised, trace: sys.exit(0) if raised is error else report(kind, raised, trace)


def _refuse_sharding() -> None:
    for key, name in _SHARDING.items():
        if os.environ.get(f"ACCELERATE_USE_{key}", "").lower() == "true":
            raise SparringError(f"Each process holds the whole model, so {name} is not used. Launch with --multi_gpu.")
