"""The sources that work on an enumerated game's graph: episodes played as arrays, and the exact gradient."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.exact.average import Average
from sparring.exact.exploitability import measure
from sparring.exact.graph import ROOT, GameGraph
from sparring.exact.simulation import Decisions, Simulator
from sparring.exact.values import exact_gradient, state_values, visits
from sparring.learn.config import Config
from sparring.learn.sources.base import Source
from sparring.learn.sources.choices import Choices
from sparring.play.config import PolicyMapping
from sparring.policies.tabular import Strategy
from sparring.tables import Floats, Ints, Steps, sum_by
from sparring.tables.table import Table


class GraphSource(Source):
    """Asks the policies about every view, makes a batch from their probabilities, and keeps their average.

    In the average, the policy that played update t has the weight t, as in CFR+.

    Attributes:
        choices: The row of each action in each view.
    """

    def __init__(self, graph: GameGraph, policies: PolicyMapping, trained: Collection[str], config: Config) -> None:
        self._graph, self._policies, self._trained, self._config = graph, policies, trained, config
        self.choices = Choices(graph, policies, trained)
        self._agent, self._uniform = graph.agent_of_choice(), graph.uniform()
        self._learners = [index for index, agent in enumerate(graph.agents) if policies[agent][0] in trained]
        self._average = Average(graph)

    def next(self, update: int) -> Steps:
        rows, profile = self.choices()
        self._average.add(profile, update - self._config.warm_updates)
        steps, returns = self._batch(update, rows, profile)
        self.metrics = {**self._metrics(steps, returns), **self._judge_average(update)}
        return steps

    def average(self) -> Strategy | None:
        return self._average.table()

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average.total.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["average"]) != self._graph.choices:
            raise SparringError(
                f"{self._graph.name} no longer has the states that this run was trained on. Change it back, or start "
                "a new run with --set policy=RUN."
            )
        self._average.total = np.array(state["average"])

    @abstractmethod
    def _batch(self, update: int, rows: Table, profile: Floats) -> tuple[Steps, Floats]:
        """The steps, and each agent's mean return."""

    def _exploring(self, profile: Floats, agent: int) -> Floats:
        share = self._config.exploration
        return np.where(self._agent == agent, (1 - share) * profile + share * self._uniform, profile)

    def _metrics(self, steps: Steps, returns: Floats) -> dict[str, float]:
        metrics = {"decisions": len(steps), "invalid_rate": 0.0}
        weight = steps["loss_weight"] if "loss_weight" in steps else np.ones(len(steps))
        tokens = (
            pc.list_value_length(steps.arrow["tokens"]).fill_null(0).to_numpy() if "tokens" in steps else 0 * weight
        )
        for name in self._trained:
            prefix = f"{name}/" if len(self._trained) > 1 else ""
            own = weight * pc.equal(steps.arrow["policy"], name).to_numpy()
            if own.any():
                metrics[f"{prefix}entropy"] = float(np.average(steps["entropy"], weights=own))
            if (own * tokens).any():
                metrics[f"{prefix}output_tokens"] = float(np.average(tokens, weights=own))
        for agent, mean in zip(self._graph.agents, returns.tolist(), strict=True):
            metrics |= {f"return/{agent}": mean, f"invalid_rate/{agent}": 0.0}
        return metrics

    def _judge_average(self, update: int) -> dict[str, float]:
        """Only in self-play between rivals is an equilibrium what the average should near."""
        rivals = len(self._learners) == len(self._graph.agents) > 1
        if not (rivals and self._config.evaluates_after(update)):
            return {}
        return {"average_exploitability": measure(self._graph, self._average.as_table_plays()).exploitability}


