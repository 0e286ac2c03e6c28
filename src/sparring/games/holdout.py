"""Which of a game's fixed list of tasks are trained on, and which are held out for validation and for testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

from sparring.core.seeding import derive
from sparring.games.base import Game, GameInfo, on_split

HOLD_OUT = 0.1
_MOST_VALIDATION = 1000  # different tasks, which is more than an evaluation plays


@dataclass(frozen=True)
class Holdout:
    """The numbers of the tasks in each part.

    Attributes:
        test: Empty if the game has a test split of its own.
        repeated: How many tasks are in no part, as the game's own test or validation split has them too.
        unseen: The keys of all tasks that must not be trained on, in any split.
    """

    train: Sequence[int]
    validation: Sequence[int]
    test: Sequence[int]
    repeated: int
    unseen: frozenset[str]


def hold_out(game: Game, share: float) -> Holdout | None:
    """A `share` of its tasks for each of validation and testing, unless it has such a split or too few tasks.

    None if there is no list to divide. Nor is a game without splits divided if it can be enumerated: its tasks are
    all that there are, and no sample.
    """
    info = GameInfo(game)
    if not share or not info.task_count or (info.starts and "test" not in info.splits):
        return None
    keys, own = info.task_keys or map(str, range(info.task_count)), _other_splits(game)
    return _divided(tuple(keys), _keys_of(game, own), share, own)


@lru_cache(8)
def _divided(keys: tuple[str, ...], elsewhere: frozenset[str], share: float, own: tuple[str, ...]) -> Holdout:
    """By a hash of each key, so that the order of the rows does not matter, and equal tasks stay together."""
    ranked = sorted(set(keys) - elsewhere, key=lambda key: derive("hold out", key))
    size = ceil(share * len(ranked) - 1e-9) if share * len(ranked) >= 1 else 0
    test = set() if "test" in own else set(ranked[:size])
    validation = set() if "validation" in own else set(ranked[::-1][: min(size, _MOST_VALIDATION)]) - test
    unseen = elsewhere | test | validation
    return Holdout(
        train=[number for number, key in enumerate(keys) if key not in unseen],
        validation=[number for number, key in enumerate(keys) if key in validation],
        test=[number for number, key in enumerate(keys) if key in test],
        repeated=sum(key in elsewhere for key in keys),
        unseen=unseen,
    )


def held_out_keys(game: Game, share: float) -> frozenset[str]:
    """The keys of the tasks that must not be trained on. A game that makes its training tasks may list its test."""
    if parts := hold_out(game, share):
        return parts.unseen if GameInfo(game).task_keys else frozenset()
    return _keys_of(game, _other_splits(game)) if share else frozenset()


def _other_splits(game: Game) -> tuple[str, ...]:
    info = GameInfo(game)
    return tuple(name for name in ("validation", "test") if name in info.splits and name != info.split)


def _keys_of(game: Game, splits: Sequence[str]) -> frozenset[str]:
    return frozenset(key for name in splits for key in GameInfo(on_split(game, name)).task_keys)


def task_key(prompt: str) -> str:
    """A prompt without regard to its spacing."""
    return " ".join(prompt.split())
