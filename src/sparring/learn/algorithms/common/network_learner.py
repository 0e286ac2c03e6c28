"""What all learners for networks share: data, randomness, optimisers, stored state and the watch for divergence."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt

from sparring.core.errors import SparringError
from sparring.games import ArrayGame
from sparring.games.base import name_of
from sparring.games.layout import Layout, layout_of
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.base import Learner, LearnerContext, configurable
from sparring.learn.schedule import Scheduled
from sparring.learn.transitions import Trajectories
from sparring.policies.network.layers import Shape
from sparring.policies.network.policy import Network
from sparring.tables import Steps

Fraction = Annotated[float, Field(ge=0, le=1)]


@configurable
class NetworkLearner(Learner):
    """A subclass makes its parts in `build`, and changes them in `learn`.

    Each attribute that is a module, an optimiser or a replay buffer is stored in checkpoints, so nothing else may
    carry over between updates. All chance comes from `draw`, which is seeded anew for each update.

    Attributes:
        learning_rate: Adam's, or a schedule.
        gamma: The discount for each of an agent's decisions.
        max_grad_norm: The gradient is scaled down to this norm. 0: never.
        critic_hidden: The widths of a critic's layers. By default the policy's.
    """

    action_kinds: ClassVar[tuple[str, ...]] = ("listed", "continuous")
    extra: ClassVar[tuple[str, ...]] = ()  # columns for `Transitions.extra`

    learning_rate: Scheduled = 3e-4  # type: ignore[assignment]
    gamma: Fraction = 0.99
    max_grad_norm: NonNegativeFloat = 0.0
    critic_hidden: tuple[PositiveInt, ...] | None = None

    @property
    def critic_shape(self) -> Shape:
        hidden = self.policy.hidden if self.critic_hidden is None else self.critic_hidden
        return self.policy.shape._replace(hidden=hidden)

    def attach(self, policy: Any, context: LearnerContext) -> None:
        if not isinstance(policy, Network):
            raise SparringError(f"The learner {self.name} trains a network. Set policy=network.")
        if context.resets and (self.data_use == "none" or (self.data_use == "optional" and not context.rewarded)):
            context = context._replace(data=None, rewarded=True)
        self.layout = taught_layout(policy, context)
        if (kind := "continuous" if self.layout.box else "listed") not in self.action_kinds:
            raise SparringError(f"The learner {self.name} needs {self.action_kinds[0]} moves, and these are {kind}.")
        with policy.learning():
            super().attach(policy, context)

    def read_data(self) -> None:
        context = self.context
        self.data, self.held_out = (
            check_agents(self.trajectories(x), context) if x else None for x in (context.data, context.held_out)
        )

    def require_team(self) -> None:
        """What the first step shows is refused at once. A later gap is found in the rows."""
        for game in (game for game in self.context.games if not isinstance(game, LoggedGame)):
            state = game.start(0)
            absent = [agent for agent in game.agents if agent not in self.context.agents or agent not in state.to_act()]
            if hasattr(state, "close"):
                state.close()
            if absent:
                raise SparringError(
                    f"The learner {self.name} needs its policy to move for every agent on every tick, and in "
                    f"{name_of(game)} it does not for {absent[0]}. Try ppo or sac, with their default settings."
                )

    def trajectories(self, steps: Steps) -> Trajectories:
        return Trajectories(steps, self.layout, self.gamma, self.extra)

    def exploring(self) -> AbstractContextManager[None]:
        return self.policy.exploring(1.0)

    @torch.no_grad()
    def held_out_logprob(self) -> float:
        assert self.held_out
        rows = self.held_out.rows
        return self.policy.head(*rows.now).log_prob(rows.action).mean().item()


def taught_layout(policy: Network, context: LearnerContext) -> Layout:
    """The policy's, with the agents of all games if it serves any number."""
    layouts = [layout_of(game) for game in context.games]
    own = replace(policy.layout, global_width=layouts[0].global_width)
    for layout in layouts:
        if layout.numbered:  # or else its actions are only those that were met
            policy.seats(layout)
    added = {agent: layout for layout in layouts for agent in layout.agents if agent not in own.agents}
    widths, menus = {a: x.widths[a] for a, x in added.items()}, {a: x.menus[a] for a, x in added.items()}
    return replace(own, widths={**own.widths, **widths}, menus={**own.menus, **menus})


def check_agents(trajectories: Trajectories, context: LearnerContext) -> Trajectories:
    """Where all agents always move, a row that is missing would join two states that do not follow each other."""
    game, *others = context.games
    if isinstance(game, ArrayGame) and not others and len(context.agents) == len(game.agents):
        trajectories.check_ticks()
    return trajectories
