"""Reads a step table back into decisions: what each agent was shown, what it did, and what came of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from sparring.core.errors import SparringError, listed
from sparring.credit.chain import Chain
from sparring.games import Game, View
from sparring.games.base import Action, GameInfo, name_of, players_of
from sparring.games.layout import random_views
from sparring.games.logged import LoggedGame
from sparring.learn.transitions import terminal_rows
from sparring.play.views import after_news
from sparring.policies.distribution import shown_action
from sparring.steer.scorer import Query
from sparring.tables import Steps
from sparring.tables.steps import require_actions, row_error

Row = Mapping[str, Any]

_PARTS = ("observation", "view", "legal", "features")
_READ = (*_PARTS, *(f"next_{name}" for name in _PARTS), "game", "agent", "action", "reward", "tick", "messages")
_RULES = '{"rules"'  # how the first `view` of a recorded trajectory starts


class Views:
    """Rebuilds each row's view: as the table records it, or else as random play of the game finds it.

    Its errors say what is wrong with a row, which the caller is to name.
    """

    def __init__(self, games: Sequence[Game]) -> None:
        self._games = {name_of(game): _ViewIndex(game) for game in games if not isinstance(game, LoggedGame)}

    def of(self, row: Row, earlier: View | None, prefix: str = "") -> View | None:
        """The view before a row's action, or with the prefix `next_` after it. `earlier` is the agent's last one."""
        observation, news, legal = (row.get(prefix + name) for name in ("observation", "view", "legal"))
        if observation is None:
            return None
        if not isinstance(legal, list | None):
            raise SparringError(f"has {legal!r:.40} in {prefix + 'legal'!r}, where a list is needed.")
        bare = View(observation=str(observation), actions=[*map(str, legal)] if legal else None)
        if not row["recorded"]:
            index = self._games.get(min(self._games) if len(self._games) == 1 else row.get("game", ""))
            return index.complete(bare, row["agent"], guess=not row.get("messages")) if index else None
        if self._games and row.get("game") not in (None, *self._games):
            raise SparringError(
                f"was played in {row['game']}, and the recipe has {listed([*self._games])}. Set `game`."
            )
        try:
            return replace(after_news(earlier or bare, news), observation=bare.observation, actions=bare.actions)
        except (TypeError, ValueError) as error:
            raise SparringError(
                "has a 'view' that does not follow from its agent's earlier rows. Keep episodes whole, as "
                "`sparring play` writes them."
            ) from error


class _ViewIndex:
    """The views that random play meets, for a game with listed actions whose rules never change for an agent."""

    def __init__(self, game: Game) -> None:
        self._game = game

    def complete(self, bare: View, agent: str, *, guess: bool) -> View | None:
        """Add the rules and the legal actions. Without `guess`, the observation must be known or come with those."""
        if agent not in self._seen:
            return None
        rules, menus, always = self._seen[agent]
        found = menus.get(bare.observation, set())
        if bare.actions:  # the game's own order of the actions is part of the prompt
            found = {menu for menu in found if sorted(menu) == sorted(bare.actions)} or {bare.actions}
        found = found or (always if guess else set())
        return replace(bare, rules=rules, actions=next(iter(found))) if len(found) == 1 else None

    @cached_property
    def _seen(self) -> dict[str, tuple[str, dict[str, set[Any]], set[Any]]]:
        """For each agent its rules, the lists of legal actions for each observation, and all of those."""
        if GameInfo(self._game).outside_agent:  # whose rows have their whole prompts
            return {}
        rules, menus = defaultdict[str, set[str]](set), defaultdict[str, Any](lambda: defaultdict(set))
        for agent, view, _ in random_views(self._game):
            if view.messages or view.actions is None:  # random play says nothing, so it would see too little
                return {}
            rules[agent].add(view.rules)
            menus[agent][view.observation].add(view.actions)
        return {a: (min(x), dict(menus[a]), set().union(*menus[a].values())) for a, x in rules.items() if len(x) == 1}


class LoggedDecision(NamedTuple):
    """One decision of a logged episode.

    Attributes:
        episode, step: It shares them with the actions that were taken at the same time.
        action: None for an invalid action that ended the episode.
        after: The agent's next view. None if it has terminated, or was cut off and the table does not say where.
    """

    episode: int
    step: int
    agent: str
    view: View
    action: Action | None
    reward: float
    after: View | None
    terminated: bool

    @property
    def query(self) -> Query:
        return Query.of(self.agent, self.view, *([] if self.action is None else [self.action]))


def trajectories(steps: Steps, games: Sequence[Game]) -> list[list[LoggedDecision]]:
    """Each agent's decisions in each episode, without the invalid tries after which it could try again."""
    require_actions(steps)
    views, episode = Views(games), steps.ids("group", "episode").tolist()
    return [_decisions(steps, rows, views, episode[rows[0]["place"]]) for rows in trajectory_rows(steps, games, _READ)]


