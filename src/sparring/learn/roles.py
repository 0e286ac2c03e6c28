"""Who plays what in a run: its roles, each with a policy and, if it is trained, a learner."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparring.core import registry
from sparring.core.errors import SparringError, unknown
from sparring.core.seeding import derive
from sparring.core.specs import assign, flatten
from sparring.credit.estimator import OPPONENTS
from sparring.distributed import ranks, sharding
from sparring.distributed.idle_sampler import for_this_rank
from sparring.games import Game
from sparring.games.base import name_of, npcs_of, players_of
from sparring.learn.algorithms.base import Learner, LearnerContext, build_learner
from sparring.learn.algorithms.state import load_state, save_state
from sparring.learn.config import MEMORY_SETTINGS, Config, RoleSettings
from sparring.learn.sources.base import TrainedPolicy
from sparring.learn.sources.dataset import Data
from sparring.learn.sources.providers import needs_teacher
from sparring.learn.weights import WeightVersions
from sparring.play.config import EpisodeSpec, PolicyMapping
from sparring.play.tabulation import merged, rows_of
from sparring.policies import Policy, load_policy
from sparring.policies.base import Trainable, forget
from sparring.policies.loading import MAIN, describe_policy, label, load_npcs, load_own
from sparring.policies.wrappers import ByAgent
from sparring.runs import Checkpoint
from sparring.runs.checkpoint import ROLES
from sparring.tables import Steps

_REFERENCE_COLUMNS = {"ref_return", "ref_logprob", "ref_token_logprobs"}


@dataclass(frozen=True)
class TrainedRole:
    """A policy in training, with its learner and the versions of its weights."""

    name: str
    policy: Trainable
    learner: Learner
    weights: WeightVersions

    def for_source(self) -> TrainedPolicy:
        return TrainedPolicy(self.name, self.policy, self.weights, self.learner.needs, self.learner.estimator)

    def save(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns the table that builds the saved policy."""
        save_state(self.weights.state_dict() | self.learner.state_dict(), checkpoint.path)
        return self.policy.save(checkpoint.path)


@dataclass(frozen=True)
class CreditedBatch:
    """A batch, split among the roles that learn from it.

    Attributes:
        steps: The batch as the source gave it.
        by_role: Each role's rows, with the columns that its learner's credit step has added.
        untrained: Which of `steps` no role learns from: the rows of other policies, and of failed episodes.
        imitated: It belongs to a warm start, so its actions are imitated, and it has no advantages.
    """

    steps: Steps
    by_role: Mapping[str, Steps]
    untrained: NDArray[np.bool_]
    imitated: bool

    def table(self) -> Steps:
        """All rows in the order of play, with the column `trained`."""
        parts = [own.with_columns({"trained": np.ones(len(own), bool)}) for own in self.by_role.values()]
        if self.untrained.any():
            rest = self.steps.take(self.untrained).with_columns({"trained": np.zeros(self.untrained.sum(), bool)})
            parts.append(rest if self.imitated else rest.with_columns({"advantage": np.zeros(len(rest))}))
        return merged(parts) if parts else self.steps


