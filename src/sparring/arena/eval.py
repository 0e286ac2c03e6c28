"""`eval`: several policies on the same held-out tasks."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar, Unpack

from sparring.arena.scores import Difference, Score, Scoreboard
from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.seeding import derive
from sparring.core.specs import split_call
from sparring.games import Game, load_game
from sparring.games.base import GameInfo, name_of, on_split, players_of, scoring_of
from sparring.games.holdout import HOLD_OUT, hold_out
from sparring.games.tasks.task import Task
from sparring.play.command import PlayOptions, budget_and_workers, rollout_config_of, takes_play_options
from sparring.play.config import each_seating, episode_specs
from sparring.play.runner import run_from_each_seat
from sparring.play.tabulation import Played
from sparring.policies import Policy, load_policy
from sparring.policies.base import Trainable
from sparring.policies.loading import NamedPolicy, load_named_policy, load_npcs
from sparring.runs import find_checkpoint
from sparring.tables import Results, Steps
from sparring.tables.io import output_table
from sparring.tables.results import cut_notes

_Table = TypeVar("_Table", Steps, Results)
_SEEDS = 100  # the tasks of a game that has no fixed list


@dataclass(frozen=True)
class Evaluated:
    """What `eval` found.

    Attributes:
        split: The set of tasks, if the game has such sets.
        unscored: Each policy that could not be played to the end, with the cause.
        steps, results: Of all policies. `group` numbers the tasks, and `evaluated` names the policy under test.
    """

    game: str
    split: str | None
    tasks: int
    repeats: int
    pass_at: float
    policies: list[Score]
    differences: list[Difference]
    unscored: dict[str, str]
    notes: list[str]
    steps: Steps = field(repr=False)
    results: Results = field(repr=False)


@takes_play_options
def evaluate(
    game: Any,
    *policies: Any,
    split: str | None = None,
    repeats: int = 1,
    tasks: int | None = None,
    opponent: Any = None,
    pass_at: float = 1.0,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] = lambda episodes, total: None,
    **options: Unpack[PlayOptions],
) -> Evaluated:
    """Score policies on the same tasks, and set each against each. The other arguments are those of `play`.

    Args:
        game: A name such as `phantom`, or a game.
        policies: Names such as `RUN@best` or `api:MODEL@URL`, policies, or functions of a view.
        split: Which of the game's sets of tasks. By default `test`, if it has one, or if one of the policies is a
            run that held test tasks out of it.
        repeats: How often each task is played from each seat.
        tasks: How many. By default all of a fixed list, or else 100 seeds.
        opponent: Takes the other seats. By default `random`, and in a team game the policy itself.
        pass_at: The least return that is a pass.
        seed: The same seed gives the same tasks and the same luck, whichever policies are listed.
        progress: Told how many more episodes have finished, and how many there are in all.
    """
    rollout_config = rollout_config_of(options)
    if not policies or repeats < 1 or not isfinite(pass_at):
        raise SparringError("Give at least one policy, `repeats` of 1 or more, and a finite `pass_at`.")
    with output_table(out, force=force) as target:
        game, split, chosen = _choose_tasks(load_game(game), split, policies)
        tasks = _how_many(game, chosen, tasks)
        sides, others = _sides_and_others(game, opponent)
        specs = episode_specs([(game, {})], tasks * repeats, repeats, derive(seed, "eval"), tasks=lambda game: chosen)
        loaders, each = _loaders(policies, game), len(specs) * len(sides)

        def play(policy: NamedPolicy) -> Played:
            seatings = each_seating(dict.fromkeys(game.agents, policy), others, sides)
            return run_from_each_seat(specs, seatings, rollout_config, lambda done: progress(done, each * len(loaders)))

        with budget_and_workers(options):
            played, unscored = _play_each(loaders, play)
    results, step_tables = {}, []
    for index, (name, own) in enumerate(played.items()):
        results[name] = _labelled(own.results, name, index * each)
        step_tables.append(_labelled(own.steps, name, index * each))
    steps = Steps.joined(step_tables)
    if target:
        steps.write(target, force=force)
    scoreboard = Scoreboard(results, len(sides), repeats)
    scores, joined = [scoreboard.score(name, pass_at) for name in results], Results.joined(list(results.values()))
    notes = cut_notes(joined.cut_replies())
    if split is None and GameInfo(game).task_count:
        notes.append(f"{name_of(game)} has no test split, so these are all its tasks, also any that training saw.")
    return Evaluated(
        name_of(game), split, tasks, repeats, pass_at, scores, scoreboard.differences(), unscored, notes, steps, joined
    )


def _play_each(
    loaders: dict[str, Callable[[], Policy]], play: Callable[[NamedPolicy], Played]
) -> tuple[dict[str, Played], dict[str, str]]:
    """What each policy played, and for any that could not be played to the end, the cause."""
    played: dict[str, Played] = {}
    unscored: dict[str, str] = {}
    for place, (name, load) in enumerate(loaders.items()):
        try:
            played[name] = play((name, load()))
        except SparringError as error:  # what the others have played, and perhaps paid for, is kept
            if not played and place == len(loaders) - 1:
                raise
            unscored[name] = str(error)
    return played, unscored


def _choose_tasks(
    game: Game, split: str | None, policies: Sequence[Any]
) -> tuple[Game, str | None, Sequence[int] | None]:
    """The game on its split, that split's name, and the numbers of its tasks if they are only part of the list."""
    splits = getattr(game, "splits", ())
    if (split or "test") in splits:
        return on_split(game, split), split or "test", None
    shares = [share for spec in policies if (share := _held_out_by(spec, game))]
    if (split or shares) and (parts := hold_out(game, min(shares, default=HOLD_OUT))):
        chosen = {"test": parts.test, "validation": parts.validation}.get(split or "test")
        if chosen:
            return game, split or "test", chosen
    return on_split(game, split), None, None


