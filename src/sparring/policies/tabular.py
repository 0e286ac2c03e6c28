"""Tabular policies: a fixed strategy from a JSON file, and a trainable softmax for each observation.

Both play with NumPy alone; only training needs torch.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import exp
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparring.core.errors import SparringError, unknown
from sparring.core.io import check_version, read_json, write_json
from sparring.games import Game, View
from sparring.policies.base import Decision, Request, Scores
from sparring.policies.distribution import Distribution, legal_actions, shown_action
from sparring.policies.table_fit import EVERY_AGENT, check_trained, check_written
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, first_rows

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1
Strategy = dict[str, dict[str, dict[str, float]]]  # agent, observation, action
_ROUNDING = 0.011  # three times 0.33 is a distribution
_LOGITS_VERSION = 1
_BLOCK = 4096
_Key = TypeVar("_Key")


class TablePolicy(Distribution):
    """Probabilities from a file, as in table:FILE.json.

    The file is {"version": 1, "agents": {agent: {observation: {action: probability}}}}. An action that is
    left out has probability 0. An observation that is left out is an error, unless the file also says
    "missing": "uniform". Then an entry that matches no state of the game is an error.

    Attributes:
        any_game: Play even if it does not fit the game.
    """

    def __init__(self, path: str, *, any_game: bool | None = None) -> None:
        self.path, self.any_game = str(path), any_game
        content = read_json(Path(path).expanduser())
        check_version(Path(path), content, VERSION)
        if content.get("missing") not in (None, "uniform"):
            raise SparringError(f'{path}: "missing" can only be "uniform", not {content["missing"]!r}.')
        self._fill_gaps = content.get("missing") == "uniform"
        # A trained table holds the states of all its games. One that does not name them lies beside its logits.
        self._games = content.get("games") or ()
        self._several_games = len(self._games) > 1 if self._games else Path(path).with_name("logits.json").exists()
        self.strategy: Strategy = {
            agent: {
                observation: self._checked(row, f"{agent} at {observation!r}")
                for observation, row in self._object(rows, agent).items()
            }
            for agent, rows in self._object(content.get("agents"), '"agents"').items()
        }

    def check_game(self, game: Game) -> None:
        if self.any_game:
            return
        entries = {(agent, observation): () for agent, rows in self.strategy.items() for observation in rows}
        if self._several_games:
            check_trained(self.path, entries, self._games, game)
            return
        if strangers := self.strategy.keys() - {EVERY_AGENT, *game.agents}:
            raise unknown(f"agent in {self.path},", min(strangers), game.agents)
        if self._fill_gaps:
            check_written(self.path, entries, self._games, game)

    def distribution(self, agent: str, view: View) -> list[float]:
        legal = legal_actions(view)
        row = self.strategy.get(agent, self.strategy.get(EVERY_AGENT, {})).get(view.observation)
        if row is None:
            if self._fill_gaps:
                return [1 / len(legal)] * len(legal)
            raise SparringError(
                f"{self.path} has no entry for {agent} at {view.observation!r}. "
                'Add it, or set "missing": "uniform" in the file.'
            )
        for action in row.keys() - set(legal):
            if row[action]:
                raise unknown(f"action in {self.path}, for {agent} at {view.observation!r}:", action, legal)
        return [row.get(action, 0.0) for action in legal]

    def _object(self, value: Any, place: str) -> Mapping[str, Any]:
        if not isinstance(value, dict):
            raise SparringError(f"{self.path}: {place} must be a JSON object, not {str(value)[:40]}.")
        return value

    def _checked(self, row: Any, place: str) -> dict[str, float]:
        for action, chance in self._object(row, place).items():
            if type(chance) not in (int, float) or not 0 <= chance <= 1:
                raise SparringError(f"{self.path}: {place} gives {action!r} {chance!r}, not a number from 0 to 1.")
        total = sum(row.values())
        if abs(total - 1) > _ROUNDING:
            raise SparringError(f"{self.path}: the probabilities of {place} sum to {total:g}, not 1.")
        return {action: chance / total for action, chance in row.items()}


def write_table(path: Path, strategy: Strategy, *, complete: bool = True, games: Collection[str] = ()) -> None:
    about = ({} if complete else {"missing": "uniform"}) | ({"games": sorted(games)} if games else {})
    write_json(path, {"version": VERSION, **about, "agents": strategy})


class GrowingTable(Generic[_Key]):
    """Trainable numbers by key, 0 at first. It grows by whole blocks, so no weight changes shape under an optimiser."""

    def __init__(self) -> None:
        self.slots: dict[_Key, int] = {}
        self.blocks: list[Floats] = []

    def get(self, key: _Key) -> float:
        slot = self.slots.get(key)
        return 0.0 if slot is None else float(self.blocks[slot // _BLOCK][slot % _BLOCK])

    def assign(self, key: _Key, value: float) -> None:
        block, offset = divmod(self.claim(key), _BLOCK)
        self.blocks[block][offset] = value

    def claim(self, key: _Key) -> int:
        """Its index in the joined blocks. Only training claims slots, so evaluation cannot change a run."""
        slot = self.slots.setdefault(key, len(self.slots))
        if slot == len(self.blocks) * _BLOCK:
            self.blocks.append(np.zeros(_BLOCK))
        return slot


class TrainableTable(Distribution):
    """One logit per agent, observation and action. It starts uniform and grows as it meets new states.

    Attributes:
        start: A checkpoint folder to go on from.
        shared: All agents have the same logits, as they do with a language model.
        any_game: Play, or go on training, even in a game whose states are not those that it was trained on.
    """

    internal = ("start",)
    typical_learning_rate = 0.05

    def __init__(self, start: str | None = None, *, shared: bool = False, any_game: bool | None = None) -> None:
        self.start, self.shared = str(Path(start).resolve()) if start else None, shared
        self.any_game, self._games = any_game, set[str]()
        self._logits = GrowingTable[tuple[str, str, str]]()  # by agent, observation and action
        self._weights: dict[str, Tensor] = {}
        if start:
            path = Path(start) / "logits.json"
            saved = read_json(path)
            check_version(path, saved, _LOGITS_VERSION)
            self.shared |= any(agent == EVERY_AGENT for agent, *_ in saved["logits"])
            self._games.update(saved.get("games", ()))
            for entry in saved["logits"]:
                self.assign(*entry)

    def __getstate__(self) -> dict[str, Any]:
        """The weights are views of the blocks, which a copy makes anew. So it plays without torch."""
        return vars(self) | {"_weights": {}}

    def distribution(self, agent: str, view: View) -> list[float]:
        return self._softmax(agent, view.observation, legal_actions(view))

    def check_game(self, game: Game) -> None:
        if not self.any_game:
            label = f"The table of {self.start}" if self.start else "The table"
            check_trained(label, self._known_actions(), self._games, game)

    def start_training(self, seed: int) -> None:
        """Nothing to draw: every logit starts at 0."""

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> dict[str, "Tensor"]:
        import torch

        for index in range(len(self._weights), len(self._logits.blocks)):
            self._weights[f"block{index}"] = torch.from_numpy(self._logits.blocks[index]).requires_grad_()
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
        self._logits.assign((self._owner(agent), observation, action), logit)

    def follow(self, request: Request, action: str) -> Decision:
        return Decision(action, columns={"legal": legal_actions(request.view)})

    def repeat(self, request: Request | None, row: Mapping[str, Any], memory: Any) -> Decision:
        legal = request.view.actions if request else [str(action) for action in row.get("legal") or ()]
        if not legal or row.get("observation") is None:
            raise SparringError("does not say what was seen. A table needs its 'observation', and a list in 'legal'.")
        action, seen = shown_action(row, legal), {"observation": str(row["observation"]), "legal": legal}
        return Decision(action, columns={**seen, "action": action or legal[0], "blank": action is None})

    def save(self, folder: Path) -> dict[str, Any]:
        logits = [[*key, self._logits.get(key)] for key in self._logits.slots]
        write_json(folder / "logits.json", {"version": _LOGITS_VERSION, "games": sorted(self._games), "logits": logits})
        strategy: Strategy = {}
        for (agent, observation), legal in self._known_actions().items():
            chances = self._softmax(agent, observation, legal)
            strategy.setdefault(agent, {})[observation] = dict(zip(legal, chances, strict=True))
        write_table(folder / "table.json", strategy, complete=False, games=self._games)
        escape = {"any_game": True} if self.any_game else {}
        return {"kind": "trainable-table", "start": ".", "shared": self.shared, **escape}

    def _known_actions(self) -> dict[tuple[str, str], list[str]]:
        """For each agent and observation, the actions that have a logit."""
        actions: dict[tuple[str, str], list[str]] = {}
        for agent, observation, action in self._logits.slots:
            actions.setdefault((agent, observation), []).append(action)
        return actions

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
            owner, legal = self._owner(row["agent"]), row["legal"]
            slots[index, : len(legal)] = [self._logits.claim((owner, row["observation"], action)) for action in legal]
        flat = torch.cat(list(self.weights().values())).index_select(0, torch.from_numpy(slots.clip(0).ravel()))
        logits = flat.view(slots.shape).masked_fill(torch.from_numpy(slots < 0), -torch.inf)
        chosen = torch.tensor([row["legal"].index(row["action"]) for row in cases])
        return logits, chosen, torch.tensor(case)

    def _softmax(self, agent: str, observation: str, legal: Sequence[str]) -> list[float]:
        owner = self._owner(agent)
        logits = [self._logits.get((owner, observation, action)) for action in legal]
        top = max(logits)
        odds = [exp(logit - top) for logit in logits]
        total = sum(odds)
        return [x / total for x in odds]

    def _owner(self, agent: str) -> str:
        return EVERY_AGENT if self.shared else agent
