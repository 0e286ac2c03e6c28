"""The base classes of the learners for networks: on-policy, and off-policy with a replay buffer."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.credit.estimator import Fraction
from sparring.games import ArrayGame
from sparring.games.base import close_state, name_of
from sparring.games.layout import Layout, frozen, layout_of
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.base import Learner, LearnerContext, Metrics, configurable, mean_metrics
from sparring.learn.optim import check_values
from sparring.learn.schedule import Schedule
from sparring.learn.transitions import ReplayBuffer, Trajectories, Transitions
from sparring.policies.network.layers import MLPShape, QNetwork
from sparring.policies.network.policy import Network
from sparring.policies.network.sets import SetNetwork
from sparring.tables import Steps


@configurable
class NetworkLearner(Learner):
    """Base class of the learners that train a `network` policy, on the transitions of its features.

    Attributes:
        learning_rate: Adam's, or a schedule.
        gamma: The discount for each of an agent's decisions.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
        critic_hidden: The widths of a critic's layers. By default the policy's.
    """

    policy_class: ClassVar[type[Network]] = Network
    action_kinds: ClassVar[tuple[str, ...]] = ("listed", "continuous")
    extra: ClassVar[tuple[str, ...]] = ()  # columns for `Transitions.extra`

    learning_rate: Schedule = 3e-4  # type: ignore[assignment]
    gamma: Fraction = 0.99
    max_grad_norm: NonNegativeFloat = 0.0
    critic_hidden: tuple[PositiveInt, ...] | None = None

    @property
    def critic_shape(self) -> MLPShape:
        hidden = self.policy.hidden if self.critic_hidden is None else self.critic_hidden
        return self.policy.shape._replace(hidden=hidden)

    def build_value_network(self) -> Any:
        """A critic V(s), of `critic_hidden`. Called with features and seats, it gives [1, rows, 1]."""
        return self.policy.layers(0, 1, self.critic_shape, self.rng)

    def build_q_network(self, copies: int = 2) -> QNetwork:
        """An ensemble of critics Q(s, a). Called with features, seats and actions, it gives [copies, rows]."""
        return QNetwork(self.layout, self.critic_shape, self.rng, copies, self.policy.layers)

    def attach(self, policy: Any, context: LearnerContext) -> None:
        if not isinstance(policy, self.policy_class):
            name = registry.name_of("policy", self.policy_class)
            raise SparringError(f"The learner {self.name} trains a {name}. Set policy={name}.")
        if context.resets and (self.data_use == "none" or (self.data_use == "optional" and not context.rewarded)):
            context = context._replace(data=None, rewarded=True)  # the data only says where episodes start
        self.layout = training_layout(policy, context)
        kind = "continuous" if self.layout.box else "listed"
        if kind not in self.action_kinds:
            raise SparringError(f"The learner {self.name} needs {self.action_kinds[0]} actions, and these are {kind}.")
        with policy.learning():
            super().attach(policy, context)

    def read_data(self) -> None:
        self.data, self.held_out = (
            check_agents(self.trajectories(steps), self.context) if steps else None
            for steps in (self.context.data, self.context.held_out)
        )

    def require_team(self) -> None:
        """Refuse a game in whose first step the policy does not act for every agent. Later gaps show in the rows."""
        for game in self.context.games:
            if isinstance(game, LoggedGame):
                continue
            state = game.start(0)
            absent = [agent for agent in game.agents if agent not in self.context.agents or agent not in state.to_act()]
            close_state(state)
            if absent:
                raise SparringError(
                    f"The learner {self.name} needs its policy to act for every agent in every step, and in "
                    f"{name_of(game)} it does not for {absent[0]}. Try ppo or sac, with their default settings."
                )

    def trajectories(self, steps: Steps) -> Trajectories:
        """A step table as tensors. Its `transitions(n_step=1)` are `Transitions`, for a loss or a replay buffer."""
        return Trajectories(steps, self.layout, self.gamma, self.extra)

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(1.0)

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        assert self.held_out
        rows = self.held_out.rows
        return self.policy.head(*rows.inputs).log_prob(rows.action).mean().item()


def training_layout(policy: Network, context: LearnerContext) -> Layout:
    """The policy's layout, with the agents of all games if it serves any number."""
    layouts = [layout_of(game) for game in context.games]
    own = replace(policy.layout, global_width=layouts[0].global_width)
    for layout in layouts:
        if layout.numbered:  # or else its actions are only those that were met
            policy.seats(layout)
        if isinstance(policy, SetNetwork) and frozen(layout.entities) != frozen(own.entities):
            raise SparringError(
                f"This set-network trains with the entities {own.entities}, and a game has {layout.entities}. It plays "
                "other sizes, as in evaluate.held_out. To train on several, use mra."
            )
    added = {agent: layout for layout in layouts for agent in layout.agents if agent not in own.agents}
    widths = {agent: layout.widths[agent] for agent, layout in added.items()}
    menus = {agent: layout.menus[agent] for agent, layout in added.items()}
    return replace(own, widths={**own.widths, **widths}, menus={**own.menus, **menus})


