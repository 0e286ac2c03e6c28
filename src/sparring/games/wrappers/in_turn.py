"""A game whose simultaneous agents move one after another."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, replace
from functools import cached_property
from random import Random
from typing import Any, Literal, Self

from pydantic.dataclasses import dataclass

from sparring.core.errors import SparringError
from sparring.core.registry import STRICT
from sparring.games import GameInfo, GameWrapper, Layout, Outcome, StateWrapper, View, layout_of

CHAIR = "chair"
_RULE = "In this version, simultaneous moves are made in turn instead, and each player sees those before its own."
# The hooks that hold in any order. Those for arrays do not, as they would play the game all at once.
_SAME = {
    *("scoring", "return_bounds", "worst_return", "columns", "bots", "cast_bots", "bot_splits", "teams", "moves"),
    *("task_count", "task_keys", "splits", "split", "side_effects", "concurrency", "max_in_progress", "decisions"),
    *("rounds", "estimate_size", "for_split", "adapted", "starts", "score_group"),
}


@dataclass(eq=False, config=STRICT)
class InTurn(GameWrapper):
    """Any game, in which agents that would move at once move one after another, and each sees the moves so far.

    Those are added to the observation, and to the features: for each agent a 1 if it has moved, and its move. The game
    gets them all at once. It can be enumerated if that game can. A best response is refused where an agent would have
    to remember a move that only this showed it.

    With a fixed order under a policy gradient it is sequential PPO (the recipe `sequential-ppo`). That estimates the
    step `policy *= exp(rate * Q(s, earlier moves, a))` from samples, and its guarantee needs the earlier moves in play.

    Paper: arXiv:2305.04819.
    Follows: the authors' code for two agents and one state. The general form and the clipped loss are ours.

    Attributes:
        base: The game.
        order: `fixed` is the game's own, and `random` is drawn for each step. With `intention`, `chair` decides.
        chair: The policy of a non-player agent that names who moves next, such as `seqcomm(base=RUN)`.
    """

    base: Any
    _: KW_ONLY
    order: Literal["fixed", "random", "intention"] = "fixed"
    chair: Any = None

    simultaneous = False
    keeps = _SAME

    def __post_init__(self) -> None:
        super().__post_init__()
        game, name = self.game, self.base_name
        if len(game.agents) < 2 or CHAIR in game.agents:
            raise SparringError(f"in-turn needs two agents or more, and none named {CHAIR}. {name} does not fit.")
        if (self.order == "intention") == (self.chair is None):
            raise SparringError("Set both order=intention and a chair, such as chair=seqcomm(base=RUN), or neither.")
        chair = {} if self.chair is None else {CHAIR: self.chair}
        self.name, self.agents = f"{name} in {self.order} order", (*game.agents, *chair)
        self.cast = {**GameInfo(game).cast, **chair}

    def wrap(self, state: Any, seed: int) -> "InTurnState":
        return InTurnState(self, state, seed)

    def shown(self, view: View, moves: Mapping[str, Any]) -> View:
        """The game's view, with the moves so far."""
        if view.messages:
            raise SparringError(f"{self.name} is a conversation, to which in-turn cannot add the moves so far.")
        told = "; ".join(f"{agent} played {move}" for agent, move in moves.items()) or "none"
        text, rules = f"{view.observation}\nMoves before yours: {told}.", f"{view.rules} {_RULE}".strip()
        if not (view.features and (layout := self._layout)):
            return replace(view, observation=text, rules=rules)
        added = [_numbers(layout, moves.get(agent)) for agent in layout.agents]
        entities = (*view.entities, ("moves", len(added), len(added[0]))) if view.entities else ()
        features = (*view.features, *(x for own in added for x in own))
        return replace(view, observation=text, rules=rules, features=features, entities=entities)

    @cached_property
    def _layout(self) -> Layout | None:
        try:
            return layout_of(self.game)
        except SparringError:  # no network can play it
            return None

    def around_starts(self, hook: Callable[[], Any]) -> Iterator[tuple[float, "InTurnState"]]:
        return (way for chance, state in hook() for way in InTurnState(self, state, 0).each_mover(chance))


