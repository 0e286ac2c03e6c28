"""Contrastive training of an encoder of histories."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparring.policies.network.history import HistoryEncoder


def info_nce(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Two [histories, size] views: the mean over all of -log softmax(cosine / T) at the partner, among the others."""
    unit = nn.functional.normalize(torch.cat([first, second]))
    logits = (unit @ unit.T / temperature).fill_diagonal_(-torch.inf)
    return nn.functional.cross_entropy(logits, torch.arange(len(unit)).roll(len(first)))


class Contrast(nn.Module):
    """An encoder in training, with the projection that only the loss reads."""

    def __init__(self, encoder: HistoryEncoder, temperature: float, generator: torch.Generator) -> None:
        super().__init__()
        self.encoder, self.temperature = encoder, temperature
        self.projection = HistoryEncoder(encoder.size, encoder.size, generator)

    def forward(self, *views: tuple[Tensor, Tensor]) -> Tensor:
        """The loss on two views of the same histories."""
        first, second = (self.projection(self.encoder.mean(*view)) for view in views)
        return info_nce(first, second, self.temperature)


class Histories:
    """A buffer of histories: all their steps, one history after another, and their lengths."""

    def __init__(self, steps: Tensor, lengths: Tensor) -> None:
        self.steps, self.lengths = steps, lengths

    def add(self, steps: Tensor, lengths: Tensor, capacity: int) -> None:
        self.lengths = torch.cat([self.lengths, lengths])[-capacity:]
        self.steps = torch.cat([self.steps, steps])[-int(self.lengths.sum()) :]

    def view(
        self, chosen: Tensor, rng: torch.Generator, dropout: float, shares: tuple[float, float] = (1.0, 1.0)
    ) -> tuple[Tensor, Tensor]:
        """The steps of a random stretch of each chosen history, with their owners. `dropout` spares its first step."""
        lengths, (share, place) = self.lengths[chosen], torch.rand(2, len(chosen), generator=rng)
        sizes = (lengths * (shares[0] + share * (shares[1] - shares[0]))).round().long().clamp(min=1)
        starts = self.lengths.cumsum(0)[chosen] - lengths + (place * (lengths - sizes + 1)).long()
        owner = torch.repeat_interleave(sizes)
        offset = torch.arange(len(owner)) - (sizes.cumsum(0) - sizes)[owner]
        kept = (torch.rand(len(owner), generator=rng) >= dropout) | (offset == 0)
        return self.steps[(starts[owner] + offset)[kept]], owner[kept]

    def state_dict(self) -> dict[str, Tensor]:
        return {"steps": self.steps, "lengths": self.lengths}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.steps, self.lengths = state["steps"], state["lengths"]
