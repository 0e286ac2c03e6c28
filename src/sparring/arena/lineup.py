"""What `eval` and `crossplay` line up before they play: held-out tasks, and policies that are loaded in turn."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.games import Game
from sparring.games.base import GameInfo, name_of, on_split
from sparring.games.holdout import HOLD_OUT, hold_out
from sparring.games.tasks.task import Task
from sparring.play.config import EpisodeSpec, episode_specs
from sparring.policies import Policy, load_policy
from sparring.policies.base import Trainable
from sparring.policies.loading import checkpoint_of, load_named_policy
from sparring.policies.wrappers import StoredRoles, made_greedy

_SEEDS = 100  # the tasks of a game that has no fixed list


class Posed(NamedTuple):
    """The game on its split, and the episodes that every policy plays there. Nobody is seated in them yet."""

    game: Game
    split: str | None
    tasks: int
    specs: list[EpisodeSpec]
    notes: list[str]


def pose(game: Game, policies: Sequence[Any], split: str | None, tasks: int | None, repeats: int, seed: int) -> Posed:
    """Tasks that none of the policies was trained on, where that can be told. The steps will hold the agents' views."""
    game, split, chosen = _choose_tasks(game, split, policies)
    tasks = _how_many(game, chosen, tasks)
    specs = episode_specs([(game, {})], tasks * repeats, repeats, derive(seed, "eval"), tasks=lambda game: chosen)
    notes = []
    if split is None and GameInfo(game).task_count:
        notes.append(f"{name_of(game)} has no test split, so these are all its tasks, also any that training saw.")
    return Posed(game, split, tasks, [spec._replace(features=True) for spec in specs], notes)


def _choose_tasks(
    game: Game, split: str | None, policies: Sequence[Any]
) -> tuple[Game, str | None, Sequence[int] | None]:
    """The game on its split, that split's name, and the numbers of its tasks if they are only part of the list."""
    splits = GameInfo(game).splits
    if (split or "test") in splits:
        return on_split(game, split), split or "test", None
    shares = [share for share in (_held_out_by(spec, game) for spec in policies) if share]
    if (split or shares) and (parts := hold_out(game, min(shares, default=HOLD_OUT))):
        chosen = {"test": parts.test, "validation": parts.validation}.get(split or "test")
        if chosen:
            return game, split or "test", chosen
    return on_split(game, split), None, None


def _held_out_by(spec: Any, game: Game) -> float:
    """The share of the game's tasks that this run held out, or 0 if it is no run that was trained on the game."""
    checkpoint = checkpoint_of(spec)
    if not checkpoint:
        return 0.0
    config = checkpoint.manifest.get("config", {})
    trained_on = config["game"] if isinstance(config.get("game"), list) else [config.get("game", "")]
    if not any(_is_game(table if isinstance(table, dict) else {"kind": table}, game) for table in trained_on):
        return 0.0
    return config.get("evaluate", {}).get("hold_out", 0.0)


def _is_game(table: dict[str, Any], game: Game) -> bool:
    """Whether a run's table names this game. A task is known by its rows or their file, any other by its class."""
    if isinstance(game, Task):
        own = game.as_table()
        return any(key in table and table[key] == own.get(key) for key in ("checksum", "data"))
    return table["kind"].rpartition(":")[2] in (type(game).__name__, name_of(game))


def _how_many(game: Game, chosen: Sequence[int] | None, tasks: int | None) -> int:
    listed = len(chosen) if chosen else GameInfo(game).task_count
    if tasks is not None and tasks < 1:
        raise SparringError(f"tasks must be 1 or more, not {tasks}.")
    if tasks and listed and tasks > listed:
        raise SparringError(
            f"{name_of(game)} has {listed} such tasks, not {tasks}. For more episodes, raise `repeats`."
        )
    return tasks or listed or _SEEDS


def loaders_of(specs: Sequence[Any], game: Game) -> dict[str, Callable[[], Policy]]:
    """A loader for each policy. All are tried now, to find a bad one early, but of several models none is kept."""
    loaders: dict[str, Callable[[], Policy]] = {}
    for place, spec in enumerate(specs, 1):
        name, policy = load_named_policy(spec, game)
        name = f"{name} #{place}" if name in loaders else name
        if len(specs) > 1 and isinstance(policy, Trainable | StoredRoles) and policy is not spec:
            loaders[name] = partial(_load_again, spec, game)
            del policy
            gc.collect()
        else:
            loaders[name] = partial(load_policy, policy)
    return loaders


def _load_again(spec: Any, game: Game) -> Policy:
    gc.collect()  # a model refers to itself, so the last one may still be there
    return load_policy(spec, game)


def greedy_or_noted(name: str, policy: Policy, notes: list[str]) -> Policy:
    if (greedy := made_greedy(policy)) is policy:
        notes.append(f"{name} has no likeliest action, and played as it always does.")
    return greedy
