"""Evaluation during training: exact where the game allows, or else by matches against opponents."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil
from statistics import fmean
from typing import Annotated, Any, cast

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from sparring.arena.stored import EvaluatedWith, with_results
from sparring.core.errors import SparringError, unknown
from sparring.core.registry import STRICT
from sparring.core.seeding import derive
from sparring.exact.exploitability import measure
from sparring.exact.graph import GameGraph, NotEnumerable
from sparring.games import Game, View
from sparring.games.base import EnumerableGame, GameInfo, name_of, on_split, players_of
from sparring.games.holdout import HOLD_OUT, hold_out
from sparring.play.config import PolicyMapping, RolloutConfig, each_seating, episode_specs
from sparring.play.runner import run_from_each_seat
from sparring.play.tabulation import Played
from sparring.play.vector import can_vectorise, play_vectorised
from sparring.policies import Policy, Request, load_policy
from sparring.policies.base import HasProbabilities, forget, knows_probabilities
from sparring.policies.tabular import Strategy
from sparring.policies.wrappers import made_greedy
from sparring.stats import Figure, mean_of, span_of
from sparring.tables import Results, Steps, first_rows
from sparring.tables.schema import COLUMNS
from sparring.tables.table import Floats

SELF = "self"
_ALONE = "eval"  # starts the names of a lone player's metrics, as `vs_OPPONENT` does those of a match
_FOR_LEARNING = [name for name, column in COLUMNS.items() if "token" in name and column.type in ("numbers", "list")]


class EvaluationSettings(BaseModel):
    """The `[evaluate]` table of a recipe.

    Attributes:
        every: Evaluate after this many updates, and also before the first and after the last. 0: never.
        opponents: Policies to play, for all games or by game; `self` is the seating of training. A game with
            none is judged exactly if it can be, else against `random` (or `self`, if no trained agents are rivals).
            A task, or any other game with one player, needs none.
        episodes: How many are played; with several players, for each opponent and seat.
        greedy: The trained policies play their likeliest action, and a language model writes at temperature 0.
        held_out: Games that are evaluated but never trained on. They do not count towards the score.
        hold_out: The share of a fixed list of tasks that is kept out of training for validation. A list without a test
            split loses as much again, for `eval`. 0 trains on all.
        max_states: A larger game is not judged exactly.
    """

    model_config = STRICT
    every: NonNegativeInt = 10
    opponents: list[str] | dict[str, list[str]] = []
    episodes: PositiveInt = 200
    greedy: bool = False
    held_out: list[Any] = []
    hold_out: Annotated[float, Field(ge=0, le=0.3)] = HOLD_OUT
    max_states: PositiveInt = 10_000

    def training_tasks(self, game: Game) -> Sequence[int] | None:
        """The numbers of the tasks that may be trained on, if the game has a list of which some may not."""
        parts = hold_out(game, self.hold_out)
        if parts and not parts.train:
            raise SparringError(
                f"Every training task of {name_of(game)} is also a test task. Give it other test tasks, or set "
                "evaluate.hold_out=0 to train on them all the same."
            )
        return parts.train if parts and parts.unseen else None


@dataclass
class Evaluation:
    """One evaluation. `metrics` has a `score`, the mean over the training games, and higher is always better."""

    metrics: dict[str, float] = field(default_factory=dict)
    strategies: dict[str, Strategy] = field(default_factory=dict)  # of the games that were judged exactly
    steps: Steps | None = None  # of the matches, unless all were played in vector envs


class Evaluator:
    """Evaluates a run's policies, always on the same seeds, which no training episode shares.

    A game that is trained on is judged on validation tasks, since its score picks the best checkpoint, and the test
    tasks must play no part in that. A game that makes its tasks from seeds has new ones for the purpose.

    The policies with the labels in `judged` are judged. Any other agent is played as it is in training.
    """

    def __init__(
        self,
        games: Sequence[tuple[Game, PolicyMapping]],
        held_out: Sequence[tuple[Game, PolicyMapping]],
        judged: Collection[str],
        settings: EvaluationSettings,
        rollout_config: RolloutConfig,
        seed: int,
    ) -> None:
        self._judged, self._settings, self._rollout_config, self._seed = judged, settings, rollout_config, seed
        self._games = {name_of(game): (_on_validation(game), self._seated(policies)) for game, policies in games}
        self._games |= {name_of(game): (on_split(game), self._seated(policies)) for game, policies in held_out}
        self._tasks = {name_of(game): _validation_tasks(game, settings) for game, _ in games}
        self._trained = [name_of(game) for game, _ in games]
        if len(self._games) < len(games) + len(held_out):
            raise SparringError("A game is named twice in `game` and `evaluate.held_out`. Name each once.")
        by_game = settings.opponents
        if isinstance(by_game, list):
            by_game = dict.fromkeys(self._games, by_game)
        if strangers := by_game.keys() - self._games.keys():
            raise unknown("game in evaluate.opponents:", min(strangers), self._games)
        self._judges = {
            name: self._judge(game, policies, by_game.get(name, [])) for name, (game, policies) in self._games.items()
        }

    def __call__(self, update: int = 0) -> Evaluation:
        evaluation, scores, tables = Evaluation(), {}, list[Steps]()
        for name, judge in self._judges.items():
            game, policies = self._games[name]
            for _, policy in policies.values():
                forget(policy)
            prefix = f"{name}/" if len(self._games) > 1 else ""
            if isinstance(judge, GameGraph):
                profile = judge.profile({agent: policy for agent, (_, policy) in policies.items()})
                exact = measure(judge, profile)
                metrics = {"exploitability": exact.exploitability, "nash_conv": exact.nash_conv}
                metrics |= {f"value/{agent}": value for agent, value in exact.values.items()}
                value = fmean(exact.values[agent] for agent in self._judged_agents(game, policies))
                scores[name] = value if self._by_return(game, policies) else -exact.exploitability
                evaluation.strategies[name] = judge.strategy(profile)
            elif judge is None:
                exact_metrics = GameInfo(game).exact_metrics
                assert exact_metrics
                metrics = dict(exact_metrics(partial(_probabilities, policies)))
                scores[name] = metrics["score"]
            else:
                matches = {}
                for label, opponent in judge.items():
                    matches[label], steps = self._match(game, policies, opponent, f"update {update}")
                    if steps:
                        tables.append(_labelled(steps, update, prefix + label, tables))
                scores[name] = fmean(match.pop("score") for match in matches.values())
                metrics = {f"{label}/{key}": x for label, match in matches.items() for key, x in match.items()}
            evaluation.metrics |= {prefix + key: value for key, value in metrics.items()}
        evaluation.metrics["score"] = fmean(scores[name] for name in self._trained)
        evaluation.steps = Steps.joined(tables) if tables else None
        return evaluation

    def _seated(self, policies: PolicyMapping) -> PolicyMapping:
        """The policies as they are evaluated."""
        if not self._settings.greedy:
            return policies
        greedy = {label: made_greedy(policy) for label, policy in policies.values() if label in self._judged}
        for label, policy in policies.values():
            if greedy.get(label) is policy:
                raise SparringError(f"evaluate.greedy: the policy of {label} has no likeliest action. Leave it out.")
        return {agent: (label, greedy.get(label, policy)) for agent, (label, policy) in policies.items()}

    def _judged_agents(self, game: Game, policies: PolicyMapping) -> list[str]:
        """The judged agents. A non-player agent is among them only if no player is, as the game is not about it."""
        own = [agent for agent, (label, _) in policies.items() if label in self._judged]
        return [agent for agent in own if agent in players_of(game)] or own

    def _by_return(self, game: Game, policies: PolicyMapping) -> bool:
        """Whether the return as seated is what counts, as it is not in self-play between rivals."""
        players = players_of(game)
        own_or_shared = GameInfo(game).scoring in ("solo", "team")  # a game that does not say may have rivals
        return own_or_shared or len(players) == 1 or not set(players) <= set(self._judged_agents(game, policies))

    def _judge(
        self, game: Game, policies: PolicyMapping, opponents: list[str]
    ) -> GameGraph | dict[str, Policy | None] | None:
        """How to evaluate a game: on its graph, by a match for each label, or (None) by its own `exact_metrics`."""
        if not self._judged_agents(game, policies):
            raise SparringError(f"No trained role plays in {name_of(game)}.")
        names = opponents or [SELF if self._by_return(game, policies) else "random"]
        players = players_of(game)
        alone = len(players) == 1 and not opponents
        if len(players) == 1 and players == self._judged_agents(game, policies) and set(opponents) - {SELF}:
            _say_once(f"{name_of(game)} has one player, so it meets none of evaluate.opponents. Name none for it.")
        whole = not self._tasks.get(name_of(game))  # an exact value is that of all tasks
        if whole and not opponents and all(knows_probabilities(policy) for _, policy in policies.values()):
            if GameInfo(game).exact_metrics:
                return None
            try:
                return GameGraph(game, self._settings.max_states, raised_by="evaluate.max_states")
            except NotEnumerable as reason:
                if isinstance(game, EnumerableGame) and self._settings.every:
                    measured = "mean return" if alone else f"return against {names[0]}"
                    _say_once(f"{reason} The run is not judged exactly: its score is the {measured}.")
        if alone:
            return {_ALONE: None}
        return {f"vs_{name}": None if name == SELF else load_policy(name, game) for name in names}

    def _match(
        self, game: Game, policies: PolicyMapping, opponent: Policy | None, name: str
    ) -> tuple[dict[str, float], Steps | None]:
        """The metrics and steps of each judged seat, with the opponent in all other players' seats, on the same seeds.

        The `score` counts an unresolved episode at its worst, so that no checkpoint is best for what it left unplayed.
        """
        count, seed = self._settings.episodes, derive(self._seed, "evaluate", name_of(game))
        specs = episode_specs([(game, policies)], count, 1, seed, tasks=lambda game: self._tasks.get(name_of(game)))
        config, judged = self._rollout_config, self._judged_agents(game, policies)
        if opponent is None and can_vectorise(game, policies):
            return _vectorised_metrics(game, play_vectorised(specs, config.max_turns, config.timeout).returns), None
        own = {agent: (name, policy) for agent, (_, policy) in policies.items()}
        if opponent is None:
            seatings = each_seating(own, policies, [judged])
        else:
            others = {**policies, **dict.fromkeys(players_of(game), ("opponent", opponent))}
            seatings = each_seating(own, others, [[agent] for agent in judged])
        played = run_from_each_seat([spec._replace(features=True) for spec in specs], seatings, config)
        return _match_metrics(played.results, name), _stored(played, name, len(seatings), greedy=self._settings.greedy)


def _stored(played: Played, name: str, seatings: int, *, greedy: bool) -> Steps | None:
    """A match's steps as `eval` writes them. A short list is gone through several times, and a task is one `group`."""
    steps, results = played.steps, played.results
    if not len(steps):
        return None
    task = results.ids("task" if "task" in results else "group")
    group = np.zeros(results["episode"].max() + 1, np.int64)
    group[results["episode"]] = results["group"][first_rows(task)][task]
    repeats = ceil(np.bincount(task[first_rows(results.ids("episode"))]).max() / seatings)
    steps = steps.with_columns({"group": group[steps["episode"]], "evaluated": [name] * len(steps)})
    results = results.with_columns({"group": group[results["episode"]], "evaluated": [name] * len(results)})
    settings = EvaluatedWith(seatings=seatings, repeats=repeats, greedy=greedy)
    return with_results(steps.without(*_FOR_LEARNING), results, settings)


