import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import Force, Json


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
    exported = sparring.export(run, out=out, merge=merge, quote_prompt=quote_prompt, force=force)
    if as_json:
        display.print_json(dataclasses.asdict(exported))
        return
    display.print_text(f"{'Adapter' if exported.adapter else 'Model'} of update {exported.update}: {exported.path}")
    if exported.adapter and (exported.path / "inputs").is_dir():
        display.print_text("It has a copy of its base in inputs/. For one model that loads anywhere, add --merge.")
