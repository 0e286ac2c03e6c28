"""The source of training data: the policy against itself."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from sparring.games import Game
from sparring.learn.config import Config
from sparring.play.runner import Played, plan, run
from sparring.policies import Policy
from sparring.seeds import derive
from sparring.tables import Steps


class SelfPlay:
    """It has no state: an update's episodes depend only on the seed, the update's number and the weights."""

    def __init__(self, games: Sequence[Game], policy: Policy, config: Config) -> None:
        self._seated = [(game, dict.fromkeys(game.agents, ("learner", policy))) for game in games]
        self._config = config

    def next(self, update: int) -> tuple[Steps, dict[str, float]]:
        config, first = self._config, (update - 1) * self._config.episodes
        played = run(
            plan(self._seated, config.episodes, config.group_size, derive(config.seed, "train"), first), config
        )
        count = len(played.steps)
        steps = played.steps.with_columns({"update": np.full(count, update), "trained": np.ones(count, bool)})
        return steps, self._metrics(played)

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
