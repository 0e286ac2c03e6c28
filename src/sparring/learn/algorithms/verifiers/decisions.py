"""A step table as decisions, each with the view in which it was made and what came of it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparring.core.errors import SparringError
from sparring.credit.chain import Chain
from sparring.games import Game, View
from sparring.games.base import Action, players_of
from sparring.learn.algorithms.common.views import Row, Views, is_recorded
from sparring.policies.distribution import shown_action
from sparring.steer.regressors.base import Query
from sparring.tables import Steps
from sparring.tables.steps import require_actions, row_error

_PARTS = ("observation", "view", "legal", "features")
_READ = (*_PARTS, *(f"next_{name}" for name in _PARTS), "game", "agent", "action", "reward", "tick", "messages")


class Logged(NamedTuple):
    """A decision.

    Attributes:
        when: Its episode and its step, which it shares with the actions that were made at the same time.
        action: None for an invalid action that ended the episode.
        after: The agent's next view. None if it has terminated, or was cut off and the table does not say where.
    """

    when: tuple[int, int]
    agent: str
    view: View
    action: Action | None
    reward: float
    after: View | None
    terminated: bool

    @property
    def query(self) -> Query:
        return Query.of(self.agent, self.view, *([] if self.action is None else [self.action]))


def trajectories(steps: Steps, games: Sequence[Game]) -> list[list[Logged]]:
    """Each agent's decisions in each episode, without the invalid tries after which it could try again."""
    require_actions(steps)
    chain, reader = Chain.of(steps), _Reader(steps, games)
    return [reader.along(own) for own in np.split(chain.order, np.flatnonzero(chain.last[chain.order])[:-1] + 1)]


class Return(NamedTuple):
    """What follows a decision: `reward`, and if the log was cut off, `discount` times the value of the view `rest`."""

    reward: float
    discount: float
    rest: View | None


def to_come(trajectory: Sequence[Logged], gamma: float) -> Iterator[tuple[Logged, Return]]:
    """Each decision, from the last to the first. One that was cut off without saying where is left out."""
    *earlier, last = trajectory
    if last.terminated or last.after:
        decisions, rest = trajectory, last.after
    else:
        decisions, rest = earlier, last.view
    total, discount = 0.0, 1.0
    for decision in reversed(decisions):
        total, discount = decision.reward + gamma * total, gamma * discount
        yield decision, Return(total, discount, rest)


class _Reader:
    def __init__(self, steps: Steps, games: Sequence[Game]) -> None:
        self._steps, self._views, self._agent = steps, Views(games), players_of(games[0])[0]
        self._rows = steps.arrow.select([name for name in _READ if name in steps]).to_pylist()
        self._episode, self._invalid = steps.ids("group", "episode").tolist(), steps.flag("invalid")
        self._ended = steps.flag("terminated") if "terminated" in steps else ~steps.cut_off()
        self._stops = steps.flag("terminated") | steps.flag("truncated")

    def along(self, places: Any) -> list[Logged]:
        first, view, made = self._rows[places[0]], None, list[Logged]()
        agent = str(first.get("agent", self._agent)).strip()
        about = {"agent": agent, "recorded": is_recorded(first)}
        for place in places:
            row, last = self._rows[place] | about | {"invalid": self._invalid[place]}, place == places[-1]
            try:
                if not last and self._stops[place]:
                    raise SparringError("ends its episode, but its agent moves again. Give each its own number.")
                if not (view := self._view(row, view)):
                    raise SparringError("does not say what was seen. Give it an 'observation', or 'features'.")
                action = _move(row, view)
            except SparringError as error:
                raise row_error(self._steps, place, str(error)) from error
            if last or action is not None:
                when, ended = (self._episode[place], row.get("tick", len(made))), bool(last and self._ended[place])
                made.append(Logged(when, agent, view, action, float(row["reward"]), None, ended))
        sequel = None
        with suppress(SparringError):  # what came next is then not known
            sequel = None if made[-1].terminated else self._view(row, view, "next_")
        return [x._replace(after=y) for x, y in zip(made, [*(x.view for x in made[1:]), sequel], strict=True)]

    def _view(self, row: Row, earlier: View | None, prefix: str = "") -> View | None:
        observation, legal, features = (row.get(prefix + name) for name in ("observation", "legal", "features"))
        if observation is None and not features:
            return None
        view = self._views.of(row, earlier, prefix) or View(
            observation=str(features if observation is None else observation), actions=legal and [*map(str, legal)]
        )
        return replace(view, features=features) if features else view


def _move(row: Row, view: View) -> Action | None:
    if isinstance(action := row["action"], list):
        return tuple(map(float, action))
    return None if action is None and row["invalid"] else shown_action(row, view.actions)
