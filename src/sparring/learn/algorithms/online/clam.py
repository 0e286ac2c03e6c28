"""Contrastive learning-based agent modelling (CLAM)."""

from collections.abc import Set
from copy import deepcopy
from dataclasses import replace
from statistics import fmean
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sparring.credit.estimator import Fraction
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.contrastive import Contrast, Histories
from sparring.learn.algorithms.online.ppo import PPO
from sparring.learn.transitions import Trajectories
from sparring.policies.network.history import HistoryNetwork
from sparring.tables import Steps


@configurable
class CLAM(PPO):
    """CLAM: PPO for a `history-network`, which learns from its own observations whom it is playing.

        encoder: the mean of -log softmax(cosine / temperature) at the other stretch of the same episode (InfoNCE)

    The policy has a slow copy of the encoder, into which PPO sends no gradient. Train it against a `pool` in the mode
    `fixed`. No opponent's name is used, so the encoder may learn to tell deals apart, and not opponents.

    Paper: arXiv:2401.00132.
    Follows: the authors' code for the loss, the views and their numbers. Ours: the encoder, a mean over the steps in
    place of a transformer, and that it takes its steps after each of PPO's updates.

    Attributes:
        stretch: The least and the greatest share of an episode that a view has.
        dropout: The share of the first view's steps that are hidden.
        temperature: InfoNCE's.
        encoder_steps, encoder_batch, encoder_rate: Its gradient steps in an update, their episodes, and Adam's rate.
        buffer: They are drawn from so many of the latest episodes.
        target_rate: The share of the way to the encoder that the policy's copy goes at each of those steps.
    """

    policy_class: ClassVar = HistoryNetwork

    stretch: tuple[Fraction, Fraction] = (0.16, 0.96)
    dropout: Fraction = 0.3
    temperature: PositiveFloat = 0.5
    encoder_steps: PositiveInt = 4
    encoder_batch: Annotated[int, Field(ge=2)] = 512
    encoder_rate: NonNegativeFloat = 3e-3
    buffer: PositiveInt = 10_000
    target_rate: Fraction = 0.01

    @property
    def needs(self) -> Set[str]:
        return {"next_legal"}  # which brings the features, that the runner records only for a policy of arrays

    def build(self) -> None:
        self.observed = layout = self.layout
        self.layout = replace(layout, widths=dict.fromkeys(layout.agents, layout.width + self.policy.embedding))
        super().build()
        self.contrast = Contrast(deepcopy(self.policy.encoder), self.temperature, self.rng)
        self.encoder_optimizer = self.adam(self.contrast)
        self.histories = Histories(torch.zeros(0, layout.width), torch.zeros(0, dtype=torch.int64))

    @torch.no_grad()
    def trajectories(self, steps: Steps) -> Trajectories:
        """Each row's features are followed by the embedding that the policy had, as its encoder has not moved since."""
        found = Trajectories(steps, self.observed, self.gamma, self.extra)
        rows, encoder, forwards = found.rows, self.policy.encoder, found.chain.backwards()
        sums = torch.tensor(np.stack([*map(forwards.sums, encoder(rows.features).numpy().T)], 1)).float()
        count = torch.from_numpy(found.chain.index + 1)[:, None]
        now, after = sums / count, (sums + encoder(rows.next_features)) / (count + 1)
        features, next_features = torch.cat([rows.features, now], 1), torch.cat([rows.next_features, after], 1)
        found.rows = replace(rows, features=features, next_features=next_features)
        return found

    def learn(self, steps: Steps) -> Metrics:
        metrics, found = super().learn(steps), Trajectories(steps, self.observed, self.gamma)
        lengths = torch.from_numpy(np.bincount(found.chain.trajectory))
        self.histories.add(found.rows.features[found.chain.order], lengths, self.buffer)
        return metrics | {"contrastive_loss": fmean(self.train_encoder() for _ in range(self.encoder_steps))}

    def train_encoder(self) -> float:
        chosen = torch.randperm(len(self.histories.lengths), generator=self.rng)[: self.encoder_batch]
        loss = self.contrast(*(self.histories.view(chosen, self.rng, x, self.stretch) for x in (self.dropout, 0.0)))
        loss.backward()
        self.encoder_optimizer.step(self.encoder_rate, 0.0)
        for slow, fast in zip(self.policy.encoder.parameters(), self.contrast.encoder.parameters(), strict=True):
            slow.detach().lerp_(fast.detach(), self.target_rate)
        return loss.item()
