"""Contrastive multi-intention inverse RL (CoMI-IRL)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.sparse import csr_array, vstack
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.games.layout import layout_of
from sparring.learn.algorithms.base import Learner, Metrics, build_learner, configurable
from sparring.learn.algorithms.common.contrastive import Contrast, Histories
from sparring.learn.transitions import Trajectories
from sparring.policies.network.history import HistoryEncoder
from sparring.tables import Steps


def clusters(embeddings: Tensor, neighbours: int) -> NDArray[np.int64]:
    """Join each to its nearest by cosine, with all that tie. Numbers the connected components, the largest first."""
    unit, links = normalize(embeddings.double()), []
    for distance in (1 - some @ unit.T for some in unit.split(256)):
        reach = distance.kthvalue(min(neighbours + 1, len(unit)), keepdim=True).values
        links.append(csr_array((distance <= reach + 1e-9).numpy()))
    _, component = connected_components(vstack(links), directed=False)
    return np.argsort(-np.bincount(component), kind="stable").argsort()[component]


@configurable
class CoMIIRL(Learner):
    """Multi-intention inverse RL: sorts demonstrations by intention, however many, and recovers a reward for each.

    An encoder of whole episodes learns by InfoNCE between two views of each. Episodes that are linked through their
    nearest neighbours share an intention, and the learner `inverse` is run on each intention's rows. They are numbered
    from the largest, 0, whose policy the run saves. The reward table has the column `intention`, and so has the data,
    which an offline run stores as its last steps.
    Look at the logged sizes: one episode between two intentions merges them, and many equal episodes split off.

    Paper: arXiv:2602.07496.
    Follows: the authors' code for the first of their three losses, and for the graph. Ours: the encoder, a mean over
    the steps in place of a transformer; views that drop steps; and connected components in place of Leiden's method.
    It does not adapt to new behaviour.

    Attributes:
        inverse: A learner that recovers a reward, with its settings. The run's `policy` must suit it.
        intention: Fit only this one, and save its policy. An `inverse` that plays, such as `ma-airl`, needs it.
        neighbours: How many each episode is linked to. An intention needs more episodes than this.
        dropout: The share of an episode's steps that a view hides.
        temperature: InfoNCE's.
        encoder_steps, encoder_batch, encoder_rate: Its gradient steps in all, their episodes, and Adam's rate.
    """

    data_use: ClassVar = "needed"
    needs_rewards: ClassVar = False
    recovers_reward: ClassVar = True

    inverse: Any = "iq-learn"
    intention: NonNegativeInt | None = None
    neighbours: PositiveInt = 15
    dropout: Fraction = 0.1
    temperature: PositiveFloat = 0.3
    encoder_steps: NonNegativeInt = 150
    encoder_batch: Annotated[int, Field(ge=2)] = 64
    encoder_rate: NonNegativeFloat = 1e-3

    def read_data(self) -> None:
        """A resumed run finds the same intentions again, from its seed and its own copy of the data."""
        if self.context.held_out:
            raise SparringError("comi-irl cannot tell the intention of a held-out episode. Set data.held_out=0.")
        assert self.context.data
        layout = layout_of(self.context.games[0])
        found = Trajectories(self.context.data, layout, 1.0)
        rows, episode = found.rows, torch.tensor(found.steps.ids("group", "episode"))
        moves = rows.action if layout.box else one_hot(rows.action, len(layout.actions))
        steps = torch.cat([rows.features, moves, one_hot(rows.seat)], 1)
        steps = (steps - steps.mean(0)) / steps.std(0, correction=0).clamp(min=1e-3)
        histories = Histories(steps[episode.argsort(stable=True)], episode.bincount())
        contrast = Contrast(HistoryEncoder(steps.shape[1], 20, self.rng), self.temperature, self.rng)
        optimizer = self.adam(contrast)
        for _ in range(self.encoder_steps):
            chosen = torch.randperm(len(histories.lengths), generator=self.rng)[: self.encoder_batch]
            contrast(*(histories.view(chosen, self.rng, self.dropout) for _ in range(2))).backward()
            optimizer.step(self.encoder_rate, 0.0)
        intentions = clusters(contrast.encoder.mean(steps, episode).detach(), self.neighbours)
        self.sizes, self.data = np.bincount(intentions), found.steps.with_columns({"intention": intentions[episode]})

    def build(self) -> None:
        first = build_learner(self.inverse)
        if not first.recovers_reward or isinstance(first, CoMIIRL) or first is self.inverse:
            raise SparringError("learner.inverse must name a learner such as iq-learn, equilibrium-fit or ma-airl.")
        if (self.intention or 0) >= len(self.sizes) or (first.plays and self.intention is None):
            why = f"{first.name} plays, so a run fits one intention. " if first.plays else ""
            raise SparringError(f"{why}Set learner.intention to a number from 0 to {len(self.sizes) - 1}.")
        self.plays, self.fits = first.plays, list[tuple[int, Any]]()
        games = {id(game): game for game in self.context.games}  # which a policy may hold, and its copies share
        for intention in range(len(self.sizes)) if self.intention is None else [self.intention]:
            fit, own = build_learner(self.inverse), self.data.take(self.data["intention"] == intention)
            fit.attach(deepcopy(self.policy, {**games}) if self.fits else self.policy, self.context._replace(data=own))
            self.fits.append((intention, fit))

    def exploring(self) -> AbstractContextManager[None]:
        return self.fits[0][1].exploring()

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        """The last update of an offline run gets the labelled data, so that the run stores it."""
        return self.data if not self.plays and self.updates + 1 == self.context.updates else steps

    def learn(self, steps: Steps) -> Metrics:
        steps = steps if self.plays else steps.slice(0, 0)
        metrics = {f"intention{k}/{name}": x for k, fit in self.fits for name, x in fit.update(steps).items()}
        return metrics | {f"intention{k}/episodes": size for k, size in enumerate(self.sizes.tolist())}

    def recovered(self) -> Any:
        parts = [(k, fit.recovered()) for k, fit in self.fits]
        tables = [part.table.with_columns({"intention": np.full(len(part.table), k)}) for k, part in parts]
        weights = {f"{term}, intention {k}": x for k, part in parts for term, x in part.weights.items()}
        sizes = f"Episodes of each intention: {self.sizes.tolist()}. The reward table has the column `intention`."
        first = parts[0][1]
        return first._replace(table=first.table.joined(tables), notes=[sizes, *first.notes], weights=weights)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        for k, fit in self.fits:
            state |= {f"{k}/{key}": x for key, x in fit.state_dict().items()} | {f"policy{k}": fit.policy.weights()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for k, fit in self.fits:
            fit.load_state_dict({key.removeprefix(f"{k}/"): x for key, x in state.items() if key.startswith(f"{k}/")})
            for name, weight in fit.policy.weights().items():
                weight.detach().copy_(state[f"policy{k}"][name])
