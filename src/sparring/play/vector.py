"""Vectorised rollouts: one policy for all agents of a vector env. The table is the runner's, without its text."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.core.errors import SparringError, crashes_explained
from sparring.core.seeding import derive
from sparring.core.user_code import user_code
from sparring.games import Game, rng
from sparring.games.base import GameInfo, name_of
from sparring.games.layout import Layout, layout_of
from sparring.games.vector import Observations, Stepped, VectorEnv
from sparring.play.config import EpisodeSpec, PolicyMapping, turn_limit_reached
from sparring.play.executor import say_kept_here
from sparring.play.timeout import Timeout, can_signal, is_self_contained
from sparring.policies.base import ArrayPolicy, Situations
from sparring.policies.wrappers import NETWORK
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

T = TypeVar("T")
Arrays = Mapping[str, NDArray[Any]]


class Rollout(NamedTuple):
    steps: Steps
    returns: Floats  # [episodes, agents], of those that ended in it, in that order


class _VectorStep(NamedTuple):
    """One step of all envs."""

    ids: Arrays  # each is [envs]
    observations: Observations
    actions: NDArray[Any]
    columns: Arrays  # the policy's own, each [decisions]
    stepped: Stepped
    next_observations: Observations


class RolloutBuffer:
    """The steps of a vector env, which become a step table."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.steps = layout, list[_VectorStep]()

    def table(self, constants: Mapping[str, str]) -> Steps:
        """A row for each decision. One whose episode is truncated, or goes on after the rollout, has `next_*` too."""
        steps, agents = self.steps, self._layout.agents
        observations = Observations(*_concatenated(step.observations for step in steps))
        next_observations = Observations(*_concatenated(step.next_observations for step in steps))
        env, agent = acted = np.nonzero(observations.acting)
        reward, terminated, truncated = (part[acted] for part in _concatenated(step.stepped for step in steps))
        table: dict[str, Any] = {name: pa.repeat(value, len(agent)) for name, value in constants.items()}
        table |= {name: np.concatenate([step.ids[name] for step in steps])[env] for name in steps[0].ids}
        table |= {
            "agent": pa.array(agents).take(agent),
            "turn": table["tick"] * len(agents) + agent,
            "action": self._action_column(np.concatenate([step.actions for step in steps])[acted]),
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            **{name: np.concatenate([step.columns[name] for step in steps]) for name in steps[0].columns},
        }
        in_last_step = np.arange(len(agent)) >= len(agent) - steps[-1].observations.acting.sum()
        bootstrapped = (truncated | in_last_step) & ~terminated
        table |= self._observation_columns(observations, env, agent, np.ones(len(agent), bool))
        following = self._observation_columns(next_observations, env, agent, bootstrapped)
        return Steps(table | {f"next_{name}": column for name, column in following.items()})

    def _action_column(self, actions: NDArray[Any]) -> pa.Array:
        if self._layout.box:
            return _lists(actions, np.ones(actions.shape, bool))
        return pa.array(self._layout.actions).take(actions)

    def _observation_columns(
        self, observations: Observations, env: Any, agent: Any, kept: NDArray[np.bool_]
    ) -> dict[str, pa.Array]:
        layout, kept = self._layout, kept[:, None]
        own = np.arange(layout.width) < np.array([*layout.widths.values()])[agent, None]
        columns = {"features": _lists(observations.features[env, agent], own & kept)}
        if layout.global_width:
            columns["global_features"] = _lists(observations.global_features[env], kept.repeat(layout.global_width, 1))
        if layout.actions:
            legal = observations.legal[env, agent] & kept
            _, actions = np.nonzero(legal)
            columns["legal"] = _lists(pa.array(layout.actions).take(actions), legal)
        return columns


def _concatenated(records: Iterable[tuple[NDArray[Any], ...]]) -> list[NDArray[Any]]:
    """Each field of the records, joined along the axis of the envs."""
    return [np.concatenate(arrays) for arrays in zip(*records, strict=True)]


