"""An opponent pool for self-play: past checkpoints and fixed players, their ratings, and its source wrapper."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from sparring.core.errors import SparringError
from sparring.core.seeding import pick, uniform
from sparring.games import Game
from sparring.games.base import name_of, scoring_of
from sparring.learn.config import Config, PoolSettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.meta_game import Member, MetaGame
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper
from sparring.play.config import EpisodeSpec, PolicyMapping, each_seating
from sparring.play.episode import Episode
from sparring.policies import Policy, load_policy
from sparring.policies.base import HasStates, forget
from sparring.policies.loading import NamedPolicy, describe_policy, load_own
from sparring.policies.tabular import Strategy
from sparring.rate.methods.base import ELO
from sparring.rate.methods.bradley_terry import strengths
from sparring.runs import Run
from sparring.runs.checkpoint import thinned

if TYPE_CHECKING:
    from sparring.policies.lm.samplers.vllm_model import ServedModel

CURRENT = "current"  # the member that is the policy in training
FITTED_TOGETHER = 32  # checkpoints, after which ratings are frozen


class _Tally(NamedTuple):
    points: float = 0.0
    games: int = 0


_VIRTUAL_DRAW = _Tally(points=0.5, games=1)


class Pool:
    """A pool's members, their Bradley-Terry ratings, and who is drawn. It loads no policy.

    The current policy's games are credited to the checkpoint that it becomes next. The prior is one virtual draw
    between each checkpoint and the next, and between the first and each fixed player.

    A small pool fits all ratings to all games. A larger one freezes them, and fits only the current policy's, to its
    games since the last checkpoint joined. So the cost of an update does not grow with the run.

    Attributes:
        meta_game: In the mode `psro` it draws in the pool's place, and its state is part of the pool's.
    """

    def __init__(self, settings: PoolSettings, fixed: Sequence[str], meta_game: MetaGame | None = None) -> None:
        self._settings, self._fixed, self.meta_game = settings, list(fixed), meta_game
        self._checkpoints: list[int] = []
        self._games: dict[tuple[Member, Member], _Tally] = {}  # with the points of the first of the two
        self._frozen: dict[Member, float] = {}

    def admits(self, update: int) -> bool:
        return self._settings.mode not in ("mirror", "fixed") and update % self._settings.every == 0

    def admit(self, update: int) -> list[dict[str, Any]]:
        """Add the current policy as a checkpoint. Returns the games that no later fit will use."""
        freezing = self._frozen or len(self._checkpoints) >= FITTED_TOGETHER
        ratings = self.ratings() if freezing else {}
        self._checkpoints.append(update)
        self._games = {(update if own == CURRENT else own, other): x for (own, other), x in self._games.items()}
        if not freezing:
            return []
        ratings[update] = ratings[CURRENT]
        self._checkpoints = sorted({update, *self.candidates()})
        self._frozen = {member: ratings[member] for member in self.members()}
        retired, self._games = self._game_rows(), {}
        return retired

    def record(self, opponent: Member, points: float) -> None:
        """One game of the current policy: 1 for a win, 0 for a loss, or in between."""
        tally = self._games.get((CURRENT, opponent), _Tally())
        self._games[CURRENT, opponent] = _Tally(tally.points + points, tally.games + 1)

    def ratings(self) -> dict[Member, float]:
        """On the Elo scale, with the first checkpoint at 0, or the first fixed player if none ever joins."""
        return self._frozen | {CURRENT: self._fit_current()} if self._frozen else self._fit_all()

    def candidates(self) -> list[int]:
        """The checkpoints that may yet be drawn, newest first. The run keeps these. None ever comes back."""
        newest = self._checkpoints[::-1]
        if self.meta_game:  # a later equilibrium may need any of them
            return newest
        recent = newest[: self._settings.active - 1]
        if self._settings.mode in ("lagged", "random"):
            return recent
        return sorted({*recent, *thinned(newest, self._settings.size)}, reverse=True)

    def odds(self) -> dict[Member, float]:
        """The weight with which each member is drawn."""
        mode = self._settings.mode
        if mode in ("mirror", "fixed"):
            return dict.fromkeys(self._fixed or [CURRENT], 1.0)
        if mode in ("lagged", "random"):
            return dict.fromkeys([CURRENT, *self.candidates(), *self._fixed], 1.0)
        ratings = self.ratings()
        gap = {member: abs(rating - ratings[CURRENT]) for member, rating in ratings.items()}
        closest = sorted(self.candidates(), key=gap.__getitem__)[: self._settings.active - 1]
        members: list[Member] = [*closest, *self._fixed]
        if not members:
            return {CURRENT: 1.0}
        gaps = np.array([gap[member] for member in members])
        weights = np.cosh(gaps / ELO / 2) ** -2 if mode == "match-quality" else 1 - gaps / (gaps.sum() or 1)
        return dict(zip(members, (weights if weights.any() else weights + 1).tolist(), strict=True))

    def draw(self, seeds: Sequence[int]) -> list[Member]:
        odds, share = self.odds(), self._settings.share
        members = list(odds)
        return [members[pick(odds.values(), s, "pool")] if uniform(s, "share") < share else CURRENT for s in seeds]

    def state_dict(self) -> dict[str, Any]:
        return {
            "checkpoints": self._checkpoints,
            "candidates": self.candidates(),
            "games": self._game_rows(),
            "ratings": {str(member): rating for member, rating in self.ratings().items()},
            "frozen": bool(self._frozen),
            **({"meta_game": self.meta_game.state_dict()} if self.meta_game else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._checkpoints = list(state["checkpoints"])
        self._games = {(row["of"], row["against"]): _Tally(row["points"], row["games"]) for row in state["games"]}
        if state.get("frozen"):
            self._frozen = {member: state["ratings"][str(member)] for member in self.members()}
        if self.meta_game:
            self.meta_game.load_state_dict(state["meta_game"])

    def members(self) -> list[Member]:
        return [*self._checkpoints, *self._fixed]

    def _game_rows(self) -> list[dict[str, Any]]:
        return [{"of": own, "against": other, **tally._asdict()} for (own, other), tally in self._games.items()]

    def _fit_all(self) -> dict[Member, float]:
        line: list[Member] = [*self._checkpoints, CURRENT]
        place = {member: index for index, member in enumerate([*line, *self._fixed])}
        prior = dict.fromkeys([*pairwise(line), *((line[0], name) for name in self._fixed)], _VIRTUAL_DRAW)
        wins = np.zeros((len(place), len(place)))
        for (own, other), tally in [*prior.items(), *self._games.items()]:
            wins[place[own], place[other]] += tally.points
            wins[place[other], place[own]] += tally.games - tally.points
        found = strengths(wins)
        origin = next(iter(self.members()), CURRENT)
        return dict(zip(place, (ELO * (found - found[place[origin]])).tolist(), strict=True))

    def _fit_current(self) -> float:
        """The maximum-likelihood rating: that at which its expected points are those that it has won."""
        opponents = np.array([self._frozen[self._checkpoints[-1]], *(self._frozen[other] for _, other in self._games)])
        points, games = np.array([_VIRTUAL_DRAW, *self._games.values()]).T
        reach = ELO * np.log(2 * games.sum())  # with the virtual draw, no result can put it further from them all

        def surplus(rating: float) -> float:
            return float(points.sum() - games @ expit((rating - opponents) / ELO))

        return float(brentq(surplus, opponents.min() - reach, opponents.max() + reach))


class AgainstPool(RolloutWrapper):
    """Plays the trained policy against opponents from a pool, and tells the pool how the games went.

    If that policy is an adapter on vLLM servers, its checkpoints play there too.

    Attributes:
        resolved: The pool's settings, with each fixed player written out.
    """

    _run: Run

    def __init__(
        self,
        source: RolloutSource,
        config: Config,
        policies: Sequence[PolicyMapping],
        trained: Sequence[TrainedPolicy],
    ) -> None:
        super().__init__(source)
        settings = config.pool
        assert settings
        if len(trained) > 1:
            raise SparringError("A pool holds the past of one policy, but several roles are trained. Train one.")
        self._trained, games = trained[0].name, self.games
        if all(len(self._own_agents(mapping)) < 2 for mapping in policies):
            raise SparringError("A pool needs a game in which the trained policy plays two agents or more.")
        specs = {f"fixed:{index}": spec for index, spec in enumerate(settings.fixed)}
        self._fixed = {name_of(game): {name: load_policy(x, game) for name, x in specs.items()} for game in games}
        self._past: dict[int, Policy] = {}
        self._host = _adapter_host(trained[0].policy)
        self._drawn: dict[int, dict[str, Member]] = {}  # by update until it is observed, and by the label of their rows
        self._meta_game = self._build_meta_game(config, policies) if settings.mode == "psro" else None
        self.pool = Pool(settings, list(specs), self._meta_game)
        fixed = [describe_policy(policy, specs[name]) for name, policy in self._fixed[name_of(games[0])].items()]
        self.resolved = settings.model_dump(exclude={"fixed"}) | {"fixed": fixed}

    def attach(self, run: Run) -> None:
        """Load past members from this run's checkpoints."""
        self._run = run
        self._past.clear()

    def average(self) -> Strategy | None:
        return self._meta_game.average() if self._meta_game else None

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        """Give each group opponents for all of the trained agents but one. That one rotates over the groups."""
        plan = self.source.plan(update, games)
        if self._meta_game:
            self._meta_game.update(self.pool.members())
        self._unload()
        groups, self._drawn[update] = {spec.group: spec for spec in plan.specs}, {}
        policies = {}
        for (group, spec), members in zip(groups.items(), self._draw([*groups.values()]), strict=True):
            opponents = {agent: self._load(member, spec.game) for agent, member in members.items()}
            self._drawn[update] |= {opponents[agent][0]: member for agent, member in members.items()}
            seatings = each_seating(spec.policies, {**spec.policies, **opponents}, [[agent] for agent in members])
            policies[group] = seatings[group // len(self.games) % len(seatings)] if members else spec.policies
        return replace(plan, specs=[spec._replace(policies=policies[spec.group]) for spec in plan.specs])

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        """Members begin each batch with empty caches, as they would after a resume."""
        opponents = {id(x): x for spec in plan.specs for label, x in spec.policies.values() if label != self._trained}
        for policy in opponents.values():
            forget(policy)
        return self.source.play(plan)

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        """Score the games. A win is a higher return; where chips count, the points are linear in the margin."""
        batch, drawn = self.source.observe(batch), self._drawn.pop(batch.plan.update)
        games = [
            (episode.spec.game, member, margin)
            for episode in batch.first_tries
            if not episode.failed
            for member, margin in self._margins(episode, drawn).items()
        ]
        widest: dict[str, float] = {}
        for game, _, margin in games:
            widest[name_of(game)] = max(widest.get(name_of(game), 0.0), abs(margin))
        for game, member, margin in games:
            scale = widest[name_of(game)] if scoring_of(game) == "margin" else abs(margin)
            self.pool.record(member, 0.5 + 0.5 * margin / (scale or 1))
        metrics = {"pool/rating": self.pool.ratings()[CURRENT], "pool/games": len(games)}
        if self._meta_game:
            metrics |= self._meta_game.metrics(batch.plan.update)
        return replace(batch, metrics={**batch.metrics, **metrics})

    def _build_meta_game(self, config: Config, policies: Sequence[PolicyMapping]) -> MetaGame:
        if len(self.games) > 1:
            raise SparringError(f"The mode psro solves one game, and this run has {len(self.games)}.")
        return MetaGame(config, self.games[0], policies[0], self._own_agents(policies[0]), self._borrow)

    def _draw(self, groups: Sequence[EpisodeSpec]) -> list[dict[str, Member]]:
        """For each group, a member for each trained agent, or none at all in self-play."""
        if self._meta_game:
            return [self._meta_game.draw(spec.group_seed) for spec in groups]
        members = self.pool.draw([spec.group_seed for spec in groups])
        return [
            {} if member == CURRENT else dict.fromkeys(self._own_agents(spec.policies), member)
            for spec, member in zip(groups, members, strict=True)
        ]

    def _own_agents(self, policies: PolicyMapping) -> list[str]:
        return [agent for agent, (name, _) in policies.items() if name == self._trained]

    def _margins(self, episode: Episode, drawn: Mapping[str, Member]) -> dict[Member, float]:
        """The trained policy's mean return minus that of the member that it met, if it met one."""
        returns: dict[str, list[float]] = {}
        for agent, (label, _) in episode.spec.policies.items():
            returns.setdefault(label, []).append(episode.returns[agent])
        met = returns.keys() & drawn.keys()
        return {drawn[label]: fmean(returns[self._trained]) - fmean(returns[label]) for label in met}

    def _unload(self) -> None:
        """Drop the checkpoints that cannot be drawn, and that no batch is yet to be played against."""
        drawable = self._meta_game.support() if self._meta_game else self.pool.odds()
        active = {*drawable, *(member for drawn in self._drawn.values() for member in drawn.values())}
        for update in [update for update in self._past if update not in active]:
            self._drop(update)

    def _drop(self, update: int) -> None:
        dropped: Any = self._past.pop(update)
        if self._host:
            dropped.sampler.unload()

    @contextmanager
    def _borrow(self, member: Member) -> Iterator[NamedPolicy]:
        """A payoff table needs every checkpoint, which may not all fit in memory at once."""
        was_loaded = member in self._past
        yield self._load(member, self.games[0])
        if isinstance(member, int) and not was_loaded:
            self._drop(member)

    def _load(self, member: Member, game: Game) -> NamedPolicy:
        if isinstance(member, str):
            label, policy = member, self._fixed[name_of(game)][member]
        else:
            if member not in self._past:
                sampler = {"sampler": self._host.further_adapter(member)} if self._host else {}
                self._past[member] = load_own(self._run.checkpoint(str(member)), game, **sampler)
            label, policy = f"{self._trained}@{member}", self._past[member]
        return label, policy


def _adapter_host(policy: Policy) -> "ServedModel | None":
    if not isinstance(policy, HasStates):
        return None
    from sparring.policies.lm.samplers.vllm_model import adapter_host  # needs torch

    return adapter_host(policy)
