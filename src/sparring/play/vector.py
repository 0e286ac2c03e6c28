"""Plays one policy in all seats of many episodes, as arrays. The table is the runner's, without its text."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparring.core.errors import SparringError, crashes_explained
from sparring.core.seeding import derive
from sparring.distributed.scope import say_kept_here
from sparring.games import Game, rng
from sparring.games.base import name_of
from sparring.games.layout import Layout, layout_of
from sparring.games.vector import Observations, Stepped, VectorEnv
from sparring.play.config import EpisodeSpec, PolicyMapping, turn_limit_reached
from sparring.play.timeout import Timeout, can_signal, is_self_contained
from sparring.policies.base import ArrayPolicy, Situations
from sparring.policies.wrappers import NETWORK
from sparring.tables import Steps
from sparring.tables.table import Floats, Ints

# From the arrays of some steps to a step table.

Arrays = Mapping[str, NDArray[Any]]


class RolloutBuffer:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._ticks = (
            layout,
            list[tuple[Arrays, Observations, NDArray[Any], Arrays, Stepped, Observations]](),
        )

    @property
    def ticks(self) -> int:
        return len(self._ticks)

    def record(
        self,
        about: Arrays,
        seen: Observations,
        actions: NDArray[Any],
        columns: Arrays,
        stepped: Stepped,
        after: Observations,
    ) -> None:
        """`about` has an entry for each lane, and the policy's `columns` have one for each decision."""
        self._ticks.append((about, seen, actions, columns, stepped, after))

    def steps(self, constants: Mapping[str, str]) -> Steps:
        """A row whose episode is cut off, or goes on after the tape ends, also has what came next."""
        about, seen, actions, columns, stepped, after = zip(*self._ticks, strict=True)
        env, seat = places = np.nonzero(np.concatenate([part.acting for part in seen]))
        table: dict[str, Any] = {name: pa.repeat(value, len(seat)) for name, value in constants.items()}
        table |= {name: np.concatenate([part[name] for part in about])[env] for name in about[0]}
        reward, terminated, truncated = (np.concatenate(parts)[places] for parts in zip(*stepped, strict=True))
        table |= {
            "agent": pa.array(self._layout.agents).take(seat),
            "turn": table["tick"] * len(self._layout.agents) + seat,
            "action": self._actions(np.concatenate(actions)[places]),
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            **{name: np.concatenate([part[name] for part in columns]) for name in columns[0]},
        }
        open_ended = (truncated | (np.arange(len(seat)) >= len(seat) - seen[-1].acting.sum())) & ~terminated
        for prefix, parts, kept in (("", seen, np.ones(len(seat), bool)), ("next_", after, open_ended)):
            sight = Observations(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))
            table |= {prefix + name: column for name, column in self._sight(sight, env, seat, kept).items()}
        return Steps(table)

    def _actions(self, actions: NDArray[Any]) -> pa.Array:
        return _lists(actions, np.ones(actions.shape, bool)) if self._layout.box else self._moves().take(actions)

    def _sight(self, seen: Observations, env: Any, seat: Any, kept: NDArray[np.bool_]) -> dict[str, pa.Array]:
        layout, kept = self._layout, kept[:, None]
        own = np.arange(layout.width) < np.array([*layout.widths.values()])[seat, None]
        columns = {"features": _lists(seen.features[env, seat], own & kept)}
        if layout.global_width:
            columns["global_features"] = _lists(seen.global_features[env], kept.repeat(layout.global_width, 1))
        if layout.moves:
            legal = seen.legal[env, seat] & kept
            columns["legal"] = _lists(self._moves().take(np.nonzero(legal)[1]), legal)
        return columns

    def _moves(self) -> pa.Array:
        return pa.array(self._layout.moves)


def _lists(values: Any, present: NDArray[np.bool_]) -> pa.Array:
    """One list for each row of `present`, or null for an empty one. `values` has its shape, or is already flat."""
    counts = present.sum(1)
    offsets = pa.array(np.concatenate([[0], counts.cumsum()]), pa.int32())
    flat = values[present] if isinstance(values, np.ndarray) else values
    return pa.ListArray.from_arrays(offsets, flat, mask=pa.array(counts == 0))


T = TypeVar("T")


class Rollout(NamedTuple):
    steps: Steps
    returns: Floats  # [episodes, agents], of those that ended in it, in that order


def can_vectorise(game: Game, seats: PolicyMapping) -> bool:
    first, *others = (policy for _, policy in seats.values())
    return (
        isinstance(first, ArrayPolicy) and all(x is first for x in others) and bool(getattr(game, "vector_env", None))
    )


def play_vectorised(specs: Sequence[EpisodeSpec], max_turns: int, timeout: float = 0) -> Rollout:
    """Whole episodes of one game with one seating."""
    with closing(Collector(specs[0].game, specs[0].seats, len(specs), max_turns, timeout)) as driver:
        driver.begin(np.arange(len(specs)), specs)
        return driver.drive()


