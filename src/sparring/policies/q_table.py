"""The `q-table` policy: a table of values, which plays greedily."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_json, write_json
from sparring.games import Game, View
from sparring.policies.base import Decision, Request
from sparring.policies.distribution import Distribution, legal_actions, menu_of
from sparring.policies.table_fit import check_trained
from sparring.policies.tabular import Strategy, write_table

VERSION = 1


class TableState(NamedTuple):
    """What a table knows of a decision. `step` counts the agent's earlier ones, where a learner tells those apart."""

    agent: str
    observation: str
    legal: tuple[str, ...]
    step: int = 0


class QTable(Distribution):
    """One value per agent, observation and action, 0 at first. It plays the highest, and splits ties evenly.

    `q-learning` and the other learners for tables of values train it.

    Attributes:
        start: A checkpoint folder to go on from.
        any_game: Play, or go on training, even in a game whose states are not those that it was trained on.
        values: By agent and observation, and then by action.
        games: The names of those that it was trained on.
    """

    internal = ("start",)

    def __init__(self, start: str | None = None, *, any_game: bool | None = None) -> None:
        self.start, self.any_game = str(Path(start).resolve()) if start else None, any_game
        self.values: dict[tuple[str, str], dict[str, float]] = {}
        self.games = set[str]()
        self._rule: Callable[[TableState], Sequence[float]] | None = None
        if start:
            path = Path(start) / "q.json"
            saved = read_json(path)
            check_version(path, saved, VERSION)
            self.load_state_dict(saved)

    def q(self, state: TableState) -> list[float]:
        """The value of each legal action."""
        row = self.values.get(state[:2], {})
        return [row.get(action, 0.0) for action in state.legal]

    def assign(self, state: TableState, values: Iterable[float]) -> None:
        """Set the value of each legal action."""
        self.values.setdefault(state[:2], {}).update(zip(state.legal, values, strict=True))

    @staticmethod
    def greedy(values: Sequence[float], epsilon: float = 0.0) -> list[float]:
        """The probabilities of epsilon-greedy play."""
        best = max(values)
        return [epsilon / len(values) + (1 - epsilon) * (x == best) / values.count(best) for x in values]

    @contextmanager
    def exploring(self, rule: Callable[[TableState], Sequence[float]]) -> Iterator[None]:
        """Inside, it acts with the probabilities that `rule` gives for a state, which has its `step`."""
        self._rule = rule
        try:
            yield
        finally:
            self._rule = None

    def distribution(self, agent: str, view: View) -> list[float]:
        return self.greedy(self.q(TableState(agent, view.observation, tuple(legal_actions(view)))))

    def act(self, requests: Sequence[Request]) -> list[Decision]:
        if self._rule is None:
            return super().act(requests)
        decisions = []
        for request in requests:
            view, step = request.view, request.memory or 0
            chances = self._rule(TableState(request.agent, view.observation, tuple(legal_actions(view)), step))
            decisions.append(replace(menu_of(chances, view).draw(request.seed), memory=step + 1))
        return decisions

    def check_game(self, game: Game) -> None:
        if not self.any_game:
            check_trained(f"The table of {self.start}" if self.start else "The table", self.values, self.games, game)

    def start_training(self, seed: int) -> None:
        """Nothing to draw."""

    def learning(self) -> AbstractContextManager[None]:
        return nullcontext()

    def weights(self) -> dict[str, Any]:
        """None, as no gradient trains it."""
        return {}

    def score(self, *arguments: Any, **options: Any) -> NoReturn:
        raise SparringError("A q-table has no logits to train. Set learner=q-learning, or policy=trainable-table.")

    follow = score

    def state_dict(self) -> dict[str, Any]:
        return {"games": sorted(self.games), "values": [[*key, [*row.items()]] for key, row in self.values.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.games, self.values = set(state["games"]), {(agent, seen): dict(x) for agent, seen, x in state["values"]}

    def save(self, folder: Path) -> dict[str, Any]:
        write_json(folder / "q.json", {"version": VERSION, **self.state_dict()})
        strategy: Strategy = {}
        for (agent, observation), row in self.values.items():
            strategy.setdefault(agent, {})[observation] = dict(zip(row, self.greedy([*row.values()]), strict=True))
        write_table(folder / "table.json", strategy, complete=False, games=self.games)
        return {"kind": "q-table", "start": ".", **({"any_game": True} if self.any_game else {})}
