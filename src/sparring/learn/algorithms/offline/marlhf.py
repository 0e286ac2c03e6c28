import logging
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core.errors import SparringError
from sparring.learn.algorithms.base import Metrics, configurable
from sparring.learn.algorithms.common.preferences import accuracy, preference_loss, sides
from sparring.learn.algorithms.online.qmix import MixedQ
from sparring.learn.schedule import Schedule
from sparring.learn.sources.dataset import has_pairs
from sparring.learn.transitions import Trajectories, Transitions
from sparring.policies.network.distributions import Categorical
from sparring.policies.network.layers import EnsembleMLP
from sparring.tables import Steps
from sparring.tables.table import Ints

_SHARPNESS = 10  # of simulated labels: the log-odds at the largest gap in return


class Comparisons(NamedTuple):
    """A team's steps, in the order of play; the episode of each; and the [pairs, 2] better and worse episodes."""

    steps: Transitions
    episode: Tensor
    pairs: Tensor


@configurable
class MARLHF(MixedQ):
    """Multi-agent RLHF: fits a team's reward to preferences between logged episodes, and learns from the log by VDN.

        loss = -log sigmoid(sum r(better) - sum r(worse)) + smooth * mean over episodes of sum_t (r_(t+1) - r_t)^2
        reward = (r - mean r) / std r + 1 + clip(beta * log(clone(a | s) * the number of legal actions), -10, 1)

    The first update fits r and the clone. The data's columns `pair` and `preferred` give the preferences, and an
    episode without a `pair` still counts for the rest. In data without those columns, labels are simulated from the
    returns. The 1 favours long episodes, where their lengths differ.

    Paper: arXiv:2409.00717.
    Follows: the authors' code for both formulas and the simulated labels, which we did not run. That r reads the state
    and all agents' actions is our own, and the rest is our `qmix`.

    Attributes:
        smooth: Spreads the reward over an episode's steps. It also shrinks a late one, so the best plan may change.
        beta: Holds the policy to the actions of the log.
        fit_steps, fit_rate: Adam's steps on r and on the clone, each on up to `batch_size` pairs or steps; their rate.
        simulated_pairs: Each is two random episodes, labelled by sigmoid(10 * their gap in return / the largest gap).
        mixer, target_rate, critic_hidden: As in `qmix`. The last also shapes r.
    """

    plays = False
    data_use: ClassVar = "needed"
    needs_rewards: ClassVar = False

    learning_rate: Schedule = 1e-3  # type: ignore[assignment]
    mixer: Literal["monotone", "sum"] = "sum"
    smooth: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 1.0
    fit_steps: PositiveInt = 300
    fit_rate: PositiveFloat = 3e-3
    simulated_pairs: PositiveInt = 1000

    def read_data(self) -> None:
        super().read_data()
        assert self.data
        assert self.logged
        self._compared = self._comparisons(self.data)
        self._unseen = self.held_out and self._comparisons(self.held_out)
        if not len(self._compared.pairs):
            raise SparringError("No episode to learn from has a `pair`. Label some, or lower data.held_out.")
        if gaps := missing_deviations(self.logged):
            seat, action = gaps[0]
            logging.getLogger("sparring").warning(
                f"The data lacks {len(gaps)} ways for one agent to deviate from the team's usual actions, such as "
                f"{self.layout.agents[seat]} playing {self.layout.actions[action]}. Their rewards are guesses."
            )

    def build(self) -> None:
        super().build()
        inputs = self.layout.state_width + len(self.layout.agents) * len(self.layout.actions)
        self.reward_model = EnsembleMLP(inputs, 1, self.critic_shape, self.rng, gain=0.01)
        self.clone = self.policy.build(self.rng)

    def learn(self, steps: Steps) -> Metrics:
        return ({} if self.updates else self._fit()) | super().learn(steps)

    def batch(self) -> Transitions:
        return self._relabelled.sample(self.batch_size, self.rng)

    def rewards(self, steps: Transitions) -> Tensor:
        """[steps]: the reward model's r."""
        state, _ = steps.states()
        actions = torch.nn.functional.one_hot(steps.action, len(self.layout.actions)).flatten(1)
        return self.reward_model(torch.cat([state, actions], 1))[0, :, 0]

    @torch.no_grad()
    def held_out_metrics(self) -> dict[str, float]:
        assert self._unseen
        judged = {"held_out_accuracy": self._accuracy(self._unseen)} if len(self._unseen.pairs) else {}
        return super().held_out_metrics() | judged

    def _fit(self) -> Metrics:
        optimizer, (steps, episode, pairs) = self.adam(self.reward_model, self.clone), self._compared
        for index in range(self.fit_steps):
            some = pairs[torch.randperm(len(pairs), generator=self.rng)[: self.batch_size]]
            rows = torch.isin(episode, some).nonzero()[:, 0]
            loss = reward_loss(self.rewards(steps.take(rows)), episode[rows], some, self.smooth)
            (loss - self._cloned(steps.sample(self.batch_size, self.rng)).mean()).backward()
            optimizer.step(self.fit_rate * (1 - index / self.fit_steps), self.max_grad_norm)
        return {"reward_loss": loss.item(), "reward_accuracy": self._accuracy(self._compared)}

    @cached_property
    def _relabelled(self) -> Transitions:
        """The log with the learnt rewards. It follows from the two frozen networks, so no checkpoint holds it."""
        assert self.data
        rows, joint = self.data.rows, self.data.joint_steps
        steps, reward = rows.take(joint), torch.zeros(len(rows))
        with torch.no_grad():
            reward[joint] = shaped(self.rewards(steps), self._cloned(steps), steps.legal.sum(-1), self.beta)
        self.data.rows = replace(rows, reward=reward)
        return self.transitions(self.data)

    def _cloned(self, steps: Transitions) -> Tensor:
        return Categorical(self.clone(steps.features, steps.seat)[0], steps.legal).log_prob(steps.action)

    def _accuracy(self, compared: Comparisons) -> float:
        return accuracy(*_totals(self.rewards(compared.steps), compared.episode)[compared.pairs].T)

    def _comparisons(self, data: Trajectories) -> Comparisons:
        first = data.joint_steps[:, 0]
        joint = data.joint_steps[np.lexsort((data.chain.index[first], data.chain.trajectory[first]))]
        table, steps = data.steps.take(joint[:, 0]), data.rows.take(joint)
        episode = torch.tensor(table.trajectories())
        if has_pairs(table):
            return Comparisons(steps, episode, torch.tensor(_labelled(table)))
        if not self.context.rewarded:
            raise SparringError(
                f"The learner {self.name} needs preferences: the columns 'pair', an id that two episodes share, and "
                "'preferred', which is true in one of them. Or give it rewards, from which it simulates them."
            )
        returns = _totals(steps.reward.mean(1), episode)
        return Comparisons(steps, episode, simulated(returns, self.simulated_pairs, self.rng))


