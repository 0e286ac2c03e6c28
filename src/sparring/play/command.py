"""The `play` command, and the options that it shares with `eval`, `population` and `probe`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack

from sparring.core.seeding import derive
from sparring.games import load_game
from sparring.games.base import npcs_of
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.executor import using_workers
from sparring.play.runner import run
from sparring.play.tabulation import Played
from sparring.policies.api.budget import spending_limit
from sparring.policies.loading import load_policy_mapping
from sparring.tables.io import output_table

P = ParamSpec("P")
T = TypeVar("T")
_DEFAULTS = RolloutConfig().model_dump() | {"max_cost": None, "workers": 0, "cluster": None}


class PlayOptions(TypedDict, total=False):
    """The keywords of every command that plays episodes. `play` describes them."""

    invalid: str
    retries: int
    max_turns: int
    timeout: float
    at_once: int
    max_cost: float | None
    workers: int
    cluster: str | None


def takes_play_options(command: Callable[P, T]) -> Callable[P, T]:
    """Spell out a command's `**options` in its signature, so that `help` shows them and any other is refused."""
    declared = signature(command)
    own = [parameter for parameter in declared.parameters.values() if parameter.kind != Parameter.VAR_KEYWORD]
    shared = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=_DEFAULTS[name], annotation=hint)
        for name, hint in PlayOptions.__annotations__.items()
    ]
    public = declared.replace(parameters=own + shared)

    @wraps(command)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        public.bind(*arguments, **keywords)
        return command(*arguments, **keywords)

    checked.__signature__ = public  # type: ignore[attr-defined]
    return checked


def rollout_config_of(options: PlayOptions) -> RolloutConfig:
    return RolloutConfig.of(**{name: value for name, value in options.items() if name in RolloutConfig.model_fields})


@contextmanager
def budget_and_workers(options: PlayOptions) -> Iterator[None]:
    """Apply the spending limit and the workers to all that is played inside."""
    with spending_limit(options.get("max_cost")), using_workers(options.get("workers", 0), options.get("cluster")):
        yield


@takes_play_options
def play(
    game: Any,
    *policies: Any,
    episodes: int = 100,
    group_size: int = 1,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    progress: Callable[[int], None] = lambda episodes: None,
    **options: Unpack[PlayOptions],
) -> Played:
    """Play episodes of a game, with one policy for all agents or one for each.

    Args:
        game: A name such as `kuhn`, or a game.
        policies: Names such as `random` or `RUN@best`, policies, or functions of a view.
        episodes: How many to play.
        group_size: How many episodes share one seed, and so one task.
        seed: The same seed gives the same episodes.
        invalid: What follows an invalid action once `retries` are used up: `forfeit` or a `random` action.
        retries: How often an agent may try again after an invalid action.
        max_turns: An episode is truncated after this many decisions.
        timeout: A step of the game is given up after so many seconds. 0 waits for ever.
        at_once: The most episodes in progress.
        max_cost: Stop once API policies have spent this much.
        workers: Play on so many Ray workers. The result does not depend on it. 0 plays in this process.
        cluster: The address of a Ray cluster for the workers. Alone, it has one for each GPU, or else each CPU.
        out: Where to write the steps, as .parquet, .jsonl or .csv.
        force: Replace `out` if it exists.
        progress: Told how many more episodes have finished.
    """
    rollout_config = rollout_config_of(options)
    with output_table(out, force=force) as target:
        game = load_game(game)
        specs = episode_specs([(game, load_policy_mapping(policies, game))], episodes, group_size, derive(seed, "play"))
        specs = [spec._replace(features=True) for spec in specs]
        with budget_and_workers(options):
            played = run(specs, rollout_config, progress)
    if target:
        played.steps.write(target, force=force)
    return replace(played, cast=tuple(npcs_of(game)))
