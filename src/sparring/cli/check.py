import dataclasses
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import Checked, Problem

_MOVES_SHOWN = 12


def check(
    game: options.GameName,
    episodes: Annotated[int, typer.Option(help="How many to play.")] = 20,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    timeout: Annotated[float, typer.Option(help="A step that takes more seconds hangs. 0: none does.")] = 30.0,
    max_turns: Annotated[int, typer.Option(help="An episode with more decisions never ends.")] = 2000,
    policy: Annotated[str, typer.Option(help="What plays, where random moves do not get far.")] = "random",
    as_json: options.Json = False,
) -> None:
    """Play a game, and report the contracts that it breaks. Exits with 1 if there are any."""
    with display.episode_progress(episodes) as progress, redirect_stdout(sys.stderr):  # a new game is full of prints
        checked = sparring.check(
            game, episodes=episodes, seed=seed, timeout=timeout, max_turns=max_turns, policy=policy, progress=progress
        )
    if as_json:
        display.print_json(dataclasses.asdict(checked))
    else:
        _print(checked)
    if checked.problems:
        raise typer.Exit(1)


def _print(checked: "Checked") -> None:
    for number, problem in enumerate(checked.problems, 1):
        display.print_text(f"{number}. {problem.message}{_where(problem)}\n   Fix: {problem.fix}")
    for note in checked.notes:
        display.print_text(f"Note: {note}")
    count = len(checked.problems)
    played = f" in {checked.episodes} episode{'s' * (checked.episodes > 1)}" if checked.episodes else ""
    display.print_text(f"{checked.game}: {count or 'no'} problem{'s' * (count != 1)}{played}.")


def _where(problem: "Problem") -> str:
    if problem.seed is None:
        return ""
    steps = [" with ".join(f"{agent} {move!r:.100}" for agent, move in moves.items()) for moves in problem.moves]
    if len(steps) > _MOVES_SHOWN:
        steps[_MOVES_SHOWN - 1 : -1] = [f"{len(steps) - _MOVES_SHOWN} more (see --json)"]
    return f"\n   Seen with seed {problem.seed}, " + (f"after {', '.join(steps)}." if steps else "at the start.")
