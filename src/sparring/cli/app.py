"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import sparring
from sparring.cli import display
from sparring.cli.audit import audit
from sparring.cli.compare import compare
from sparring.cli.credit import credit
from sparring.cli.options import Force, GameName, Json, Settings
from sparring.errors import SparringError, extras_explained
from sparring.specs import parse_assignment

app = typer.Typer(
    help="Train agents by self-play, and check the result against exact answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

PolicyNames = Annotated[
    list[str], typer.Argument(help="One for all seats, or one each: random, mcts:100, cfr, hf:NAME, RUN@best, ...")
]


@app.command()
def train(
    recipe: Annotated[str | None, typer.Argument(help="A name from `sparring list recipes`, or a TOML file.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder of the new run.")] = None,
    settings: Settings = None,
    seed: Annotated[int | None, typer.Option(help="Short for --set seed=N.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with the run in this folder.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a policy by self-play."""
    changes = dict(map(parse_assignment, settings or ()))
    with display.exit_if_interrupted(), display.training_progress() as progress:
        trained = sparring.train(
            recipe, out=out, settings=changes, seed=seed, resume=resume, force=force, progress=progress
        )
    if as_json:
        display.print_json(trained.metrics)
        return
    display.print_training(trained.history)
    display.print_text(f"Run: {trained.path}\nReport: {trained.path / 'report.html'}")


@app.command()
def play(
    game: GameName,
    policies: PolicyNames,
    episodes: Annotated[int, typer.Option(help="How many to play.")] = 100,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Write the steps: .parquet, .jsonl, .csv...")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    group_size: Annotated[int, typer.Option(help="How many episodes share one deal.")] = 1,
    retries: Annotated[int, typer.Option(help="How often an agent may try again after an invalid move.")] = 0,
    invalid: Annotated[str, typer.Option(help="What follows then: forfeit, or a random move.")] = "forfeit",
    max_turns: Annotated[int, typer.Option(help="Truncate an episode after this many decisions.")] = 10_000,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Play episodes, and show each agent's mean return."""
    options: dict[str, Any] = {"group_size": group_size, "retries": retries, "invalid": invalid, "max_turns": max_turns}
    with display.episode_progress(episodes) as progress:
        played = sparring.play(
            game, *policies, episodes=episodes, seed=seed, out=out, force=force, progress=progress, **options
        )
    agents = played.results.split("agent")
    columns = {
        "policies": {agent: own["policy"][0] for agent, own in agents.items()},
        "returns": played.returns,
        "standard_errors": {agent: own.standard_error() for agent, own in agents.items()},
        "invalid_rates": {agent: own.invalid_rate() for agent, own in agents.items()},
    }
    outcomes = {outcome: len(part) // len(agents) for outcome, part in played.results.split("outcome").items()}
    if as_json:
        display.print_json({"episodes": episodes, "outcomes": outcomes, **columns})
        return
    display.print_by_agent(["policy", "mean return", "standard error", "invalid rate"], list(columns.values()))
    display.print_text("Episodes: " + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))


@app.command()
def exploit(
    game: GameName,
    policies: PolicyNames,
    max_states: Annotated[int, typer.Option(min=1, help="Refuse a game with more states.")] = 1_000_000,
    as_json: Json = False,
) -> None:
    """Compute a policy's exact distance from equilibrium."""
    result = sparring.exploit(game, *policies, max_states=max_states)
    if as_json:
        display.print_json(dataclasses.asdict(result))
        return
    display.print_text(f"Exploitability {result.exploitability:.4f} (NashConv {result.nash_conv:.4f})")
    display.print_by_agent(["value", "gain from a best response"], [result.values, result.gains])


app.command()(credit)
app.command()(audit)
app.command()(compare)


@app.command("list")
def list_(
    kind: Annotated[
        str | None, typer.Argument(help="games, policies, estimators, losses, learners or recipes.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the catalogue, with parameters."""
    (display.print_json if as_json else display.print_catalogue)(sparring.list(kind))


def main() -> None:
    logging.getLogger("sparring").addHandler(display.Notices())
    try:
        with extras_explained():
            app(prog_name="sparring")
    except SparringError as error:
        display.print_text(f"Error: {error}", error=True)
        sys.exit(2)
