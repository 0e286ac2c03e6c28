"""The versions of a policy's weights that are in use beside the newest: the sampler's and the reference."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from sparring.policies.base import Trainable

if TYPE_CHECKING:
    from torch import Tensor

Snapshot = Mapping[str, "Tensor"]


class WeightVersions:
    """Syncs a trained policy's weights to its sampler, and keeps its reference. A version is an update's number.

    Attributes:
        latest: The version of the weights that are being trained.
    """

    def __init__(
        self, policy: Trainable, *, sync_every: int = 1, warm_updates: int = 0, keep_reference: bool = False
    ) -> None:
        self._policy, self._sync_every, self._warm_updates = policy, sync_every, warm_updates
        self._keep_reference = keep_reference
        self._reference: Snapshot = {}
        self._sampler: Snapshot = {}
        self.sync(0)

    @property
    def version(self) -> int:
        """The version of the weights that rollouts are sampled from."""
        return self.latest - max(self.latest - self._warm_updates, 0) % self._sync_every

    def sync(self, update: int) -> None:
        """Give the sampler this update's weights, if they are due. The reference is where a warm start ends."""
        self.latest = update
        if self._keep_reference and update <= self._warm_updates:
            self._reference = self._snapshot()
        if self.version == update:
            self._sampler = self._snapshot() if self._sync_every > 1 else {}
            self._send()

    def sampling(self) -> AbstractContextManager[None]:
        """Inside, the policy plays with the sampler's weights."""
        return nullcontext() if self.version == self.latest else self._playing_as(self._sampler)

    def reference(self) -> AbstractContextManager[None]:
        """Inside, the policy plays as the reference does."""
        return self._playing_as(self._reference)

    def scoring_as_reference(self) -> AbstractContextManager[None]:
        """Inside, the policy scores as the reference does. What it has kept from sampling survives."""
        return self._swapped(self._reference)

    def state_dict(self) -> dict[str, Any]:
        return {"reference": self._reference, "sampler": self._sampler}

    def load_state_dict(self, state: Mapping[str, Any], update: int) -> None:
        """`state` was saved after this update."""
        weights = self._policy.weights()
        self._reference, self._sampler = (
            {name: tensor.to(weights[name].device).clone() for name, tensor in state.get(key, {}).items()}
            for key in ("reference", "sampler")
        )
        self.latest = update
        with self.sampling():
            self._send()

    def _send(self) -> None:
        if hasattr(self._policy, "set_sampler_weights"):
            self._policy.set_sampler_weights(self.version)

    def _snapshot(self) -> Snapshot:
        return {name: weight.detach().clone() for name, weight in self._policy.weights().items()}

    @contextmanager
    def _playing_as(self, weights: Snapshot) -> Iterator[None]:
        with self._swapped(weights), self._policy.learning():  # so that no cached result crosses in or out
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
