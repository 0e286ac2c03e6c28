"""A language model whose weights are sharded over the ranks, with FSDP2."""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import cached_property, partial
from math import ceil
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from sparring.core.errors import SparringError
from sparring.distributed import ranks
from sparring.policies.lm.engines.base import Engine
from sparring.policies.lm.logprobs import Reply, score_replies
from sparring.policies.lm.model import decoder_layers
from sparring.policies.lm.trainable import TrainableLM

_T = TypeVar("_T")
_OLDEST_TORCH = "2.13"


class ShardedLM:
    """Shards a trainable model, and lends it whole to the first rank.

    The updates run on a copy of the model's modules under `fully_shard`, a unit for each decoder layer and one for the
    rest. The model's own modules stay plain, with empty weights that `gathered` fills. So what the first rank does
    alone, such as sampling or saving, meets none of FSDP's hooks, which would wait for the other ranks.

    An adapter is not sharded, and both sets of modules share it. It is small, and Shampoo needs its matrices whole.

    Args:
        dtype: What the passes compute in if the weights themselves are trained. Their shards keep their own.

    Attributes:
        weights: The trainable ones by name: `DTensor`s, or an adapter's plain tensors.
    """

    def __init__(self, trainable: TrainableLM, dtype: torch.dtype) -> None:
        if torch.__version__ < _OLDEST_TORCH:
            raise SparringError(f"fsdp needs torch {_OLDEST_TORCH} or later, and this is {torch.__version__}.")
        model = trainable.model
        _check_ranks_agree(model.network)
        self._trainable, self._device = trainable, model.device
        self._dtype = None if model.has_adapter else dtype
        self._is_padding = False
        trainable.sharded = True
        adapter = set(trainable.weights.values()) if model.has_adapter else set()
        network = _copy_around(model.network, adapter)
        self._plain = model.release_weights(kept=adapter)
        try:
            self._root = _fully_shard(network, self._device, adapter, self._dtype)
            self._engine = self._root.run(partial(self._sharded_engine, network))
        except ValueError as error:
            raise SparringError(f"FSDP cannot shard {model.source}: {error}") from error
        self._root.reset_iter_state()  # a check of the engine may have ended in the middle of a pass
        self._shards = {name: weight for name, weight in network.named_parameters() if name in self._plain}
        self.weights: dict[str, Tensor] = {name: x for name, x in network.named_parameters() if x.requires_grad}
        trainable.engine, trainable.weights = self._engine, self.weights
        decoder_layers(network)[0].register_forward_pre_hook(self._announce_pass, prepend=True)
        for each in (model.network, network):
            each.get_input_embeddings().register_forward_pre_hook(_refuse_if_not_whole)
        gc.collect()  # the whole model may be held by a cycle

    def in_lockstep(self, batches: Iterator[_T]) -> Iterator[_T]:
        """Run this rank's micro-batches, and then passes that add nothing, until every rank has run its own.

        Each pass gathers the layers from all ranks. With a gradient, the caller must backpropagate through each.
        """
        while (batch := self._root.run(partial(next, batches, None))) is not None:
            yield batch
        while any(ranks.all_gather(False, "a pass")):
            self._pad()
        self._root.reshard()

    @contextmanager
    def gathered(self, *, saving: bool = False) -> Iterator[None]:
        """Inside, the first rank has the whole model. For `saving` that is on the CPU, in the shards' own precision."""
        trainable, first = self._trainable, ranks.rank() == 0
        if ranks.world_size() == 1 or (saving and trainable.model.has_adapter):
            yield
            return
        try:
            self._gather(torch.device("cpu") if saving else self._device, None if saving else self._dtype, keep=first)
            if first and not saving:
                trainable.engine, trainable.weights = self._plain_engine, trainable.find_weights()
            yield
        finally:
            trainable.engine.reset()
            trainable.engine, trainable.weights = self._engine, self.weights
            for weight in self._plain.values():
                weight.data = weight.new_empty(0, device=self._device)

    def unshard(self) -> None:
        """Give every rank the whole model, for good."""
        self._gather(self._device, self._dtype, keep=True)
        self._trainable.engine, self._trainable.weights = self._plain_engine, self._trainable.find_weights()

    def _sharded_engine(self, network: Any) -> Engine:
        trainable = self._trainable
        trainable.budgets = trainable.budgets_for(network)  # the plain modules' empty weights would mislead
        # The cache of the frozen layers' output would make passes that the other ranks do not.
        return trainable.engine_on(network, trainable.budgets._replace(trunk_cache_mb=0))

    @cached_property
    def _plain_engine(self) -> Engine:
        return self._trainable.engine_on(self._trainable.model.network, self._trainable.budgets)

    @torch.no_grad()
    def _gather(self, device: torch.device, dtype: torch.dtype | None, *, keep: bool) -> None:
        for name, shard in self._shards.items():
            whole = _whole(shard, dtype or shard.dtype)
            if keep:
                self._plain[name].data = whole.to(device)

    def _announce_pass(self, *_: Any) -> None:
        if not self._is_padding:
            ranks.all_gather(True, "a pass")

    def _pad(self) -> None:
        self._is_padding = True
        [(_, scores)] = self._root.run(lambda: list(score_replies(self._engine, [Reply((5,), (5,))], 1.0)))
        self._is_padding = False
        if scores.requires_grad:
            scores.backward(torch.zeros_like(scores))