def trajectory_rows(steps: Steps, games: Sequence[Game], columns: Sequence[str] = ()) -> Iterator[list[Row]]:
    """The rows of each agent in each episode, in the order of play, with these columns or else with all.

    Each also has its `agent`, its `place` in the table, the flags `invalid` and `terminated`, and whether its
    trajectory's views are `recorded`.
    """
    chain, first_player = Chain.of(steps), players_of(games[0])[0]
    invalid, ended = steps.flag("invalid").tolist(), terminal_rows(steps, chain).tolist()
    table = steps.arrow.select([name for name in columns if name in steps]) if columns else steps.arrow
    in_order = (row for batch in table.take(chain.order).to_batches(256) for row in batch.to_pylist())
    for places in chain.split():
        rows = list(islice(in_order, len(places)))
        agent, recorded = str(rows[0].get("agent", first_player)).strip(), str(rows[0].get("view")).startswith(_RULES)
        for row, place in zip(rows, places, strict=True):
            row.update(agent=agent, place=place, invalid=invalid[place], terminated=ended[place], recorded=recorded)
        yield rows


class ReturnToGo(NamedTuple):
    """A return-to-go: `reward`, plus `discount` times the value of the view `rest` if the log was truncated."""

    reward: float
    discount: float
    rest: View | None


def returns_to_go(trajectory: Sequence[LoggedDecision], gamma: float) -> Iterator[tuple[LoggedDecision, ReturnToGo]]:
    """Each decision with its return, last first. One that was truncated without its next view is left out."""
    *earlier, last = trajectory
    if last.terminated or last.after:
        decisions, rest = trajectory, last.after
    else:
        decisions, rest = earlier, last.view
    total, discount = 0.0, 1.0
    for decision in reversed(decisions):
        total, discount = decision.reward + gamma * total, gamma * discount
        yield decision, ReturnToGo(total, discount, rest)


def _decisions(steps: Steps, rows: Sequence[Row], views: Views, episode: int) -> list[LoggedDecision]:
    view, made = None, list[LoggedDecision]()
    for row in rows:
        try:
            view = _view_of(row, views, view)
            if not view:
                raise SparringError("does not say what was seen. Give it an 'observation', or 'features'.")
            action = _action_of(row, view)
        except SparringError as error:
            raise row_error(steps, row["place"], str(error)) from error
        if action is not None or row is rows[-1]:
            step, reward = row.get("tick", len(made)), float(row["reward"])
            made.append(LoggedDecision(episode, step, row["agent"], view, action, reward, None, row["terminated"]))
    final_view = None
    with suppress(SparringError):  # what came next is then not known
        final_view = None if made[-1].terminated else _view_of(rows[-1], views, view, "next_")
    return [x._replace(after=y) for x, y in zip(made, [*(x.view for x in made[1:]), final_view], strict=True)]


def _view_of(row: Row, views: Views, earlier: View | None, prefix: str = "") -> View | None:
    observation, legal, features = (row.get(prefix + name) for name in ("observation", "legal", "features"))
    if observation is None and not features:
        return None
    view = views.of(row, earlier, prefix) or View(
        observation=str(features if observation is None else observation), actions=legal and [*map(str, legal)]
    )
    return replace(view, features=features) if features else view


def _action_of(row: Row, view: View) -> Action | None:
    action = row["action"]
    if isinstance(action, list):
        return tuple(map(float, action))
    return None if action is None and row["invalid"] else shown_action(row, view.actions)
