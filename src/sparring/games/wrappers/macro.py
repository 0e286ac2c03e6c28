"""A game in which one listed move stands for several ticks of continuous actions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.credit.estimator import Fraction
from sparring.games import Box, GameInfo, GameWrapper, Layout, Outcome, StateWrapper, View, check_actions, layout_of

DECODER = "decoder"


def code_names(codes: int) -> tuple[str, ...]:
    return tuple(f"code_{index}" for index in range(codes))


@dataclass(eq=False, config=STRICT)
class Macro(GameWrapper):
    """A game of one agent with continuous actions, in which it picks a code that stands for several ticks of them.

    The non-player agent `decoder` sees the game's features and then the code, one-hot. It answers with `length` actions
    in one list, which are played without looking, until the episode ends. A run keeps its own copy of the decoder.

    Attributes:
        base: The game.
        decoder: A run of `maq`, or any other policy.
        codes, length: How many moves there are, and how many ticks each takes.
        gamma: A move pays the sum of gamma^i r_i. Give the learner gamma^length, which then also counts for a move that
            a truncation has cut short. Only at 1 is the return that of the game itself.
    """

    base: Any
    decoder: Any
    codes: PositiveInt = 16
    length: PositiveInt = 9
    gamma: Fraction = 1.0

    scoring = "solo"

    def __post_init__(self) -> None:
        super().__post_init__()
        game, layout, self.name = self.game, layout_of(self.game), f"{self.base_name} in macros"
        if len(game.agents) > 1 or not layout.box:
            raise SparringError(f"macro needs a game of one agent with continuous actions, unlike {self.base_name}.")
        self.agents, self.cast, self.moves = (*game.agents, DECODER), {DECODER: self.decoder}, code_names(self.codes)
        self.layout = Layout(layout.widths, dict.fromkeys(game.agents, self.moves))
        self.window = Box([*layout.box.low] * self.length, [*layout.box.high] * self.length)
        self.worst_return = GameInfo(game).worst_return if self.gamma == 1 else None

    def wrap(self, state: Any, seed: int) -> "MacroState":
        return MacroState(self, state)


class MacroState(StateWrapper):
    """One episode, in which the player and the decoder take turns."""

    keeps = ("forfeit", "wind_up", "close")

    def __init__(self, game: Macro, state: Any) -> None:
        self._game, self.state, self._player = game, state, game.agents[0]
        self._code: str | None = None  # while it waits for the decoder

    def to_act(self) -> Sequence[str]:
        return (DECODER,) if self._code else self.state.to_act()

    def view(self, agent: str) -> View:
        game, view = self._game, self.state.view(self._player)
        if agent == DECODER:
            features = (*view.features, *(float(move == self._code) for move in game.moves))
            return View(observation=f"{view.observation}\n{self._code or ''}", box=game.window, features=features)
        rules = f"{view.rules}\n\nYou pick a code, which stands for your next actions: {game.length} of them."
        return replace(view, rules=rules.strip(), actions=game.moves, box=None)

    def step(self, actions: Mapping[str, Any]) -> Outcome:
        game = self._game
        check_actions(actions, dict.fromkeys(self.to_act(), game.window if self._code else game.moves))
        if not self._code:
            self._code = actions[self._player]
            return Outcome()
        window, size = game.window.read(actions[DECODER]) or (), len(game.window) // game.length
        self._code, reward, metrics = None, 0.0, dict[str, float]()
        for tick in range(game.length):
            outcome = self.state.step({self._player: window[tick * size : (tick + 1) * size]})
            reward += game.gamma**tick * outcome.rewards.get(self._player, 0.0)
            metrics |= outcome.metrics
            if outcome.terminated or outcome.truncated:
                break
        return replace(outcome, rewards={self._player: reward}, metrics=metrics, columns={})
