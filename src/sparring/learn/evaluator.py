"""Evaluation during training: when it is due, which figure is the score, and early stopping."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparring.arena.matches import SELF, Evaluation, Evaluator
from sparring.distributed.ranks import on_first_rank
from sparring.distributed.sharding import gathered
from sparring.games import Game
from sparring.learn.config import Config
from sparring.learn.roles import Roles
from sparring.runs.folder import evaluations_since_best


class PeriodicEvaluator:
    """Evaluates the trained policies on their games, and on held-out data if there is any.

    Args:
        held_out: Games that are evaluated but not trained on.
        scores: Those of the evaluations before a resume.
    """

    def __init__(
        self, config: Config, roles: Roles, held_out: Sequence[Game] = (), scores: Iterable[float] = ()
    ) -> None:
        self._config, self._roles, self._scores = config, roles, list(scores)
        self._in_games = None
        if config.game:
            seen, unseen = ([(game, roles.policies(game)) for game in games] for games in (roles.games, held_out))
            names = [role.name for role in roles.trained]
            self._in_games = Evaluator(seen, unseen, names, config.evaluate, config, config.seed)

    def evaluate(self, update: int) -> Evaluation:
        """The evaluation after this update, which is empty unless one is due."""
        if not self._config.evaluates_after(update):
            return Evaluation()
        with gathered(*(role.policy for role in self._roles.trained)):
            return self._evaluate(update)

    @on_first_rank
    def _evaluate(self, update: int) -> Evaluation:
        evaluation = self._in_games(update) if self._in_games else Evaluation()
        metrics, likelihoods = evaluation.metrics, self._roles.held_out_metrics()
        metrics |= likelihoods
        if likelihoods and (self._config.patience or "score" not in metrics):
            metrics["score"] = likelihoods["held_out_logprob"]
        if "score" in metrics:
            self._scores.append(metrics["score"])
        return evaluation

    @on_first_rank
    def out_of_patience(self) -> bool:
        """Whether `data.patience` evaluations have gone by since the best score."""
        patience = self._config.patience
        return bool(patience) and evaluations_since_best(self._scores) >= patience


def logging_as_before(stored: Mapping[str, Any], logged: Iterable[str]) -> dict[str, Any]:
    """Settings of release 0.1.0, under which the metrics that it `logged` keep their names, so that no curve breaks.

    That release gave a lone player the opponent `self` by default, which must now be named.
    """
    evaluate = stored.get("evaluate", {})
    named = evaluate.get("opponents") or {}
    games = [found[1] for name in logged if (found := re.fullmatch(r"(?:(.+)/)?vs_self/.+", name))]
    if not games or isinstance(named, list):
        return dict(stored)
    if None in games:  # the metrics of a run's only game do not name it
        opponents = named if any(named.values()) else [SELF]
    else:
        opponents = named | {game: named.get(game) or [SELF] for game in games}
    return {**stored, "evaluate": {**evaluate, "opponents": opponents}}