def _numbers(layout: Layout, move: Any) -> list[float]:
    """Whether there is a move, and that move one-hot, or scaled to lie within -1 and 1."""
    if move is None:
        return [0.0] * (1 + len(layout.box or layout.actions))
    if box := layout.box:
        return [1.0, *(2 * (x - low) / (high - low) - 1 for x, low, high in zip(move, box.low, box.high, strict=True))]
    return [1.0, *(float(move == action) for action in layout.actions)]


class InTurnState(StateWrapper):
    """An episode in turns.

    Attributes:
        tick: How many steps the game itself has taken.
        moves: Those of this step so far, in order.
        mover: Who is to act.
    """

    keeps = (
        *("forfeit", "global_features", "close", "task", "task_fields", "round"),
        *("branch", "successors", "wind_up"),
    )

    def __init__(self, game: InTurn, state: Any, seed: int) -> None:
        self.game, self.state, self.seed, self.tick, self.moves = game, state, seed, 0, dict[str, Any]()
        self._draw_mover()

    def to_act(self) -> Sequence[str]:
        return (self.mover,) if self._waiting() else ()

    def view(self, agent: str) -> View:
        if agent == CHAIR:
            return self.game.shown(View(observation="Who moves next?", actions=self._waiting()), self.moves)
        before = [*self.moves, agent].index(agent)
        return self.game.shown(self.state.view(agent), dict([*self.moves.items()][:before]))

    def step(self, actions: Mapping[str, Any]) -> Outcome:
        if not self._take(actions):
            return Outcome()
        return self._after(self.state.step(dict(self.moves)))

    def key(self) -> Hashable:
        return self.state.key(), tuple(self.moves.items()), self.mover

    def information_key(self, agent: str) -> Hashable:
        """The chair knows what the first agent that is yet to move does."""
        return self.state.information_key(self._waiting()[0] if agent == CHAIR else agent), tuple(self.moves.items())

    def each_mover(self, chance: float) -> Iterator[tuple[float, Self]]:
        """A copy for each agent that could have been drawn. They share the game's state, so none may take a `step`."""
        for mover in (movers := self._movers()):
            twin = copy(self)
            twin.mover = mover
            yield chance / len(movers), twin

    def _waiting(self) -> list[str]:
        return [agent for agent in self.state.to_act() if agent not in self.moves]

    def _movers(self) -> list[str]:
        """Those who are equally likely to act next."""
        waiting = self._waiting()
        if self.game.order == "fixed" or len(waiting) < 2:
            return waiting[:1] or [""]
        return waiting if self.game.order == "random" else [CHAIR]

    def _draw_mover(self) -> None:
        movers = self._movers()
        self.mover = Random(f"{self.seed} {self.tick} {len(self.moves)}").choice(movers) if movers[1:] else movers[0]

    def _take(self, actions: Mapping[str, Any]) -> bool:
        """Note the mover's action, and say whether the game now has them all."""
        if not self.to_act():
            raise SparringError("The episode is over, so no action can be taken.")
        view = self.view(CHAIR) if self.mover == CHAIR else self.state.view(self.mover)
        if (action := view.accepted(actions.get(self.mover))) is None:
            raise SparringError(f"{self.mover} cannot play {actions.get(self.mover)!r}.")
        if self.mover == CHAIR:
            self.mover = action
        else:
            self.moves = {**self.moves, self.mover: action}
            self._draw_mover()
        return not self._waiting()

    def _after(self, outcome: Outcome) -> Outcome:
        self.tick += 1
        if not outcome.truncated:  # or a critic would value a follower's last view as if it led, which it may never do
            self.moves = {}
        self._draw_mover()
        return outcome

    def around_wind_up(self, hook: Callable[[], Outcome]) -> Outcome:
        return self._after(hook())

    def around_branch(self, hook: Callable[[str, int], Any], agent: str, seed: int) -> Self:
        twin = copy(self)
        twin.state, twin.seed = hook(self._waiting()[0] if agent == CHAIR else agent, seed), seed
        return twin

    def around_successors(self, hook: Callable[[Any], Any], actions: Any) -> Iterator[tuple[float, Self, Outcome]]:
        taken = copy(self)
        if not taken._take(actions):
            ways = [(1.0, taken)] if self.mover == CHAIR else taken.each_mover(1.0)
            yield from ((*way, Outcome()) for way in ways)
            return
        for chance, state, outcome in hook(dict(taken.moves)):
            after = copy(taken)
            after.state = state
            after._after(outcome)
            yield from ((*way, outcome) for way in after.each_mover(chance))
