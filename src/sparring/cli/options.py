"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]
GameName = Annotated[str, typer.Argument(help="Such as kuhn, gym:Taxi-v4, file.py:Class or task.toml.")]
Retries = Annotated[int, typer.Option(help="How often an agent may try again after an invalid move.")]
Invalid = Annotated[str, typer.Option(help="What follows then: forfeit, or a random move.")]
MaxTurns = Annotated[int, typer.Option(help="Truncate an episode after this many decisions.")]
Timeout = Annotated[float, typer.Option(help="Fail an episode whose game takes more seconds over a step. 0: never.")]
AtOnce = Annotated[int, typer.Option(help="The most episodes in progress.")]
MaxCost = Annotated[float | None, typer.Option(help="Stop once API policies have spent this much.")]
StepsFile = Annotated[Path | None, typer.Option("--out", "-o", help="Write the steps: .parquet, .jsonl, .csv...")]
PolicyNames = Annotated[
    list[str], typer.Argument(help="One for all seats, or one each: random, mcts:100, cfr, hf:NAME, RUN@best, ...")
]
