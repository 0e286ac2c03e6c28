import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.learn import Probed


def probe(
    game: options.GameName,
    policy: Annotated[str, typer.Argument(help="Such as RUN, bot:tit-for-tat, hf:NAME or api:MODEL@URL.")],
    episodes: Annotated[int | None, typer.Option(help="For each sampled meeting. By default up to 200.")] = None,
    updates: Annotated[
        int | None, typer.Option(help="Train a best response this long. By default 100, where that is cheap.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    max_states: Annotated[int, typer.Option(min=1, help="Sample a game with more states.")] = 20_000,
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
    """Score a policy against itself, the game's reference players, and a best response."""
    given: dict[str, Any] = {"episodes": episodes, "updates": updates, "seed": seed, "max_states": max_states}
    given |= {"retries": retries, "invalid": invalid, "max_turns": max_turns, "timeout": timeout, "at_once": at_once}
    given |= {"workers": workers, "cluster": cluster}
    with display.counted_progress("step") as progress:
        found = sparring.probe(game, policy, max_cost=max_cost, progress=progress, **given)
    if as_json:
        display.print_json(dataclasses.asdict(found))
    else:
        _print(found)


def _print(found: "Probed") -> None:
    def shown(mean: float | None, error: float | None = None) -> str | None:
        return None if mean is None else f"{mean:z.2f}" + ("" if error is None else f" ± {error:.2f}")

    how = "computed exactly" if found.exact else "± one standard error"
    display.print_text(f"{found.game}: reward per round, over {found.rounds} round(s), {how}.")
    rows = [["itself", *[shown(found.self, found.self_stderr)] * 2]]
    rows += [[name, shown(x.own, x.own_stderr), shown(x.other, x.other_stderr)] for name, x in found.against.items()]
    rows += [[f"best response ({found.found_by})", None, shown(found.best_response)]] if found.found_by else []
    display.print_table(["against", "own", "other"], rows)
    if found.strategy:
        display.print_text("")
        moves = [", ".join(f"{move} {p:.2f}" for move, p in own.items()) for own in found.strategy.values()]
        display.print_table(["observation", "moves"], list(zip(found.strategy, moves, strict=True)))
        display.print_text(
            f"It plays like {found.resembles}." if found.resembles else "It plays like none of the bots."
        )
    for note in found.notes:
        display.print_text(f"Note: {note}")
