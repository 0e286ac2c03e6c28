"""The versions of a policy's weights that are in use beside the newest: the sampler's and the reference."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from sparring.core.errors import SparringError
from sparring.distributed.ranks import on_first_rank
from sparring.distributed.sharding import gathered
from sparring.policies.base import Trainable

if TYPE_CHECKING:
    from torch import Tensor

    from sparring.policies.lm.policy import LanguageModel
    from sparring.policies.lm.replica import Replica

Snapshot = Mapping[str, "Tensor"]


@runtime_checkable
class HasSampler(Protocol):
    """A policy whose training rollouts may come from a sampler with its own copy of the weights."""

    @property
    def samples_exactly(self) -> bool: ...

    def set_sampler_weights(self, version: int) -> None: ...

    def using_sampler(self, *, enabled: bool = True) -> AbstractContextManager[None]: ...


class WeightVersions:
    """Syncs a trained policy's weights to its sampler, and keeps its reference. A version is an update's number.

    If it is `asynchronous`, a replica of the policy plays its rollouts, and is synced too.

    Args:
        reference_every, reference_rate: After so many updates, the reference moves this share of the way to the newest
            weights. 0: never.

    Attributes:
        latest: The version of the weights that are being trained.
    """

    def __init__(
        self,
        policy: Trainable,
        *,
        sync_every: int = 1,
        warm_updates: int = 0,
        keep_reference: bool = False,
        reference_every: int = 0,
        reference_rate: float = 1.0,
        asynchronous: bool = False,
    ) -> None:
        if sync_every < 1:
            raise SparringError(f"The learner's sync_every must be 1 or more, not {sync_every}.")
        self._policy, self._sync_every, self._warm_updates = policy, sync_every, warm_updates
        self._keep_reference, self._asynchronous = keep_reference, asynchronous
        self._reference_every, self._reference_rate = reference_every, reference_rate
        self._sampled = policy if isinstance(policy, HasSampler) else None
        self._reference: Snapshot = {}
        self._sampler: Snapshot = {}
        self._sent: int | None = None
        self._keep(0)

    @property
    def version(self) -> int:
        """The version of the weights that rollouts are sampled from."""
        return self.latest - max(self.latest - self._warm_updates, 0) % self._sync_every

    @property
    def reference_moves(self) -> bool:
        return self._keep_reference and self._reference_every > 0

    def sync(self, update: int) -> None:
        """After an update: give the sampler the new weights, if they are due."""
        self._keep(update)
        if self.version == update:
            with gathered(self._policy):
                self._send()

    @property
    def samples_exactly(self) -> bool:
        """Whether the sampler's log-probabilities are the trainer's own at the synced weights, up to rounding."""
        return not self._asynchronous and (self._sampled is None or self._sampled.samples_exactly)

    @cached_property
    def replica(self) -> "Replica":
        """It is made at the first sync, so only on the first rank."""
        from sparring.policies.lm.replica import Replica  # needs torch

        return Replica(cast("LanguageModel", self._policy))

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside, the policy plays through its sampler, with the weights that were last synced."""
        stale = self.version < self.latest
        with self._playing_as(self._sampler) if stale else nullcontext(), self._using_sampler(enabled=True):
            self._send()  # at the start of a run, or after a resume
            yield

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Inside, the policy plays as the reference does."""
        with self._playing_as(self._kept_reference()), self._using_sampler(enabled=False):
            yield

    def scoring_as_reference(self) -> AbstractContextManager[None]:
        """Inside, the policy scores as the reference does. What it has kept from sampling survives."""
        return self._scoring_as(self._kept_reference())

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._reference, "sampler": self._sampler}

    def load_state_dict(self, state: Mapping[str, Any], update: int) -> None:
        """`state` was saved after this update."""
        weights = self._policy.weights()

        def restored(key: str) -> Snapshot:
            return {name: tensor.to(weights[name].device).clone() for name, tensor in state.get(key, {}).items()}

        self._reference = restored("reference") if self._keep_reference else {}  # or that key is the learner's own
        self._sampler, self.latest = restored("sampler"), update

    def _kept_reference(self) -> Snapshot:
        if not self._keep_reference:
            raise SparringError('The reference is kept only for a learner whose `needs` has "ref_logprob". Add that.')
        return self._reference

    def _keep(self, update: int) -> None:
        self.latest = update
        if self._keep_reference and update <= self._warm_updates:  # the reference is where a warm start ends
            self._reference = self._snapshot()
        elif self.reference_moves and (update - self._warm_updates) % self._reference_every == 0:
            rate, old = self._reference_rate, self._reference
            self._reference = {name: rate * x + (1 - rate) * old.get(name, 0) for name, x in self._snapshot().items()}
        if self._sync_every > 1 and self.version == update:
            self._sampler = self._snapshot()

    @on_first_rank
    def _send(self) -> None:
        if self._sampled and self._sent != self.version:
            self._sampled.set_sampler_weights(self.version)
            if self._asynchronous:
                self.replica.offer(self.version)
            self._sent = self.version

    def _using_sampler(self, *, enabled: bool) -> AbstractContextManager[None]:
        return self._sampled.using_sampler(enabled=enabled) if self._sampled else nullcontext()

    def _snapshot(self) -> Snapshot:
        return {name: weight.detach().clone() for name, weight in self._policy.weights().items()}

    @contextmanager
    def _playing_as(self, weights: Snapshot) -> Iterator[None]:
        with self._swapped(weights), self._policy.learning():  # so that no cached result crosses in or out
            yield

    @contextmanager
    def _scoring_as(self, weights: Snapshot) -> Iterator[None]:
        """Without a gradient, since a pass that had one would use what the newest weights have left for it."""
        import torch

        with self._swapped(weights), torch.no_grad():
            yield

    @contextmanager
    def _swapped(self, weights: Snapshot) -> Iterator[None]:
        own = self._snapshot()
        self._assign(weights)
        try:
            yield
        finally:
            self._assign(own)

    def _assign(self, weights: Snapshot) -> None:
        for name, weight in self._policy.weights().items():
            if name in weights:
                weight.data.copy_(weights[name])
            else:
                weight.data.zero_()  # it was added since, and started at 0
