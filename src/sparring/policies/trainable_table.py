"""A softmax per observation. It plays with NumPy alone; only training needs torch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import exp
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sparring.errors import SparringError
from sparring.files import check_version, read_json, write_json
from sparring.games import Game, View
from sparring.policies.distribution import Distribution, legal_moves, shown_move
from sparring.policies.interface import Decision, Request, Scores
from sparring.policies.table import Strategy, write_table
from sparring.policies.table_fit import EVERY_SEAT, check_trained
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, first_rows

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
_BLOCK = 4096  # the table grows by whole blocks, so that no weight ever changes shape under the optimiser


class TrainableTable(Distribution):
    """One logit per agent, observation and action. It starts uniform and grows as it meets new states.

    Attributes:
        start: A checkpoint folder to go on from.
        shared: All seats have the same logits, as they do with a language model.
        any_game: Play, or go on training, even in a game whose states are not those that it was trained on.
    """

    internal = ("start",)
    typical_learning_rate = 0.05

    def __init__(self, start: str | None = None, *, shared: bool = False, any_game: bool | None = None) -> None:
        self.start, self.shared = start and str(Path(start).resolve()), shared
        self.any_game, self._games = any_game, set[str]()
        self._slots: dict[tuple[str, str, str], int] = {}
        self._blocks: list[Floats] = []
        self._weights: dict[str, Tensor] = {}
        if start:
            path = Path(start) / "logits.json"
            check_version(path, saved := read_json(path), VERSION)
            self.shared |= any(agent == EVERY_SEAT for agent, *_ in saved["logits"])
            self._games.update(saved.get("games", ()))
            for entry in saved["logits"]:
                self.assign(*entry)

    def __getstate__(self) -> dict[str, Any]:
        """The weights are views of the blocks, which a copy makes anew. So it plays without torch."""
        return vars(self) | {"_weights": {}}

    def distribution(self, agent: str, view: View) -> list[float]:
        return self._softmax(agent, view.observation, legal_moves(view))

    def check_game(self, game: Game) -> None:
        if not self.any_game:
            check_trained(f"The table of {self.start}" if self.start else "The table", self._moves(), self._games, game)

    def start_training(self, seed: int) -> None:
        """Nothing to draw: every logit starts at 0."""

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> dict[str, "Tensor"]:
        import torch

        for index in range(len(self._weights), len(self._blocks)):
            self._weights[f"block{index}"] = torch.from_numpy(self._blocks[index]).requires_grad_()
        return self._weights

    def score(self, steps: Steps, *, entropy: bool = True) -> Iterator[Scores]:
        from sparring.policies.softmax import log_distribution, logprob_and_entropy

        logits, chosen, case = self._distinct(steps)
        scores = logprob_and_entropy(log_distribution(logits, 1.0), chosen, entropy=entropy)
        yield Scores(np.arange(len(steps)), *scores.index_select(1, case))

    def soft_values(self, steps: Steps) -> Iterator[tuple[Ints, "Tensor"]]:
        from sparring.policies.softmax import logprob_and_value

        logits, chosen, case = self._distinct(steps)
        yield np.arange(len(steps)), logprob_and_value(logits, 1.0, chosen).index_select(1, case)

    def open_positions(self, steps: Steps) -> NDArray[np.bool_]:
        return np.ones(len(steps), bool)

    def assign(self, agent: str, observation: str, action: str, logit: float) -> None:
        block, offset = divmod(self._claim(agent, observation, action), _BLOCK)
        self._blocks[block][offset] = logit

    def follow(self, request: Request, action: str) -> Decision:
        return Decision(action, columns={"legal": legal_moves(request.view)})

    def repeat(self, request: Request | None, row: Mapping[str, Any], memory: Any) -> Decision:
        legal = request.view.actions if request else [str(move) for move in row.get("legal") or ()]
        if not legal or row.get("observation") is None:
            raise SparringError("does not say what was seen. A table needs its 'observation', and a list in 'legal'.")
        move, seen = shown_move(row, legal), {"observation": str(row["observation"]), "legal": legal}
        return Decision(move, columns={**seen, "action": move or legal[0], "blank": move is None})

    def save(self, folder: Path) -> dict[str, Any]:
        logits = [[*key, self._logit(*key)] for key in self._slots]
        write_json(folder / "logits.json", {"version": VERSION, "games": sorted(self._games), "logits": logits})
        strategy: Strategy = {}
        for (agent, observation), legal in self._moves().items():
            chances = self._softmax(agent, observation, legal)
            strategy.setdefault(agent, {})[observation] = dict(zip(legal, chances, strict=True))
        write_table(folder / "table.json", strategy, complete=False, games=self._games)
        escape = {"any_game": True} if self.any_game else {}
        return {"kind": "trainable-table", "start": ".", "shared": self.shared, **escape}

    def _moves(self) -> dict[tuple[str, str], list[str]]:
        """For each agent and observation, those that have a logit."""
        moves: dict[tuple[str, str], list[str]] = {}
        for agent, observation, action in self._slots:
            moves.setdefault((agent, observation), []).append(action)
        return moves

    def _distinct(self, steps: Steps) -> tuple["Tensor", "Tensor", "Tensor"]:
        """The logits and the chosen column of each distinct row, and which of those each row is."""
        import torch

        if "game" in steps:
            self._games.update(map(str, steps.arrow["game"].unique().drop_null().to_pylist()))
        columns = ("agent", "observation", "legal", "action")
        case = steps.ids(*columns)
        cases = steps.arrow.select(columns).take(first_rows(case)).to_pylist()
        slots = np.full((len(cases), max(len(row["legal"]) for row in cases)), -1)
        for index, row in enumerate(cases):
            slots[index, : len(row["legal"])] = [self._claim(row["agent"], row["observation"], a) for a in row["legal"]]
        flat = torch.cat(list(self.weights().values())).index_select(0, torch.from_numpy(slots.clip(0).ravel()))
        logits = flat.view(slots.shape).masked_fill(torch.from_numpy(slots < 0), -torch.inf)
        chosen = torch.tensor([row["legal"].index(row["action"]) for row in cases])
        return logits, chosen, torch.tensor(case)

    def _softmax(self, agent: str, observation: str, legal: Sequence[str]) -> list[float]:
        logits = [self._logit(agent, observation, action) for action in legal]
        top = max(logits)
        total = sum(odds := [exp(logit - top) for logit in logits])
        return [x / total for x in odds]

    def _logit(self, agent: str, observation: str, action: str) -> float:
        slot = self._slots.get((EVERY_SEAT if self.shared else agent, observation, action))
        return 0.0 if slot is None else float(self._blocks[slot // _BLOCK][slot % _BLOCK])

    def _claim(self, agent: str, observation: str, action: str) -> int:
        """The slot of a logit. Only training claims slots, so evaluation cannot change a run."""
        slot = self._slots.setdefault((EVERY_SEAT if self.shared else agent, observation, action), len(self._slots))
        if slot == len(self._blocks) * _BLOCK:
            self._blocks.append(np.zeros(_BLOCK))
        return slot
