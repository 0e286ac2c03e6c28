"""The commands that run a game: `play` and `check`."""

import dataclasses
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import Checked, Problem
    from sparring.tables import Results

_STEPS_SHOWN = 12


@options.with_play_options
def play(
    game: options.GameName,
    policies: options.PolicyNames,
    episodes: Annotated[int, typer.Option(help="How many to play.")] = 100,
    out: options.StepsFile = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    group_size: Annotated[int, typer.Option(help="Rollouts for each seed or task.")] = 1,
    force: options.Force = False,
    as_json: options.Json = False,
    **play_options: Any,
) -> None:
    """Play episodes, and show each player's mean return."""
    given = options.keywords(locals(), "game", "policies")
    with display.counted_progress("episode", episodes) as progress:
        played = sparring.play(game, *policies, progress=progress, **given)
    results, agents = played.results, played.results.split("agent")
    npcs = {agent: agents.pop(agent)["policy"][0].removesuffix(f" as {agent}") for agent in played.cast}
    intervals = {agent: own.return_interval() for agent, own in agents.items()}
    columns: dict[str, Any] = {
        "policies": {agent: own["policy"][0] for agent, own in agents.items()},
        "returns": played.returns,
        "intervals": {agent: [figure.low, figure.high] for agent, figure in intervals.items()},
        "standard_errors": {agent: own.standard_error() for agent, own in agents.items()},
        "invalid_rates": {agent: own.invalid_rate() for agent, own in agents.items()},
    }
    if as_json:
        totals: dict[str, Any] = {"outcomes": results.outcomes(), "forfeits": results.reasons("forfeit")}
        totals |= {"metrics": results.metrics(), "usage": results.usage(), "cut_replies": results.cut_replies()}
        display.print_json({"episodes": sum(results.outcomes().values()), **totals, **columns, "cast": npcs})
        return
    ends = {agent: None if x.high is None else f"[{x.low:z.3f}, {x.high:z.3f}]" for agent, x in intervals.items()}
    shown = [columns["policies"], played.returns, ends, columns["invalid_rates"]]
    display.print_by_agent(["policy", "mean return", "95% interval", "invalid rate"], shown)
    if npcs:
        display.print_text("Non-player agents: " + ", ".join(f"{policy} as {agent}" for agent, policy in npcs.items()))
    _print_totals(results)


def _print_totals(results: "Results") -> None:
    from sparring.tables.results import cut_notes  # NumPy and Arrow are too slow to import for --help

    display.print_text("Episodes: " + ", ".join(f"{count} {name}" for name, count in results.outcomes().items()))
    for cause, count in list(results.reasons("forfeit").items())[:3]:
        display.print_text(f"  {count} forfeit: {cause}")
    display.print_figures("Mean of each metric", results.metrics())
    display.print_figures("Used", results.usage())
    display.print_notes(cut_notes(results.cut_replies()))


def check(
    game: options.GameName,
    episodes: Annotated[int, typer.Option(help="How many to play.")] = 20,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    timeout: Annotated[float, typer.Option(help="A step that takes more seconds hangs. 0: none does.")] = 30.0,
    max_turns: Annotated[int, typer.Option(help="An episode with more decisions never ends.")] = 2000,
    policy: Annotated[str, typer.Option(help="What plays, where random actions do not get far.")] = "random",
    as_json: options.Json = False,
) -> None:
    """Play a game, and report the contracts that it breaks. Exits with 1 if there are any."""
    given = options.keywords(locals())
    with display.counted_progress("episode", episodes) as progress, redirect_stdout(sys.stderr):  # a new game prints
        checked = sparring.check(progress=progress, **given)
    if as_json:
        display.print_json(dataclasses.asdict(checked))
    else:
        _print_check(checked)
    if checked.problems:
        raise typer.Exit(1)


def _print_check(checked: "Checked") -> None:
    for number, problem in enumerate(checked.problems, 1):
        display.print_text(f"{number}. {problem.message}{_where(problem)}\n   Fix: {problem.fix}")
    display.print_notes(checked.notes)
    if horizon := checked.effective_horizon:
        gap = "" if horizon.gap is None else f", with a gap of {horizon.gap:.3g}"
        display.print_text(f"Effective horizon: greedy play on Q_{horizon.depth} of random play is optimal{gap}.")
    count = len(checked.problems)
    played = f" in {checked.episodes} episode{'s' if checked.episodes > 1 else ''}" if checked.episodes else ""
    display.print_text(f"{checked.game}: {count or 'no'} problem{'' if count == 1 else 's'}{played}.")


def _where(problem: "Problem") -> str:
    if problem.seed is None:
        return ""
    steps = [
        " with ".join(f"{agent} {action!r:.100}" for agent, action in actions.items()) for actions in problem.moves
    ]
    if len(steps) > _STEPS_SHOWN:
        steps[_STEPS_SHOWN - 1 : -1] = [f"{len(steps) - _STEPS_SHOWN} more (see --json)"]
    return f"\n   Seen with seed {problem.seed}, " + (f"after {', '.join(steps)}." if steps else "at the start.")
