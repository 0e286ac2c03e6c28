"""The command `crossplay`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import CrossPlay, Returns


@options.with_play_options
def crossplay(
    game: options.GameName,
    policies: Annotated[list[str], typer.Argument(help="Two or more: RUN, RUN@best, hf:NAME, api:MODEL@URL...")],
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="AGENT", help="An agent that the row plays; may be repeated. By default the first."),
    ] = None,
    split: options.Split = None,
    repeats: Annotated[int, typer.Option(help="How often each pairing plays each task.")] = 1,
    tasks: options.Tasks = None,
    greedy: options.Greedy = False,
    seed: options.TaskSeed = 0,
    out: options.StepsFile = None,
    force: options.Force = False,
    as_json: options.Json = False,
    **play_options: Any,
) -> None:
    """Pair every policy with every policy: the matrix of returns, and the gap between self-play and cross-play."""
    given = options.keywords(locals(), "game", "policies")
    with display.counted_progress("episode") as progress:
        found = sparring.crossplay(game, *policies, progress=progress, **given)
    (_print_json if as_json else _print_crossplay)(found)
    for first, causes in found.unplayed.items():
        for second, cause in causes.items():
            display.print_text(f"Error: {first} with {second} was not scored. {cause}", error=True)
    if found.unplayed:
        raise typer.Exit(1)


def _print_json(found: "CrossPlay") -> None:
    from sparring.runs.saved import stamped

    def saved(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if name not in ("steps", "results", "values")}

    display.print_json(stamped("crossplay", asdict(replace(found, steps=None, results=None), dict_factory=saved)))


def _print_crossplay(found: "CrossPlay") -> None:
    which = f"{found.split} " if found.split else ""
    display.print_text(
        f"{found.game}: {found.tasks} {which}task(s), {found.repeats} time(s) each{', greedily' * found.greedy}. "
        f"The row plays {', '.join(found.agents)}, and the column {', '.join(found.column_agents)}."
    )
    for returns in filter(None, (found, found.column_returns)):
        _print_returns(returns)
    display.print_text("\nBrackets hold 95% intervals over tasks, for these policies.")
    if found.gap_over_policies:
        display.print_text("The gap over policies is for others that are made in the same way, such as more seeds.")
    display.print_figures("Episodes", found.outcomes)
    for cause, count in list(found.failures.items())[:3]:
        display.print_text(f"  {count} failed, which the intervals allow for: {cause}")
    display.print_text(f"Invalid actions: {found.invalid_rate:.1%}")
    display.print_figures("Used", found.usage)
    display.print_notes(found.notes)


def _print_returns(returns: "Returns") -> None:
    display.print_text(f"\nMean return of {', '.join(returns.agents)}:")
    display.print_table(["", *returns.matrix], [[name, *row.values()] for name, row in returns.matrix.items()])
    figures = {"self-play": returns.self_play, "cross-play": returns.cross_play, "gap": returns.gap}
    display.print_text("")
    for name, figure in (figures | {"gap over policies": returns.gap_over_policies}).items():
        if figure:
            display.print_text(f"{name:<19}{figure}")