def _held_out_by(spec: Any, game: Game) -> float:
    """The share of the game's tasks that this run held out, or 0 if it is no run that was trained on the game."""
    name = split_call(str(spec))[0] if isinstance(spec, str | Path) else ""
    if not name or name.partition(":")[0] in registry.names("policy") or not (checkpoint := find_checkpoint(name)):
        return 0.0
    config = checkpoint.manifest.get("config", {})
    trained_on = config["game"] if isinstance(config.get("game"), list) else [config.get("game", "")]
    if not any(_is_game(table if isinstance(table, dict) else {"kind": table}, game) for table in trained_on):
        return 0.0
    return config.get("evaluate", {}).get("hold_out", 0.0)


def _is_game(table: dict[str, Any], game: Game) -> bool:
    """A task is known by its rows or their file, and any other game by its class."""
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


def _sides_and_others(game: Game, opponent: Any) -> tuple[list[list[str]], dict[str, Any]]:
    """The agents that the policy plays at a time, and the policies of all the others."""
    players = players_of(game)
    if len(players) == 1 and opponent is not None:
        raise SparringError(f"{name_of(game)} has one player, so there is no seat for an opponent.")
    if len(players) == 1 or (opponent is None and scoring_of(game) == "team"):
        return [players], load_npcs(game)
    name, policy = load_named_policy("random" if opponent is None else opponent, game)
    return [[agent] for agent in players], dict.fromkeys(players, (f"{name} as opponent", policy)) | load_npcs(game)


def _loaders(specs: Sequence[Any], game: Game) -> dict[str, Callable[[], Policy]]:
    """Each policy is made now, so that a bad one is found before any plays. Of several models, none is kept."""
    loaders: dict[str, Callable[[], Policy]] = {}
    for place, spec in enumerate(specs, 1):
        name, policy = load_named_policy(spec, game)
        name = f"{name} #{place}" if name in loaders else name
        if len(specs) > 1 and isinstance(policy, Trainable) and policy is not spec:
            loaders[name] = partial(_load_again, spec, game)
            del policy
            gc.collect()
        else:
            loaders[name] = partial(load_policy, policy)
    return loaders


def _load_again(spec: Any, game: Game) -> Policy:
    gc.collect()  # a model refers to itself, so the last one may still be there
    return load_policy(spec, game)


def _labelled(table: _Table, name: str, first_episode: int) -> _Table:
    """One policy's table with its name, and with episode numbers of its own.

    All policies play under the same episode numbers, which give them the same random draws.
    """
    if not len(table):
        return table
    return table.with_columns({"episode": table["episode"] + first_episode, "evaluated": [name] * len(table)})