def check_agents(trajectories: Trajectories, context: LearnerContext) -> Trajectories:
    """Refuse a missing row where all agents always act: it would join two states that do not follow each other."""
    game, *others = context.games
    if isinstance(game, ArrayGame) and not others and len(context.agents) == len(game.agents):
        _ = trajectories.joint_steps  # raises if an agent is missing from a step
    return trajectories


@configurable
class OffPolicyLearner(NetworkLearner):
    """Base class of the off-policy learners for networks. A subclass writes `build`, and one gradient `step`.

    Each update adds its rollouts to a replay buffer, and takes steps on minibatches from that and from any `data`.

    Attributes:
        gradient_steps: In each update.
        batch_size: Transitions in each of those. For a team, one is a joint step of all agents.
        buffer: How many of the latest transitions are kept.
        warmup: Until there have been so many, play is random and nothing is learnt.
        n_step: A transition spans up to so many of an agent's decisions.
        max_value: A run whose values pass this has diverged, and stops.
    """

    off_policy: ClassVar = True
    team: ClassVar[bool] = False  # transitions are [steps, agents]

    gradient_steps: PositiveInt = 50
    batch_size: PositiveInt = 256
    buffer: PositiveInt = 1_000_000
    warmup: NonNegativeInt = 0
    n_step: PositiveInt = 1
    max_value: PositiveFloat = 1e6

    @abstractmethod
    def step(self, batch: Transitions) -> Metrics:
        """One gradient step on a minibatch. The metrics that it returns are averaged over an update."""

    def before_first_step(self) -> None:
        """Called once, when there is first something to learn from."""

    @property
    def warming_up(self) -> bool:
        """The buffer has yet to get its first `warmup` transitions."""
        return self.plays and self.replay.added < self.warmup

    def read_data(self) -> None:
        super().read_data()
        if self.team:
            self.require_team()
        self.replay = ReplayBuffer(self.buffer)
        self.logged = self.transitions(self.data) if self.data else None
        if self.data and not self.logged:
            raise SparringError("No row of the data says what came next. A truncated row needs `next_features`.")

    def transitions(self, trajectories: Trajectories) -> Transitions:
        return trajectories.transitions(self.n_step, team=self.team)

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(1.0, epsilon=1.0 if self.warming_up else 0.0)

    def learn(self, steps: Steps) -> Metrics:
        first = self.warming_up or not self.updates
        if self.plays:
            self.replay.add(self.transitions(self.trajectories(steps)))
        if self.warming_up or not (self.logged or self.replay):
            return {}
        if first:
            self.before_first_step()
        metrics = []
        for index in range(self.gradient_steps):
            self.steps_taken = self.updates * self.gradient_steps + index
            metrics.append(self.as_numbers(self.step(self.batch()), "step"))
        return mean_metrics(metrics)

    def batch(self) -> Transitions:
        """A minibatch, drawn uniformly from the data and the buffer together."""
        if not (self.logged and self.replay):
            return (self.logged or self.replay).sample(self.batch_size, self.rng)
        places = torch.randint(len(self.logged) + len(self.replay), (self.batch_size,), generator=self.rng)
        old = places[places < len(self.logged)]
        return Transitions.joined(self.logged.take(old), self.replay.sample(self.batch_size - len(old), self.rng))

    def checked_mean(self, values: Tensor) -> float:
        """The mean of some value estimates. The run stops if one has passed `max_value`."""
        check_values(values, self.max_value)
        return values.detach().mean().item()
