"""Builds a trainer's parts from a recipe, and refuses settings under which it would learn nothing."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from sparring.core import registry
from sparring.core.errors import SparringError, listed
from sparring.credit.estimator import compares_within_groups
from sparring.credit.token.progress_advantage import ProgressAdvantage
from sparring.distributed import ranks
from sparring.distributed.sharding import is_sharded
from sparring.games import Game, load_game
from sparring.games.logged import LoggedGame
from sparring.learn.algorithms.base import Learner, build_learner
from sparring.learn.checkpointing import Checkpointer
from sparring.learn.config import Config
from sparring.learn.evaluator import PeriodicEvaluator
from sparring.learn.on_graph import RUNNERS_WRAPPERS, graph_source
from sparring.learn.replaying import Replaying
from sparring.learn.roles import Roles
from sparring.learn.schedule import Schedule
from sparring.learn.sources.action_curriculum import ActionCurriculum
from sparring.learn.sources.base import Metrics, Source, TrainedPolicy, Versioned
from sparring.learn.sources.dataset import Data, Offline
from sparring.learn.sources.examiner import Examiner
from sparring.learn.sources.hindsight import Hindsight
from sparring.learn.sources.hints import check_hints, with_hints
from sparring.learn.sources.pool import AgainstPool
from sparring.learn.sources.prefetch import Prefetch
from sparring.learn.sources.providers import needs_rollouts, needs_teacher
from sparring.learn.sources.rollouts import Rollouts, RolloutSource
from sparring.learn.sources.teacher import Teachers, WithViews
from sparring.learn.sources.transformed import Transformed, build_transform
from sparring.learn.sources.vector import VectorRollouts, VectorSegments, WithResets
from sparring.learn.sources.warm_start import TeacherRollouts, WarmStart
from sparring.learn.sources.wrappers import Curriculum, GrowingHorizon, Resampling
from sparring.learn.trainer import Trainer
from sparring.learn.weights import HasSampler
from sparring.play.config import PolicyMapping
from sparring.play.executor import EXECUTOR
from sparring.play.vector import can_vectorise
from sparring.runs import Checkpoint, Run
from sparring.tables.io import naming
from sparring.tables.steps import BadRow

_USUAL_GROUP_SIZE = 8
_WRAPPERS = (*RUNNERS_WRAPPERS, "warm_start")  # the keys that change how rollouts are played
# What each of these keys cannot go with, and why.
_CLASHES = {
    "transforms": (("replay", "exploration", "exact_gradient"), "needs batches of the policy's own fresh episodes"),
    "action_curriculum": (
        ("pool", "examiner", "hints", "replay", "segment", "resets", "max_staleness"),
        "needs each batch to be whole episodes that the trained policy plays alone, in the current stage",
    ),
}
_RESOLVED_BY_THE_PARTS = {
    "game",
    "data",
    "policy",
    "learner",
    "roles",
    "pool",
    "warm_start",
    "teacher",
    "hints",
    "evaluate",
}


class BuiltSource(NamedTuple):
    """A source, with its pool if it has one, and its tables of the recipe with every default written out."""

    source: Source
    opponents: AgainstPool | None = None
    resolved: Mapping[str, Any] = {}


def build_trainer(config: Config, checkpoint: Checkpoint | None = None, *, settled: bool = False) -> Trainer:
    """A trainer for a new run, or for one that goes on from a checkpoint. Nothing is written to disk.

    Settings that are `settled`, as by a checkpoint, can no longer be changed. So poor ones get only a warning.
    """
    settled = settled or checkpoint is not None
    games = [load_game(spec) for spec in config.game or []]
    held_out = [load_game(spec) for spec in config.evaluate.held_out]
    run = Run(checkpoint.path.parent.parent) if checkpoint else None
    history = [row for row in run.metrics() if row["update"] <= checkpoint.update] if run and checkpoint else []

    data = _load_data(config, games, run)
    with naming(config.data and config.data.path, only=BadRow):
        roles = Roles(config, games or [LoggedGame(cast(Data, data).steps)], checkpoint, data)
    if not settled:
        config = with_group_size(config, [role.learner for role in roles.trained])
    _check_learns(config, roles, settled=settled)

    built = build_source(config, roles, previous=history[-1] if history else {})
    evaluator = PeriodicEvaluator(config, roles, held_out, [row["score"] for row in history if "score" in row])
    resolved = config.model_dump(exclude_none=True) if checkpoint else _resolve(config, roles, built, held_out)
    checkpointer = Checkpointer(config, resolved, roles, built.source, built.opponents)
    if checkpoint:
        checkpointer.restore(checkpoint)
    if ranks.world_size() > 1:
        _check_ranks_agree(config, roles)
    return Trainer(config, built.source, roles, evaluator, checkpointer, checkpoint.update + 1 if checkpoint else 0)


def build_source(config: Config, roles: Roles, previous: Metrics) -> BuiltSource:
    """The source that a recipe asks for, inside its wrappers. A curriculum starts from the `previous` metrics."""
    if roles.plays and not config.game:
        raise SparringError("This learner has to play, so the recipe needs a `game` beside its `data`.")
    games, trained = roles.games, [role.for_source() for role in roles.trained]
    policies = [roles.policies(game) for game in games]
    _check_teacher(config, roles)
    _check_hindsight(config, roles)
    check_hints(config, trained)
    replaying = Replaying(config, roles)
    if config.max_staleness:
        _check_asynchronous(config, roles)
    _check_clashes(config, trained)
    transforms = [build_transform(spec) for spec in config.transforms or ()]
    if features := any(transform.needs_features for transform in transforms):  # which come with `next_legal`
        trained = [replace(policy, needs={*policy.needs, "next_legal"}) for policy in trained]
    vectorised = _runs_vectorised(config, roles)
    on_graph = graph_source(config, roles) if config.needs_graph or not (vectorised or features) else None
    if not roles.plays:
        return BuiltSource(Offline())

    if on_graph or vectorised:
        source, opponents, resolved = BuiltSource(on_graph or _vector_source(config, roles, policies))
    else:
        source, opponents, resolved = _runner_source(config, games, policies, trained, previous, replaying)
    names = [policy.name for policy in trained]
    if config.action_curriculum:
        agents = [tuple(agent for agent, (name, _) in own.items() if name in names) for own in policies]
        source = ActionCurriculum(source, agents, config)
    if config.transforms:
        source = Transformed(source, transforms, names, config)
        tables = [registry.describe("transform", *pair) for pair in zip(transforms, config.transforms, strict=True)]
        resolved = {**resolved, "transforms": tables[0] if len(tables) == 1 else tables}
    if config.warm_start:
        teacher = TeacherRollouts(games, policies, trained, config, config.warm_start)
        source = WarmStart(source, Curriculum(teacher, previous={}), config.warm_updates)
        resolved = {**resolved, "warm_start": teacher.resolved}
    return BuiltSource(replaying.round_batches(Versioned(source, trained)), opponents, resolved)


def _runner_source(
    config: Config,
    games: Sequence[Game],
    policies: Sequence[PolicyMapping],
    trained: Sequence[TrainedPolicy],
    previous: Metrics,
    replaying: Replaying,
) -> BuiltSource:
    opponents, resolved = None, {}
    if config.teacher:
        teachers = Teachers(config.teacher, games)
        trained = [teachers.given_to(policy) if needs_teacher(policy.needs) else policy for policy in trained]
        resolved["teacher"] = teachers.resolved
    rollouts: RolloutSource = Rollouts(games, policies, trained, config)
    if config.examiner:
        rollouts = Examiner(rollouts, config.examiner, config)
    rollouts = Curriculum(WithViews(rollouts) if config.teacher else rollouts, previous)
    if config.horizon:
        rollouts = GrowingHorizon(rollouts, config.horizon, first=config.warm_updates + 1)
    if config.pool:
        rollouts = opponents = AgainstPool(rollouts, config, policies, trained)
        resolved["pool"] = opponents.resolved
    if config.hints:
        rollouts = hinted = with_hints(rollouts, config, policies, trained)
        resolved["hints"] = hinted.resolved
    if config.resample:
        rollouts = Resampling(rollouts, config)
    if config.hindsight:
        rollouts = Hindsight(rollouts, trained, config)
    rollouts = replaying.round_rollouts(rollouts)
    source = Prefetch(rollouts, trained, config.max_staleness) if config.max_staleness else rollouts
    return BuiltSource(source, opponents, resolved)


def with_group_size(config: Config, learners: Iterable[Learner]) -> Config:
    """The config with groups of about 8, if an estimator compares within groups and no size was given.

    In a group of one, such an estimator gives only zeros.
    """
    grouped = any(learner.plays and compares_within_groups(learner.estimator) for learner in learners)
    if not grouped or config.group_size > 1:
        return config
    if "group_size" in config.model_fields_set or config.episodes == 1:
        raise SparringError(
            "This estimator compares the episodes of a group, so it would learn nothing from groups of 1. "
            f"Set group_size to 2 or more, such as {_USUAL_GROUP_SIZE}, and episodes to a multiple of it."
        )
    sizes = [size for size in range(2, config.episodes + 1) if config.episodes % size == 0]
    return config.model_copy(update={"group_size": min(sizes, key=lambda size: abs(size - _USUAL_GROUP_SIZE))})


def _load_data(config: Config, games: Sequence[Game], resumed: Run | None) -> Data | None:
    if not config.data:
        return None
    if config.data.policy is not None and not resumed:
        build_learner(config.learner)  # a mistyped setting must not cost the episodes that make the data
    return Data(config, games, resumed.data if resumed else None)


def _check_teacher(config: Config, roles: Roles) -> None:
    taught = any(role.learner.plays and needs_teacher(role.learner.needs) for role in roles.trained)
    judged = any(role.learner.plays and "verdict" in role.learner.needs for role in roles.trained)
    if judged and not (config.teacher and config.teacher.judge is not None):
        raise SparringError("This estimator needs a verdict on each reply. Add --set teacher.judge=FILE.py:NAME.")
    if taught and not config.teacher:
        raise SparringError(
            "This learner needs a teacher. Add --set teacher=POLICY, or tell the student's own model more, as in "
            "--set 'teacher.context=The answer is {answer}.'"
        )
    named = config.teacher and config.teacher.policy is not None
    if named and any(role.learner.reference_every and not role.weights.reference_moves for role in roles.trained):
        raise SparringError("reference_every moves a reference that nothing uses, as the teacher has its own `policy`.")
    if config.teacher and not taught:
        raise SparringError(
            "Nothing in this recipe asks its `teacher`. Train with the learner policy-gradient, and set "
            "learner.estimator=distill, or to keep the rewards 'distill(estimator=grpo)'."
        )


def _check_clashes(config: Config, trained: Sequence[TrainedPolicy]) -> None:
    for key, (others, reason) in _CLASHES.items():
        if getattr(config, key) and (found := [other for other in others if getattr(config, other)]):
            raise SparringError(f"`{key}` {reason}, so it cannot go with {listed(found)}.")
    if config.transforms and any(map(needs_rollouts, trained)):
        raise SparringError("This estimator plays further rollouts, which `transforms` do not reach. Use another.")


def _check_hindsight(config: Config, roles: Roles) -> None:
    for role in roles.trained:
        if config.hindsight and not role.learner.off_policy:
            raise SparringError(
                f"No policy sampled the copies that `hindsight` makes, so the learner {role.learner.name} cannot learn "
                "from them. Use an off-policy one: sac for a network, or sac-glam for a language model."
            )


def _check_asynchronous(config: Config, roles: Roles) -> None:
    for role in roles.trained:
        learner = role.learner
        if not learner.plays:
            raise SparringError(f"The learner {learner.name} has no rollouts to overlap with. Set max_staleness=0.")
        if not isinstance(role.policy, HasSampler):
            raise SparringError(
                "Only a language model's rollouts can overlap its updates. Set max_staleness=0. To train a table or a "
                "network on stale rows, set learner.sync_every."
            )
        if type(learner).exploring is not Learner.exploring:
            raise SparringError(
                f"The learner {learner.name} has its own `exploring`, which cannot reach rollouts that overlap the "
                "update. Set max_staleness=0."
            )
        if learner.sync_every > config.max_staleness + 1:
            raise SparringError(
                f"With learner.sync_every={learner.sync_every}, rows get {learner.sync_every - 1} versions old. Lower "
                "it, or raise max_staleness."
            )
    if EXECUTOR.get():
        raise SparringError(
            "Rollouts that overlap the update are not sent to Ray workers. Leave out --workers and --cluster, or set "
            "max_staleness=0."
        )


def _runs_vectorised(config: Config, roles: Roles) -> bool:
    """Whether the run can play in a vector env. Raises if it cannot, and has a setting that needs one."""
    needs_runner = config.rewards or config.teacher or any(getattr(config, key) for key in _WRAPPERS)
    can = (
        roles.plays
        and not needs_runner
        and all(role.learner.estimator is None for role in roles.trained)
        and all(can_vectorise(game, roles.policies(game)) for game in roles.games)
    )
    in_one_game = can and len(roles.games) == 1
    if config.segment and not (in_one_game and config.group_size == 1):
        raise SparringError(
            "`segment` needs one network for all agents of one game that runs as arrays, a learner for networks, and "
            "none of pool, rewards, warm_start, resample, horizon and group_size. Set segment=0 for whole episodes."
        )
    if config.resets and not in_one_game:
        raise SparringError(
            "data.resets needs one network for all agents of one game that runs as arrays, a learner for networks that "
            "plays, and none of pool, rewards, warm_start, resample and horizon. Set data.resets=0."
        )
    return can


def _vector_source(config: Config, roles: Roles, policies: Sequence[PolicyMapping]) -> Source:
    games = roles.games
    if roles.data and config.resets:
        games = [cast(Game, WithResets(game, roles.data.training, config.resets)) for game in games]
    return VectorSegments(games[0], policies[0], config) if config.segment else VectorRollouts(games, policies, config)


def _resolve(config: Config, roles: Roles, source: BuiltSource, held_out: Sequence[Game]) -> dict[str, Any]:
    """The configuration with every default written out, as the parts have understood it."""
    resolved = config.model_dump(exclude=_RESOLVED_BY_THE_PARTS, exclude_none=True)
    resolved |= {**roles.resolved(), **source.resolved}
    if roles.data:
        resolved["data"] = roles.data.resolved()
    if config.game:
        games = _describe(roles.games, config.game)
        resolved["game"] = games[0] if len(games) == 1 else games
    resolved["evaluate"] = config.evaluate.model_dump(exclude={"held_out"})
    resolved["evaluate"]["held_out"] = _describe(held_out, config.evaluate.held_out)
    return resolved


def _describe(games: Sequence[Game], specs: Sequence[Any]) -> list[Any]:
    tables = [registry.describe("game", game, spec) for game, spec in zip(games, specs, strict=True)]
    return [table["kind"] if len(table) == 1 else table for table in tables]


def _check_ranks_agree(config: Config, roles: Roles) -> None:
    """No weights are ever sent, so every rank must begin with the same."""
    weights = [(name, weight.detach()) for role in roles.trained for name, weight in role.policy.weights().items()]
    own = (
        config.seed,
        [(name, weight.shape, f"{weight.norm():.4g}") for name, weight in weights if not is_sharded(weight)],
    )
    if any(other != own for other in ranks.all_gather(own)):
        raise SparringError(ranks.DIFFERENT)


def _check_learns(config: Config, roles: Roles, *, settled: bool) -> None:
    """Refuse settings that would be ignored, or change no weight. A stored run cannot change them, so it is told."""
    problems = [_unused_wrappers(config, roles)]
    for role in roles.trained:
        problems += [_rate_runs_out(role.learner, config.updates - config.warm_updates), _starts_at_rest(role.learner)]
    for problem in filter(None, problems):
        if not settled:
            raise SparringError(problem)
        logging.getLogger(__name__).warning(
            f"{problem} That takes a new run, with --set policy=RUN to go on from this one."
        )


def _unused_wrappers(config: Config, roles: Roles) -> str | None:
    keys = [key for key in (*_WRAPPERS, "transforms", "action_curriculum") if getattr(config, key)]
    if roles.plays or not keys:
        return None
    return (
        f"The learner {roles.trained[0].learner.name} does not learn from the run's rollouts, so {listed(keys)} would "
        "have no effect. Leave that out of the recipe."
    )


def _rate_runs_out(learner: Learner, updates: int) -> str | None:
    rate = learner.learning_rate
    if not (isinstance(rate, Schedule) and rate.start and updates > 2 and rate(updates - 1, updates) == 0):
        return None
    return (
        f"The learning rate is 0 from update {rate.last_update(updates):,} of {updates:,} on, so those learn nothing. "
        f"Remove learner.learning_rate.{'over' if rate.over else 'fraction'}, or give it an `end` above 0."
    )


def _starts_at_rest(learner: Learner) -> str | None:
    from sparring.learn.algorithms.policy_gradient.learner import PolicyGradient  # needs torch

    if not (isinstance(learner, PolicyGradient) and isinstance(learner.estimator, ProgressAdvantage)):
        return None
    if learner.imitation_coef or not learner.entropy_coef.always_zero:
        return None
    return (
        "progress-advantage reads no reward, and is 0 until something else has moved the policy, so it would learn "
        "nothing. It is for judging a trained policy. Train with another learner.estimator."
    )
