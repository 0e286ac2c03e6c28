"""A strategy written out in a JSON file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparring.errors import SparringError, unknown
from sparring.files import check_version, read_json, write_json
from sparring.games import Game, View
from sparring.policies.distribution import Distribution, legal_moves
from sparring.policies.table_fit import EVERY_SEAT, check_trained, check_written

VERSION = 1
Strategy = dict[str, dict[str, dict[str, float]]]  # agent, observation, action
_ROUNDING = 0.011  # three times 0.33 is a distribution


class Table(Distribution):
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
        for agent in self.strategy.keys() - {EVERY_SEAT, *game.agents}:
            raise unknown(f"agent in {self.path},", agent, game.agents)
        if self._fill_gaps:
            check_written(self.path, entries, self._games, game)

    def distribution(self, agent: str, view: View) -> list[float]:
        legal = legal_moves(view)
        row = self.strategy.get(agent, self.strategy.get(EVERY_SEAT, {})).get(view.observation)
        if row is None:
            if self._fill_gaps:
                return [1 / len(legal)] * len(legal)
            raise SparringError(
                f"{self.path} has no entry for {agent} at {view.observation!r}. "
                'Add it, or set "missing": "uniform" in the file.'
            )
        for action in row.keys() - set(legal):
            if row[action]:
                raise unknown(f"move in {self.path}, for {agent} at {view.observation!r}:", action, legal)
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
