"""Seats a pool's members against the policy in training, and tells the pool how the games went."""

from collections.abc import Sequence
from statistics import fmean

from sparring.arena.pool import CURRENT, Pool, PoolSettings
from sparring.core.errors import SparringError
from sparring.games import Game
from sparring.games.base import name_of, scoring_of
from sparring.learn.roles import Roles
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.policies import Policy, load_policy
from sparring.policies.base import forget
from sparring.policies.loading import NamedPolicy, describe_policy, load_own
from sparring.runs import Run


class Opponents:
    """A pool, with the policies that its members stand for.

    Attributes:
        resolved: The pool's settings, with each fixed player written out.
    """

    _run: Run

    def __init__(self, settings: PoolSettings, lineup: Roles, games: Sequence[Game]) -> None:
        if len(lineup.trained) > 1:
            raise SparringError("A pool holds the past of one policy, but several roles are trained. Train one.")
        self._own, self._games = lineup.trained[0].name, len(games)
        if all([name for name, _ in lineup.seats(game).values()].count(self._own) < 2 for game in games):
            raise SparringError("A pool needs a game in which the trained policy has two seats or more.")
        loaded = {name_of(game): [load_policy(spec, game) for spec in settings.fixed] for game in games}
        names = [f"fixed:{index}" for index in range(len(settings.fixed))]
        self._fixed = {game: dict(zip(names, policies, strict=True)) for game, policies in loaded.items()}
        self._past: dict[int, Policy] = {}
        self._members: dict[str, int | str] = {}  # by the label of their rows
        self.pool = Pool(settings, names)
        fixed = [describe_policy(*pair) for pair in zip(loaded[name_of(games[0])], settings.fixed, strict=True)]
        self.resolved = settings.model_dump(exclude={"fixed"}) | {"fixed": fixed}

    def attach(self, run: Run) -> None:
        """The past members are this run's checkpoints."""
        self._run = run
        self._past.clear()

    def seat(self, specs: Sequence[EpisodeSpec]) -> list[EpisodeSpec]:
        """A group has one opponent, in all of the learner's seats but one. That one moves on from group to group."""
        groups = {spec.group: spec for spec in specs}
        drawn = self.pool.draw([spec.group_seed for spec in groups.values()])
        active = self.pool.odds()
        self._past = {update: policy for update, policy in self._past.items() if update in active}
        for policy in [*self._past.values(), *(p for players in self._fixed.values() for p in players.values())]:
            forget(policy)
        seats = {}
        for (group, spec), member in zip(groups.items(), drawn, strict=True):
            own = [agent for agent, (name, _) in spec.seats.items() if name == self._own]
            others = [agent for place, agent in enumerate(own) if place != group // self._games % len(own)]
            taken = {} if member == CURRENT else dict.fromkeys(others, self._load(member, spec.game))
            seats[group] = {**spec.seats, **taken}
        return [spec._replace(seats=seats[spec.group]) for spec in specs]

    def record(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """A win is a higher return than the opponent's. Where chips count, the points are linear in the margin."""
        games = []
        for episode in episodes:
            sides: dict[str, list[float]] = {}
            for agent, (name, _) in episode.spec.seats.items():
                sides.setdefault(name, []).append(episode.returns[agent])
            for name in () if episode.failed else sides.keys() & self._members.keys():
                games.append((episode.spec.game, self._members[name], fmean(sides[self._own]) - fmean(sides[name])))
        widest: dict[str, float] = {}
        for game, _, margin in games:
            widest[name_of(game)] = max(widest.get(name_of(game), 0.0), abs(margin))
        for game, member, margin in games:
            scale = widest[name_of(game)] if scoring_of(game) == "margin" else abs(margin)
            self.pool.record(member, 0.5 + 0.5 * margin / (scale or 1))
        ratings = self.pool.ratings()
        return {"pool/rating": ratings[CURRENT], "pool/games": len(games)}

    def _load(self, member: int | str, game: Game) -> NamedPolicy:
        label = member if isinstance(member, str) else f"{self._own}@{member}"
        self._members[label] = member
        if isinstance(member, str):
            return label, self._fixed[name_of(game)][member]
        if member not in self._past:
            self._past[member] = load_own(self._run.checkpoint(str(member)), game)
        return label, self._past[member]
