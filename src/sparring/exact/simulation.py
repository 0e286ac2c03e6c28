"""Plays very many episodes at once on a game's graph, for training and audits. Rows and rewards are as the runner's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.exact.enumeration import END, NO_CHOICE, ROOT
from sparring.exact.graph import GameGraph
from sparring.exact.values import ExactGradient
from sparring.policies import Policy
from sparring.policies.base import HasStates
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints, sum_by


class Decisions(NamedTuple):
    """One entry for each decision, episode by episode in the order of play, and [episodes, agents] `returns`."""

    episode: Ints
    agent: Ints
    tick: Ints
    choice: Ints
    reward: Floats
    last: np.ndarray
    returns: Floats


class _Categoricals:
    """Draws from many distributions at once. Each is a run of equal `owners`.

    Attributes:
        sizes: [owners] How many outcomes each has.
    """

    def __init__(self, owners: Ints) -> None:
        self._starts = np.flatnonzero(np.diff(owners, prepend=-1))
        self._lengths = np.diff(self._starts, append=len(owners))
        self._run = np.repeat(np.arange(len(self._starts)), self._lengths)
        self._first, self.sizes = np.zeros((2, owners.max() + 1), np.int64)
        self._first[owners[self._starts]], self.sizes[owners[self._starts]] = self._starts, self._lengths

    def bounds(self, weights: Floats) -> Floats:
        """Each outcome's cumulative probability within its distribution."""
        sums = np.cumsum(weights)
        within = sums - (sums - weights)[self._starts][self._run]
        return within / within[self._starts + self._lengths - 1][self._run]

    def draw(self, bounds: Floats, owners: Ints, uniform: Floats) -> Ints:
        """A binary search within each distribution, which most often takes one or two rounds."""
        low = self._first[owners]
        high, uniform = low + self.sizes[owners] - 1, uniform * (1 - 1e-9)
        for _ in range(int((high - low).max()).bit_length()):
            middle = (low + high) >> 1
            above = bounds[middle] <= uniform
            low, high = np.where(above, middle + 1, low), np.where(above, high, middle)
        return low


