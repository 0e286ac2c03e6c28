import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import Evaluated, Score


def evaluate(
    game: options.GameName,
    policies: Annotated[list[str], typer.Argument(help="Each is scored: random, hf:NAME, api:MODEL@URL, RUN@best...")],
    split: Annotated[str | None, typer.Option(help="Which of the game's sets of tasks. By default test.")] = None,
    repeats: Annotated[int, typer.Option(help="How often each task is played from each seat.")] = 1,
    tasks: Annotated[int | None, typer.Option(help="By default all of a fixed list, or else 100 seeds.")] = None,
    opponent: Annotated[str | None, typer.Option(help="By default random; in a team game, the policy itself.")] = None,
    pass_at: Annotated[float, typer.Option(help="The least return that is a pass.")] = 1.0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same tasks and luck.")] = 0,
    out: options.StepsFile = None,
    retries: options.Retries = 0,
    invalid: options.Invalid = "forfeit",
    max_turns: options.MaxTurns = 10_000,
    timeout: options.Timeout = 300.0,
    at_once: options.AtOnce = 4096,
    max_cost: options.MaxCost = None,
    workers: options.Workers = 0,
    cluster: options.Cluster = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Score policies on the same held-out tasks, with pass^k and paired differences."""
    given: dict[str, Any] = {"split": split, "repeats": repeats, "tasks": tasks, "opponent": opponent, "seed": seed}
    given |= {"pass_at": pass_at, "out": out, "force": force, "max_cost": max_cost, "at_once": at_once}
    given |= {"retries": retries, "invalid": invalid, "max_turns": max_turns, "timeout": timeout}
    given |= {"workers": workers, "cluster": cluster}
    with display.counted_progress("episode") as progress:
        found = sparring.eval(game, *policies, progress=progress, **given)
    if as_json:
        figures = {name: value for name, value in vars(found).items() if name not in ("steps", "results")}
        lists = {name: [*map(dataclasses.asdict, figures[name])] for name in ("policies", "differences")}
        display.print_json(figures | lists)
    else:
        _print(found)
    for name, cause in found.unscored.items():
        display.print_text(f"Error: {name} was not scored. {cause}", error=True)
    if found.unscored:
        raise typer.Exit(1)


def _print(found: "Evaluated") -> None:
    which = f"{found.split} " if found.split else ""
    display.print_text(f"{found.game}: {found.tasks} {which}task(s), {found.repeats} time(s) each.")
    ks = sorted({1, found.repeats})
    display.print_table(
        ["policy", "mean return", *(f"pass^{k}" for k in ks)],
        [[score.policy, score.mean_return, *map(score.pass_k.get, ks)] for score in found.policies],
    )
    for score in found.policies:
        _print_details(score)
    display.print_text("")
    for pair in found.differences:
        gap = pair.difference
        detail = f" {pair.first} less {pair.second}: {gap} on {gap.samples} task(s)." if gap else ""
        display.print_text(pair.verdict + detail)
    display.print_text(f"Brackets hold 95% intervals over tasks. A pass is a return of at least {found.pass_at:g}.")
    if len(found.differences) > 1:
        display.print_text(f"The verdicts allow for there being {len(found.differences)} pairs.")
    for note in found.notes:
        display.print_text(f"Note: {note}")


def _print_details(score: "Score") -> None:
    ends = ", ".join(f"{count} {outcome}" for outcome, count in score.outcomes.items() if count)
    display.print_text(f"\n{score.policy}\n  Episodes: {ends}. Invalid moves: {score.invalid_rate:.1%}.")
    for cause, count in list(score.failures.items())[:3]:
        display.print_text(f"  {count} failed, which the intervals allow for: {cause}")
    for cause, count in list(score.forfeits.items())[:3]:
        display.print_text(f"  {count} forfeit: {cause}")
    if len(score.pass_k) > 2:
        display.print_figures("  pass^k", {f"k={k}": figure.mean for k, figure in score.pass_k.items()})
    display.print_figures("  Mean of the game's metrics", score.metrics)
    display.print_figures("  Used", score.usage)
    display.print_figures("  Used by the other seats", score.others_usage)