def _lists(values: Any, present: NDArray[np.bool_]) -> pa.Array:
    """One list for each row of `present`, or null for an empty one. `values` has its shape, or is already flat."""
    counts = present.sum(1)
    offsets = pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
    flat = values[present] if isinstance(values, np.ndarray) else values
    return pa.ListArray.from_arrays(offsets, flat, mask=pa.array(counts == 0))


def can_vectorise(game: Game, policies: PolicyMapping) -> bool:
    first, *others = (policy for _, policy in policies.values())
    return isinstance(first, ArrayPolicy) and all(x is first for x in others) and bool(GameInfo(game).vector_env)


def play_vectorised(specs: Sequence[EpisodeSpec], max_turns: int, timeout: float = 0) -> Rollout:
    """Play whole episodes of one game, each in an env of its own."""
    with closing(Collector(specs[0].game, specs[0].policies, len(specs), max_turns, timeout)) as collector:
        collector.reset(np.arange(len(specs)), specs)
        return collector.collect()


class Collector:
    """Collects rollouts from a game's vector env. A step may take `timeout` seconds for each of its `count` envs."""

    def __init__(self, game: Any, policies: PolicyMapping, count: int, max_turns: int, timeout: float = 0) -> None:
        say_kept_here(NETWORK)
        self._name, self._layout, self._max_turns = name_of(game), layout_of(game), max_turns
        self._label, self._policy = cast(tuple[str, ArrayPolicy], next(iter(policies.values())))
        self._env: VectorEnv = game.vector_env(count)
        seconds = timeout * count if can_signal() and not is_self_contained(game) else 0
        self._timeout = Timeout(seconds) if seconds else None
        self._all, agents = np.arange(count), len(self._layout.agents)
        self._group, self._episode, self._step_count, self._turns = np.zeros((4, count), np.int64)
        self._seeds, self._returns = np.zeros((count, agents), np.uint64), np.zeros((count, agents))
        self._recent_actions = deque[NDArray[Any]]()  # of the latest steps, as far back as the oldest episode goes

    def reset(self, envs: Ints, specs: Sequence[EpisodeSpec]) -> None:
        """Start these episodes in these envs."""
        with self._timed():
            self._reset(envs, specs)

    def collect(self, steps: int | None = None, upcoming: Iterator[EpisodeSpec] | None = None) -> Rollout:
        """Step until all episodes have ended; or so many `steps`, resetting an env that ends to an `upcoming` one."""
        with self._timed():
            return self._collect(steps, upcoming)

    def state_dict(self) -> dict[str, Any]:
        """Each episode in progress as its number and its actions, so that no env has to be pickled."""
        actions = np.array(self._recent_actions)
        return {
            "episodes": self._episode.tolist(),
            "moves": [
                actions[len(actions) - step :, env].tolist() if step else []
                for env, step in enumerate(self._step_count)
            ],
            "features": self._env.see(self._all).features.tolist(),
        }

    def replay(self, state: Mapping[str, Any]) -> bool:
        """Repeat the saved actions in the same episodes, which have just begun. False if they lead elsewhere."""
        lengths = np.array([len(actions) for actions in state["moves"]])
        for left in range(lengths.max(), 0, -1):
            envs = np.flatnonzero(lengths >= left)
            actions = np.array([state["moves"][env][-left] for env in envs])
            with self._timed():
                self._step(envs, actions, self._env.see(envs).acting)
            self._recent_actions.append(np.zeros((len(lengths), *actions.shape[1:]), actions.dtype))
            self._recent_actions[-1][envs] = actions
        return self._env.see(self._all).features.tolist() == state["features"]

    def close(self) -> None:
        if self._timeout:
            self._timeout.close()
        self._env.close()

    def _reset(self, envs: Ints, specs: Sequence[EpisodeSpec]) -> None:
        self._guarded(lambda: self._env.start(envs, np.array([spec.group_seed for spec in specs], np.uint64)))
        own = np.array([derive(spec.group_seed, spec.episode) for spec in specs], np.uint64)
        self._seeds[envs] = rng.mixed(own[:, None], np.arange(self._seeds.shape[1]))
        self._group[envs], self._episode[envs] = [spec.group for spec in specs], [spec.episode for spec in specs]
        self._step_count[envs], self._turns[envs], self._returns[envs] = 0, 0, 0

    def _collect(self, steps: int | None, upcoming: Iterator[EpisodeSpec] | None) -> Rollout:
        buffer, returns, envs = RolloutBuffer(self._layout), [self._returns[:0]], self._all
        observations = self._env.see(envs)
        while len(envs) and len(buffer.steps) != steps:
            actions, columns = self._decide(envs, observations)
            ids = {"group": self._group[envs], "episode": self._episode[envs], "tick": self._step_count[envs]}
            stepped, after = self._step(envs, actions, observations.acting)
            buffer.steps.append(_VectorStep(ids, observations, actions, columns, stepped, after))
            ended = (after.acting <= (stepped.terminated | stepped.truncated)).all(1)  # no agent goes on
            observations = after
            if upcoming:
                self._remember(actions)
            if ended.any():
                returns.append(self._returns[envs[ended]])
                if upcoming:
                    self._reset(envs[ended], [next(upcoming) for _ in range(ended.sum())])
                else:
                    envs = envs[~ended]
                if len(envs):
                    observations = self._env.see(envs)
        return Rollout(buffer.table({"game": self._name, "policy": self._label}), np.concatenate(returns))

    def _decide(self, envs: Ints, observations: Observations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        rows, agent = np.nonzero(observations.acting)
        env = envs[rows]
        lasting = self._seeds[env, agent]
        features, legal = observations.features[rows, agent], observations.legal[rows, agent]
        if not np.isfinite(features).all() or (self._layout.actions and not legal.any(1).all()):
            raise SparringError(f"{self._name} gave a feature that is not finite, or left no action legal.")
        seeds = rng.mixed(lasting, self._step_count[env])
        made, columns = self._policy.act_on(Situations(self._layout, agent, features, legal, seeds, lasting))
        actions = np.zeros((*observations.acting.shape, *made.shape[1:]), made.dtype)
        actions[rows, agent] = made
        return actions, columns

    def _step(self, envs: Ints, actions: NDArray[Any], acting: NDArray[np.bool_]) -> tuple[Stepped, Observations]:
        stepped, after = self._guarded(lambda: (self._env.step(envs, actions), self._env.see(envs)))
        if not np.isfinite(stepped.rewards).all():
            raise SparringError(f"{self._name} gave a reward that is not finite.")
        self._returns[envs] += stepped.rewards
        self._step_count[envs] += 1
        self._turns[envs] += acting.sum(1)
        if self._turns.max() < self._max_turns:
            return stepped, after
        limited = (self._turns[envs] >= self._max_turns)[:, None] & ~stepped.terminated
        if (limited & ~stepped.truncated).any():
            turn_limit_reached(self._name, self._max_turns)
        return stepped._replace(truncated=stepped.truncated | limited), after

    def _remember(self, actions: NDArray[Any]) -> None:
        self._recent_actions.append(actions)
        for _ in range(len(self._recent_actions) - self._step_count.max()):
            self._recent_actions.popleft()

    def _guarded(self, call: Callable[[], T]) -> T:
        """Call the vector env. Its envs share their arrays, so a crash or a hang cannot be put down to one episode."""
        results: list[T] = []
        with crashes_explained(f"{self._name} crashed:"):
            if not self._timeout:
                return call()
            if cause := self._timeout.attempt(lambda: results.append(call())):
                raise SparringError(f"{self._name} is stuck: {cause}")
        return results[0]

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Spans calls of `_guarded`. To set this up for each would take as long as a step of a fast game."""
        with user_code("Your code"), self._timeout.listening() if self._timeout else nullcontext():
            yield
