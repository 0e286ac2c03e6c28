"""The columns that an estimator asks for and that take more play: other rollouts, branches, hidden states."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.credit.estimator import asked_for
from sparring.credit.tokens import Tokens, as_lists, token_counts
from sparring.play.config import RolloutConfig
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.play.tabulation import rows_of, tabulate
from sparring.play.tree_search import Explorer, Node, Tree
from sparring.policies.base import HasStates
from sparring.policies.loading import NamedPolicy
from sparring.policies.wrappers import Greedy
from sparring.tables import Steps
from sparring.tables.table import Floats


class Supplier:
    """Gives one seated policy's rows the columns that `estimator` needs. A column's settings are the estimator's.

    Inside `reference()` the policy must play as the reference does. Where a further rollout fails, the episode that
    it was for becomes missing data too.
    """

    def __init__(
        self,
        estimator: Any,
        seat: NamedPolicy,
        rollout_config: RolloutConfig,
        reference: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._estimator, self._rollout_config, self._reference = estimator, rollout_config, reference
        self._label, self._policy = seat

    @staticmethod
    def forks(estimator: Any) -> bool:
        """Whether it branches from the episodes that it is given."""
        return not {"parent_episode", "branch_values"}.isdisjoint(asked_for(estimator))

    def __call__(self, episodes: list[Episode], steps: Steps) -> Steps:
        """`steps` has the policy's rows in the `episodes` that did not fail. The result also has those of branches."""
        asked, numbers = asked_for(self._estimator), count(max(episode.spec.episode for episode in episodes) + 1)
        episodes = [episode for episode in episodes if not episode.failed]
        if "parent_episode" in asked:
            episodes, steps = self._tree(episodes, numbers)
        if "token_logprobs" in asked and "token_logprobs" not in steps:
            steps = steps.with_columns({"token_logprobs": as_lists(steps["logprob"], token_counts(steps))})
        if "embedding" in asked and isinstance(self._policy, HasStates):
            steps = steps.with_columns({"embedding": embeddings(self._policy, steps, self._estimator)})
        for name, rollouts in {"greedy_return": self._greedy, "ref_return": self._by_reference}.items():
            if name in asked:
                other = dict(zip(episodes, rollouts(episodes), strict=True))
                returns = np.array([_earned(other[e], e.rows[turn]["agent"]) for e, turn in self._places(episodes)])
                steps = _missing(steps.with_columns({name: np.nan_to_num(returns)}), np.isnan(returns))
        return self._with_branch_values(episodes, steps, numbers) if "branch_values" in asked else steps

    def _places(self, episodes: list[Episode]) -> list[tuple[Episode, int]]:
        """The episode and turn of each of the policy's rows."""
        return [(e, row["turn"]) for e in episodes for row in e.rows if row["policy"] == self._label]

    def _greedy(self, episodes: list[Episode]) -> list[Episode]:
        greedy, specs = ("greedy", Greedy(self._policy)), {}
        for spec in (episode.spec for episode in episodes):
            seats = {agent: greedy if seat[0] == self._label else seat for agent, seat in spec.seats.items()}
            specs[spec.group] = spec._replace(seats=seats, opening=())
        played = dict(zip(specs, play_out(list(specs.values()), self._rollout_config), strict=True))
        return [played[episode.spec.group] for episode in episodes]

    def _by_reference(self, episodes: list[Episode]) -> list[Episode]:
        specs = [e.spec._replace(episode=-1 - e.spec.episode, opening=()) for e in episodes]  # with seeds of their own
        with self._reference():
            return play_out(specs, self._rollout_config)

    def _with_branch_values(self, episodes: list[Episode], steps: Steps, numbers: Iterator[int]) -> Steps:
        tokens, rollouts = Tokens(steps, "token_logprobs"), getattr(self._estimator, "rollouts", 4)
        cuts, places = np.flatnonzero(self._estimator.cuts(steps)), self._places(episodes)
        starts = np.cumsum(tokens.counts) - tokens.counts
        specs, agents = [], []
        for cut, row in zip(cuts, tokens.row[cuts], strict=True):
            episode, turn = places[row]
            prefix = tuple(episode.columns[turn].get("tokens", ())[: cut - starts[row]])
            specs += [episode.fork(turn, next(numbers), prefix) for _ in range(rollouts)]
            agents += [episode.rows[turn]["agent"]] * rollouts
        returns = [_earned(e, agent) for e, agent in zip(play_out(specs, self._rollout_config), agents, strict=True)]
        means = np.ma.masked_invalid(np.reshape(returns, (-1, rollouts))).mean(1)
        values = np.full(len(tokens.row), np.nan)
        values[cuts] = means.filled(0.0)
        lost = np.isin(np.arange(len(steps)), tokens.row[cuts][np.ma.getmaskarray(means)])
        return _missing(steps.with_columns({"branch_values": tokens.lists(values)}), lost)

    def _tree(self, episodes: list[Episode], numbers: Iterator[int]) -> tuple[list[Episode], Steps]:
        shape, explorer, tree = (
            self._estimator,
            Explorer(self._rollout_config),
            Tree("", numbers),
        )  # any agent's turn may fork
        parents: dict[Episode, tuple[int | None, int | None]] = dict.fromkeys(episodes, (None, None))
        for turn in range(shape.interval, shape.interval * shape.depth + 1, shape.interval):
            forks = [Node(tree, line, turn) for line in parents if len(line.rows) > turn]
            forks = [fork for fork in forks for _ in range(shape.width - 1)]
            branches = zip(explorer.roll_out(forks), forks, strict=True)
            parents |= {branch: (fork.line.spec.episode, turn) for branch, fork in branches if branch}
        by_row = zip(*(parents[episode] for episode, _ in self._places([*parents])), strict=True)
        columns = dict(zip(("parent_episode", "parent_turn"), (pa.array(x, pa.int64()) for x in by_row), strict=True))
        return [*parents], rows_of(tabulate([*parents]).steps, self._label)[0].with_columns(columns)


def embeddings(policy: HasStates, steps: Steps, estimator: Any) -> pa.Array:
    """The hidden state after each row's prompt, at the estimator's `layer`."""
    case, states = policy.hidden_states(steps, layer=getattr(estimator, "layer", -1))
    vectors: Floats = states[case]
    return as_lists(vectors.ravel(), np.full(len(steps), vectors.shape[1]))


def _earned(episode: Episode, agent: str) -> float:
    return np.nan if episode.failed else episode.earned[agent]


def _missing(steps: Steps, rows: NDArray[np.bool_]) -> Steps:
    return steps.with_columns({"failed": steps.flag("failed") | rows}) if rows.any() else steps
