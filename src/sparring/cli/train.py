"""The commands about training: `train`, `recipe`, `compare` and `export`."""

import dataclasses
import json
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import (
    Cluster,
    Columns,
    Force,
    Json,
    MaxCost,
    RecipeName,
    Settings,
    Workers,
    keywords,
    names_of,
)
from sparring.core.errors import SparringError, unknown
from sparring.core.specs import anchored, parse_alternatives, texts_in
from sparring.distributed.ranks import rank, together

if TYPE_CHECKING:
    from sparring.learn import Compared


@together(reraise=False)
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
    """Train a policy on a task or a game, or from data."""
    given = keywords(locals(), "max_cost")
    if max_cost is not None:
        given.setdefault("settings", {})["max_cost"] = max_cost
    with display.exit_if_interrupted(), display.training_progress() as progress:
        trained = sparring.train(progress=progress, **given)
    if rank() > 0:
        return
    if as_json:
        display.print_json(trained.metrics)
        return
    display.print_training(trained.history)
    display.print_text(f"Run: {trained.path}\nReport: {trained.path / 'report.html'}")


def recipe(
    name: Annotated[str, typer.Argument(help="One from `sparring list recipes`.", autocompletion=names_of("recipe"))],
    as_json: Json = False,
) -> None:
    """Print a recipe that ships, with its comments, to start your own from."""
    from sparring.core.registry import recipes

    shipped = recipes()
    if name not in shipped:
        raise unknown("recipe", name, shipped)
    text = shipped[name].read_text("utf-8")
    for value in texts_in(tomllib.loads(text)):  # a file that ships beside the recipe will not be beside its copy
        if (found := anchored(value, shipped[name].parent)) != value:
            text = text.replace(f'"{value}"', json.dumps(found, ensure_ascii=False))
    if as_json:
        display.print_json(tomllib.loads(text))
    else:
        display.print_text(text.removesuffix("\n"))


@together(reraise=False)
def compare(
    recipe: RecipeName = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="The values to try for a setting; may be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder of the new comparison.")] = None,
    seeds: Annotated[int | None, typer.Option(help="How many runs each variant gets; 3 by default.")] = None,
    settings: Settings = None,
    seed: Annotated[int | None, typer.Option(help="The first seed; short for --set seed=N.")] = None,
    metric: Annotated[str | None, typer.Option(help="What to compare; by default the evaluation's score.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with the comparison in this folder.")] = None,
    max_cost: MaxCost = None,
    workers: Workers = 0,
    cluster: Cluster = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a recipe over a grid of settings and seeds, and compare the results."""
    given = keywords(locals())
    given["vary"] = _parse_grid(vary or [])
    with display.exit_if_interrupted(), display.training_progress() as progress:
        compared = sparring.compare(progress=progress, **given)
    if rank() > 0:
        return
    if as_json:
        display.print_json(dataclasses.asdict(compared))
    else:
        _print_comparison(compared)


def _parse_grid(texts: list[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for key, values in map(parse_alternatives, texts):
        if key in grid:
            raise SparringError(f"{key} is varied twice. Give all of its values at once: --vary {key}=a,b.")
        grid[key] = values
    return grid


def _print_comparison(compared: "Compared") -> None:
    """Two narrow tables, since one wide table would fold its numbers in 80 columns."""
    count, variants = len(compared.seeds), compared.variants
    seeds = f"{count} seeds, with 95% intervals" if count > 1 else "1 seed"
    display.print_text(
        f"{compared.metric} over {seeds}" + (f"; {compared.better} is better" if compared.better else "")
    )
    tables = {
        "final": [[variant.name, variant.final, variant.final_difference] for variant in variants],
        "average": [[variant.name, variant.average, variant.average_difference] for variant in variants],
    }
    for title, rows in tables.items():
        display.print_text("")
        display.print_table(["variant", title, "minus the first"], rows)
    display.print_text("\n".join(["", *compared.findings, f"Report: {compared.path / 'report.html'}"]))


def export(
    run: Annotated[str, typer.Argument(help="RUN, RUN@best or RUN@120; of several roles, RUN(role=NAME).")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder of the model.")],
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole model, with the adapter merged in.")] = False,
    quote_prompt: Annotated[
        bool, typer.Option("--quote-prompt", help="Show a prompt from training in the card.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a trained language model as a folder that Transformers loads, with a model card."""
    exported = sparring.export(**keywords(locals()))
    if as_json:
        display.print_json(dataclasses.asdict(exported))
        return
    display.print_text(f"{'Adapter' if exported.adapter else 'Model'} of update {exported.update}: {exported.path}")
    if exported.adapter and (exported.path / "inputs").is_dir():
        display.print_text("It has a copy of its base in inputs/. For one model that loads anywhere, add --merge.")
