"""Column providers: they fill the columns that a learner needs and that plain rollouts do not give.

To add one, give its columns a `Provider` in `tables/schema.py`, and its function a line in `PROVIDERS`. Where a further
rollout fails, the episode that it was for becomes missing data too.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.credit.estimator import OPPONENTS
from sparring.credit.tokens import Tokens, as_lists, token_counts
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.branches import Origin, grow
from sparring.learn.sources.potential import potentials
from sparring.play.config import RolloutConfig
from sparring.play.episode import Episode
from sparring.play.runner import play_out
from sparring.play.tabulation import merged, rows_of, tabulate
from sparring.policies.base import HasStates
from sparring.policies.wrappers import Greedy
from sparring.tables import Steps
from sparring.tables.schema import COLUMNS, Provider


@dataclass
class ProviderContext:
    """Where one policy's rows came from.

    Attributes:
        episodes: Those that have not failed. A provider that adds rows adds their episodes here.
        numbers: Unused episode numbers, for further rollouts.
    """

    trained: TrainedPolicy
    episodes: list[Episode]
    rollout_config: RolloutConfig
    numbers: Iterator[int]

    def places(self) -> list[tuple[Episode, int]]:
        """The episode and turn of each of the policy's rows."""
        name = self.trained.name
        return [(episode, row["turn"]) for episode in self.episodes for row in episode.rows if row["policy"] == name]


def with_needed_columns(
    steps: Steps, episodes: Sequence[Episode], policies: Sequence[TrainedPolicy], rollout_config: RolloutConfig
) -> Steps:
    """The steps of these episodes, in which each trained policy's rows have the columns that it needs."""
    parts, rest = [], np.ones(len(steps), bool)
    for trained in policies:
        needed = _needed(trained) & PROVIDERS.keys()
        if not needed:
            continue
        own, rows = rows_of(steps, trained.name)
        if not rows.any():
            continue
        numbers = count(max(episode.spec.episode for episode in episodes) + 1)
        context = ProviderContext(trained, [e for e in episodes if not e.failed], rollout_config, numbers)
        for provider, provide in PROVIDERS.items():
            if provider in needed:
                own = provide(own, context)
        parts.append(own)
        rest &= ~rows
    if not parts:
        return steps
    return merged([*parts, steps.take(rest)] if rest.any() else parts)


def needs_episodes(trained: TrainedPolicy) -> bool:
    """Whether it needs a column that a provider makes, or that only its own policy's `act` can."""
    unknown = {name for name in trained.needs if name not in COLUMNS} - {OPPONENTS}
    return bool(unknown or _needed(trained) & {*PROVIDERS, Provider.GAME, Provider.MARKERS})


def needs_forks(trained: TrainedPolicy) -> bool:
    """Whether its providers branch off from the episodes that they are given."""
    return bool(_needed(trained) & {Provider.TREE_ROLLOUTS, Provider.BRANCH_ROLLOUTS})


def needs_rollouts(trained: TrainedPolicy) -> bool:
    """Whether its providers play further episodes."""
    return needs_forks(trained) or bool(_needed(trained) & {Provider.GREEDY_ROLLOUTS, Provider.REFERENCE_ROLLOUTS})


def tree(steps: Steps, context: ProviderContext) -> Steps:
    """`parent_episode` and its kin, with the rows of the branches. It runs first, as those need columns too."""
    trained = context.trained
    origins = grow(context.episodes, trained.name, trained.settings.forks, context.numbers, context.rollout_config)
    context.episodes += origins
    own, _ = rows_of(tabulate(context.episodes).steps, trained.name)
    rows, names = [origins.get(episode) for episode, _ in context.places()], set(Origin._fields) & {*trained.needs}
    return own.with_columns({x: pa.array([row and getattr(row, x) for row in rows], pa.int64()) for x in sorted(names)})


def token_logprobs(steps: Steps, context: ProviderContext) -> Steps:
    """For a policy that is no language model, an action counts as one token."""
    if "token_logprobs" in steps or "token_logprobs" not in context.trained.needs:
        return steps
    return steps.with_columns({"token_logprobs": as_lists(steps["logprob"], token_counts(steps))})


def teacher_logprobs(steps: Steps, context: ProviderContext) -> Steps:
    """The teacher's log-probabilities, and what any judge has said."""
    assert context.trained.teacher
    return steps.with_columns(context.trained.teacher(steps, context.places()))


def potential(steps: Steps, context: ProviderContext) -> Steps:
    trained = context.trained
    return steps.with_columns({"potential": potentials(trained.policy, trained.settings, context.places())})


def needs_teacher(needs: Collection[str]) -> bool:
    return any(COLUMNS[name].provider is Provider.TEACHER for name in needs if name in COLUMNS)


