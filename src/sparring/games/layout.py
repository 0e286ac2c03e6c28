"""`Layout`: a game's observation and action spaces, as a network needs them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.core.errors import SparringError, listed
from sparring.core.seeding import derive
from sparring.games.base import (
    Box,
    Entities,
    Game,
    GameInfo,
    StateInfo,
    View,
    any_action,
    close_state,
    name_of,
    players_of,
)

_PROBED_EPISODES, _PROBED_STEPS = 200, 5000


@dataclass(frozen=True)
class Layout:
    """Observation and action sizes. Agents with fewer features are padded with zeros, and actions are pooled by name.

    Attributes:
        widths: How many features each agent has.
        menus: All actions that each agent can ever take. They are empty where there is a `box`.
        global_width: How many features the game has for a critic that may know everything.
        numbered: The game itself has put the menus in order, so a log may give an action by its index.
        entities: Those of every view, if all have the same.
    """

    widths: Mapping[str, int]
    menus: Mapping[str, Sequence[str]]
    box: Box | None = None
    global_width: int = 0
    numbered: bool = True
    entities: Entities = ()

    @cached_property
    def agents(self) -> tuple[str, ...]:
        return tuple(self.widths)

    @cached_property
    def width(self) -> int:
        return max(self.widths.values())

    @property
    def state_width(self) -> int:
        """Of what a team's critic reads: the global features, or else those of all agents."""
        return self.global_width or self.width * len(self.agents)

    @cached_property
    def actions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(action for menu in self.menus.values() for action in menu))

    @cached_property
    def indices(self) -> dict[str, int]:
        return {action: index for index, action in enumerate(self.actions)}

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """[agents, actions]"""
        return np.array([np.isin(self.actions, self.menus[agent]) for agent in self.agents], bool)

    def summary(self) -> str:
        return f"{self.width} features and the actions {self.box or listed(self.actions)}"

    def as_table(self) -> dict[str, Any]:
        menus, box = {agent: [*menu] for agent, menu in self.menus.items()}, self.box and vars(self.box)
        sizes = {"widths": dict(self.widths), "global_width": self.global_width}
        return {**sizes, "menus": menus, "box": box, "numbered": self.numbered, "entities": self.entities}

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Layout":
        return cls(**{**table, "box": table["box"] and Box(**table["box"])})


def layout_of(game: Game) -> Layout:
    """As the game states it, or else as random play finds it."""
    info = GameInfo(game)
    layout = info.layout
    if isinstance(layout, Layout):
        return layout
    widths, menus, boxes, global_width = dict[str, int](), dict[str, set[str]](), set[Box | None](), 0
    entities = set[Entities]()
    for agent, view, state in random_views(game):
        if not view.features:
            raise SparringError(
                f"A network needs numbers, and {name_of(game)} gives {agent} no `features` in its view."
            )
        if view.actions is None and view.box is None:
            raise SparringError(f"{name_of(game)} asks {agent} for free text, which a network cannot write.")
        widths[agent] = len(view.features)
        menus.setdefault(agent, set()).update(view.actions or ())
        boxes.add(view.box)
        entities.add(frozen(view.entities))
        if global_features := StateInfo(state).global_features:
            global_width = len(global_features())
    stated, agents = info.moves, [agent for agent in game.agents if agent in widths]
    named = {agent: stated or sorted(menus[agent], key=lambda action: (len(action), action)) for agent in agents}
    box, common = one_box(boxes, name_of(game)), entities.pop() if len(entities) == 1 else ()
    return Layout({a: widths[a] for a in agents}, named, box, global_width, bool(stated), common)


def frozen(entities: Entities) -> Entities:
    return tuple((kind, count, width) for kind, count, width in entities)


def one_box(boxes: set[Box | None], name: str) -> Box | None:
    if len(boxes) != 1:
        raise SparringError(f"A network needs all actions in {name} to be listed, or all to lie in the same box.")
    return next(iter(boxes))


def random_views(game: Game) -> Iterator[tuple[str, View, Any]]:
    steps, players = 0, players_of(game)
    for episode in range(_PROBED_EPISODES):
        state = game.start(derive("layout", episode))
        try:
            while acting := state.to_act():
                steps += 1
                if steps > _PROBED_STEPS:
                    return
                views = {agent: state.view(agent) for agent in acting}
                yield from ((agent, view, state) for agent, view in views.items() if agent in players)
                outcome = state.step({agent: any_action(view, steps, agent) or "" for agent, view in views.items()})
                if outcome.terminated or outcome.truncated:
                    break
        finally:
            close_state(state)