def reward_loss(rewards: Tensor, episode: Tensor, pairs: Tensor, smooth: float) -> Tensor:
    """`rewards` and `episode` are [steps], for all episodes in the [pairs, 2], each in the order of play."""
    jumps = rewards.diff().square() * (episode.diff() == 0)
    roughness = _totals(torch.nn.functional.pad(jumps, (1, 0)), episode)[pairs].mean()
    return preference_loss(*_totals(rewards, episode)[pairs].T) + smooth * roughness


def shaped(rewards: Tensor, cloned: Tensor, choices: Tensor, beta: float) -> Tensor:
    """[steps, agents], from the team's [steps] rewards, and each action's logprob among so many `choices`."""
    standard = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
    return standard[:, None] + 1 + (beta * (cloned + choices.log())).clamp(-10, 1)


def simulated(returns: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """[count, 2] episodes, with the one that is preferred first."""
    pairs = torch.randint(len(returns), (count, 2), generator=generator)
    gap = returns[pairs[:, 0]] - returns[pairs[:, 1]]
    first_wins = torch.rand(count, generator=generator) < (_SHARPNESS * gap / gap.abs().max().clamp(1e-9)).sigmoid()
    return pairs.where(first_wins[:, None], pairs.flip(1))


def missing_deviations(steps: Transitions) -> list[tuple[int, int]]:
    """The seats and actions that are never played beside the others' commonest, once for each state.

    A state counts only if it was met more often than it has such deviations, which a continuous one never is.
    """
    played: dict[tuple[float, ...], Counter[tuple[int, ...]]] = defaultdict(Counter)
    legal = {}
    for state, joint, allowed in zip(steps.states()[0].tolist(), steps.action.tolist(), steps.legal, strict=True):
        played[tuple(state)][tuple(joint)] += 1
        legal[tuple(state)] = allowed
    missing = []
    for state, counts in played.items():
        [(usual, _)], ways = counts.most_common(1), legal[state].nonzero().tolist()
        if counts.total() > len(ways) - len(usual):
            missing += [(seat, x) for seat, x in ways if (*usual[:seat], x, *usual[seat + 1 :]) not in counts]
    return missing


def _labelled(table: Steps) -> Ints:
    """[pairs, 2] trajectories of one agent's rows."""
    paired = table.arrow["pair"].is_valid().to_numpy()
    if not paired.any():
        return np.zeros((0, 2), np.int64)
    own, trajectory = table.take(paired), np.zeros(paired.sum(), np.int64)
    trajectory[own.trajectories()] = table.trajectories()[paired]
    return trajectory[np.argsort(sides(own))].reshape(-1, 2)


def _totals(values: Tensor, episode: Tensor) -> Tensor:
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values)
