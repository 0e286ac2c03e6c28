"""What each row's agent was shown: as the table records it, or else as random play of the game finds it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sparring.core.errors import SparringError, listed
from sparring.games import Game, View
from sparring.games.base import name_of
from sparring.games.layout import random_views
from sparring.games.logged import LoggedGame
from sparring.play.views import after_news

Row = Mapping[str, Any]


class Views:
    """Its errors say what is wrong with a row, which the caller is to name."""

    def __init__(self, games: Sequence[Game]) -> None:
        self._games = {name_of(game): _Sightings(game) for game in games if not isinstance(game, LoggedGame)}

    def of(self, row: Row, earlier: View | None, prefix: str = "") -> View | None:
        """The view before a row's action, or with the prefix `next_` after it. `earlier` is the agent's last one."""
        observation, news, legal = (row.get(prefix + name) for name in ("observation", "view", "legal"))
        if observation is None:
            return None
        if not isinstance(legal, list | None):
            raise SparringError(f"has {legal!r:.40} in {prefix + 'legal'!r}, where a list is needed.")
        bare = View(observation=str(observation), actions=[*map(str, legal)] if legal else None)
        if not row["recorded"]:
            sightings = self._games.get(min(self._games) if len(self._games) == 1 else row.get("game", ""))
            return sightings.complete(bare, row["agent"], guess=not row.get("messages")) if sightings else None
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


def is_recorded(first: Row) -> bool:
    """Whether the trajectory that starts with this row has its views."""
    return str(first.get("view")).startswith('{"rules"')


class _Sightings:
    """Serves a game whose rules never change for an agent, and whose actions are listed."""

    def __init__(self, game: Game) -> None:
        self._game = game

    def complete(self, bare: View, agent: str, *, guess: bool) -> View | None:
        """Unless it may `guess`, the observation has to be one that was seen, or come with its legal actions."""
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
        rules, menus = defaultdict[str, set[str]](set), defaultdict[str, Any](lambda: defaultdict(set))
        for agent, view, _ in random_views(self._game):
            if view.messages or view.actions is None:  # random play says nothing, so it would see too little
                return {}
            rules[agent].add(view.rules)
            menus[agent][view.observation].add(view.actions)
        return {a: (min(x), dict(menus[a]), set().union(*menus[a].values())) for a, x in rules.items() if len(x) == 1}
