"""The batches that an audit shows to every estimator."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparring.credit import maths
from sparring.credit.chain import Chain
from sparring.exact.gradient import Exact
from sparring.exact.graph import GameGraph
from sparring.exact.simulation import Simulator
from sparring.policies import Policy
from sparring.policies.interface import HasStates
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints


class Sample(NamedTuple):
    """Several batches in one table, with each row's batch and choice."""

    steps: Steps
    batch: Ints
    choice: Ints


class Sampler:
    """Its tables have the columns of training, with exact values for a critic, as at the start of a run."""

    def __init__(self, graph: GameGraph, profile: Floats, exact: Exact, value_noise: float, seed: int) -> None:
        self._graph, self._random = graph, np.random.default_rng(seed)
        self._situation = situation = graph.situation_of_choice()
        likeliest = maths.rank(-profile, situation + 1) == 0
        self._usual, self._greedy = Simulator(graph, profile), Simulator(graph, likeliest * 1.0)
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

    def draw(self, batches: int, episodes: int, group_size: int) -> Sample:
        luck = self._usual.deal(batches * episodes // group_size, self._random)
        rows = self._usual.play(luck, group_size, self._random)
        group = rows.episode // group_size
        columns = {
            "group": group,
            "episode": rows.episode,
            "turn": Chain(rows.episode, np.arange(len(group))).index,
            "reward": rows.reward,
            "terminated": rows.last,
            **dict.fromkeys(("truncated", "invalid"), np.zeros(len(group), bool)),
            "greedy_return": self._greedy.play(luck, 1, self._random).returns[group, rows.seat],
            "ref_return": self._usual.play(luck, group_size, self._random).returns[rows.episode, rows.seat],
        }
        known = self._by_choice.take(rows.choice)
        steps = Steps({**columns, **dict(zip(known.column_names, known.columns, strict=True))})
        return Sample(steps, rows.episode // episodes, rows.choice)

    def embeddings(self, policies: Mapping[str, Policy], layer: int) -> Any:
        """[choices]: the hidden state before each, as a list column; None unless every seat has a language model."""
        vectors = {}
        for agent, view in dict.fromkeys(self._graph.situations):  # many information states can look the same
            if not isinstance(policy := policies[agent], HasStates):
                return None
            row = Steps([{"episode": 0, "reward": 0, "prompt_tokens": policy.prompt_tokens(view)}])
            vectors[agent, view] = policy.hidden_states(row, layer=layer)[1][0]
        return pa.array([vectors[situation] for situation in self._graph.situations]).take(self._situation.clip(0))
