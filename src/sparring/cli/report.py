from pathlib import Path
from typing import Annotated

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import Columns, Force, Json, parse_columns


def report(
    path: Annotated[
        Path,
        typer.Argument(help="A run, comparison or arena, live or not; a log or results; or audit's or rate's --json."),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="By default a folder's report.html, or a file's name with .html.")
    ] = None,
    columns: Columns = None,
    seed: Annotated[int, typer.Option(help="Picks the episodes that are shown, if there are too many.")] = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page with curves, rankings and episodes, which works offline."""
    written = sparring.report(path, out=out, columns=parse_columns(columns), seed=seed, force=force)
    if as_json:
        display.print_json(vars(written))
        return
    display.print_text("\n".join([*(f"Warning: {warning}" for warning in written.warnings), f"Report: {written.path}"]))
