from pathlib import Path
from typing import Annotated, Any

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import Cluster, Columns, Force, Json, MaxCost, RecipeName, Settings, Workers, parse_columns
from sparring.specs import parse_assignment


def train(
    recipe: RecipeName = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder of the new run.")] = None,
    settings: Settings = None,
    columns: Columns = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set seed=N.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with the run in this folder.")] = None,
    max_cost: MaxCost = None,
    workers: Workers = 0,
    cluster: Cluster = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a policy by self-play, or from data."""
    from sparring.learn.data_parallel import lead_or_follow

    lead_or_follow()  # before anything is printed
    changes = dict(map(parse_assignment, settings or ())) | ({} if max_cost is None else {"max_cost": max_cost})
    given: dict[str, Any] = {"columns": parse_columns(columns), "seed": seed, "resume": resume, "force": force}
    given |= {"workers": workers, "cluster": cluster}
    with display.exit_if_interrupted(), display.training_progress() as progress:
        trained = sparring.train(recipe, out=out, settings=changes, progress=progress, **given)
    if as_json:
        display.print_json(trained.metrics)
        return
    display.print_training(trained.history)
    display.print_text(f"Run: {trained.path}\nReport: {trained.path / 'report.html'}")