class GraphRollouts(GraphSource):
    """Whole episodes, played as arrays on the graph, with the rows that the runner would give.

    With `exploration`, the trained agents take turns to explore, and each row gets an importance weight as its
    `loss_weight`. That leaves out the explorer's own earlier actions: they only choose which of its states are seen.
    """

    def __init__(self, graph: GameGraph, policies: PolicyMapping, trained: Collection[str], config: Config) -> None:
        super().__init__(graph, policies, trained, config)
        self._simulator = Simulator(graph)

    def _batch(self, update: int, rows: Table, profile: Floats) -> tuple[Steps, Floats]:
        config, rng = self._config, np.random.default_rng(derive(self._config.seed, "train", update))
        chance = self._simulator.chance(config.episodes // config.group_size, rng)
        if config.exploration:
            played, weight, returns = self._explore(update, profile, chance, rng)
            return self._steps(update, rows, played).with_columns({"loss_weight": weight}), returns
        played = self._simulator.play(profile, chance, config.group_size, rng)
        return self._steps(update, rows, played), played.returns.mean(0)

    def _explore(
        self, update: int, profile: Floats, chance: Floats, rng: np.random.Generator
    ) -> tuple[Decisions, Floats, Floats]:
        """The decisions, the weight of each, and the mean returns that the policies would have had without it."""
        parts, weights, returns, first = [], [], [], 0
        explorers = np.roll(self._learners, update)
        for explorer, own in zip(explorers, np.array_split(chance, min(len(explorers), len(chance))), strict=False):
            behaviour = self._exploring(profile, explorer)
            part = self._simulator.play(behaviour, own, self._config.group_size, rng)
            gap = np.log((profile / behaviour.clip(1e-300)).clip(1e-300))[part.choice]
            whole = sum_by(part.episode, gap, len(part.returns))
            onward = Chain(part.episode, np.arange(len(gap))).sums(gap)
            weights.append(np.exp(np.where(part.agent == explorer, onward, whole[part.episode])))
            returns.append(part.returns * np.exp(whole)[:, None])
            parts.append(part._replace(episode=part.episode + first))
            first += len(part.returns)
        joined = Decisions._make(map(np.concatenate, zip(*parts, strict=True)))
        return joined, np.concatenate(weights), np.concatenate(returns).mean(0)

    def _steps(self, update: int, rows: Table, played: Decisions) -> Steps:
        count, config = len(played.episode), self._config
        if not count:
            raise SparringError("No episode had a single action to learn from. They ended as they began.")
        episode = played.episode + (update - 1) * config.episodes
        columns = {
            "group": episode // config.group_size,
            "episode": episode,
            "turn": Chain(played.episode, np.arange(count)).index,
            "tick": played.tick,
            "reward": played.reward,
            "terminated": played.last,
            **dict.fromkeys(("truncated", "invalid", "failed"), np.zeros(count, bool)),
        }
        row = self.choices.row_of[played.choice]
        if self.choices.features:  # an agent is told the rules once
            again = maths.rank(columns["turn"], played.episode * len(self._graph.agents) + played.agent) > 0
            columns["view"], rows = rows.arrow["view"].take(pa.array(row, mask=again)), rows.without("view")
        return _taken(rows, row, columns)


class ExactGradients(GraphSource):
    """No episodes, but a row for each action in each view, with its exact `advantage`, Q - V.

    A row's `loss_weight` is in proportion to how often it would be sampled, so the loss is its own expectation.
    """

    def _batch(self, update: int, rows: Table, profile: Floats) -> tuple[Steps, Floats]:
        graph, row_of = self._graph, self.choices.row_of[1:]
        made = visits(graph, profile)
        weight = self._explored(profile, made) if self._config.exploration else made
        total = sum_by(row_of, weight[1:], len(rows))
        row: Ints = np.flatnonzero(total)
        advantage = sum_by(row_of, (weight * exact_gradient(graph, profile).advantage)[1:], len(rows))[row] / total[row]
        columns = {"episode": np.arange(len(row)), "reward": np.zeros(len(row)), "advantage": advantage}
        steps = _taken(rows, row, columns | {"loss_weight": total[row] / total[row].mean()})
        return steps, state_values(graph, profile)[ROOT]

    def _explored(self, profile: Floats, made: Floats) -> Floats:
        """[choices] The expected importance weights of `GraphRollouts`, when each trained agent explores in turn."""
        situation, weight = self._graph.situation_of_choice() + 1, made * len(self._learners)
        for agent in self._learners:
            reached = maths.total(visits(self._graph, self._exploring(profile, agent)), situation)
            weight += np.where(self._agent == agent, reached * profile - made, 0)
        return weight


def _taken(rows: Table, index: Ints, columns: Mapping[str, Any]) -> Steps:
    taken = rows.arrow.take(index)
    return Steps({**columns, **dict(zip(taken.column_names, taken.columns, strict=True))})
