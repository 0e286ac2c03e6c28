"""The critics that a policy is saved with."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from sparring.core.io import read_json, write_json
from sparring.games.layout import Layout
from sparring.policies.network import storage
from sparring.policies.network.layers import AgentMLP, MLPShape, QNetwork
from sparring.policies.network.policy import Network

_CRITICS = "critics.json"


class Critics(NamedTuple):
    """What a learner sets as its policy's `critics`, so that they are saved with it.

    Attributes:
        q, v: An ensemble of Q-functions, and any V.
        shape, copies: The layers of both, and the size of the ensemble.
        quantile: Of the ensemble's values, the one that counts.
        expectile: Of Q, the one that V is.
    """

    q: QNetwork
    v: AgentMLP | None
    shape: MLPShape
    copies: int = 2
    quantile: float = 0.5
    expectile: float | None = None

    def save(self, folder: Path) -> None:
        write_json(folder / _CRITICS, self._asdict() | {"q": True, "v": self.v is not None})
        for name, layers in {"q": self.q.layers, "v": self.v}.items():
            if layers:
                (folder / name).mkdir(exist_ok=True)
                storage.save_weights(layers, folder / name)

    @classmethod
    def load(cls, folder: Path, layout: Layout) -> Self:
        saved, unused = read_json(folder / _CRITICS), torch.Generator()
        shape = MLPShape(*saved["shape"])
        q = QNetwork(layout, shape, unused, saved["copies"])
        storage.load_weights(q.layers, folder / "q")
        if v := AgentMLP(layout.width, 1, shape, unused) if saved["v"] else None:
            storage.load_weights(v, folder / "v")
        return cls(**saved | {"q": q, "v": v, "shape": shape})


class WithCritics(Network):
    """A network whose checkpoints hold the `critics` that its learner has set, if any."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.critics: Critics | None = None
        if self.start and Path(self.start, _CRITICS).exists():
            self.critics = Critics.load(Path(self.start), self.layout)

    def start_training(self, seed: int) -> None:
        super().start_training(seed)
        self.critics = None  # those of an earlier run would go stale

    def save(self, folder: Path) -> dict[str, Any]:
        if self.critics:
            self.critics.save(folder)
        return super().save(folder)
