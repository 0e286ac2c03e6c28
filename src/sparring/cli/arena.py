from pathlib import Path
from typing import Annotated, Any

import typer

import sparring
from sparring.cli import display, options
from sparring.cli.rate import Anchor, Method, show
from sparring.specs import parse_assignment


def arena(
    games: Annotated[str | None, typer.Argument(help="One game, or several with commas between.")] = None,
    policies: Annotated[
        list[str] | None, typer.Argument(help="Two or more: random, RUN@best, api:MODEL@URL...")
    ] = None,
    budget: Annotated[int | None, typer.Option(help="How many games in all, earlier ones included.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder in which it is saved.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with the arena in this folder.")] = None,
    add: Annotated[list[str] | None, typer.Option(help="A policy that joins; may be repeated.")] = None,
    schedule: Annotated[
        str | None, typer.Option(help="round-robin (the default), active(top=3, stop=0.95), uniform or ucb.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="Which of the games' sets of tasks. By default test.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same games. By default 0.")] = None,
    method: Method = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the rating method.")
    ] = None,
    anchor: Anchor = None,
    retries: Annotated[int | None, typer.Option(help="As in play, like the next four.")] = None,
    invalid: str | None = None,
    max_turns: int | None = None,
    timeout: float | None = None,
    at_once: int | None = None,
    max_cost: options.MaxCost = None,
    workers: options.Workers = 0,
    cluster: options.Cluster = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Choose matches, play them with the seats swapped, and rate the policies."""
    given: dict[str, Any] = {"budget": budget, "out": out, "resume": resume, "add": add or (), "schedule": schedule}
    given |= {"split": split, "seed": seed, "method": method, "anchor": anchor, "max_cost": max_cost, "force": force}
    given |= {"retries": retries, "invalid": invalid, "max_turns": max_turns, "timeout": timeout, "at_once": at_once}
    given["settings"] = dict(map(parse_assignment, settings or ()))
    given |= {"workers": workers, "cluster": cluster}
    with display.exit_if_interrupted(), display.counted_progress("game") as progress:
        found = sparring.arena(games, *policies or (), progress=progress, **given)
    show(found, as_json=as_json)
    if not as_json:
        settled = ", after which the top was settled" if found.settled else ""
        saved = f" Saved in {found.path}." if found.path else ""
        display.print_text(f"\n{found.games:,} of {found.budget:,} games were played{settled}.{saved}")
        display.print_figures("Used", found.usage)