def _labelled(steps: Steps, update: int, match: str, earlier: Sequence[Steps]) -> Steps:
    """With the update and the match, and with episodes and groups that are numbered on from the earlier matches'."""
    first = int(earlier[-1]["episode"].max()) + 1 if earlier else 0
    numbers = {"episode": steps["episode"] + first, "group": steps["group"] + first}
    return steps.with_columns(numbers | {"update": [update] * len(steps), "matchup": [match] * len(steps)})


def _on_validation(game: Game) -> Game:
    return on_split(game, "validation") if "validation" in GameInfo(game).splits else game


def _validation_tasks(game: Game, settings: EvaluationSettings) -> Sequence[int] | None:
    """The tasks held out of its list, or in a very short list the training tasks. It also tells the user so."""
    parts = hold_out(game, settings.hold_out)
    if not (parts and settings.training_tasks(game)):
        return None
    left_out = {
        "held out for validation": len(parts.validation),
        "held out for `eval`": len(parts.test),
        "left out, as they are test tasks too": parts.repeated,
    }
    if counts := [f"{count:,} {how}" for how, count in left_out.items() if count]:
        _say_once(f"The tasks of {name_of(game)}: {len(parts.train):,} trained on; {'; '.join(counts)}.")
    if "validation" in GameInfo(game).splits:
        return None
    return parts.validation or (parts.train if parts.repeated else None)


