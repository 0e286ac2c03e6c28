from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparring import catalogue
from sparring.errors import SparringError
from sparring.games import load_game
from sparring.play.episode import Referee
from sparring.play.runner import Played, plan, run
from sparring.policies.loading import load_seats
from sparring.seeds import derive
from sparring.tables.storage import check_target


def play(
    game: Any,
    *policies: Any,
    episodes: int = 100,
    group_size: int = 1,
    seed: int = 0,
    invalid: str = "forfeit",
    retries: int = 0,
    max_turns: int = 10_000,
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
        invalid: What follows an invalid move once `retries` are used up: `forfeit` or a `random` move.
        retries: How often an agent may try again after an invalid move.
        max_turns: An episode is truncated after this many decisions.
        out: Where to write the steps, as .parquet, .jsonl or .csv.
        force: Replace `out` if it exists.
        progress: Told how many more episodes have finished.
    """
    try:
        referee = Referee.model_validate({"invalid": invalid, "retries": retries, "max_turns": max_turns})
    except ValidationError as error:
        raise SparringError(catalogue.explain(error)) from error
    if out is not None:
        check_target(Path(out), force=force)
    game = load_game(game)
    plans = plan([(game, load_seats(policies, game))], episodes, group_size, derive(seed, "play"))
    played = run(plans, referee, progress)
    if out is not None:
        played.steps.write(out, force=force)
    return played
