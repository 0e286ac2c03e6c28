"""From a recipe's `policy`, `learner` and `roles` to the whole settings of each role."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive
from sparring.core.specs import assign, flatten
from sparring.credit.estimator import OPPONENTS
from sparring.games import Game
from sparring.games.base import name_of, npcs_of, players_of
from sparring.learn.algorithms.base import Learner, LearnerContext, build_learner, load_state, save_state
from sparring.learn.config import Config, RoleSettings
from sparring.learn.sources.dataset import Data
from sparring.play.config import EpisodeSpec, PolicyMapping, episode_specs
from sparring.play.tabulation import merged, rows_of
from sparring.policies import Policy, load_policy
from sparring.policies.base import Trainable, forget
from sparring.policies.loading import MAIN, describe_policy, label, load_npcs, load_own
from sparring.policies.wrappers import ByAgent
from sparring.runs import Checkpoint
from sparring.runs.checkpoint import ROLES
from sparring.tables import Steps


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


# Who plays what in a run: its roles, each with a policy and, if it is trained, a learner.


@dataclass(frozen=True)
class TrainedRole:
    name: str
    policy: Trainable
    learner: Learner


class Roles:
    """A role's name labels its rows, so no baseline pools two roles."""

    def __init__(
        self, config: Config, games: Sequence[Game], checkpoint: Checkpoint | None = None, data: Data | None = None
    ) -> None:
        self._config, self._games, self._data = config, games, data
        self._roles = all_roles(config, games)
        self._role_of = {agent: name for name, role in self._roles.items() for agent in role.agents}
        self._seats: dict[int, PolicyMapping] = {}
        names = [name for name, role in self._roles.items() if role.train]
        learners = [build_learner(laid_over(config.learner, self._roles[n].learner)) for n in names]
        self.trained = [
            self._trainee(name, learner, checkpoint.role(name) if checkpoint and len(names) > 1 else checkpoint)
            for name, learner in zip(names, learners, strict=True)
        ]
        if len({id(trainee.learner) for trainee in self.trained}) < len(names):
            raise SparringError("Each trained role needs a learner of its own, so give `learner` as a table.")
        self._trainees = {trainee.name: trainee.policy for trainee in self.trained}
        for game in games:
            self.seats(game)

    @property
    def plays(self) -> bool:
        return any(role.learner.plays for role in self.trained)

    @property
    def policy(self) -> Policy:
        """All that is trained, as one."""
        if len(self.trained) == 1:
            return self.trained[0].policy
        return ByAgent({agent: self._trainees[name] for agent, name in self._trained_seats().items()})

    def seats(self, game: Game) -> PolicyMapping:
        if id(game) not in self._seats:
            taken = [agent for agent in game.agents if agent in self._role_of or agent not in npcs_of(game)]
            names = {agent: self._role_of.get(agent, MAIN) for agent in taken}
            for agent in (agent for agent, name in names.items() if name not in self._roles):
                raise SparringError(f"No role plays {agent} in {name_of(game)}. Add it to the `agents` of one.")
            policies = {name: self._trainees.get(name) or self._frozen(name, game) for name in set(names.values())}
            self._seats[id(game)] = load_npcs(game, taken) | {a: (name, policies[name]) for a, name in names.items()}
        return self._seats[id(game)]

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Spans one update."""
        for seats in self._seats.values():
            for name, policy in seats.values():
                if name not in self._trainees:
                    forget(policy)
        with ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.policy.learning())
            yield

    def update(self, steps: Steps, *, imitate: bool = False) -> tuple[Steps, dict[str, float]]:
        """Each learner gets its own role's rows, without those of failed episodes."""
        parts, metrics, left = [], dict[str, float](), np.ones(len(steps), bool)
        rate = self._config.warm_start and self._config.warm_start.learning_rate
        for role in self.trained:
            own, rows = rows_of(steps, role.name)
            if rows.any() or not role.learner.plays:
                if imitate:
                    learnt = role.learner.imitate(own, rate or None)
                else:
                    shapes = OPPONENTS in role.learner.needs
                    own = role.learner.credit(own, steps.take(~rows & ~steps.in_failed_episode()) if shapes else None)
                    learnt = role.learner.update(own)
                parts.append(own.with_columns({"trained": np.ones(len(own), bool)}))
                metrics |= {self._prefix(role) + key: value for key, value in learnt.items()}
                left &= ~rows
        if count := int(left.sum()):
            zeros = {} if imitate else {"advantage": np.zeros(count)}
            parts.append(steps.take(left).with_columns({"trained": np.zeros(count, bool), **zeros}))
        return merged(parts) if parts else steps, metrics

    def held_out_metrics(self) -> dict[str, float]:
        """`held_out_logprob` is the mean over the roles."""
        if not (self._data and self._data.holds_out):
            return {}
        with self.learning():
            each = {self._prefix(t): t.learner.held_out_logprob() for t in self.trained}
        return {f"{prefix}held_out_logprob": x for prefix, x in (each | {"": fmean(each.values())}).items()}

    def save(self, checkpoint: Checkpoint, **manifest: Any) -> dict[str, Any]:
        """Write all that is trained, and return the table that builds it as a policy."""
        if len(self.trained) == 1:
            return _save(self.trained[0], checkpoint)
        for role in self.trained:
            (part := Checkpoint(checkpoint.path / ROLES / role.name)).path.mkdir(parents=True)
            part.write_manifest(**manifest, policy=_save(role, part))
        return {"kind": "roles", "folder": ".", "agents": self._trained_seats()}

    def resolved(self) -> dict[str, Any]:
        """The keys `policy`, `learner` and `roles`, with every default written out."""
        tables: dict[str, Any] = {}
        for name, role in self._roles.items():
            seated = (policy for seats in self._seats.values() for other, policy in seats.values() if other == name)
            policy = describe_policy(next(seated), role.policy)
            tables[name] = {"agents": role.agents, "train": role.train, "policy": policy}
        for trainee in self.trained:
            spec = laid_over(self._config.learner, self._roles[trainee.name].learner)
            tables[trainee.name]["learner"] = registry.describe("learner", trainee.learner, spec)
        main = {key: value for key, value in tables.pop(MAIN, {}).items() if key in ("policy", "learner")}
        return main | ({"roles": tables} if tables else {})

    def _trainee(self, name: str, learner: Learner, checkpoint: Checkpoint | None) -> TrainedRole:
        config, spec = self._config, self._roles[name].policy
        policy = load_own(checkpoint, self._games[0]) if checkpoint else load_policy(spec, self._games[0])
        if isinstance(policy, ByAgent):
            raise SparringError(f"{label(spec)} holds several roles. Name the one to train: RUN(role=NAME).")
        if not isinstance(policy, Trainable):
            raise SparringError(f"The policy {label(spec)} cannot be trained. Use hf:NAME, network or trainable-table.")
        if sum(role.policy is policy for role in self._roles.values()) > 1:
            raise SparringError(f"The role {name} is trained, so no other role can have the same policy object.")
        policy.start_training(derive(config.seed, "weights", *([] if name == MAIN else [name])))
        learner.attach(policy, self._context(name))
        if checkpoint:
            learner.load_state_dict(load_state(checkpoint.path))
        return TrainedRole(name, policy, learner)

    def _prefix(self, role: TrainedRole) -> str:
        return f"{role.name}/" if len(self.trained) > 1 else ""

    def _context(self, name: str) -> LearnerContext:
        seats = dict.fromkeys(
            a for game in self._games for a in game.agents if a in self._role_of or a in players_of(game)
        )
        agents = [agent for agent in seats if self._role_of.get(agent, MAIN) == name]
        config, seed = self._config, derive(self._config.seed, "learner", name)
        context = LearnerContext(
            self._games,
            agents,
            seed,
            resets=bool(config.resets),
            specs=self._specs,
            rollout_config=config,
            updates=max(config.updates - config.warm_updates, 0),
        )
        return self._data.context(context) if self._data else context

    def _specs(self, update: int) -> list[EpisodeSpec]:
        config, seated = self._config, [(game, self.seats(game)) for game in self._games]
        seed, tasks = derive(config.seed, "train"), config.evaluate.training_tasks
        specs = episode_specs(seated, config.episodes, 1, seed, update * config.episodes, tasks=tasks)
        return [spec._replace(rewards=config.rewards) for spec in specs]

    def _frozen(self, name: str, game: Game) -> Policy:
        return load_policy(self._roles[name].policy, game)

    def _trained_seats(self) -> dict[str, str]:
        seats = {agent: name for seats in self._seats.values() for agent, (name, _) in seats.items()}
        return {agent: name for agent, name in seats.items() if name in self._trainees}


def _save(role: TrainedRole, checkpoint: Checkpoint) -> dict[str, Any]:
    save_state(role.learner.state_dict(), checkpoint.path)
    return role.policy.save(checkpoint.path)