def embedding(steps: Steps, context: ProviderContext) -> Steps:
    """The hidden state after each row's prompt at the settings' `layer`, if the policy has hidden states."""
    policy = context.trained.policy
    if not isinstance(policy, HasStates):
        return steps
    prompt_of_row, states = policy.hidden_states(steps, layer=getattr(context.trained.settings, "layer", -1))
    vectors = states[prompt_of_row]
    return steps.with_columns({"embedding": as_lists(vectors.ravel(), np.full(len(steps), vectors.shape[1]))})


def greedy_return(steps: Steps, context: ProviderContext) -> Steps:
    """The return of one greedy rollout for each group."""
    name, greedy = context.trained.name, ("greedy", Greedy(context.trained.policy))
    specs = {}
    for spec in (episode.spec for episode in context.episodes):
        policies = {
            agent: greedy if label == name else (label, policy) for agent, (label, policy) in spec.policies.items()
        }
        specs[spec.group] = spec._replace(policies=policies, opening=())
    by_group = dict(zip(specs, play_out(list(specs.values()), context.rollout_config), strict=True))
    rollouts = [by_group[episode.spec.group] for episode in context.episodes]
    return _with_returns(steps, "greedy_return", rollouts, context)


def ref_return(steps: Steps, context: ProviderContext) -> Steps:
    """The return of one rollout of the reference policy for each episode. Negative numbers give them new seeds."""
    specs = [episode.spec._replace(episode=-1 - episode.spec.episode, opening=()) for episode in context.episodes]
    with context.trained.weights.reference():
        rollouts = play_out(specs, context.rollout_config)
    return _with_returns(steps, "ref_return", rollouts, context)


def branch_values(steps: Steps, context: ProviderContext) -> Steps:
    """Monte Carlo values: at each token that the settings' `cuts` picks, the mean return of `rollouts` from there."""
    settings, places = context.trained.settings, context.places()
    tokens, rollouts = Tokens(steps, "token_logprobs"), getattr(settings, "rollouts", 4)
    cuts, starts = np.flatnonzero(settings.cuts(steps)), np.cumsum(tokens.counts) - tokens.counts
    specs, agents = [], []
    for cut, row in zip(cuts, tokens.row[cuts], strict=True):
        episode, turn = places[row]
        prefix = tuple(episode.columns[turn].get("tokens", ())[: cut - starts[row]])
        specs += [episode.fork(turn, next(context.numbers), prefix) for _ in range(rollouts)]
        agents += [episode.rows[turn]["agent"]] * rollouts
    branches = play_out(specs, context.rollout_config)
    returns = [_return_of(agent, branch) for agent, branch in zip(agents, branches, strict=True)]
    means = np.ma.masked_invalid(np.reshape(returns, (-1, rollouts))).mean(1)
    values = np.full(len(tokens.row), np.nan)
    values[cuts] = means.filled(0.0)
    lost = np.isin(np.arange(len(steps)), tokens.row[cuts][np.ma.getmaskarray(means)])
    return _marked_failed(steps.with_columns({"branch_values": tokens.lists(values)}), lost)


# Each takes one policy's rows, and adds its columns. They run in this order.
PROVIDERS: dict[Provider, Callable[[Steps, ProviderContext], Steps]] = {
    Provider.TREE_ROLLOUTS: tree,
    Provider.LANGUAGE_MODEL: token_logprobs,
    Provider.TEACHER: teacher_logprobs,
    Provider.PROBE: potential,
    Provider.HIDDEN_STATES: embedding,
    Provider.GREEDY_ROLLOUTS: greedy_return,
    Provider.REFERENCE_ROLLOUTS: ref_return,
    Provider.BRANCH_ROLLOUTS: branch_values,
}


def _needed(trained: TrainedPolicy) -> set[Provider]:
    return {COLUMNS[name].provider for name in trained.needs if name in COLUMNS}


def _with_returns(steps: Steps, column: str, rollouts: Sequence[Episode], context: ProviderContext) -> Steps:
    """Give each row its agent's return in the rollout that goes with its episode."""
    rollout_of = dict(zip(context.episodes, rollouts, strict=True))
    returns = np.array([_return_of(e.rows[turn]["agent"], rollout_of[e]) for e, turn in context.places()])
    return _marked_failed(steps.with_columns({column: np.nan_to_num(returns)}), np.isnan(returns))


def _return_of(agent: str, episode: Episode) -> float:
    return np.nan if episode.failed else episode.earned[agent]


def _marked_failed(steps: Steps, rows: NDArray[np.bool_]) -> Steps:
    return steps.with_columns({"failed": steps.flag("failed") | rows}) if rows.any() else steps
