"""Arguments and flags that several commands share."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from sparring.core.errors import SparringError
from sparring.core.specs import parse_assignment


def names_of(kind: str) -> Callable[[str], list[str]]:
    """Shell completion from the catalogue. Where nothing matches, the shell offers files."""

    def complete(incomplete: str) -> list[str]:
        from sparring.core import registry

        return [name for name in registry.public_names(kind) if name.startswith(incomplete)]

    return complete


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]
GameName = Annotated[
    str, typer.Argument(help="Such as kuhn, gym:Taxi-v4, file.py:Class or task.toml.", autocompletion=names_of("game"))
]
MaxCost = Annotated[float | None, typer.Option(help="The most that API policies may spend, resumes included.")]
Workers = Annotated[int, typer.Option(help="Spread the work over so many Ray workers. 0: stay in this process.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use this Ray cluster: HOST:PORT, or auto.")]
StepsFile = Annotated[
    Path | None, typer.Option("--out", "-o", help="Write the steps: .parquet, .jsonl, .json, .csv or .tsv.")
]
Split = Annotated[str | None, typer.Option(help="Which of the game's sets of tasks. By default test.")]
Tasks = Annotated[int | None, typer.Option(help="By default all of a fixed list, or else 100 seeds.")]
Greedy = Annotated[bool, typer.Option("--greedy", help="Play the likeliest action: temperature 0.")]
TaskSeed = Annotated[int, typer.Option(help="The same seed gives the same tasks and random draws.")]
RecipeName = Annotated[
    str | None,
    typer.Argument(help="A name from `sparring list recipes`, or a TOML file.", autocompletion=names_of("recipe")),
]
PolicyNames = Annotated[
    list[str],
    typer.Argument(
        help="One for all agents, or one each: random, mcts:100, cfr, hf:NAME, RUN@best, ...",
        autocompletion=names_of("policy"),
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=THEIRS", help="Name a column, as in reward=score; may be repeated."),
]


def _play_options(
    retries: Annotated[int, typer.Option(help="How often an agent may try again after an invalid action.")] = 0,
    invalid: Annotated[str, typer.Option(help="What follows then: forfeit, or a random action.")] = "forfeit",
    max_turns: Annotated[int, typer.Option(help="Truncate an episode after this many decisions.")] = 10_000,
    timeout: Annotated[float, typer.Option(help="Fail an episode whose step takes more seconds. 0: never.")] = 300.0,
    at_once: Annotated[int, typer.Option(help="The most episodes in progress.")] = 4096,
    max_cost: MaxCost = None,
    workers: Workers = 0,
    cluster: Cluster = None,
) -> None: ...


def with_play_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of `PlayOptions`, which it receives as `**play_options`."""
    own = [given for given in signature(command).parameters.values() if given.kind != Parameter.VAR_KEYWORD]
    shared = signature(_play_options)
    vars(command)["__signature__"] = shared.replace(parameters=[*own, *shared.parameters.values()])
    return command


def parse_pairs(flag: str, example: str, given: list[str] | None, split: Any = str.partition) -> dict[str, str]:
    """Parse a flag's KEY=VALUE pairs. Unlike a setting's value, both sides are always text."""
    pairs: dict[str, str] = {}
    for text in given or ():
        key, _, value = (part.strip() for part in split(text, "="))
        if not key or not value:
            raise SparringError(f"Expected {flag} {example}, got {text!r}.")
        if pairs.setdefault(key, value) != value:
            raise SparringError(f"{flag} names {key!r} twice. Keep one.")
    return pairs


def keywords(arguments: Mapping[str, Any], *without: str) -> dict[str, Any]:
    """A command's `locals()` as keywords for its function in the API, whose defaults stand for the unset ones."""
    given = {name: value for name, value in arguments.items() if value is not None and name not in without}
    given |= given.pop("play_options", {})
    if "settings" in given:
        given["settings"] = dict(map(parse_assignment, given["settings"]))
    if "columns" in given:
        given["columns"] = parse_pairs("--column", "OURS=THEIRS, as in reward=score", given["columns"])
    del given["as_json"]
    return given
