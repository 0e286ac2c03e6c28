import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import Figure, PopulationScore


def population(
    game: Annotated[str, typer.Argument(help="One with two players and bots, such as rrps.")],
    policy: Annotated[str, typer.Argument(help="Such as predictor, bot:greenberg, hf:NAME or RUN@best.")],
    episodes: Annotated[int, typer.Option(help="How many against each bot.")] = 10,
    split: Annotated[str | None, typer.Option(help="Which of the bots: train or test. By default all.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same luck.")] = 0,
    retries: options.Retries = 0,
    invalid: options.Invalid = "forfeit",
    max_turns: options.MaxTurns = 10_000,
    timeout: options.Timeout = 300.0,
    at_once: options.AtOnce = 4096,
    max_cost: options.MaxCost = None,
    workers: options.Workers = 0,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Score a policy against each of a game's bots: return, exploitability and their difference."""
    given: dict[str, Any] = {"episodes": episodes, "split": split, "seed": seed, "max_cost": max_cost}
    given |= {"retries": retries, "invalid": invalid, "max_turns": max_turns, "timeout": timeout, "at_once": at_once}
    given |= {"workers": workers, "cluster": cluster}
    with display.counted_progress("episode") as progress:
        found = sparring.population(game, policy, progress=progress, **given)
    (_print_json if as_json else _print)(found)


def _headlines(found: "PopulationScore") -> dict[str, "Figure"]:
    return {"return": found.mean_return, "exploitability": found.exploitability, "aggregate": found.aggregate}


def _print_json(found: "PopulationScore") -> None:
    content = {name: value for name, value in vars(found).items() if name not in ("mean_return", "results")}
    content |= {name: figure.mean for name, figure in _headlines(found).items()}
    content["intervals"] = {name: [figure.low, figure.high] for name, figure in _headlines(found).items()}
    content["against"] = {bot: dataclasses.asdict(figure) for bot, figure in found.against.items()}
    display.print_json(content)


def _print(found: "PopulationScore") -> None:
    ranked = sorted(found.against.items(), key=lambda pair: -pair[1].mean)
    display.print_table(["bot", "return against it", "episodes"], [[bot, x, x.samples] for bot, x in ranked])
    which = f"{found.split} " if found.split else ""
    display.print_text(f"\n{found.policy} against {len(ranked)} {which}bot(s) of {found.game}, with 95% intervals:")
    for name, figure in _headlines(found).items():
        display.print_text(f"  {name:<16}{figure}")
    display.print_text(f"The naive exploitability is {found.naive_exploitability:z.3f}, against {found.worst_bot}.")
    display.print_figures("Episodes", found.outcomes)
    display.print_text(f"Invalid moves: {found.invalid_rate:.1%}")
    display.print_figures("Used", found.usage)
    for note in found.notes:
        display.print_text(f"Note: {note}")
