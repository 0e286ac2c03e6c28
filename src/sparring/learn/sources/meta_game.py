"""PSRO's meta-game: the payoffs between a pool's members, and the mixture of them that the learner responds to."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.seeding import pick
from sparring.exact.average import Average
from sparring.exact.exploitability import measure
from sparring.exact.graph import ROOT, GameGraph, NotEnumerable
from sparring.exact.values import state_values
from sparring.games import Game
from sparring.games.base import name_of, scoring_of
from sparring.learn.config import Config
from sparring.play.config import PolicyMapping
from sparring.play.runner import run
from sparring.policies import Policy
from sparring.policies.base import forget, knows_probabilities
from sparring.policies.loading import NamedPolicy
from sparring.policies.tabular import Strategy
from sparring.rate.methods.nash import equilibrium
from sparring.tables.table import Floats

Member = int | str  # a checkpoint's update, or a fixed player's name
Loan = Callable[[Member], AbstractContextManager[NamedPolicy]]  # inside, the member is loaded


class MetaGame:
    """Policy-space response oracles (PSRO): each agent picks a member of the pool, and that plays the episode.

    Each agent has a mixture of its own, so the seats need not be alike. The meta-solver `nash` takes the equilibrium of
    the payoff table, which with exact best responses is the double oracle. `uniform` needs no table, and is
    fictitious play.

    Paper: arXiv:1711.00832.
    Follows: OpenSpiel's code, but one checkpoint holds the responses for all seats, the next goes on from it, and of
    several equilibria we take the one with the most entropy.

    Args:
        policies: As the run seats them. Only those of the `agents` are replaced by members.

    Attributes:
        weights: [members, agents]
    """

    def __init__(
        self, config: Config, game: Game, policies: PolicyMapping, agents: Sequence[str], borrow: Loan
    ) -> None:
        settings = config.pool
        assert settings
        if config.max_staleness:
            raise SparringError("The mode psro must know a batch's mixture before it is played. Set max_staleness=0.")
        if settings.meta_solver == "nash" and (len(agents) != 2 or scoring_of(game) not in ("win-loss", "margin")):
            raise SparringError(
                "The meta-solver nash needs two trained agents, in a game that is scored by win-loss or margin. "
                f"{name_of(game)} has {len(agents)}, and is scored as {scoring_of(game)}. Set pool.meta_solver=uniform."
            )
        self._config, self._settings, self._borrow = config, settings, borrow
        self._game, self._policies, self._agents = game, policies, agents
        self._members: list[Member] = []
        self._payoffs = np.zeros((0, 0, 2))  # [the first agent's member, the second's, agents]
        self._profiles: dict[Member, Floats] = {}
        self.weights = np.zeros((0, len(agents)))

    def update(self, members: Sequence[Member]) -> None:
        """Add those of the members that are new, and solve again."""
        known = len(self._members)
        self._members += [member for member in members if member not in self._members]
        if (size := len(self._members)) == known:
            return
        if self._settings.meta_solver == "uniform":
            self.weights = np.full((size, len(self._agents)), 1 / size)
            return
        self._payoffs = np.pad(self._payoffs, [(0, size - known), (0, size - known), (0, 0)])
        with self._borrow(self._members[-1]):  # once, for all of its entries
            for row, column in product(range(size), repeat=2):
                if max(row, column) >= known:
                    self._payoffs[row, column] = self._returns(self._members[row], self._members[column])
        self.weights = np.stack(equilibrium(self._payoffs[..., 0] - self._payoffs[..., 1]), axis=1)

    def support(self) -> dict[Member, Floats]:
        """The members that some agent may draw, each with its weight for each agent."""
        return {member: row for member, row in zip(self._members, self.weights, strict=True) if row.any()}

    def draw(self, seed: int) -> dict[str, Member]:
        """A member for each agent, independently."""
        mixtures = zip(self._agents, self.weights.T.tolist(), strict=True)
        return {agent: self._members[pick(mixture, seed, "pool", agent)] for agent, mixture in mixtures}

    def metrics(self, update: int) -> dict[str, float]:
        metrics: dict[str, float] = {"pool/support": len(self.support())}
        if self._payoffs.size:
            metrics["pool/value"] = float(self.weights[:, 0] @ self._payoffs[..., 0] @ self.weights[:, 1])
        if self._config.evaluates_after(update) and (graph := self._graph):
            metrics["average_exploitability"] = measure(graph, self._mixture(graph).as_table_plays()).exploitability
        return metrics

    def average(self) -> Strategy | None:
        """The mixture as one table, if the game can be enumerated."""
        return self._mixture(self._graph).table() if self._members and self._graph else None

    def state_dict(self) -> dict[str, Any]:
        weights = dict(zip(self._agents, self.weights.T.tolist(), strict=True))
        return {"members": self._members, "weights": weights, "payoffs": self._payoffs.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._members = list(state["members"])
        self.weights = np.array([state["weights"][agent] for agent in self._agents]).T
        if state["payoffs"]:
            self._payoffs = np.array(state["payoffs"])

    @cached_property
    def _graph(self) -> GameGraph | None:
        """None if the payoffs have to be sampled. The checkpoints are of the trained policy's kind."""
        policies = [policy for _, policy in self._policies.values()]
        for name in (member for member in self._members if isinstance(member, str)):
            with self._borrow(name) as (_, fixed):
                policies.append(fixed)
        # An exact value is that of all tasks, the held-out ones too.
        if all(map(knows_probabilities, policies)) and not self._config.evaluate.training_tasks(self._game):
            with suppress(NotEnumerable):
                return GameGraph(self._game, self._config.evaluate.max_states, raised_by="evaluate.max_states")
        return None

    def _returns(self, first: Member, second: Member) -> list[float]:
        """Of the two agents, when these members play them. All sampled entries have the same seeds."""
        if graph := self._graph:
            seats = [graph.agents.index(agent) for agent in self._agents]
            own = graph.agent_of_choice() == seats[0]
            profile = np.where(own, self._profile(graph, first), self._profile(graph, second))
            return state_values(graph, profile)[ROOT, seats].tolist()
        with self._borrow(first) as one, self._borrow(second) as other:
            seating = {**self._policies, self._agents[0]: one, self._agents[1]: other}
            _forget_all([policy for _, policy in seating.values()])
            specs = self._config.training_specs(
                [(self._game, seating)], self._settings.payoff_episodes, 1, 0, "payoffs"
            )
            results = run(specs, self._config, steps=False).results.sound().split("agent")
        return [results[agent].mean_return() for agent in self._agents]

    def _profile(self, graph: GameGraph, member: Member) -> Floats:
        if member not in self._profiles:
            with self._borrow(member) as (_, policy):
                seating = {agent: own for agent, (_, own) in self._policies.items()} | dict.fromkeys(
                    self._agents, policy
                )
                _forget_all([*seating.values()])
                self._profiles[member] = graph.profile(seating)
        return self._profiles[member]

    def _mixture(self, graph: GameGraph) -> Average:
        average = Average(graph)
        for member, row in self.support().items():
            weights = dict(zip(self._agents, row, strict=True))
            average.add(self._profile(graph, member), [weights.get(agent, 1.0) for agent in graph.agents])
        return average


def _forget_all(policies: Sequence[Policy]) -> None:
    """So that they round as they would after a resume."""
    for policy in policies:
        forget(policy)
