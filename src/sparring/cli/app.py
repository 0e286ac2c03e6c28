"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import dataclasses
import gc
import io
import logging
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import sparring
from sparring.cli import display
from sparring.cli.credit import audit, credit
from sparring.cli.crossplay import crossplay
from sparring.cli.eval import evaluate, population, probe
from sparring.cli.listing import list_
from sparring.cli.options import Columns, Force, GameName, Json, PolicyNames, keywords
from sparring.cli.play import check, play
from sparring.cli.rate import arena, rate
from sparring.cli.serve import serve
from sparring.cli.streams import exit_bounded, guarded
from sparring.cli.train import compare, export, recipe, train
from sparring.core.errors import SparringError, extras_explained
from sparring.core.limits import LIMITS, set_limits

app = typer.Typer(
    help="Train, steer and rate agents in multi-turn games, and check the result against exact answers.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        display.print_text(f"sparring {sparring.__version__}")
        raise typer.Exit


@app.callback()
def _shared(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help=f"Change a limit: {', '.join(LIMITS)}. May be repeated.")
    ] = None,
) -> None:
    """Holds the flags that come before a command."""
    set_limits(limit or ())


def exploit(
    game: GameName,
    policies: PolicyNames,
    max_states: Annotated[int, typer.Option(min=1, help="Refuse a game with more states.")] = 1_000_000,
    as_json: Json = False,
) -> None:
    """Compute a policy's exact exploitability and NashConv."""
    result = sparring.exploit(game, *policies, max_states=max_states)
    if as_json:
        display.print_json(dataclasses.asdict(result))
        return
    display.print_text(f"Exploitability {result.exploitability:.4f} (NashConv {result.nash_conv:.4f})")
    display.print_by_agent(["value", "gain from a best response"], [result.values, result.gains])


def report(
    path: Annotated[
        Path,
        typer.Argument(help="A run, comparison or arena, live or not; a log or results; or audit's or rate's --json."),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="By default a folder's report.html, or a file's name with .html.")
    ] = None,
    columns: Columns = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Slice by this field of the tasks; may be repeated.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Picks the episodes that are shown, if there are too many.")] = 0,
    force: Force = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep the page of a run, a comparison or an arena current until it ends.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page with curves, rankings and episodes, which works offline."""
    written = sparring.report(path, **keywords(locals(), "path"))
    if as_json:
        display.print_json(vars(written))
        return
    display.print_text("\n".join([*(f"Warning: {warning}" for warning in written.warnings), f"Report: {written.path}"]))


_COMMANDS: list[Callable[..., None]] = [train, play, check, evaluate, population, exploit, credit, audit, compare]
_COMMANDS += [probe, rate, arena, crossplay, report, export, serve, list_, recipe]
for _command in _COMMANDS:  # in the order of --help
    app.command({"evaluate": "eval", "list_": "list"}.get(_command.__name__))(guarded(_command))


@exit_bounded()
def main() -> None:
    gc.set_threshold(20_000)  # importing torch makes a million objects, and none is garbage
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name from a file may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("sparring").addHandler(display.Notices())
    try:
        with extras_explained():
            app(prog_name="sparring")
    except SparringError as error:
        display.print_text(f"Error: {error}", error=True)
        sys.exit(2)
    except MemoryError:
        display.print_text("Error: Out of memory. Give it less at once, or lower a limit that you raised.", error=True)
        sys.exit(2)
    except Exception:  # Python would print the same, but with any secret that the message holds
        display.print_text(traceback.format_exc().rstrip(), error=True)
        sys.exit(1)