@cache
def _say_once(notice: str) -> None:
    """Warn once, although a comparison builds the same evaluator for each of its runs."""
    logging.getLogger("sparring").warning(notice)


def _match_metrics(everyone: Results, name: str) -> dict[str, float]:
    results = everyone.split("policy")[name]
    metrics = {"return": results.mean_return(), **_interval_ends(results.return_interval())}
    worst, _ = everyone.limits()
    metrics |= {"score": float(results.filled(worst).mean()), "invalid_rate": results.invalid_rate()}
    if (error := results.standard_error()) is not None:
        metrics["stderr"] = error
    if failed := results.outcomes().get("failed"):
        metrics["failed_episodes"] = failed
    metrics |= results.reply_counts() | {f"game/{key}": value for key, value in results.metrics().items()}
    return metrics | {f"return/{agent}": own.mean_return() for agent, own in results.sound().split("agent").items()}


def _interval_ends(figure: Figure) -> dict[str, float]:
    return {} if figure.low is None or figure.high is None else {"low": figure.low, "high": figure.high}


def _probabilities(policies: PolicyMapping, agent: str, views: Sequence[View]) -> Sequence[Sequence[float]]:
    _, policy = policies[agent]
    return cast(HasProbabilities, policy).probabilities([Request(view=view, agent=agent) for view in views])


def _vectorised_metrics(game: Game, returns: Floats) -> dict[str, float]:
    """The metrics of a match in a vector env. `returns` is [episodes, agents]."""
    means = returns.mean(1).tolist()
    metrics = dict.fromkeys(("return", "score"), float(returns.mean()))
    metrics |= _interval_ends(mean_of(means, 1, span_of(means, GameInfo(game).scoring)))
    if len(returns) > 1:
        metrics["stderr"] = float(returns.mean(1).std(ddof=1) / len(returns) ** 0.5)
    return metrics | {f"return/{agent}": x for agent, x in zip(game.agents, returns.mean(0).tolist(), strict=True)}
