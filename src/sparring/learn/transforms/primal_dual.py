"""A constraint on how each agent spends its time, kept by a shadow reward that it shares with its neighbours."""

from dataclasses import field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeFloat, NonNegativeInt

from sparring import SparringError, Steps
from sparring.learn import Fraction, RewardTransform, configurable

Floats = NDArray[np.float64]


@configurable
class PrimalDual(RewardTransform):
    """A constraint for each agent: a least entropy of the states that it visits, or a most expected cost.

        entropy: c = ln d(s), and E c must be at most -bound.      cost: c is the row's, and E c at most bound
        mu = eta * max(0, the violation),  shadow = -(c - E c) / Z
        reward_i = the mean over the agents j within `hops` of i of (r_j + mu_j * shadow_j)

    d is an agent's discounted share of the batch's decisions in each state, E the mean under d, and Z the discounted
    length of an episode. The shadow reward is the derivative of -E c. mu is set anew in each update, so this is a
    squared penalty, and a violation in proportion to 1 / eta remains. It is for on-policy learners, as a replay buffer
    would keep old values of mu. The metrics are each agent's `mu`, and its `entropy` or `cost`.

    Paper: arXiv:2305.17568.
    Follows: the authors' code for mu and the neighbours. Ours: the learner's own returns stand in for their critics,
    and the game's views decide what an agent sees. Their shadow reward is -(1 - gamma) * (ln d + 1), scaled by 500.
    Ours is centred, so that it also holds where episodes differ in length.

    Attributes:
        bound: The least entropy, in nats, or the most cost for each decision.
        cost: The game's column that holds a decision's cost. Without it, the constraint is on the entropy.
        entropy_of: The `state` that the agent sees, its `action`, or `both`.
        eta: The weight of the penalty. 0 turns the constraint off.
        gamma: The discount for each of an agent's decisions. Make it the learner's.
        neighbours: For an agent, those next to it, which must act in the same ticks. A link holds both ways.
        hops: How many links away an agent's reward is shared.
    """

    bound: float
    cost: str | None = None
    entropy_of: Literal["state", "action", "both"] = "state"
    eta: NonNegativeFloat = 10.0
    gamma: Fraction = 0.99
    neighbours: dict[str, list[str]] = field(default_factory=dict)
    hops: NonNegativeInt = 2

    def __post_init__(self) -> None:
        if self.cost and self.entropy_of != "state":
            raise ValueError("`entropy_of` has no effect beside a `cost`")

    def rewards(self, steps: Steps) -> ArrayLike:
        reward, agents = steps["reward"].astype(float), steps["agent"]
        for agent in dict.fromkeys(agents):
            reward[agents == agent] += self._penalty(steps.take(agents == agent), agent)
        return self._shared(steps, reward) if self.neighbours else reward

    def _penalty(self, steps: Steps, agent: str) -> Floats:
        """mu * shadow, for one agent's rows."""
        episode = steps.trajectories()
        order, earlier = np.argsort(episode, kind="stable"), np.empty(len(steps))
        earlier[order] = np.arange(len(steps)) - np.searchsorted(episode[order], episode[order])
        weight = self.gamma**earlier
        share, length = weight / weight.sum(), weight.sum() / (episode.max() + 1)
        if self.cost:
            cost, sign = np.nan_to_num(steps[self.cost].astype(float)), 1  # a row without a value costs nothing
        else:
            seen = ("game", "observation" if "observation" in steps else "features")
            state = steps.ids(*{"state": seen, "action": ("action",), "both": (*seen, "action")}[self.entropy_of])
            d = np.bincount(state, share)[state]
            cost, sign = np.log(np.where(d > 0, d, 1)), -1  # a row whose discount has reached 0 counts for nothing
        mean = share @ cost
        mu = self.eta * max(0.0, mean - sign * self.bound)
        self.metrics |= {f"{'cost' if self.cost else 'entropy'}/{agent}": sign * mean, f"mu/{agent}": mu}
        return -mu * (cost - mean) / length

    def _shared(self, steps: Steps, reward: Floats) -> Floats:
        names, seat, tick = [*dict.fromkeys(steps["agent"])], steps.ids("agent"), steps.ids("episode", "tick")
        links = np.eye(len(names), dtype=bool)
        for agent, others in self.neighbours.items():
            if strangers := {agent, *others} - {*names}:
                raise SparringError(
                    f"neighbours names {min(strangers)}, but the trained agents are {', '.join(names)}."
                )
            links[names.index(agent), [names.index(other) for other in others]] = True
        near = np.linalg.matrix_power(links | links.T, self.hops)  # [agents, agents]
        paid, row = np.zeros((tick.max() + 1, len(names))), np.full((tick.max() + 1, len(names)), -1)
        np.add.at(paid, (tick, seat), reward)
        np.maximum.at(row, (tick, seat), np.arange(len(steps)))  # after invalid tries, the last
        acted = row >= 0
        if (acted & (~acted @ near)).any():
            raise SparringError("Neighbours share each tick's rewards, so they must all act in the same ticks.")
        shared = np.zeros(len(steps))
        shared[row[acted]] = (paid @ near / near.sum(0))[acted]
        return shared