class _Root(nn.Module):
    """FSDP's root, which has the embeddings and the head. An engine calls a model's parts, so it runs inside this."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], None]) -> None:
        work()

    def run(self, function: Callable[[], _T]) -> _T:
        """The result goes around FSDP, which would search it for tensors to hook. The layers' hooks are enough."""
        results = []
        self(lambda: results.append(function()))
        return results.pop()


class _Checked:
    """One of FSDP's collectives, which begins as ours do. So a rank that fails within a pass leaves nobody waiting."""

    def __init__(self, collective: Callable[..., Any]) -> None:
        self._collective = collective
        self._context = copy_context()  # a GPU's backward pass has a thread of its own

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **settings: Any) -> Any:
        return self._context.run(lambda: ranks.checked(self._collective, output_tensor, input_tensor, **settings))


def _fully_shard(network: Any, device: torch.device, ignored: set[Any], dtype: torch.dtype | None) -> Any:
    """Each unit moves to the device as it is sharded, so no more than one is whole there."""
    mesh = DeviceMesh.from_group(ranks.group_for(device), device.type)
    # A cast of the inputs would copy the state that the packed engine hands from layer to layer.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    root: Any = _Root(network)
    for unit in (*decoder_layers(network), root):
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=unit is not root, mp_policy=precision, ignored_params=ignored
        )
        unit.set_custom_all_gather(_Checked(dist.all_gather_single))
        unit.set_custom_reduce_scatter(_Checked(dist.reduce_scatter_single))
        unit.set_gradient_divide_factor(1.0)  # the loss already weights each token by the whole batch
        unit.set_force_sum_reduction_for_comms(True)
    root.set_reshard_after_backward(False, recurse=False)  # ranks enter it a different number of times
    return root


def _copy_around(network: nn.Module, adapter: set[Any]) -> Any:
    """New modules and parameters on the same memory. FSDP moves a parameter in place, and other policies may use it."""
    weights = {
        id(weight): weight if weight in adapter else nn.Parameter(weight.data.contiguous(), weight.requires_grad)
        for weight in network.parameters()
    }
    return copy.deepcopy(network, weights)


def _whole(shard: DTensor, dtype: torch.dtype) -> Tensor:
    """`full_tensor`, but it allocates before the ranks check on each other, as this is where memory may run out."""
    own, count = shard.to_local(), ranks.world_size()
    padded = own.new_zeros(ceil(len(shard) / count), *shard.shape[1:], dtype=dtype)  # the last ranks may have less
    padded[: len(own)] = own
    whole = padded.new_empty(count * len(padded), *shard.shape[1:])
    ranks.checked(dist.all_gather_single, whole, padded, group=ranks.group_for(own.device))
    return whole[: len(shard)]


def _check_ranks_agree(network: nn.Module) -> None:
    """Each rank cuts its shard from its own copy, so different copies would be mixed unseen."""
    own = [(name, weight.shape, weight.flatten()[-8:].tolist()) for name, weight in network.named_parameters()]
    if any(other != own for other in ranks.all_gather(own)):
        raise SparringError(ranks.DIFFERENT)


def _refuse_if_not_whole(embeddings: Any, _: Any) -> None:
    if isinstance(embeddings.weight, DTensor) or not embeddings.weight.numel():
        raise SparringError(
            "The model is sharded here, so a learner can run it only through the trainable model of `build_model`. "
            "Use that, or train without fsdp."
        )
