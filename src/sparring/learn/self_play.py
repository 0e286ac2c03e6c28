"""The source of training data: the policy against itself."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from sparring.games import Game
from sparring.learn.config import Config
from sparring.learn.learner import Learner
from sparring.play.episode import Episode
from sparring.play.plans import plan
from sparring.play.runner import play_out
from sparring.play.supply import Supplier
from sparring.play.tabulation import Played, tabulate
from sparring.policies import Policy
from sparring.seeds import derive
from sparring.tables import Steps


class SelfPlay:
    """It has no state: an update's episodes depend only on the seed, the update's number and the weights."""

    def __init__(self, games: Sequence[Game], policy: Policy, learner: Learner, config: Config) -> None:
        self._seated = [(game, dict.fromkeys(game.agents, ("learner", policy))) for game in games]
        self._learner, self._config = learner, config
        self._supply = Supplier(learner.estimator, policy, config, learner.reference)

    def next(self, update: int) -> tuple[Steps, dict[str, float]]:
        """The metrics are those of the first deal of each group, which no filter has touched."""
        config, first = self._config, (update - 1) * self._config.episodes
        plans = plan(self._seated, config.episodes, config.group_size, derive(config.seed, "train"), first)
        with self._learner.sampling():
            episodes = play_out(plans, config)
            played = tabulate(episodes)
            metrics = self._metrics(played)
            if config.resample:
                played = tabulate(episodes := self._resampled(episodes))
            steps = self._supply(episodes, played.steps)
        count = len(steps)
        return steps.with_columns({"update": np.full(count, update), "trained": np.ones(count, bool)}), metrics

    def _resampled(self, episodes: list[Episode]) -> list[Episode]:
        size = self._config.group_size
        groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        for _ in range(self._config.resample):
            constant = [group for group in groups if all(e.returns == group[0].returns for e in group)]
            plans = [e.plan._replace(group_seed=derive(e.plan.group_seed, "again")) for g in constant for e in g]
            again = iter(play_out(plans, self._config))
            for group in constant:
                group[:] = islice(again, size)
        return [episode for group in groups for episode in group]

    def _metrics(self, played: Played) -> dict[str, float]:
        steps = played.steps
        metrics = {"decisions": len(steps), "invalid_rate": played.results.invalid_rate()}
        if "token_entropies" in steps:
            entropies = pc.list_flatten(steps.arrow["token_entropies"]).to_numpy()
            metrics |= {"entropy": float(entropies.sum()) / len(steps), "response_tokens": len(entropies) / len(steps)}
        elif "logprob" in steps:
            metrics["entropy"] = -float(steps["logprob"].mean())
        for game, results in played.results.split("game").items():
            prefix = f"{game}/" if len(self._seated) > 1 else ""
            for agent, own in results.split("agent").items():
                metrics[f"{prefix}return/{agent}"] = own.mean_return()
                metrics[f"{prefix}invalid_rate/{agent}"] = own.invalid_rate()
        return metrics
