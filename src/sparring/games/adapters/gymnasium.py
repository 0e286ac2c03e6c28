"""Gymnasium's environments as games of one agent.

Its own games are put into words here, as its text renderings mark places by colour alone.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import gymnasium

from sparring.core.errors import SparringError, unknown
from sparring.games.adapters.farama import DEFAULT_STEPS, SETTINGS, OneAgentEnv, SpacedGame
from sparring.games.adapters.spaces import Wording, grid


class _WalkWording(Wording):
    def cells(self) -> list[list[str]]:
        raise NotImplementedError

    def observe(self, agent: Any, observation: Any) -> str:
        cells = self.cells()
        row, column = divmod(int(observation), len(cells[0]))
        cells[row][column] = "@"
        return f"{grid(cells)}\nYou (@) are in row {row}, column {column}."

    def slipping(self) -> str:
        slippery = any(len(ways) > 1 for actions in self.env.P.values() for ways in actions.values())
        return " The ground is slippery: you may move at a right angle to your choice." if slippery else ""


class FrozenLakeWording(_WalkWording):
    actions = ("left", "down", "right", "up")

    @property
    def rules(self) -> str:  # type: ignore[override]
        return f"Walk over the ice (F) from the start (S) to the goal (G). A hole (H) ends the game.{self.slipping()}"

    def cells(self) -> list[list[str]]:
        return self.env.desc.astype(str).tolist()

    def worst_return(self, steps: int) -> float:
        return min(0, self.env.reward_range[0]) * steps


class CliffWalkingWording(_WalkWording):
    actions = ("up", "right", "down", "left")
    worst_step = -100

    @property
    def rules(self) -> str:  # type: ignore[override]
        return (
            "Walk to the goal (G). Each step costs 1. A step onto the cliff (C) costs 100, "
            f"and puts you back at the start (S).{self.slipping()}"
        )

    def cells(self) -> list[list[str]]:
        return [list(row) for row in ["." * 12] * 3 + ["S" + "C" * 10 + "G"]]


class TaxiWording(Wording):
    rules = (
        "Drive the taxi (@) to the passenger, pick them up, and drop them off at their destination, which pays 20. "
        "Every other step costs 1. North is up, and a | is a wall."
    )
    actions = ("south", "north", "east", "west", "pick up", "drop off")
    worst_step = -1  # the mask rules out every action that costs 10

    def observe(self, agent: Any, observation: Any) -> str:
        row, column, passenger, destination = self.env.decode(int(observation))
        cells = self.env.desc.astype(str).tolist()
        under, cells[row + 1][2 * column + 1] = cells[row + 1][2 * column + 1].strip(), "@"
        taxi = f"The taxi is in row {row}, column {column}{f', at {under}' if under else ''}."
        place = "in the taxi" if passenger == 4 else f"at {'RGYB'[passenger]}"
        return "\n".join([*map("".join, cells), f"{taxi} The passenger is {place}, bound for {'RGYB'[destination]}."])


class BlackjackWording(Wording):
    rules = "Blackjack: get closer to 21 than the dealer, without going over. The dealer draws up to 17 or more."
    actions = ("stick", "hit")
    worst_episode = -1

    def observe(self, agent: Any, observation: Any) -> str:
        total, shown, soft = observation
        ace = ", with an ace counted as 11" if soft else ""
        return f"You have {total}{ace}. The dealer shows {'an ace' if shown == 1 else shown}."


class _ControlWording(Wording):
    readings: Sequence[str]
    worst_step: float = -1

    def observe(self, agent: Any, observation: Any) -> str:
        return super().observe(agent, dict(zip(self.readings, observation, strict=True)))


class CartPoleWording(_ControlWording):
    rules = "Push the cart so that its pole stays upright for as long as you can. Positive numbers are to the right."
    actions = ("left", "right")
    readings = ("position", "velocity", "angle", "angular velocity")

    def worst_return(self, steps: int) -> float:
        return -1 if self.env._sutton_barto_reward else 0


class MountainCarWording(_ControlWording):
    rules = "Rock the car out of the valley, up to position 0.5 on the right. Each step costs 1."
    actions = ("left", "coast", "right")
    readings = ("position", "velocity")


class AcrobotWording(_ControlWording):
    rules = "Turn the joint of a hanging two-link chain to swing its end one link above the pivot. Each step costs 1."
    actions = ("torque -1", "torque 0", "torque 1")
    readings = ("cos angle 1", "sin angle 1", "cos angle 2", "sin angle 2", "angular velocity 1", "angular velocity 2")


class PendulumWording(_ControlWording):
    rules = "Swing the pendulum up with a torque, and hold it there. Each step costs more the further it is from rest."
    readings = ("cos angle", "sin angle", "angular velocity")
    worst_step = -16.28  # hanging down, at full speed and torque


# By entry point.
WORDINGS: dict[str, type[Wording]] = {
    "gymnasium.envs.toy_text.frozen_lake:FrozenLakeEnv": FrozenLakeWording,
    "gymnasium.envs.toy_text.cliffwalking:CliffWalkingEnv": CliffWalkingWording,
    "gymnasium.envs.toy_text.taxi:TaxiEnv": TaxiWording,
    "gymnasium.envs.toy_text.blackjack:BlackjackEnv": BlackjackWording,
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CartPoleWording,
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": MountainCarWording,
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": AcrobotWording,
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": PendulumWording,
}


class GymGame(SpacedGame):
    __doc__ = f"""A Gymnasium environment, as in gym:FrozenLake-v1(is_slippery=false) or gym:file.py:make.

    Settings that are not listed go to the environment.
    {SETTINGS}"""

    prefix = "gym"

    def look_up(self) -> type[Wording]:
        module, _, name = self.source.rpartition(":")
        if module:  # which registers the id
            import_module(module)
        if name not in gymnasium.registry:
            raise unknown("Gymnasium environment", name, gymnasium.registry)
        spec = self._spec = gymnasium.registry[name]
        self._defaults = {"disable_env_checker": True, "max_episode_steps": self.ticks}
        return Wording if spec.additional_wrappers else WORDINGS.get(str(spec.entry_point), Wording)

    def make(self) -> OneAgentEnv:
        if not self.factory:
            return OneAgentEnv(gymnasium.make(self._spec.id, **self._defaults | self.settings))
        env = self.factory(**self.settings)
        if not isinstance(env, gymnasium.Env):
            raise SparringError(f"{self.name} must give a single gymnasium.Env, but gave {type(env).__name__}.")
        return OneAgentEnv(env)

    def inspect(self, env: OneAgentEnv) -> None:
        self.ticks = self.ticks or _time_limit(env.inner) or DEFAULT_STEPS


def _time_limit(env: Any) -> int | None:
    """An environment that was not registered has no `spec` to say so."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