class Roles:
    """A run's roles. It passes each of the trainer's calls on to every trained role, with that role's rows.

    A role's name is the `policy` column of its rows, so no baseline pools two roles.

    Attributes:
        games: Those that the run trains on. A run on data alone has one that stands for the data's.
    """

    def __init__(
        self, config: Config, games: Sequence[Game], checkpoint: Checkpoint | None = None, data: Data | None = None
    ) -> None:
        self._config, self.games, self.data = config, games, data
        self._settings = all_roles(config, games)
        self._role_of = {agent: name for name, role in self._settings.items() for agent in role.agents}
        self._mappings: dict[int, PolicyMapping] = {}  # by the game's id
        learners = {name: build_learner(self._learner_spec(name)) for name, x in self._settings.items() if x.train}
        if len(set(map(id, learners.values()))) < len(learners):
            raise SparringError("Each trained role needs a learner of its own, so give `learner` as a table.")
        self._partner_takes_data = any(learner.models_every_player for learner in learners.values())
        self.trained = [
            self._build(name, learner, checkpoint.role(name) if checkpoint and len(learners) > 1 else checkpoint)
            for name, learner in learners.items()
        ]
        self._in_training = {role.name: role.policy for role in self.trained}
        for game in games:
            self.policies(game)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Span one update, within which a trained policy may keep what it has computed."""
        if not self._config.max_staleness:  # or else they are playing, and the rollout thread sees to it
            for mapping in self._mappings.values():
                for name, policy in mapping.values():
                    if name not in self._in_training:
                        forget(policy)
        with ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.policy.learning())
            yield

    @contextmanager
    def exploring(self, stage: range | None = None) -> Iterator[None]:
        """Inside, each policy explores as its learner wants, such as epsilon-greedily."""
        with ExitStack() as stack:
            for role in self.trained:
                stack.enter_context(role.learner.exploring_in(stage) if stage else role.learner.exploring())
            yield

    def credit(self, steps: Steps) -> CreditedBatch:
        """Have each learner assign credit to its own role's rows, without those of failed episodes."""
        warm_start = any(role.weights.latest < self._config.warm_updates for role in self.trained)
        by_role, untrained = {}, np.ones(len(steps), bool)
        for role in self.trained:
            own, rows = rows_of(steps, role.name)
            if role.learner.plays and not rows.any():
                continue
            others = steps.take(~rows & ~steps.in_failed_episode()) if OPPONENTS in role.learner.needs else None
            by_role[role.name] = own if warm_start else role.learner.credit(own, others)
            if not isinstance(by_role[role.name], Steps):
                raise SparringError(f"{type(role.learner).__name__}.credit must return the steps, as a `Steps`.")
            untrained &= ~rows
        return CreditedBatch(steps, by_role, untrained, imitated=warm_start)

    def update(self, batch: CreditedBatch) -> dict[str, float]:
        """Have each learner learn from its rows, and return their metrics."""
        metrics: dict[str, float] = {}
        sft_rate = self._config.warm_start.learning_rate if self._config.warm_start else None
        for role in self.trained:
            if role.name in batch.by_role:
                own = batch.by_role[role.name]
                learnt = role.learner.imitate(own, sft_rate) if batch.imitated else role.learner.update(own)
                metrics |= {self._prefix(role) + key: value for key, value in learnt.items()}
        return metrics

    def sync(self, update: int) -> None:
        for role in self.trained:
            role.weights.sync(update)

    @property
    def plays(self) -> bool:
        return any(role.learner.plays for role in self.trained)

    @property
    def policy(self) -> Policy:
        """All that is trained, as one policy."""
        if len(self.trained) == 1:
            return self.trained[0].policy
        return ByAgent({agent: self._in_training[name] for agent, name in self._trained_agents().items()})

    def policies(self, game: Game) -> PolicyMapping:
        """The role and the policy of each of a game's agents."""
        if id(game) not in self._mappings:
            agents = [agent for agent in game.agents if agent in self._role_of or agent not in npcs_of(game)]
            names = {agent: self._role_of.get(agent, MAIN) for agent in agents}
            unplayed = [agent for agent, name in names.items() if name not in self._settings]
            if unplayed:
                raise SparringError(f"No role plays {unplayed[0]} in {name_of(game)}. Add it to the `agents` of one.")
            frozen = set(names.values()) - self._in_training.keys()
            policies = {
                **self._in_training,
                **{name: load_policy(self._settings[name].policy, game) for name in frozen},
            }
            own = {agent: (name, policies[name]) for agent, name in names.items()}
            self._mappings[id(game)] = load_npcs(game, agents) | own
        return self._mappings[id(game)]

    def held_out_metrics(self) -> dict[str, float]:
        """Each role's figures on the held-out data, and the mean of their log-likelihoods as `held_out_logprob`."""
        if not (self.data and self.data.holds_out):
            return {}
        with self.learning():
            each = {self._prefix(role): role.learner.held_out_metrics() for role in self.trained}
        metrics = {prefix + name: value for prefix, own in each.items() for name, value in own.items()}
        return metrics | {"held_out_logprob": fmean(own["held_out_logprob"] for own in each.values())}

    def save(self, checkpoint: Checkpoint, **manifest: Any) -> dict[str, Any]:
        """Write all that is trained, and return the table that builds it as a policy."""
        if len(self.trained) == 1:
            return self.trained[0].save(checkpoint)
        for role in self.trained:
            part = Checkpoint(checkpoint.path / ROLES / role.name)
            part.path.mkdir(parents=True)
            part.write_manifest(**manifest, policy=role.save(part))
        return {"kind": "roles", "folder": ".", "agents": self._trained_agents()}

    def resolved(self) -> dict[str, Any]:
        """The keys `policy`, `learner` and `roles`, with every default written out."""
        tables: dict[str, Any] = {}
        for name, role in self._settings.items():
            policy = next(x for mapping in self._mappings.values() for other, x in mapping.values() if other == name)
            tables[name] = {"agents": role.agents, "train": role.train, "policy": describe_policy(policy, role.policy)}
        for trained in self.trained:
            spec = self._learner_spec(trained.name)
            tables[trained.name]["learner"] = registry.describe("learner", trained.learner, spec)
        main = {key: value for key, value in tables.pop(MAIN, {}).items() if key in ("policy", "learner")}
        return main | {"roles": tables} if tables else main

    def _build(self, name: str, learner: Learner, checkpoint: Checkpoint | None) -> TrainedRole:
        config, spec = self._config, for_this_rank(self._settings[name].policy)
        sharded = ranks.world_size() > 1 and (config.fsdp or ranks.launched_with_fsdp())
        with sharding.loading(sharded=sharded):
            if checkpoint:  # which names no sampler, so that it plays anywhere, and may have had other budgets
                given = spec if isinstance(spec, Mapping) else {}
                settings = {key: given[key] for key in ("sampler", *MEMORY_SETTINGS) if key in given}
                policy = load_own(checkpoint, self.games[0], **settings)
            else:
                policy = load_policy(spec, self.games[0])
        if isinstance(policy, ByAgent):
            raise SparringError(f"{label(spec)} holds several roles. Name the one to train: RUN(role=NAME).")
        if not isinstance(policy, Trainable):
            raise SparringError(f"The policy {label(spec)} cannot be trained. Use hf:NAME, network or trainable-table.")
        if sum(role.policy is policy for role in self._settings.values()) > 1:
            raise SparringError(f"The role {name} is trained, so no other role can have the same policy object.")
        if ranks.world_size() > 1:
            _check_data_parallel(learner, policy)
        seed = derive(config.seed, "weights") if name == MAIN else derive(config.seed, "weights", name)
        sharding.start_training(policy, seed, sharded=sharded)
        teaches_itself = config.teacher is not None and config.teacher.policy is None and needs_teacher(learner.needs)
        if any(map(sharding.is_sharded, policy.weights().values())):
            _check_no_lone_swap(learner, config, teaches_itself=teaches_itself)
        weights = WeightVersions(
            policy,
            sync_every=learner.sync_every,
            warm_updates=config.warm_updates,
            keep_reference=teaches_itself or not _REFERENCE_COLUMNS.isdisjoint(learner.needs),
            reference_every=learner.reference_every,
            reference_rate=learner.reference_rate,
            asynchronous=config.max_staleness > 0,
        )
        learner.attach(policy, self._context(name, learner, weights))
        if checkpoint:
            state = load_state(checkpoint.path, policy.weights())
            weights.load_state_dict(state, checkpoint.update)
            learner.load_state_dict(state)
        return TrainedRole(name, policy, learner, weights)

    def _context(self, name: str, learner: Learner, weights: WeightVersions) -> LearnerContext:
        config = self._config
        played = (a for game in self.games for a in game.agents if a in self._role_of or a in players_of(game))
        agents = [a for a in dict.fromkeys(played) if self._role_of.get(a, MAIN) == name or learner.models_every_player]
        context = LearnerContext(
            self.games,
            agents,
            derive(config.seed, "learner", name),
            resets=bool(config.resets),
            specs=self._specs,
            rollout_config=config,
            updates=max(config.updates - config.warm_updates, 0),
            weights=weights,
            exact=config.exact_gradient,
        )
        if not self.data or (learner.data_use == "none" and self._partner_takes_data):
            return context
        training, held_out = self.data.split(self.games, agents)
        return context._replace(data=training, held_out=held_out, rewarded=self.data.rewarded)

    def _specs(self, update: int) -> list[EpisodeSpec]:
        config, games = self._config, [(game, self.policies(game)) for game in self.games]
        specs = config.training_specs(games, config.episodes, group_size=1, first=update * config.episodes)
        return [spec._replace(rewards=config.rewards) for spec in specs]

    def _learner_spec(self, name: str) -> Any:
        """A role that names another kind of learner takes over only the settings that this kind has too."""
        spec, changes = self._config.learner, self._settings[name].learner
        if "kind" in changes and isinstance(spec, Mapping):
            kinds = (registry.parse("learner", each)[0] for each in (spec, changes["kind"]))
            usual, own = (getattr(kind, "__dataclass_fields__", {}) for kind in kinds)
            spec = {key: value for key, value in spec.items() if key in own or key not in usual}
        return overridden(spec, changes)

    def _prefix(self, role: TrainedRole) -> str:
        return f"{role.name}/" if len(self.trained) > 1 else ""

    def _trained_agents(self) -> dict[str, str]:
        names = {agent: name for mapping in self._mappings.values() for agent, (name, _) in mapping.items()}
        return {agent: name for agent, name in names.items() if name in self._in_training}


