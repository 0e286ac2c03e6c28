"""The `probe` command: whether a policy cooperates, and whether it can be exploited."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, Unpack

from sparring.core import registry
from sparring.core.errors import SparringError, extras_explained
from sparring.core.seeding import derive
from sparring.exact.exploitability import measure
from sparring.exact.graph import ROOT, GameGraph, NotEnumerable
from sparring.exact.values import state_values
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, name_of, on_split, players_of, sides_of
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.learn.sources.rollouts import RolloutPlan, Rollouts, RolloutSource, RolloutWrapper
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.config import RolloutConfig, each_seating, episode_specs
from sparring.play.runner import run_from_each_seat
from sparring.policies import Policy, load_policy
from sparring.policies.base import HasStates, PolicyInfo, knows_probabilities
from sparring.policies.distribution import NeedsActions
from sparring.policies.loading import load_npcs
from sparring.results import Chart, Intervals, Result, Rows, columns_of
from sparring.runs import find_checkpoint
from sparring.stats import Figure

_LEARNER = {"estimator": "position-baseline", "learning_rate": {"start": 0.3, "end": 0.05}, "betas": (0.8, 0.99)}
_FEW = 12  # observations, up to which the strategy is shown
_ALIKE = 0.3  # the most by which a probability may differ from a bot's
_EPISODES, _UPDATES = 200, 100
_SHORT = 100  # rounds times players, beyond which a game is long


@dataclass(frozen=True)
class Meeting:
    """The mean reward per round of the policy and of the other agents, with standard errors where it was sampled."""

    own: float
    other: float
    own_stderr: float | None = None
    other_stderr: float | None = None


@dataclass(frozen=True, kw_only=True)
class Probed(Result):
    """Every figure is a mean reward per round, over the policy's seats.

    Attributes:
        self: When it plays every agent.
        against: When each of the game's bots plays the other agents.
        best_response: What one agent can earn while the policy plays the others.
        found_by: `exact`; or for a lower bound, `training` or the bot that did better.
        exact: Whether the figures were computed, and not sampled.
        strategy: The first seat's probabilities, if it meets only a few observations.
        resembles: The bot whose actions it makes, if there is one.
        outcomes: How many of the sampled episodes ended in each way.
    """

    game: str
    rounds: int
    self: float
    self_stderr: float | None
    against: dict[str, Meeting]
    best_response: float | None
    found_by: str | None
    exact: bool
    strategy: dict[str, dict[str, float]] | None
    resembles: str | None
    outcomes: dict[str, int]
    notes: list[str]

    def _meetings(self) -> dict[str, tuple[Figure | None, Figure | None]]:
        """By opponent, what the policy earns and what the others do."""
        itself = _figure(self.self, self.self_stderr)
        bots = {
            bot: (_figure(x.own, x.own_stderr), _figure(x.other, x.other_stderr)) for bot, x in self.against.items()
        }
        best = {} if self.best_response is None else {"best response": (None, Figure(self.best_response))}
        return {"itself": (itself, itself), **bots, **best}

    def _rows(self) -> Rows:
        return [
            {"opponent": name, **columns_of(own, "own"), **columns_of(other, "other")}
            for name, (own, other) in self._meetings().items()
        ]

    def _charts(self) -> dict[str, Chart]:
        meetings = self._meetings()
        series = {
            "the policy": {name: own for name, (own, _) in meetings.items() if own},
            "its opponent": {name: other for name, (_, other) in meetings.items() if other},
        }
        label = f"reward per round ({'exact' if self.exact else 'mean, 95% interval'})"
        return {"reward": Intervals(title=f"Probe on {self.game}", x_label=label, y_label="opponent", series=series)}


def _figure(mean: float, standard_error: float | None) -> Figure:
    return Figure.normal(mean, standard_error) if standard_error else Figure(mean)


@takes_play_options
def probe(
    game: Any,
    policy: Any,
    *,
    episodes: int | None = None,
    updates: int | None = None,
    seed: int = 0,
    max_states: int = 20_000,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Unpack[PlayOptions],
) -> Probed:
    """Score a policy against itself, the game's reference players and a best response. The rest is as in `play`.

    Args:
        episodes: For each meeting, where it cannot be computed. By default 200, or fewer of a long game.
        updates: For which a fresh table is trained as the best response, where that cannot be computed. By default
            100; or none without torch, in a long game or against a model, as each takes 64 episodes.
        max_states: A larger game is sampled.
        progress: Told how many more meetings or updates are done, and how many there are.
    """
    rollout_config = rollout_config_of(options)
    game = load_game(game)
    if len(sides_of(game)) < 2:
        raise SparringError(
            f"{name_of(game)} has one player or team, so there is nobody to cooperate with. Use `eval`."
        )
    if (episodes is not None and episodes < 2) or (updates or 0) < 0:
        raise SparringError("episodes must be 2 or more, and updates 0 or more.")
    warnings = _on_settings(policy, game)
    policy, info = load_policy(policy, game), GameInfo(game)
    length = info.rounds * len(players_of(game))
    bots = {name: load_policy({"kind": "bot", "bot": name}, game) for name in info.bots if name not in info.cast_bots}
    episodes = episodes or max(10, _EPISODES * _SHORT // max(length, _SHORT))
    prober = _Prober(game, policy, rollout_config, episodes, derive(seed, "probe"), max_states)
    if prober.graph or updates is None:
        cheap = not _is_costly(policy) and length <= _SHORT and find_spec("torch")
        updates = _UPDATES if cheap and not prober.graph else 0
    with budget_and_workers(options):
        alone, against = prober.meet(policy, policy), dict[str, Meeting]()
        for name, bot in bots.items():
            against[name] = prober.meet(policy, bot)
            progress(1, len(bots) + updates)
        best, found_by, notes = prober.best_response(bots, against, updates, lambda: progress(1, len(bots) + updates))
    strategy, resembles = prober.strategy(bots)
    return Probed(
        game=name_of(game),
        rounds=prober.rounds,
        self=alone.own,
        self_stderr=alone.own_stderr,
        against=against,
        best_response=best,
        found_by=found_by,
        exact=all(meeting.own_stderr is None for meeting in [alone, *against.values()]),
        strategy=strategy,
        resembles=resembles,
        outcomes=dict(prober.endings),
        notes=[*warnings, *_on_endings(prober.endings), *notes],
    )


def _on_settings(policy: Any, game: Game) -> list[str]:
    """A warning if a run was trained with other settings, as a table plays unknown observations at random."""
    checkpoint = find_checkpoint(str(policy)) if isinstance(policy, str | Path) else None
    if not checkpoint:
        return []
    trained = checkpoint.manifest.get("config", {}).get("game")
    if not isinstance(trained, dict) or trained["kind"] != registry.name_of("game", type(game)):
        return []
    others = [f"{key}={x}" for key, x in trained.items() if isinstance(x, str | int) and getattr(game, key, x) != x]
    if not others:
        return []
    return [f"This run was trained on {trained['kind']}({', '.join(others)}), and may not know this game."]


def _on_endings(endings: Mapping[str, int]) -> Iterator[str]:
    meanings = {
        "forfeit": "ended with an invalid action, so these figures are partly the price of a forfeit, and not of play",
        "truncated": "were cut off, and any rounds that they did not reach count as 0",
        "failed": "failed, and are left out",
    }
    for ending, meaning in meanings.items():
        if count := endings.get(ending):
            yield f"{count} of {sum(endings.values())} episodes {meaning}."


class _Prober:
    """Measures a policy against others: exactly where it can, or else by playing."""

    def __init__(
        self, game: Game, policy: Policy, rollout_config: RolloutConfig, episodes: int, seed: int, max_states: int
    ) -> None:
        self._game, self._policy, self._rollout_config = game, policy, rollout_config
        self._episodes, self._seed = episodes, seed
        self._players, self.rounds = players_of(game), GameInfo(game).rounds
        self.endings: Counter[str] = Counter()
        alone = len(sides_of(game)) == len(game.agents)  # no teams, and no non-player agents
        try:
            self.graph = GameGraph(game, max_states) if knows_probabilities(policy) and alone else None
        except NotEnumerable:
            self.graph = None

    def best_response(
        self, bots: Mapping[str, Policy], against: Mapping[str, Meeting], updates: int, progress: Callable[[], None]
    ) -> tuple[float | None, str | None, list[str]]:
        if self.graph:
            found = measure(self.graph, self.graph.profile(dict.fromkeys(self._players, self._policy)))
            return (fmean(found.values.values()) + found.exploitability) / self.rounds, "exact", []
        two = len(sides_of(self._game)) == 2
        earned = {f"bot:{x}": against[x].other if two else self.meet(bot, self._policy).own for x, bot in bots.items()}
        notes = [
            "The best response is a lower bound: the best of the bots"
            + (f" and of a table after {updates} updates." if updates else ". --updates trains a table too.")
        ]
        if updates:
            try:
                response = train_response(self._game, self._policy, self._rollout_config, updates, self._seed, progress)
                earned["training"] = self.meet(response, self._policy).own
            except NeedsActions:
                notes = ["The best response is a lower bound: the best of the bots, as a table cannot write free text."]
        found_by = max(earned, key=earned.__getitem__, default=None)
        return earned.get(found_by or ""), found_by, notes

    def strategy(self, bots: Mapping[str, Policy]) -> tuple[dict[str, dict[str, float]] | None, str | None]:
        """The first seat's probabilities, and the bot that is nearest to them."""
        graph = self.graph
        if not graph:
            return None, None

        def of(policy: Policy) -> dict[str, dict[str, float]]:
            return graph.strategy(graph.profile(dict.fromkeys(self._players, policy)))[self._players[0]]

        own = of(self._policy)
        if len(own) > _FEW:
            return None, None
        theirs = {name: of(bot) for name, bot in bots.items() if knows_probabilities(bot)}
        gaps = {
            name: max(abs(p - x[seen][action]) for seen in own for action, p in own[seen].items())
            for name, x in theirs.items()
        }
        return own, min((name for name in gaps if gaps[name] <= _ALIKE), key=gaps.__getitem__, default=None)

    def meet(self, one: Policy, rest: Policy) -> Meeting:
        """`one` takes each side in turn, and `rest` has all the others."""
        players = self._players
        if self.graph and knows_probabilities(rest):
            own, other = [], []
            for index, agent in enumerate(players):
                profile = self.graph.profile(dict.fromkeys(players, rest) | {agent: one})
                values = state_values(self.graph, profile)[ROOT] / self.rounds
                own.append(values[index])
                other.append((values.sum() - values[index]) / (len(players) - 1))
            return Meeting(fmean(own), fmean(other))
        game = on_split(self._game)
        others = dict.fromkeys(players, ("other", rest)) | load_npcs(self._game)
        seatings = each_seating(
            dict.fromkeys(players, ("own", one)), others, [players] if one is rest else sides_of(game)
        )
        specs = episode_specs([(game, {})], max(self._episodes // len(seatings), 2), 1, self._seed)
        results = run_from_each_seat(specs, seatings, self._rollout_config, steps=False).results
        self.endings.update(results.outcomes())
        sides = results.split("policy")
        mine, theirs = sides["own"], sides.get("other", sides["own"])
        errors = ((side.standard_error() or 0.0) / self.rounds for side in (mine, theirs))
        return Meeting(mine.mean_return() / self.rounds, theirs.mean_return() / self.rounds, *errors)


def _is_costly(policy: Policy) -> bool:
    """Whether it is a language model, a server or a person."""
    info = PolicyInfo(policy)
    return isinstance(policy, HasStates) or info.remote or bool(info.ended)


def train_response(
    game: Game, frozen: Policy, rollout_config: RolloutConfig, updates: int, seed: int, progress: Callable[[], None]
) -> Policy:
    """Train a fresh table as a best response to a frozen policy. It takes the sides in turn, one for each group."""
    settings = {"updates": updates, "episodes": 64, "group_size": 8, "seed": seed, **rollout_config.model_dump()}
    config = Config.model_validate({"game": game, "policy": "trainable-table", "learner": _LEARNER, **settings})
    with extras_explained():
        roles = Roles(config, [game])
    source = _AgainstFrozen(Rollouts([game], [roles.policies(game)], [roles.trained[0].for_source()], config), frozen)
    for update in range(1, updates + 1):
        with roles.learning():
            roles.update(roles.credit(source.next(update)))
        roles.sync(update)
        progress()
    return roles.policy


class _AgainstFrozen(RolloutWrapper):
    def __init__(self, source: RolloutSource, frozen: Policy) -> None:
        super().__init__(source)
        self._frozen = frozen

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        game, own = plan.specs[0].game, plan.specs[0].policies
        others = {**own, **dict.fromkeys(players_of(game), ("frozen", self._frozen))}
        seatings = each_seating(own, others, sides_of(game))
        return replace(
            plan, specs=[spec._replace(policies=seatings[spec.group % len(seatings)]) for spec in plan.specs]
        )
