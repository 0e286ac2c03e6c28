"""The base class of every learner. It imports torch only once it is used."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar, dataclass_transform, final

from pydantic import Field
from pydantic.dataclasses import dataclass

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.core.user_code import is_ours, user_code
from sparring.credit.estimator import asked_for
from sparring.distributed.ranks import world_size
from sparring.distributed.sharding import shards_of
from sparring.games import Game
from sparring.learn.algorithms.state import PlainAttributes
from sparring.learn.schedule import Schedule
from sparring.learn.weights import WeightVersions
from sparring.play.config import EpisodeSpec, RolloutConfig
from sparring.policies.base import PolicyInfo, Trainable
from sparring.steer.notes import NOTES_ONLY, Notes
from sparring.steer.steered import SCORER_ONLY, Steered
from sparring.tables import Steps

if TYPE_CHECKING:
    from torch import Tensor, nn

    from sparring.learn.model import TrainableModel
    from sparring.learn.optim import Optimizer, OptimizerKind

Metrics = dict[str, Any]  # numbers, or tensors that hold one
DataUse = Literal["none", "optional", "needed"]
_Class = TypeVar("_Class")
_RUNS_METRICS = ("update", "score")  # which number its checkpoints, and pick the best
_WEIGHT_VERSIONS = ("reference", "sampler")  # their keys in a checkpoint


@dataclass_transform(kw_only_default=True, field_specifiers=(Field,))
def configurable(cls: type[_Class]) -> type[_Class]:
    """Class decorator that makes the annotated attributes of a learner or a transform settings that a recipe can set.

    It is a keyword-only pydantic dataclass, so each value is checked against its annotation.
    """
    return dataclass(cls, kw_only=True, config={**registry.STRICT, "validate_default": True})  # type: ignore[return-value]


class LearnerContext(NamedTuple):
    """What a learner is told about its run.

    Attributes:
        games: The games that the run trains on.
        agents: The agents that the learner's policy plays.
        seed: The root of all the learner's randomness.
        data, held_out: Those agents' rows of the recipe's `data`.
        rewarded: False if the data came without rewards.
        resets: Episodes begin at the data's states, so it has a use even for a learner that does not read it.
        specs: The episodes of an update, counted from 0, for a learner that plays them in its own way.
        rollout_config: The limits under which those are played.
        updates: How many updates the run is to have, after any warm start.
        weights: Earlier versions of the policy's weights: the reference, and the sampler's.
        exact: The source gives exact advantages, so no estimator is to run.
    """

    games: Sequence[Game] = ()
    agents: Sequence[str] = ()
    seed: int = 0
    data: Steps | None = None
    held_out: Steps | None = None
    rewarded: bool = True
    resets: bool = False
    specs: Callable[[int], list[EpisodeSpec]] = lambda update: []
    rollout_config: RolloutConfig = RolloutConfig()
    updates: int = 0
    weights: WeightVersions | None = None
    exact: bool = False


class Learner(ABC):
    """Base class of all learning algorithms. A subclass makes its parts in `build`, and trains them in `learn`.

    The trainer calls `attach` once, and then `credit` and `update` on each batch. The base counts the updates, seeds
    `rng` anew for each, and stops a run that has diverged. Checkpoints hold each attribute from `build` that has a
    `state_dict`, such as a module, an optimiser or a replay buffer, and in your own learner also numbers, tensors and
    arrays, and dicts and lists of them. Nothing else may carry over between updates.

    Attributes:
        policy, context: What `attach` was given.
        updates: How many updates have been made.
        rng: A `torch.Generator`, for all of the learner's random draws.
        plays: False if it needs no rollouts. `learn` then gets a table without rows.
        data_use: Whether the recipe's `data` is refused (`none`), `optional` or `needed`.
        needs_rewards: Data without rewards is refused.
        estimator: Names the columns that the source must supply, and holds their settings.
        sync_every: The sampler gets the new weights after this many updates.
        reference_every, reference_rate: After so many updates, the reference moves this share of the way to the policy.
        data_parallel: It may run under `accelerate launch`.
        off_policy: It can learn from rows that its policy did not sample, such as those of `hindsight`.
        models_every_player: It gets the `data` of all players, and not only of those that its policy plays.
        trains_scorer: It trains the scorer of a steered policy.
        writes_notes: It trains the text of a `notes` policy.
        recovers_reward: It has `recovered()`, which gives the reward that it has inferred from the data.
    """

    data_use: ClassVar[DataUse] = "none"
    needs_rewards: ClassVar[bool] = True
    data_parallel: ClassVar[bool] = False
    off_policy: ClassVar[bool] = False
    models_every_player: ClassVar[bool] = False
    trains_scorer: ClassVar[bool] = False
    writes_notes: ClassVar[bool] = False
    recovers_reward: ClassVar[bool] = False

    # A subclass may make any of these a setting.
    plays: bool = True
    estimator: Any = None
    sync_every: int = 1
    reference_every: int = 0
    reference_rate: float = 1.0
    learning_rate: Schedule | None = None
    max_grad_norm: float = 0.0

    _stage: range | None = None

    def read_data(self) -> None:  # noqa: B027
        """Put `context.data` and `context.held_out` into the form that `learn` wants. Called before `build`."""

    def build(self) -> None:  # noqa: B027
        """Make the networks, optimisers and buffers. `policy`, `context` and `rng` are set by then."""

    @abstractmethod
    def learn(self, steps: Steps) -> Metrics:
        """Improve the policy on one batch, and return a dict of metrics."""

    @cached_property  # which a subclass may also assign to
    def name(self) -> str:
        return registry.name_of("learner", type(self))

    @property
    def needs(self) -> Set[str]:
        """The columns that the source must supply, beyond the defaults."""
        return asked_for(self.estimator)

    def attach(self, policy: Any, context: LearnerContext) -> None:
        """Get ready to train this policy, or say why it cannot be done."""
        import torch

        if isinstance(policy, Steered) and not self.trains_scorer:
            raise SparringError(SCORER_ONLY)
        if isinstance(policy, Notes) != self.writes_notes:
            raise SparringError(NOTES_ONLY)
        if (only := PolicyInfo(policy).trained_by) and only != self.name:
            raise SparringError(f"The learner {self.name} cannot train this policy. Set learner={only}.")
        self._check_data(context)
        self.policy, self.context, self.updates = policy, context, 0
        self.rng = torch.Generator().manual_seed(context.seed)
        self.read_data()
        before = dict(vars(self))
        self.build()
        if not is_ours(type(self)):  # ours keep all their state in parts that have a `state_dict`
            self._plain_attributes = PlainAttributes(self, before)
        self._check_storable()

    def exploring(self) -> AbstractContextManager[None]:
        """A context in which the policy plays the training rollouts, such as epsilon-greedily."""
        return nullcontext()

    @contextmanager
    def exploring_in(self, stage: range) -> Iterator[None]:
        """As `exploring`, but the schedules that it reads run over these updates: a stage with its own legal moves."""
        from sparring.learn.transitions import ReplayBuffer  # needs torch

        if self.updates + 1 == stage.start > 1:  # older transitions would keep the new moves out of their targets
            for part in self.parts().values():
                if isinstance(part, ReplayBuffer):
                    part.load_state_dict(ReplayBuffer(part.capacity).state_dict())
        self._stage = stage
        try:
            with self.exploring():
                yield
        finally:
            del self._stage

    def credit(self, steps: Steps, others: Steps | None = None) -> Steps:
        """The batch with the columns that `learn` reads and the run stores, such as `advantage`.

        `others` are the other agents' rows, which are given only if `needs` has `opponents`.
        """
        return steps

    @final
    def update(self, steps: Steps) -> dict[str, float]:
        """One update: `learn`, between the seeding of `rng` and the check for divergence."""
        from sparring.learn.optim import check_metrics, check_weights

        self.rng.manual_seed(derive(self.context.seed, self.updates))
        metrics = {} if self.learning_rate is None else {"learning_rate": self.current_rate()}
        with user_code(f"The learner {type(self).__name__}"):
            metrics |= self.as_numbers(self.learn(steps), "learn")
        check_metrics(metrics)
        check_weights([*self.policy.weights().values()])
        if not (self.updates or is_ours(type(self))):
            self.state_dict()  # so that what no checkpoint can hold is refused now, and not hours later
        self.updates += 1
        return metrics

    def imitate(self, steps: Steps, learning_rate: float | None) -> dict[str, float]:
        """One SFT step of a warm start, which makes the actions in `steps` likelier."""
        if self.data_use == "needed":
            raise SparringError(f"{self.name} takes no warm_start. Name the teacher as data.policy.")
        raise SparringError(f"{self.name} takes no warm_start. Train with clone first, and then set policy=RUN.")

    def held_out_logprob(self) -> float:
        """The mean log-probability of the actions in `context.held_out`."""
        raise SparringError(f"The learner {self.name} has no held_out_logprob(). Add it, or set data.held_out=0.")

    def held_out_metrics(self) -> dict[str, float]:
        """What each evaluation logs about `context.held_out`. Early stopping goes by its `held_out_logprob`."""
        return {"held_out_logprob": self.held_out_logprob()}

    def current(self, schedule: Schedule | float) -> float:
        """A schedule's value in the update that is under way."""
        span = self._stage or range(1, self.context.updates + 1)
        return schedule(self.updates + 2 - span.start, len(span)) if isinstance(schedule, Schedule) else schedule

    def current_rate(self) -> float:
        """The `learning_rate` of the update that is under way."""
        if self.learning_rate is None:
            raise SparringError(f"The learner {self.name} needs the setting `learning_rate` for its optimiser.")
        return self.current(self.learning_rate)

    def as_numbers(self, metrics: Any, method: str) -> dict[str, float]:
        """What this method has returned, with each tensor as a number. Anything but metrics is refused."""
        rule = f"{type(self).__name__}.{method} must return a dict of metrics, each a single number."
        if not isinstance(metrics, dict):
            raise SparringError(f"{rule} It returned a {type(metrics).__name__}.")
        numbers = {}
        for name, value in metrics.items():
            is_array = hasattr(value, "shape")
            numbers[name] = value.item() if is_array and prod(value.shape) == 1 else value
            if not (isinstance(name, str) and isinstance(numbers[name], int | float)):
                found = f"the shape {tuple(value.shape)}" if is_array else f"{value!r:.40}"
                raise SparringError(f"{rule} It returned {name!r} with {found}.")
            if name in _RUNS_METRICS:
                raise SparringError(f"{type(self).__name__} logs {name!r}, which is the run's own metric. Rename it.")
        return numbers

    def adam(self, *modules: "nn.Module", l2: float = 0.0, **settings: Any) -> "Optimizer":
        """Adam for these modules, with any `betas` and `eps`. `l2` adds so many times their squared norm to a loss."""
        from torch import nn

        from sparring.learn.optim import build_optimizer, numbered

        weights = numbered(nn.ModuleList(modules).parameters())
        return build_optimizer(weights, weight_decay=2 * l2, decoupled=False, **settings)

    def minimize(self, optimizer: "Optimizer", loss: "Tensor", rate_scale: float = 1.0) -> float:
        """One gradient step on the optimiser's weights, at `learning_rate` times `rate_scale`. Returns the norm."""
        loss.backward(inputs=optimizer.weights)
        return optimizer.step(rate_scale * self.current_rate(), self.max_grad_norm)

    def build_model(self, policy: Trainable, kind: "OptimizerKind" = "adam", **settings: Any) -> "TrainableModel":
        """The policy with its optimiser, which checkpoints hold. The `settings` are those of `build_optimizer`."""
        from sparring.learn.model import DataParallelModel, ShardedModel, TrainableModel
        from sparring.learn.optim import build_optimizer

        self._optimizer = build_optimizer(policy.weights, kind, **settings)
        if shards := shards_of(policy):
            return ShardedModel(policy, self._optimizer, shards)
        model = DataParallelModel if world_size() > 1 else TrainableModel
        return model(policy, self._optimizer)

    def parts(self) -> dict[str, Any]:
        """What checkpoints hold, under the attributes' names without a leading underscore."""
        import torch

        from sparring.learn.optim import Optimizer

        parts = {}
        for name, part in vars(self).items():
            if hasattr(part, "state_dict") and part is not self.policy:
                key = name.removeprefix("_")
                if key in parts or key in _WEIGHT_VERSIONS:  # as with an `optimizer` beside that of `build_model`
                    key = f"own_{name}"
                parts[key] = Optimizer.around(part) if isinstance(part, torch.optim.Optimizer) else part
        return parts

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, apart from the policy. A value is JSON data or a dict of tensors."""
        return {"updates": self.updates, **{name: dict(part.state_dict()) for name, part in self.parts().items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        for name, part in self.parts().items():
            if name not in state:
                raise SparringError(f"The checkpoint has no `{name}` for the learner {self.name}. Start a new run.")
            part.load_state_dict(state[name])

    def _check_data(self, context: LearnerContext) -> None:
        if context.data is None and self.data_use == "needed":
            raise SparringError(f"The learner {self.name} learns from a step table. Add --set data=FILE.")
        if context.data is not None and self.data_use == "none":
            raise SparringError(
                f"The learner {self.name} learns from its own play, and has no use for `data`. Try learner=clone."
            )
        if self.needs_rewards and not context.rewarded:
            raise SparringError(
                f"The learner {self.name} needs rewards, and the data has none. Add --column reward=NAME."
            )

    def _check_storable(self) -> None:
        """Refuse a part that a resumed run would silently start afresh."""
        from torch import nn, optim

        stored = {id(part) for part in [*self.parts().values(), self.context.weights]}
        for name, part in vars(self).items():
            items = [*part.values()] if isinstance(part, dict) else part
            nested = isinstance(items, list | tuple) and any(
                hasattr(item, "state_dict") and id(item) not in stored for item in items
            )
            if nested or isinstance(part, nn.Parameter | optim.lr_scheduler.LRScheduler):
                raise SparringError(
                    f"A checkpoint cannot hold {type(self).__name__}.{name}. Keep weights in a torch.nn.Module, such "
                    "as a ModuleList, each optimiser or buffer in an attribute of its own, and a rate as a `Schedule` "
                    "setting."
                )


def mean_metrics(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each metric, over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(column) for name, column in values.items()}


def build_learner(spec: Any) -> Learner:
    """The learner that `spec` names. A class that is not one is told what it lacks."""
    named = isinstance(spec, str | Path | Mapping | type)
    _check_class(registry.parse("learner", spec)[0] if named else type(spec))
    return registry.build("learner", spec)


def _check_class(cls: Any) -> None:
    label = getattr(cls, "__name__", cls)
    if not (inspect.isclass(cls) and issubclass(cls, Learner)):
        missing = [name for name in ("attach", "credit", "learn", "update", "state_dict") if not hasattr(cls, name)]
        lacks = f": it lacks {', '.join(missing)}" if missing else ""
        raise SparringError(
            f"{label} is not a learner{lacks}. Subclass sparring.learn.Learner and write learn(self, steps), which "
            "returns a dict of metrics. The base supplies the rest."
        )
    if cls.update is not Learner.update:
        raise SparringError(
            f"The learner {label} overrides update, which counts the updates and seeds them. Name that method "
            "learn(self, steps), and have it return a dict of metrics."
        )
    if inspect.isabstract(cls):
        parameters = {name: inspect.signature(getattr(cls, name)).parameters for name in cls.__abstractmethods__}
        missing = sorted(f"{name}({', '.join(names)})" for name, names in parameters.items())
        raise SparringError(f"The learner {label} lacks the method {' and '.join(missing)}.")
    if is_dataclass(cls) and cls.__dataclass_params__.frozen:
        raise SparringError(f"The learner {label} is frozen, but has state. Use @sparring.learn.configurable on it.")
