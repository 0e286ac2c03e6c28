"""From a recipe's `policy`, `learner` and `roles` to the whole settings of each role."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparring.errors import SparringError, unknown
from sparring.games import Game
from sparring.games.interface import players_of
from sparring.learn.config import Config, RoleSettings
from sparring.policies.loading import MAIN
from sparring.specs import assign, flatten


def all_roles(config: Config, games: Sequence[Game]) -> dict[str, RoleSettings]:
    """Every role with its defaults filled in, the main one first if it has any seat."""
    agents = {agent for game in games for agent in game.agents}
    for agent in config.rewards.keys() - agents:
        raise unknown("agent in rewards:", agent, agents)
    roles, taken = {}, set[str]()
    for name, role in config.roles.items():
        if name == MAIN:
            raise SparringError(f"The run's own policy is called {MAIN}. Give the role another name.")
        for agent in (own := role.agents or [name]):
            if agent not in agents:
                raise SparringError(f"roles.{name}.agents: {unknown('agent', agent, agents)}")
            if agent in taken:
                raise SparringError(f"Two roles play {agent}. Give it to one.")
            taken.add(agent)
        copies = role.policy is None or (isinstance(role.policy, Mapping) and "kind" not in role.policy)
        policy = laid_over(_main_policy(config), role.policy or {}) if copies else role.policy
        train = copies if role.train is None else role.train
        roles[name] = role.model_copy(update={"agents": own, "policy": policy, "train": train})
    if any(agent not in taken for game in games for agent in players_of(game)):
        roles = {MAIN: RoleSettings(policy=_main_policy(config), train=True)} | roles
    if not any(role.train for role in roles.values()):
        raise SparringError("Every seat has a frozen role, so there is nothing to train. Set train = true for one.")
    return roles


def _main_policy(config: Config) -> Any:
    if config.policy is None:
        raise SparringError("The recipe needs a `policy` to train, such as trainable-table or hf:NAME.")
    return config.policy


def laid_over(spec: Any, changes: Mapping[str, Any]) -> Any:
    """`spec` with some of its settings changed. A table that names a `kind` replaces the one that was there."""
    table = {"spec": spec}
    named = {key: value for key, value in changes.items() if isinstance(value, Mapping) and "kind" in value}
    for key, value in (flatten({key: x for key, x in changes.items() if key not in named}) | named).items():
        table = assign(table, f"spec.{key}", value)
    return table["spec"]
