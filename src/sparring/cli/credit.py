from pathlib import Path
from typing import Annotated

import typer

import sparring
from sparring.cli import display
from sparring.cli.completion import names_of
from sparring.cli.options import Columns, Force, Json, Settings, parse_columns
from sparring.specs import parse_assignment


def credit(
    file: Annotated[
        list[Path],
        typer.Argument(
            help="A step table, conversations, or a log of verl, TRL, verifiers, tau-bench, Inspect or NeMo Gym. "
            "Its shards may be several files, a folder or a pattern."
        ),
    ],
    method: Annotated[
        str,
        typer.Option(
            help="A name from `sparring list estimators`, or file.py:Class.", autocompletion=names_of("estimator")
        ),
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write the steps: .parquet, .jsonl, .json, .csv or .tsv.")
    ] = None,
    settings: Settings = None,
    columns: Columns = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Add advantages to a log, and count the groups that give no signal."""
    changes = dict(map(parse_assignment, settings or ()))
    result = sparring.credit(file, method, settings=changes, columns=parse_columns(columns), out=out, force=force)
    if as_json:
        display.print_json({key: value for key, value in vars(result).items() if key != "steps"})
        return
    lines = [
        f"Read as: {result.format}",
        f"Rows: {result.rows:,}",
        f"Episodes: {result.episodes:,} ({result.failed_episodes:,} failed, {result.truncated_episodes:,} truncated)",
        f"Groups: {result.groups:,} ({result.groups_without_signal:,} without signal)",
        *result.notes,
        f"Steps: {out}" if out else "To save the advantages, add -o FILE.",
    ]
    display.print_text("\n".join(lines))