class Collector:
    """Keeps the books of the episodes in a game's lanes. A step may take `timeout` seconds for each lane."""

    def __init__(self, game: Any, seats: PolicyMapping, count: int, max_turns: int, timeout: float = 0) -> None:
        say_kept_here(NETWORK)
        self._game, self._layout, self._max_turns = game, layout_of(game), max_turns
        self._label, self._policy = cast(tuple[str, ArrayPolicy], next(iter(seats.values())))
        self._lanes: VectorEnv = game.vector_env(count)
        seconds = timeout * count if can_signal() and not is_self_contained(game) else 0
        self._timeout = Timeout(seconds) if seconds else None
        self._all, agents = np.arange(count), len(self._layout.agents)
        self._group, self._episode, self._tick, self._turns = np.zeros((4, count), np.int64)
        self._seeds, self._returns = np.zeros((count, agents), np.uint64), np.zeros((count, agents))
        self._moves = deque[NDArray[Any]]()  # of the latest steps, as far back as the oldest episode goes

    def begin(self, envs: Ints, specs: Sequence[EpisodeSpec]) -> None:
        self._guarded(lambda: self._lanes.start(envs, np.array([spec.group_seed for spec in specs], np.uint64)))
        own = np.array([derive(spec.group_seed, spec.episode) for spec in specs], np.uint64)
        self._seeds[envs] = rng.mixed(own[:, None], np.arange(self._seeds.shape[1]))
        self._group[envs], self._episode[envs] = [spec.group for spec in specs], [spec.episode for spec in specs]
        self._tick[envs], self._turns[envs], self._returns[envs] = 0, 0, 0

    def drive(self, ticks: int | None = None, later: Iterator[EpisodeSpec] | None = None) -> Rollout:
        """Until all have ended; or for so many steps, in which each that ends makes room for one of the `later`."""
        tape, returns, envs = RolloutBuffer(self._layout), [self._returns[:0]], self._all
        seen = self._lanes.see(envs)
        while len(envs) and tape.ticks != ticks:
            actions, columns = self._decide(envs, seen)
            about = {"group": self._group[envs], "episode": self._episode[envs], "tick": self._tick[envs]}
            stepped, after = self._step(envs, actions, seen.acting)
            tape.record(about, seen, actions, columns, stepped, after)
            ended = (after.acting <= (stepped.terminated | stepped.truncated)).all(1)
            if later:
                self._remember(actions)
            if any_ended := ended.any():
                returns.append(self._returns[envs[ended]])
                if later:
                    self.begin(envs[ended], [next(later) for _ in range(ended.sum())])
                envs = envs if later else envs[~ended]
            seen = self._lanes.see(envs) if any_ended and len(envs) else after
        return Rollout(tape.steps({"game": name_of(self._game), "policy": self._label}), np.concatenate(returns))

    def state_dict(self) -> dict[str, Any]:
        """An episode in progress is its number and its actions, so no environment has to be pickled."""
        actions = np.array(self._moves)
        return {
            "episodes": self._episode.tolist(),
            "moves": [
                actions[len(actions) - step :, env].tolist() if step else [] for env, step in enumerate(self._tick)
            ],
            "features": self._lanes.see(self._all).features.tolist(),
        }

    def replay(self, state: Mapping[str, Any]) -> bool:
        """Make the saved moves in the same episodes, which have just begun. False if they lead elsewhere."""
        lengths = np.array([len(moves) for moves in state["moves"]])
        for left in range(lengths.max(), 0, -1):
            envs = np.flatnonzero(lengths >= left)
            actions = np.array([state["moves"][env][-left] for env in envs])
            self._step(envs, actions, self._lanes.see(envs).acting)
            self._moves.append(np.zeros((len(lengths), *actions.shape[1:]), actions.dtype))
            self._moves[-1][envs] = actions
        return self._lanes.see(self._all).features.tolist() == state["features"]

    def close(self) -> None:
        if self._timeout:
            self._timeout.close()
        self._lanes.close()

    def _decide(self, envs: Ints, seen: Observations) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        (rows, seat), lasting = np.nonzero(seen.acting), self._seeds[envs][seen.acting]
        features, legal = seen.features[seen.acting], seen.legal[seen.acting]
        if not np.isfinite(features).all() or (self._layout.moves and not legal.any(1).all()):
            raise SparringError(f"{name_of(self._game)} gave a feature that is not finite, or left no move legal.")
        seeds = rng.mixed(lasting, self._tick[envs][rows])
        made, columns = self._policy.act_on(Situations(self._layout, seat, features, legal, seeds, lasting))
        actions = np.zeros((*seen.acting.shape, *made.shape[1:]), made.dtype)
        actions[seen.acting] = made
        return actions, columns

    def _step(self, envs: Ints, actions: NDArray[Any], acting: NDArray[np.bool_]) -> tuple[Stepped, Observations]:
        stepped, after = self._guarded(lambda: (self._lanes.step(envs, actions), self._lanes.see(envs)))
        if not np.isfinite(stepped.rewards).all():
            raise SparringError(f"{name_of(self._game)} gave a reward that is not finite.")
        self._returns[envs] += stepped.rewards
        self._tick[envs] += 1
        self._turns[envs] += acting.sum(1)
        limited = (self._turns[envs] >= self._max_turns)[:, None] & ~stepped.terminated
        if limited.any() and (limited & ~stepped.truncated).any():
            turn_limit_reached(name_of(self._game), self._max_turns)
        return stepped._replace(truncated=stepped.truncated | limited), after

    def _remember(self, actions: NDArray[Any]) -> None:
        self._moves.append(actions)
        while len(self._moves) > self._tick.max():
            self._moves.popleft()

    def _guarded(self, call: Callable[[], T]) -> T:
        """Lanes share their arrays, so a crash or a hang cannot be put down to one episode."""
        name = name_of(self._game)
        with crashes_explained(f"{name} crashed:"):
            return self._timeout.insist([call], name)[0] if self._timeout else call()
