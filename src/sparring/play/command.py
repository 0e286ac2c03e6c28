from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparring.core.seeding import derive
from sparring.distributed.scope import using_workers
from sparring.games import load_game
from sparring.games.base import npcs_of
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.runner import run
from sparring.play.tabulation import Played
from sparring.policies.api.budget import spending_limit
from sparring.policies.loading import load_policy_mapping
from sparring.tables.io import output_table


def play(
    game: Any,
    *policies: Any,
    episodes: int = 100,
    group_size: int = 1,
    seed: int = 0,
    invalid: str = "forfeit",
    retries: int = 0,
    max_turns: int = 10_000,
    timeout: float = 300.0,
    at_once: int = 4096,
    max_cost: float | None = None,
    workers: int = 0,
    cluster: str | None = None,
    out: str | Path | None = None,
    force: bool = False,
    progress: Callable[[int], None] = lambda episodes: None,
) -> Played:
    """Play episodes of a game, with one policy in every seat or one for each.

    Args:
        game: A name such as `kuhn`, or a game.
        policies: Names such as `random` or `RUN@best`, policies, or functions of a view.
        episodes: How many to play.
        group_size: How many episodes share one deal.
        seed: The same seed gives the same episodes.
        invalid: What follows an invalid action once `retries` are used up: `forfeit` or a `random` move.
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
    rollout_config = RolloutConfig.of(
        invalid=invalid, retries=retries, max_turns=max_turns, timeout=timeout, at_once=at_once
    )
    with output_table(out, force=force) as target:
        game = load_game(game)
        specs = episode_specs([(game, load_policy_mapping(policies, game))], episodes, group_size, derive(seed, "play"))
        specs = [spec._replace(features=True) for spec in specs]
        with spending_limit(max_cost), using_workers(workers, cluster):
            played = run(specs, rollout_config, progress)
    if target:
        played.steps.write(target, force=force)
    return replace(played, cast=tuple(npcs_of(game)))
