"""What the trainer knows of sharding. All of it does nothing for a policy that is whole, and imports no torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from sparring.distributed import ranks

if TYPE_CHECKING:
    from torch import Tensor

    from sparring.distributed.fsdp import ShardedLM


def loading(*, sharded: bool) -> AbstractContextManager[None]:
    """Spans the loading of a policy that is to be trained."""
    if not sharded:
        return nullcontext()
    from sparring.policies.lm.model import loading_to_shard

    return loading_to_shard()


def start_training(policy: Any, seed: int, *, sharded: bool) -> None:
    if sharded:
        from sparring.distributed.fsdp import ShardedLM

        policy.start_training(seed, ShardedLM)
    else:
        policy.start_training(seed)


def shards_of(policy: Any) -> "ShardedLM | None":
    return getattr(policy, "fsdp", None)


@contextmanager
def gathered(*policies: Any, saving: bool = False) -> Iterator[None]:
    """Every rank enters this. Inside, the first has these policies whole: to play with, or else for `saving`."""
    with ExitStack() as stack:
        for shards in filter(None, map(shards_of, policies)):
            stack.enter_context(shards.gathered(saving=saving))
        yield


def unshard(policy: Any) -> None:
    """End the sharding. Every rank then has the policy whole."""
    if shards := shards_of(policy):
        shards.unshard()
        policy.fsdp = None


def is_sharded(value: Any) -> bool:
    """Whether it is a `DTensor`. Importing that class takes longer than a small run."""
    return hasattr(value, "to_local")


def total(scalar: Any) -> float:
    """A sum over the weights, as a number. Of a sharded one, `item` gives only this rank's part."""
    return sum(ranks.all_gather(local(scalar).item(), "a sum")) if is_sharded(scalar) else scalar.item()


def local(tensor: Any) -> "Tensor":
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor
