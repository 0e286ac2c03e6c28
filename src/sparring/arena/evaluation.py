"""Judging a policy during training: exactly where the game allows, else by matches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from sparring.catalogue import STRICT
from sparring.errors import SparringError, unknown
from sparring.exact.exploitability import measure
from sparring.exact.graph import GameGraph, NotEnumerable
from sparring.games import Game
from sparring.games.interface import name_of, scoring_of
from sparring.play.plans import Plan, Referee, plan
from sparring.play.runner import run
from sparring.policies import Policy, load_policy
from sparring.policies.interface import knows_probabilities
from sparring.policies.table import Strategy
from sparring.seeds import derive

SELF = "self"
_JUDGED = "learner"


class EvaluationSettings(BaseModel):
    """The `[evaluate]` table of a recipe.

    Attributes:
        every: Evaluate after this many updates, and also before the first and after the last. 0: never.
        opponents: Policies to play, for all games or by game; `self` is the policy in every seat. A game
            with none is judged exactly if it can be, else against `random` (or `self`, for a team).
        episodes: For each opponent and seat.
        held_out: Games that are evaluated but never trained on. They do not count towards the score.
        max_states: A larger game is not judged exactly.
    """

    model_config = STRICT
    every: NonNegativeInt = 10
    opponents: list[str] | dict[str, list[str]] = []
    episodes: PositiveInt = 200
    held_out: list[Any] = []
    max_states: PositiveInt = 10_000


@dataclass
class Evaluation:
    """`metrics` has a `score`, the mean over the training games, for which higher is always better."""

    metrics: dict[str, float] = field(default_factory=dict)
    strategies: dict[str, Strategy] = field(default_factory=dict)  # of the games that were judged exactly


class Evaluator:
    """Every evaluation of a run uses the same deals, which no training episode shares."""

    def __init__(
        self,
        policy: Policy,
        games: Sequence[Game],
        held_out: Sequence[Game],
        settings: EvaluationSettings,
        referee: Referee,
        seed: int,
    ) -> None:
        self._policy, self._settings, self._referee, self._seed = policy, settings, referee, seed
        self._games = {name_of(game): game for game in [*games, *held_out]}
        self._trained = [name_of(game) for game in games]
        if len(self._games) < len(games) + len(held_out):
            raise SparringError("A game is named twice in `game` and `evaluate.held_out`. Name each once.")
        by_game = settings.opponents
        if isinstance(by_game, list):
            by_game = dict.fromkeys(self._games, by_game)
        for name in by_game.keys() - self._games.keys():
            raise unknown("game in evaluate.opponents:", name, self._games)
        self._judges = {name: self._judge(game, by_game.get(name, [])) for name, game in self._games.items()}

    def __call__(self) -> Evaluation:
        evaluation, scores = Evaluation(), {}
        for name, judge in self._judges.items():
            game = self._games[name]
            if isinstance(judge, GameGraph):
                profile = judge.profile(dict.fromkeys(game.agents, self._policy))
                exact = measure(judge, profile)
                metrics = {"exploitability": exact.exploitability, "nash_conv": exact.nash_conv}
                metrics |= {f"value/{agent}": value for agent, value in exact.values.items()}
                scores[name] = fmean(exact.values.values()) if _one_side(game) else -exact.exploitability
                evaluation.strategies[name] = judge.strategy(profile)
            else:
                matches = {label: self._match(game, opponent) for label, opponent in judge.items()}
                metrics = {f"vs_{label}/{key}": x for label, match in matches.items() for key, x in match.items()}
                scores[name] = fmean(match["return"] for match in matches.values())
            prefix = f"{name}/" if len(self._games) > 1 else ""
            evaluation.metrics |= {prefix + key: value for key, value in metrics.items()}
        evaluation.metrics["score"] = fmean(scores[name] for name in self._trained)
        return evaluation

    def _judge(self, game: Game, opponents: list[str]) -> GameGraph | dict[str, Policy]:
        if not opponents and knows_probabilities(self._policy):
            try:
                return GameGraph(game, self._settings.max_states)
            except NotEnumerable:
                pass
        names = opponents or [SELF if _one_side(game) else "random"]
        return {name: self._policy if name == SELF else load_policy(name, game) for name in names}

    def _match(self, game: Game, opponent: Policy) -> dict[str, float]:
        """The policy's return in each seat, with the opponent in all others, on the same deals."""
        count, seed = self._settings.episodes, derive(self._seed, "evaluate", name_of(game))
        plans: list[Plan] = []
        for seats in [game.agents] if opponent is self._policy else [[agent] for agent in game.agents]:
            table = {a: (_JUDGED, self._policy) if a in seats else ("opponent", opponent) for a in game.agents}
            plans += [p._replace(episode=p.episode + len(plans)) for p in plan([(game, table)], count, 1, seed)]
        results = run(plans, self._referee).results.split("policy")[_JUDGED]
        metrics = {"return": results.mean_return(), "invalid_rate": results.invalid_rate()}
        if (error := results.standard_error()) is not None:
            metrics["stderr"] = error
        return metrics | {f"return/{agent}": own.mean_return() for agent, own in results.split("agent").items()}


def _one_side(game: Game) -> bool:
    return scoring_of(game) == "team" or len(game.agents) == 1
