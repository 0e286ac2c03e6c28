"""Targeted data acquisition: an oracle answers the agent's actions that the data of a cloned partner cover least."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparring.credit.tokens import Tokens
from sparring.games import Game
from sparring.games.base import name_of, players_of
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.rollouts import RolloutBatch, RolloutPlan, RolloutSource, RolloutWrapper, with_spending
from sparring.learn.sources.store import EpisodeStore, with_replayed
from sparring.play.config import EpisodeSpec
from sparring.play.episode import Episode
from sparring.play.replay import check_repeatable
from sparring.play.runner import play_out, report_failures
from sparring.play.tabulation import tabulate
from sparring.policies import load_policy
from sparring.policies.base import forget
from sparring.tables import Floats, Steps, sum_by

_ORACLE = "oracle"


class _Action(NamedTuple):
    episode: Episode
    turn: int

    def history(self) -> tuple[Any, ...]:
        return tuple((row["agent"], row["observation"], row["action"]) for row in self.episode.rows[: self.turn + 1])


class Acquisition(RolloutWrapper):
    """Queries the oracle after every so many updates, and then gives the partner all the answers so far, as `replayed`.

    Args:
        partner: The role that is cloned from every agent's rows, so that it can also say how new an action is.
        settings: Has `oracle`, `every`, `queries` and `capacity`.
    """

    def __init__(self, source: RolloutSource, partner: TrainedPolicy, settings: Any) -> None:
        super().__init__(source)
        for game in self.games:
            check_repeatable(game)
        self._partner, self._settings = partner, settings
        self._oracles = {name_of(game): load_policy(settings.oracle, game) for game in self.games}
        self._store = EpisodeStore(settings.capacity, "acquired")

    def plan(self, update: int, games: Sequence[Game]) -> RolloutPlan:
        plan = self.source.plan(update, games)
        if not self._is_due(update):
            return plan
        return replace(plan, specs=[spec._replace(traced=True, features=True) for spec in plan.specs], forkable=True)

    def observe(self, batch: RolloutBatch) -> RolloutBatch:
        batch = self.source.observe(batch)
        if not self._is_due(batch.plan.update):
            return batch
        for oracle in self._oracles.values():
            forget(oracle)
        specs = [self._query(action) for action in self._newest(batch.episodes)]
        episodes = play_out(specs, batch.plan.rollout_config)
        report_failures(episodes, len(episodes))
        if answered := [episode for episode in episodes if not episode.failed]:
            steps = tabulate(answered).steps
            self._store.add(steps.with_columns({"policy": [self._partner.name] * len(steps)}))
            self._store.trim()
        metrics = with_spending(batch.metrics, episodes) | {"queries": len(specs), "acquired": len(self._store)}
        return replace(batch, metrics=metrics)

    def to_steps(self, batch: RolloutBatch) -> Steps:
        steps, update = self.source.to_steps(batch), batch.plan.update
        if update == 1:  # the partner is only now cloned, so there is nothing to learn from having played it
            return steps.take(steps["policy"] == self._partner.name)
        return with_replayed(steps, self._store.steps) if self._is_due(update) else steps

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._store.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._store.load_state_dict(state)

    def _is_due(self, update: int) -> bool:
        return update > 1 and (update - 1) % self._settings.every == 0

    def _newest(self, episodes: Sequence[Episode]) -> list[_Action]:
        """Each episode's least likely action under the clone; of those the least likely with distinct histories."""
        scored = [pair for episode in episodes if not episode.failed for pair in self._as_cloned(episode)]
        if not scored:
            return []
        actions, rows = zip(*scored, strict=True)
        by_episode: dict[Episode, _Action] = {}
        for index in np.argsort(self._logprobs(Steps(rows)), kind="stable"):
            by_episode.setdefault(actions[index].episode, actions[index])
        distinct: dict[Any, _Action] = {}
        for action in by_episode.values():
            distinct.setdefault(action.history(), action)
        return [*distinct.values()][: self._settings.queries]

    def _as_cloned(self, episode: Episode) -> Iterator[tuple[_Action, dict[str, Any]]]:
        """The other players' valid actions that the partner acts after, each with the row that the clone can score."""
        name, players = self._partner.name, players_of(episode.spec.game)
        last = max((row["turn"] for row in episode.rows if row["policy"] == name), default=0)
        memories: dict[str, Any] = {}
        for row, request in zip(episode.rows[:last], episode.asked, strict=False):
            if row["policy"] == name or row["invalid"] or row["agent"] not in players:
                continue
            decision = self._partner.policy.follow(replace(request, memory=memories.get(row["agent"])), row["action"])
            if decision.truncated:
                return
            memories[row["agent"]] = decision.memory
            seen = {"legal": request.view.actions, "features": request.view.features or None}
            yield _Action(episode, row["turn"]), row | seen | dict(decision.columns)

    def _logprobs(self, steps: Steps) -> Floats:
        import torch

        row = Tokens(steps, "tokens").row
        logprobs = np.zeros(len(row))
        with torch.no_grad():
            for scores in self._partner.policy.score(steps, entropy=False):
                logprobs[scores.positions] = scores.logprob.double().cpu().numpy()
        return sum_by(row, logprobs, len(steps))

    def _query(self, action: _Action) -> EpisodeSpec:
        """The episode up to and with that action, and from there on the oracle in the partner's place."""
        spec = action.episode.fork(action.turn + 1, action.episode.spec.episode)
        oracle = _ORACLE, self._oracles[name_of(spec.game)]
        taken = {agent: oracle for agent in spec.policies if spec.label_of(agent) == self._partner.name}
        # What the clone remembers would mean nothing to the oracle.
        opening = [(agent, seen, replace(x, memory=None) if agent in taken else x) for agent, seen, x in spec.opening]
        return spec._replace(policies={**spec.policies, **taken}, opening=opening, traced=False)