def _check_data_parallel(learner: Learner, policy: Trainable) -> None:
    from sparring.policies.lm.policy import LanguageModel

    if learner.data_parallel and isinstance(policy, LanguageModel):
        return
    what = f"policy {registry.name_of('policy', type(policy))}" if learner.data_parallel else f"learner {learner.name}"
    raise SparringError(
        f"The {what} cannot be trained data-parallel. That takes a language model that plays, and a learner such as "
        "policy-gradient or clone. Start this run without `accelerate launch`."
    )


def _check_no_lone_swap(learner: Learner, config: Config, *, teaches_itself: bool) -> None:
    """Earlier versions of sharded weights are sharded too, so the first rank cannot swap them in by itself."""
    has_reference = not _REFERENCE_COLUMNS.isdisjoint(learner.needs)
    swaps = {
        "learner.sync_every above 1": learner.sync_every > 1,
        "rollouts of the reference policy": "ref_return" in learner.needs,
        "the student's own model as its teacher": teaches_itself,
        "data.held_out beside a reference policy": has_reference and config.data and config.data.held_out,
    }
    if what := next(filter(swaps.get, swaps), None):
        raise SparringError(f"With fsdp, {what} needs an adapter. Set policy.lora_rank above 0, or fsdp=false.")


def all_roles(config: Config, games: Sequence[Game]) -> dict[str, RoleSettings]:
    """Every role with its defaults filled in. The main one is first, if any agent is left for it."""
    agents = {agent for game in games for agent in game.agents}
    if strangers := config.rewards.keys() - agents:
        raise unknown("agent in rewards:", min(strangers), agents)
    roles, taken = {}, set[str]()
    for name, role in config.roles.items():
        if name == MAIN:
            raise SparringError(f"The run's own policy is called {MAIN}. Give the role another name.")
        own = role.agents or [name]
        for agent in own:
            if agent not in agents:
                raise SparringError(f"roles.{name}.agents: {unknown('agent', agent, agents)}")
            if agent in taken:
                raise SparringError(f"Two roles play {agent}. Give it to one.")
            taken.add(agent)
        is_copy = role.policy is None or (isinstance(role.policy, Mapping) and "kind" not in role.policy)
        policy = overridden(_main_policy(config), role.policy or {}) if is_copy else role.policy
        train = is_copy if role.train is None else role.train
        roles[name] = role.model_copy(update={"agents": own, "policy": policy, "train": train})
    if any(agent not in taken for game in games for agent in players_of(game)):
        roles = {MAIN: RoleSettings(policy=_main_policy(config), train=True)} | roles
    if not any(role.train for role in roles.values()):
        raise SparringError("Every agent has a frozen role, so there is nothing to train. Set train = true for one.")
    return roles


def overridden(spec: Any, changes: Mapping[str, Any]) -> Any:
    """`spec` with some of its settings changed. A table that names a `kind` replaces the one that was there."""
    table = {"spec": spec}
    named = {key: value for key, value in changes.items() if isinstance(value, Mapping) and "kind" in value}
    for key, value in (flatten({key: x for key, x in changes.items() if key not in named}) | named).items():
        table = assign(table, f"spec.{key}", value)
    return table["spec"]


def _main_policy(config: Config) -> Any:
    if config.policy is None:
        raise SparringError("The recipe needs a `policy` to train, such as trainable-table or hf:NAME.")
    return config.policy
