"""Gymnasium's spaces as text, features and lists of actions, and the base class that puts an environment into words."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from sparring.core.errors import SparringError
from sparring.core.limits import FEATURES, MOVES
from sparring.games.base import Box, Entities, Scoring
from sparring.tables.table import Floats, Ints


def as_text(value: Any) -> str:
    """Every number is written in full, so that different observations never read the same."""
    if isinstance(value, Mapping):
        shown = {key: inner for key, inner in value.items() if key != "action_mask"}
        if len(shown) == 1 and "observation" in shown:
            return as_text(shown["observation"])
        texts = {key: as_text(inner) for key, inner in shown.items()}
        return "\n".join(f"{key}:\n{text}" if "\n" in text else f"{key}: {text}" for key, text in texts.items())
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return ("\n" * (value.ndim - 1)).join(map(as_text, value))
    if isinstance(value, np.ndarray):
        return " ".join(map(str, (value.astype(int) if value.dtype == bool else value).flat))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(as_text, value))})"
    return str(value)


def box_of(space: Any) -> Box | None:
    return Box(space.low.ravel(), space.high.ravel()) if isinstance(space, spaces.Box) else None


def feature_count(space: Any) -> int:
    """0 where observations are not a fixed list of numbers, or too long a one."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        counts = [feature_count(part) for part in _observed(space).values()]
        return sum(counts) if all(counts) else 0
    numeric = isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    count = spaces.flatdim(space) if numeric else 0
    return count if count <= FEATURES.value else 0


def as_features(space: Any, value: Any) -> Floats:
    """As Gymnasium flattens it, so a discrete value is one-hot, but without the action mask."""
    if isinstance(space, spaces.Box):
        return np.asarray(value, np.float32).ravel()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.concatenate([as_features(part, value[key]) for key, part in _observed(space).items()])
    return np.asarray(spaces.flatten(space, value), np.float32)


def choices(space: Any, mask: Any = None) -> list[Any]:
    """The actions that a mask allows. It has the form that the space's own `sample` takes, or is flat."""
    if isinstance(space, spaces.Discrete):
        return [int(space.start + index) for index in (range(space.n) if mask is None else _allowed(space, mask))]
    parts = _parts(space)
    masks = [None] * len(parts) if mask is None else _masks_of_parts(space, parts, mask)
    menus = product(*map(choices, parts.values(), masks))
    if isinstance(space, spaces.Dict):
        return [dict(zip(parts, menu, strict=True)) for menu in menus]
    return [menu if isinstance(space, spaces.Tuple) else np.array(menu, space.dtype) for menu in menus]


def legal_actions(agent: Any, space: Any, mask: Any) -> list[Any]:
    legal = choices(space, mask)
    if not legal:
        raise ValueError(f"{agent} is to act, but its action_mask allows nothing")
    return legal


def check_spaces(game: str, actions: Any, observations: Any) -> None:
    """Refuse an agent's spaces if it cannot be played with them, or if they are over a limit."""
    refusal = f"{game} cannot be played: its actions"
    if isinstance(actions, spaces.Box):
        if not (actions.is_bounded() and actions.dtype.kind == "f" and (actions.low < actions.high).all()):
            raise SparringError(
                f"{refusal} must be floats between a finite low and a higher high. Wrap it to have such actions."
            )
    elif not isinstance(actions, spaces.Text) and not _count(actions):
        raise SparringError(
            f"{refusal} can neither be listed nor are they one Box, or text. Wrap it to have such actions."
        )
    MOVES.check(_count(actions), f"{game} has")
    FEATURES.check(_numbers(observations), f"An observation of {game} has")


def _allowed(space: spaces.Discrete, mask: Any) -> Ints:
    flags = np.ravel(mask if _is_numeric(mask) else [])
    if len(flags) != space.n or not ((flags == 0) | (flags == 1)).all():
        raise ValueError(f"the action_mask for {space} must be {space.n} flags, each 0 or 1, but is {mask!r:.80}")
    return np.flatnonzero(flags)


def _masks_of_parts(space: Any, parts: Mapping[Any, Any], mask: Any) -> Sequence[Any]:
    """A flat mask, as in sb3-contrib, has the flags of one part after those of the other."""
    sizes = [_flag_count(part) for part in parts.values()]
    if isinstance(mask, Mapping):
        if mask.keys() == parts.keys():
            return [mask[key] for key in parts]
    elif not (_is_numeric(mask) and np.ndim(mask) <= 1):
        if len(mask) == len(parts):
            return list(mask)
    elif np.size(mask) == sum(sizes):
        return np.split(np.ravel(mask), np.cumsum(sizes)[:-1])
    elif isinstance(space, spaces.MultiBinary) and np.size(mask) == len(parts) and np.isin(mask, (0, 1, 2)).all():
        return [(bit != 1, bit != 0) for bit in np.ravel(mask)]  # 2 leaves a bit free
    raise ValueError(
        f"the action_mask for {space} must have a mask for each of its {len(parts)} parts, or be their {sum(sizes)} "
        f"flags in a row, but is {mask!r:.80}"
    )


def _is_numeric(mask: Any) -> bool:
    """Whether it is one array of numbers, which masks of different lengths are not."""
    try:
        return np.asarray(mask).dtype.kind in "biuf"
    except ValueError:
        return False


def _flag_count(space: Any) -> int:
    return int(space.n) if isinstance(space, spaces.Discrete) else sum(map(_flag_count, _parts(space).values()))


def _parts(space: Any) -> dict[Any, Any]:
    """The subspaces by key. Empty for a space that is not a product of others."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1:
        return {index: space[index] for index in range(len(space))}
    if isinstance(space, spaces.MultiBinary) and len(space.shape) == 1:
        return dict.fromkeys(range(space.shape[0]), spaces.Discrete(2))
    return {}


def _observed(space: Any) -> dict[Any, Any]:
    return {key: part for key, part in _parts(space).items() if key != "action_mask"}


def _count(space: Any) -> int:
    """How many actions it has, or 0 if they cannot be listed."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    parts = _parts(space)
    return prod(map(_count, parts.values())) if parts else 0


def _numbers(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_numbers, _observed(space).values()))
    return prod(getattr(space, "shape", None) or ())


class Wording:
    """Puts any environment into words. A subclass knows its game, and reads from `env` only what the agent may know.

    Attributes:
        env: The environment without its wrappers.
        actions: The names of the actions, in order.
        entities: As in a `View`.
        worst_episode, worst_step: The least that legal play can get in a whole episode, or else in each step.
    """

    rules = "Earn as much as you can."
    actions: Sequence[str] = ()
    scoring: Scoring = "solo"
    entities: Entities = ()
    worst_episode: float | None = None
    worst_step: float | None = None

    def __init__(self, env: Any) -> None:
        self.env = env

    def observe(self, agent: Any, observation: Any) -> str:
        return as_text(observation)

    def name(self, agent: Any, action: Any) -> str:
        return self.actions[action] if self.actions else as_text(action).replace("\n", ", ")

    def worst_return(self, steps: int) -> float | None:
        """No legal play of up to so many steps ends on less."""
        return self.worst_episode if self.worst_step is None else self.worst_step * steps

    def prepare(self) -> None:
        """Called before each step."""


def grid(cells: Any) -> str:
    return "\n".join(" ".join(row) for row in cells)
