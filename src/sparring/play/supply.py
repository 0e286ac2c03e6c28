"""The columns that an estimator asks for and that take more play: other rollouts, branches, hidden states."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from sparring.credit.estimator import asked_for
from sparring.credit.tokens import Tokens, as_lists, token_counts
from sparring.play.episode import Episode
from sparring.play.plans import Plan, Referee
from sparring.play.runner import play_out
from sparring.play.tabulation import tabulate
from sparring.policies import Policy
from sparring.policies.greedy import Greedy
from sparring.policies.interface import HasStates
from sparring.tables import Steps
from sparring.tables.table import Floats


class Supplier:
    """Makes the step table of self-play episodes, with what `estimator` needs. A column's settings are its own.

    Inside `reference()` the policy must play as the reference does.
    """

    def __init__(
        self, estimator: Any, policy: Policy, referee: Referee, reference: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._estimator, self._policy, self._referee, self._reference = estimator, policy, referee, reference

    def __call__(self, episodes: list[Episode], steps: Steps) -> Steps:
        """`steps` is the table of `episodes`. The result also has the rows of any branches."""
        asked = asked_for(self._estimator)
        if "parent_episode" in asked:
            episodes, steps = self._tree(episodes)
        if "token_logprobs" in asked and "token_logprobs" not in steps:
            steps = steps.with_columns({"token_logprobs": as_lists(steps["logprob"], token_counts(steps))})
        if "embedding" in asked and isinstance(self._policy, HasStates):
            steps = steps.with_columns({"embedding": embeddings(self._policy, steps, self._estimator)})
        makers = {"greedy_return": self._greedy, "ref_return": self._by_reference, "branch_values": self._branch_values}
        return steps.with_columns({name: make(episodes, steps) for name, make in makers.items() if name in asked})

    def _greedy(self, episodes: list[Episode], steps: Steps) -> list[float]:
        seat = ("greedy", Greedy(self._policy))
        plans = {e.plan.group: e.plan._replace(seats=dict.fromkeys(e.plan.seats, seat), opening=()) for e in episodes}
        played = dict(zip(plans, play_out(list(plans.values()), self._referee), strict=True))
        return [played[e.plan.group].returns[row["agent"]] for e in episodes for row in e.rows]

    def _by_reference(self, episodes: list[Episode], steps: Steps) -> list[float]:
        plans = [e.plan._replace(episode=-1 - e.plan.episode, opening=()) for e in episodes]  # with seeds of their own
        with self._reference():
            played = play_out(plans, self._referee)
        return [other.returns[row["agent"]] for e, other in zip(episodes, played, strict=True) for row in e.rows]

    def _branch_values(self, episodes: list[Episode], steps: Steps) -> pa.Array:
        tokens, rollouts = Tokens(steps, "token_logprobs"), getattr(self._estimator, "rollouts", 4)
        cuts = np.flatnonzero(self._estimator.cuts(steps))
        places = [(episode, turn) for episode in episodes for turn in range(len(episode.rows))]
        starts, numbers = np.cumsum(tokens.counts) - tokens.counts, _new_numbers(episodes)
        plans, agents = [], []
        for cut, row in zip(cuts, tokens.row[cuts], strict=True):
            episode, turn = places[row]
            prefix = tuple(episode.columns[turn].get("tokens", ())[: cut - starts[row]])
            plans += [episode.fork(turn, next(numbers), prefix) for _ in range(rollouts)]
            agents += [episode.rows[turn]["agent"]] * rollouts
        returns = [e.returns[agent] for e, agent in zip(play_out(plans, self._referee), agents, strict=True)]
        values = np.full(len(tokens.row), np.nan)
        values[cuts] = np.reshape(returns, (-1, rollouts)).mean(1)
        return tokens.lists(values)

    def _tree(self, episodes: list[Episode]) -> tuple[list[Episode], Steps]:
        tree, numbers = self._estimator, _new_numbers(episodes)
        parents: list[tuple[int | None, int | None]] = [(None, None)] * len(episodes)
        for turn in range(tree.interval, tree.interval * tree.depth + 1, tree.interval):
            lines = [episode for episode in episodes if len(episode.rows) > turn for _ in range(tree.width - 1)]
            plans: Sequence[Plan] = [line.fork(turn, next(numbers)) for line in lines]
            episodes = episodes + play_out(plans, self._referee)
            parents += [(line.plan.episode, turn) for line in lines]
        by_row = zip(*(parent for parent, e in zip(parents, episodes, strict=True) for _ in e.rows), strict=True)
        columns = dict(zip(("parent_episode", "parent_turn"), (pa.array(x, pa.int64()) for x in by_row), strict=True))
        return episodes, tabulate(episodes).steps.with_columns(columns)


def embeddings(policy: HasStates, steps: Steps, estimator: Any) -> pa.Array:
    """The hidden state after each row's prompt, at the estimator's `layer`."""
    case, states = policy.hidden_states(steps, layer=getattr(estimator, "layer", -1))
    vectors: Floats = states[case]
    return as_lists(vectors.ravel(), np.full(len(steps), vectors.shape[1]))


def _new_numbers(episodes: list[Episode]) -> "count[int]":
    """Episode numbers that are free in every group. An episode's seeds derive from its number."""
    return count(max(episode.plan.episode for episode in episodes) + 1)
