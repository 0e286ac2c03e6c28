"""The value model, which regresses V and Q. As a table it needs only NumPy, until it is trained."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import NegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError, listed
from sparring.core.io import check_version, read_json, write_json
from sparring.core.registry import STRICT
from sparring.games.layout import Layout, layout_of
from sparring.policies import Request, load_policy
from sparring.policies.base import HasStates
from sparring.policies.loading import describe_policy, label
from sparring.policies.tabular import GrowingTable
from sparring.steer.scorer import Ballot, Query

if TYPE_CHECKING:
    from torch import Tensor

    from sparring.steer.scorers.value_head import HeadRegressor, Lookup

VERSION = 1
_FILE = "values.json"
_Key = tuple[tuple[tuple[str, str], ...], tuple[str, ...]]  # agents with their observations, and actions


class TableRegressor:
    """A value for each observation and action. An unseen action is worth its state, and an unseen state 0."""

    def __init__(self, start: Path | None) -> None:
        self._values = GrowingTable[_Key]()
        self._lookup: Lookup | None = None
        if start:
            saved = read_json(start / _FILE)
            check_version(start / _FILE, saved, VERSION)
            for observations, actions, value in saved["values"]:
                self._values.assign((tuple(map(tuple, observations)), tuple(actions)), value)

    def predict(self, queries: Sequence[Query], team_size: int) -> list[float]:
        return [self._value(*_key(query)) for query in queries]

    def inputs(self, queries: Sequence[Query], team_size: int, seed: int) -> "Tensor":
        import torch

        return torch.tensor([self._values.claim(_key(query)) for query in queries])

    @property
    def module(self) -> "Lookup":
        from sparring.steer.scorers.value_head import Lookup

        self._lookup = self._lookup or Lookup()
        self._lookup.cover(self._values.blocks)
        return self._lookup

    def save(self, folder: Path) -> None:
        values = [[*key, self._values.get(key)] for key in self._values.slots]
        write_json(folder / _FILE, {"version": VERSION, "values": values})

    def _value(self, observations: tuple[tuple[str, str], ...], actions: tuple[str, ...]) -> float:
        if actions and (observations, actions) not in self._values.slots:
            return self._value(observations, actions[:-1])
        return self._values.get((observations, actions))


def _key(query: Query) -> _Key:
    actions = tuple(action if isinstance(action, str) else json.dumps(action) for action in query.actions)
    return tuple((agent, view.observation) for agent, view in query.views), actions


@dataclass(eq=False, config=STRICT)
class ValueModel:
    """Regresses the value of a view, V(s), and of an action in it, Q(s, a). Until it is trained, all are 0.

    `mc-value`, `qlass`, `digi-q` and `read-critics` train it.

    Paper: those of the learners that train it.
    Follows: our own design.

    Attributes:
        model: A `table` by observation, a `network` over features, or `hf:NAME` for a head on that frozen model.
        hidden: The widths of the hidden layers of a network or a head.
        heads: How many of those are trained side by side. The largest answer counts, as in Digi-Q.
        layer: The language model's layer that is read, counted down from -1 at the top.
        team: The agents whose actions it judges together, in order. `read-critics` sets it.
        start: A folder to go on from.
    """

    by_move = True
    internal = ("team", "start")

    model: Any = "table"
    _: KW_ONLY
    hidden: tuple[PositiveInt, ...] = (64, 64)
    heads: PositiveInt = 1
    layer: NegativeInt = -1
    team: tuple[str, ...] = ()
    start: str | None = None
    game: Any = None

    def __post_init__(self) -> None:
        self._seed = 0
        self._layout: Layout | None = None
        start = Path(self.start) if self.start else None
        self.regressor = TableRegressor(start) if self.model == "table" else self._head(start)

    def scores(self, ballots: Sequence[Ballot]) -> list[list[float]]:
        found = iter(self._alone([Query.of(r.agent, r.view, x.action) for r, own in ballots for x in own]))
        return [[next(found) for _ in ballot.candidates] for ballot in ballots]

    def values(self, requests: Sequence[Request]) -> list[float]:
        return self._alone([Query.of(request.agent, request.view) for request in requests])

    def predict(self, queries: Sequence[Query]) -> list[float]:
        different = list(dict.fromkeys(queries))
        found = dict(zip(different, self.regressor.predict(different, len(self.team) or 1), strict=True))
        return [found[query] for query in queries]

    def inputs(self, queries: Sequence[Query]) -> "Tensor":
        """What `regressor.module` maps to [heads, queries]. Only this makes weights, so play cannot change a run."""
        return self.regressor.inputs(queries, len(self.team) or 1, self._seed)

    @property
    def typical_learning_rate(self) -> float | None:
        return 0.05 if self.model == "table" else None

    def start_training(self, seed: int) -> None:
        self._seed = seed

    def weights(self) -> Mapping[str, "Tensor"]:
        module = self.regressor.module
        return dict(module.named_parameters()) if module else {}

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def as_table(self) -> dict[str, Any]:
        sizes = {"hidden": [*self.hidden], "heads": self.heads, "layer": self.layer}
        return {"model": self.model, **sizes, "team": [*self.team]} | ({"start": self.start} if self.start else {})

    def save(self, folder: Path) -> dict[str, Any]:
        self.regressor.save(folder)
        if self._layout:
            from sparring.policies.network.storage import write_layout

            write_layout(self._layout, folder)
        return {"kind": "value-model", **self.as_table(), "start": "."}

    def _alone(self, queries: Sequence[Query]) -> list[float]:
        if len(self.team) > 1:
            raise SparringError(f"This value-model judges {listed(self.team)} together. Steer with veto.")
        return self.predict(queries)

    def _head(self, start: Path | None) -> "HeadRegressor":
        from sparring.policies.network.storage import read_layout
        from sparring.steer.scorers.value_head import FeatureEncoder, HeadRegressor, HiddenStateEncoder

        if self.model == "network":
            if not (start or self.game):
                raise SparringError("A new value-model with a network takes its sizes from a game.")
            self._layout = read_layout(start) if start else layout_of(self.game)
            return HeadRegressor(FeatureEncoder(self._layout), self.hidden, self.heads, start)
        model = load_policy(self.model, self.game)
        if not isinstance(model, HasStates):
            raise SparringError(f"A value-model cannot be made of {label(self.model)}. Use table, network or hf:NAME.")
        self.model = describe_policy(model, self.model)
        return HeadRegressor(HiddenStateEncoder(model, self.layer), self.hidden, self.heads, start)
