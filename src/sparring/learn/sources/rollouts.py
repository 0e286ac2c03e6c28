"""The source that plays episodes with the runner, and the base class of its wrappers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from sparring.core.errors import SparringError, unknown
from sparring.games import Game
from sparring.games.base import name_of, players_of
from sparring.learn.config import Config
from sparring.learn.sources.base import Metrics, Source, SourceWrapper, TrainedPolicy
from sparring.learn.sources.providers import needs_forks, with_needed_columns
from sparring.play.config import EpisodeSpec, PolicyMapping, RolloutConfig
from sparring.play.episode import Episode
from sparring.play.replay import check_repeatable
from sparring.play.runner import play_out, report_failures
from sparring.play.tabulation import Played, rows_of, tabulate
from sparring.policies.base import ArrayPolicy
from sparring.policies.wrappers import spent
from sparring.tables import Results, Steps


@dataclass(frozen=True)
class RolloutPlan:
    """The episodes that an update will play, and the rules for them."""

    update: int
    specs: Sequence[EpisodeSpec]
    rollout_config: RolloutConfig
    forkable: bool  # further rollouts will branch off from them


@dataclass(frozen=True)
class RolloutBatch:
    """The episodes of a plan once they have been played, with their step table and metrics.

    Attributes:
        first_tries: The episodes as they were first played, before any group was played again.
    """

    plan: RolloutPlan
    episodes: list[Episode]
    steps: Steps
    metrics: Metrics
    first_tries: Sequence[Episode]


class RolloutSource(Source):
    """A source that plans episodes, plays them, observes how they went and makes steps of them.

    Wrappers can change each of the four. `play` may run on another thread and ahead of its turn, so it keeps no state.
    """

    games: Sequence[Game]

    def next(self, update: int) -> Steps:
        batch = self.observe(self.play(self.plan(update, self.games)))
        self.metrics = batch.metrics
        return self.to_steps(batch)

    @abstractmethod
    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        """`games` has one for each of `self.games`, which a curriculum may have adapted."""

    @abstractmethod
    def play(self, plan: RolloutPlan) -> RolloutBatch: ...

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        """Take note of what later plans depend on. It may add metrics."""
        return batch

    @abstractmethod
    def to_steps(self, batch: RolloutBatch) -> Steps:
        """The rows to learn from, with the columns that are needed."""


class RolloutWrapper(SourceWrapper, RolloutSource):
    """A rollout source that passes everything on to another. A subclass overrides what it changes."""

    source: RolloutSource

    def __init__(self, source: RolloutSource) -> None:
        super().__init__(source)
        self.games = source.games

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        return self.source.plan(update, games)

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        return self.source.play(plan)

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        return self.source.observe(batch)

    def to_steps(self, batch: RolloutBatch) -> Steps:
        return self.source.to_steps(batch)


class Rollouts(RolloutSource):
    """On-policy rollouts of the run's roles. A batch depends only on the seed, the update's number and the weights."""

    seed_path = "train"

    def __init__(
        self, games: Sequence[Game], policies: Sequence[PolicyMapping], trained: Sequence[TrainedPolicy], config: Config
    ) -> None:
        self.games, self._policies, self._trained, self._config = games, policies, trained, config
        self._names = [policy.name for policy in trained]
        if any(map(needs_forks, trained)):
            for game in games:
                check_repeatable(game)

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        config, with_policies = self._config, list(zip(games, self._policies, strict=True))
        first = (update - 1) * config.episodes
        specs = config.training_specs(with_policies, config.episodes, config.group_size, first, self.seed_path)
        features = any(isinstance(x.policy, ArrayPolicy) or "next_legal" in x.needs for x in self._trained)
        if config.rewards or features:
            specs = [spec._replace(rewards=config.rewards, features=features) for spec in specs]
        return RolloutPlan(update, specs, config, forkable=any(map(needs_forks, self._trained)))

    def play(self, plan: RolloutPlan) -> RolloutBatch:
        episodes = play_out(plan.specs, plan.rollout_config, forkable=plan.forkable)
        report_failures(episodes, len(episodes))
        played = tabulate(episodes)
        if not len(played.steps):
            cause = next((episode.reason for episode in episodes if episode.reason), "They ended as they began.")
            raise SparringError(f"No episode had a single action to learn from. {cause}")
        if plan.update == 1:
            self._check_reward_names(episodes)
        return RolloutBatch(plan, episodes, played.steps, self._metrics(played), first_tries=episodes)

    def to_steps(self, batch: RolloutBatch) -> Steps:
        return with_needed_columns(batch.steps, batch.episodes, self._trained, batch.plan.rollout_config)

    def _check_reward_names(self, episodes: Sequence[Episode]) -> None:
        """A game's metrics are known only once it has been played."""
        known = {name for episode in episodes for name in [*episode.returns, *episode.metrics]}
        for agent, weights in self._config.rewards.items():
            if missing := weights.keys() - known:
                raise unknown(f"agent or metric in rewards.{agent}:", min(missing), known)

    def _metrics(self, played: Played) -> dict[str, float]:
        return self._counts(played) | self._sampling_metrics(played.steps) | self._game_metrics(played.results)

    def _counts(self, played: Played) -> dict[str, float]:
        results = played.results
        own = results.take(np.isin(results["policy"], self._names)).sound()
        metrics = {"decisions": len(played.steps), "invalid_rate": own.invalid_rate()}
        metrics |= {f"{outcome}_episodes": n for outcome, n in results.outcomes().items() if outcome != "finished"}
        if cost := results.usage().get("cost"):
            metrics["cost"] = cost
        return metrics | results.reply_counts()

    def _sampling_metrics(self, steps: Steps) -> dict[str, float]:
        """Each trained role's entropy and reply length, per decision."""
        metrics = {}
        for name in self._names:
            prefix = f"{name}/" if len(self._names) > 1 else ""
            own, _ = rows_of(steps, name)
            if not len(own):
                continue
            if "token_entropies" in own:
                entropies = pc.list_flatten(own.arrow["token_entropies"]).to_numpy()
                metrics[f"{prefix}entropy"] = float(entropies.sum()) / len(own)
            elif "logprob" in own:
                metrics[f"{prefix}entropy"] = -float(own["logprob"].mean())
            if "tokens" in own:
                metrics[f"{prefix}output_tokens"] = len(pc.list_flatten(own.arrow["tokens"])) / len(own)
        return metrics

    def _game_metrics(self, results: Results, label: str = "") -> dict[str, float]:
        """Each game's own metrics, and its agents' returns where no wrapper has put in an opponent."""
        metrics: dict[str, float] = {}
        for game, policies in zip(self.games, self._policies, strict=True):
            prefix = metric_prefix(game, self.games) + label
            sound = results.take(results["game"] == name_of(game)).sound()
            metrics |= {f"{prefix}game/{key}": value for key, value in sound.metrics().items()}
            for agent, rows in sound.split("agent").items():
                name, _ = policies[agent]
                own = rows.take(rows["policy"] == name)
                if len(own) and (name in self._names or agent in players_of(game)):
                    metrics[f"{prefix}return/{agent}"] = own.mean_return()
                    metrics[f"{prefix}invalid_rate/{agent}"] = own.invalid_rate()
        return metrics


def with_spending(metrics: Metrics, extra: Sequence[Episode]) -> dict[str, float]:
    """A batch's metrics, with the cost and the tokens of episodes that were played beyond its first tries."""
    usage = spent(said for episode in extra for said in episode.columns[len(episode.spec.opening) :])
    more = {"cost": usage.get("cost"), "extra_tokens": usage["output_tokens"]}
    return {**metrics, **{name: metrics.get(name, 0) + amount for name, amount in more.items() if amount}}


def metric_prefix(game: Game, games: Sequence[Game]) -> str:
    """What the names of a game's metrics start with, in a run on these games."""
    return f"{name_of(game)}/" if len(games) > 1 else ""