class Simulator:
    """Plays profiles on a graph. The episodes of a group share their chance outcomes."""

    def __init__(self, graph: GameGraph) -> None:
        self._graph = graph
        # A joint action is what all agents do in one state; chance then picks one of its edges.
        new = np.diff(np.column_stack([graph.parent, graph.choice]), axis=0, prepend=-1).any(axis=1)
        self._joint_choices = graph.choice[new]
        self._joint_actions, self._edges = _Categoricals(graph.parent[new]), _Categoricals(np.cumsum(new) - 1)
        self._chance = self._edges.bounds(graph.chance)

    def chance(self, groups: int, rng: np.random.Generator) -> Floats:
        """[groups, draws]: the random numbers behind each group's chance outcomes."""
        return rng.random((groups, len(self._graph.levels) + 1))

    def play(self, profile: Floats, chance: Floats, group_size: int, rng: np.random.Generator) -> Decisions:
        graph, count = self._graph, len(chance) * group_size
        policy = self._joint_actions.bounds(profile[self._joint_choices].prod(axis=1))
        live, state, draws = np.arange(count), np.full(count, ROOT), np.zeros(count, np.int64)
        returns, latest = np.zeros((count, len(graph.agents))), np.full((count, len(graph.agents)), -1)
        decisions, payments, size, tick = [], [], 0, -1  # the first step only deals
        while len(live):
            action = self._joint_actions.draw(policy, state, rng.random(len(live)))
            edge = self._edges.draw(self._chance, action, chance[live // group_size, draws[live]])
            draws[live] += self._edges.sizes[action] > 1
            choices = graph.choice.take(edge, 0)
            place, agent = np.nonzero(choices != NO_CHOICE)
            episode, rows = live[place], np.arange(size, size + len(place))
            size += len(place)
            decisions.append((episode, agent, np.full(len(place), tick), choices[place, agent]))
            payments.append((rows, np.where(latest[episode, agent] < 0, returns[episode, agent], 0)))  # earlier rewards
            latest[episode, agent] = rows
            rewards = graph.reward.take(edge, 0)
            place, agent = np.nonzero(rewards)
            paid, amounts = (live[place], agent), rewards[place, agent]
            returns[paid] += amounts
            acted = latest[paid] >= 0
            payments.append((latest[paid][acted], amounts[acted]))
            state = graph.child[edge]
            live, state, tick = live[state != END], state[state != END], tick + 1
        episode, agent, ticks, choice = map(np.concatenate, zip(*decisions, strict=True))
        rows, amounts = map(np.concatenate, zip(*payments, strict=True))
        columns = (episode, agent, ticks, choice, sum_by(rows, amounts), latest[episode, agent] == np.arange(size))
        order = np.argsort(episode, kind="stable")
        return Decisions._make([*(column[order] for column in columns), returns])


class Batches(NamedTuple):
    """Several batches in one table, with each row's batch and choice."""

    steps: Steps
    batch: Ints
    choice: Ints


class BatchSampler:
    """Draws the batches that every estimator is shown.

    Its tables have the columns of training, with exact values for a critic, as at the start of a run.
    """

    def __init__(self, graph: GameGraph, profile: Floats, exact: ExactGradient, value_noise: float, seed: int) -> None:
        self._graph, self._rng = graph, np.random.default_rng(seed)
        self._situation = situation = graph.situation_of_choice()
        likeliest = maths.rank(-profile, situation + 1) == 0
        self._simulator, self._usual, self._greedy = Simulator(graph), profile, likeliest * 1.0
        logprob = np.log(profile.clip(1e-300))
        # A critic is wrong in the same way each time that it sees a state.
        errors = value_noise * np.random.default_rng([seed, 1]).standard_normal(len(graph.situations))
        views = [graph.situations[index] for index in situation]
        self._by_choice = pa.table(
            {
                "game": [graph.name] * graph.choices,
                "agent": [agent for agent, _ in views],
                "observation": [view.observation for _, view in views],
                "action": [None, *(action for _, view in graph.situations for action in view.actions or ())],
                "legal": [view.actions for _, view in views],
                "logprob": logprob,
                "entropy": -maths.total(profile * logprob, situation + 1),
                "value": exact.value + errors[situation],
                "progress": np.zeros(graph.choices),
            }
        )

    def draw(self, batches: int, episodes: int, group_size: int) -> Batches:
        play, chance = self._simulator.play, self._simulator.chance(batches * episodes // group_size, self._rng)
        rows = play(self._usual, chance, group_size, self._rng)
        group = rows.episode // group_size
        columns = {
            "group": group,
            "episode": rows.episode,
            "turn": Chain(rows.episode, np.arange(len(group))).index,
            "reward": rows.reward,
            "terminated": rows.last,
            **dict.fromkeys(("truncated", "invalid"), np.zeros(len(group), bool)),
            "greedy_return": play(self._greedy, chance, 1, self._rng).returns[group, rows.agent],
            "ref_return": play(self._usual, chance, group_size, self._rng).returns[rows.episode, rows.agent],
        }
        known = self._by_choice.take(rows.choice)
        steps = Steps({**columns, **dict(zip(known.column_names, known.columns, strict=True))})
        return Batches(steps, rows.episode // episodes, rows.choice)

    def embeddings(self, policies: Mapping[str, Policy], layer: int) -> Any:
        """[choices]: the hidden state before each, as a list column; None unless every agent has a language model."""
        vectors = {}
        for agent, view in dict.fromkeys(self._graph.situations):  # many information states can look the same
            policy = policies[agent]
            if not isinstance(policy, HasStates):
                return None
            row = Steps([{"episode": 0, "reward": 0, "prompt_tokens": policy.prompt_tokens(view)}])
            vectors[agent, view] = policy.hidden_states(row, layer=layer)[1][0]
        return pa.array([vectors[situation] for situation in self._graph.situations]).take(self._situation.clip(0))
