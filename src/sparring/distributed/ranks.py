"""The ranks of `accelerate launch` or `torchrun`: each runs the same program, and these are its collectives.

Each collective begins with an `all_gather`, into which a rank that has failed puts its error. So the others hear of
it wherever they are, and none waits for ever. Without a launcher there is one rank, and torch is not imported.
"""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from sparring.core.errors import Interrupted, SparringError, cause_of, extras_explained

_P = ParamSpec("_P")
_T = TypeVar("_T")
_REFUSED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_USE_FSDP = "ACCELERATE_USE_FSDP"
_TIMEOUT = timedelta(days=365)  # the others wait while the first rank plays; a death is noticed at once all the same
_DIED = "Another process of the launcher has died, perhaps for want of memory."
DIFFERENT = "The processes have different models or seeds. Each must have the same recipe and files."


class _World:
    def __init__(self) -> None:
        with extras_explained():
            import torch
            from accelerate import PartialState

        state = PartialState(cpu=not torch.cuda.is_available())
        self.rank, self.size, self.dist = state.process_index, state.num_processes, torch.distributed
        self.gloo = self.dist.new_group(backend="gloo", timeout=_TIMEOUT)  # waiting on NCCL would keep a GPU busy
        self.in_step = True  # false once a collective has raised, after which the others expect no further one
        self.fsdp = os.environ.get(_USE_FSDP, "").lower() == "true"
        atexit.register(state.destroy_process_group)


_join = cache(_World)
_WORLD: ContextVar[_World | None] = ContextVar("world", default=None)


def rank() -> int:
    return world.rank if (world := _WORLD.get()) else 0


def world_size() -> int:
    return world.size if (world := _WORLD.get()) else 1


def launched_with_fsdp() -> bool:
    """Whether Accelerate's launcher was given --use_fsdp."""
    return world.fsdp if (world := _WORLD.get()) else False


def group_for(device: Any) -> Any:
    """The process group of all ranks, for tensors on this device."""
    world = _WORLD.get()
    assert world
    return world.gloo if device.type == "cpu" else world.dist.group.WORLD


def all_gather(value: _T, place: str = "all_gather") -> list[_T]:
    """Every rank's value. Raises instead if a rank has failed, or is at another `place` in the program."""
    if not (world := _WORLD.get()):
        return [value]
    gathered: list[Any] = [None] * world.size
    world.in_step = False
    try:
        world.dist.all_gather_object(gathered, (place, value), group=world.gloo)
    except RuntimeError as error:
        raise SparringError(_DIED) from error
    places, values = zip(*gathered, strict=True)
    if "error" in places:
        message, number = values[places.index("error")]
        raise Interrupted(message, number) if number else SparringError(message)
    if len(set(places)) > 1:
        raise SparringError(f"The processes are out of step, at {' and '.join(places)}. Each must run the same code.")
    world.in_step = True
    return list(values)


def all_reduce(tensors: Sequence[Any]) -> None:
    """Sum each tensor over the ranks, in place."""
    if not (world := _WORLD.get()):
        return
    all_gather(None, "all_reduce")
    try:
        for work in [world.dist.all_reduce(x, group=world.gloo if x.is_cpu else None, async_op=True) for x in tensors]:
            work.wait()
    except RuntimeError as error:
        raise SparringError(_DIED) from error


def checked(collective: Callable[..., _T], output: Any, *args: Any, **kwargs: Any) -> _T:
    """Call one of torch's collectives, once every rank has come to the same with an `output` of the same size."""
    all_gather(None, f"{collective.__name__} of {output.numel()}")
    try:
        return collective(output, *args, **kwargs)
    except RuntimeError as error:
        raise SparringError(_DIED) from error


def on_first_rank(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Only the first rank runs the function, as if it were alone. Every rank gets the result, which must pickle."""

    @wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if rank() > 0:
            return all_gather(None, function.__name__)[0]
        token = _WORLD.set(None)
        try:
            result = function(*args, **kwargs)
        finally:
            _WORLD.reset(token)
        all_gather(result, function.__name__)
        return result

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
    first = os.environ["RANK"] == "0"
    for key, name in _REFUSED.items():
        if os.environ.get(f"ACCELERATE_USE_{key}", "").lower() == "true":
            if not first:
                sys.exit(0)
            raise SparringError(f"{name} is not used. Launch with --multi_gpu, or to shard the model with --use_fsdp.")
    with ExitStack() as stack:
        _enter(_join(), stack)
        try:
            yield
            all_gather(None, "the end")
        except BaseException as error:
            shared = _share(error)
            if first:
                raise
            if reraise:  # with any status but 0, the launcher would end the first rank before that has printed it
                report = sys.excepthook
                sys.excepthook = lambda *raised: sys.exit(0) if shared in raised else report(*raised)
                raise shared from None


def _enter(world: _World, stack: ExitStack) -> None:
    world.in_step = True
    stack.callback(_WORLD.reset, _WORLD.set(world))
    # Or a job or a process that this one starts would take itself for one of the launcher's.
    stack.callback(os.environ.update, LOCAL_RANK=os.environ.pop("LOCAL_RANK"))
    if _USE_FSDP in os.environ:  # under which Transformers would load the weights on one rank only
        stack.callback(os.environ.update, {_USE_FSDP: os.environ.pop(_USE_FSDP)})
    if world.rank > 0:
        nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: PTH123, SIM115
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for number in (signal.SIGINT, signal.SIGTERM):  # the first rank needs the others until it has saved
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))


def _share(error: BaseException) -> BaseException:
    """Tell the other ranks, unless it came from them. Returns the error as they raise it."""
    world = _WORLD.get()
    if not (world and world.in_step):
        return error
    if isinstance(error, KeyboardInterrupt):
        error = Interrupted(str(error), getattr(error, "signal", signal.SIGINT))
    else:
        cause = str(error) if isinstance(error, SparringError) else cause_of(error)
        error = SparringError(f"Process {world.rank} of the launcher failed: {cause.rstrip('.')}.")
    with suppress(SparringError, Interrupted):
        all_gather((str(error), getattr(error, "signal", None)), "error")
    return error
