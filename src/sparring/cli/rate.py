"""The commands that rank policies: `rate` and `arena`."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.rate import Rated


Method = Annotated[str | None, typer.Option(help="A name from `sparring list ratings`. By default bradley-terry.")]
Anchor = Annotated[
    str | None, typer.Option(metavar="NAME[=RATING]", help="Fix this agent's rating, by default at 1000.")
]


def rate(
    file: Annotated[
        Path, typer.Argument(help="Matches, votes, scores, payoffs or results; an arena's or a run's folder.")
    ],
    method: Method = None,
    settings: options.Settings = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="OURS=THEIRS", help="Name a column, as in a=challenger; may be repeated."),
    ] = None,
    outcomes: Annotated[
        list[str] | None,
        typer.Option("--outcome", metavar="VALUE=MEANING", help="Say that a value means a, b, draw or skip."),
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Rate only this column or task of scores. * stands for any text."),
    ] = None,
    higher: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Higher is better in this one.")] = None,
    lower: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Lower is better in this one.")] = None,
    anchor: Anchor = None,
    max_agents: Annotated[int, typer.Option(help="Refuse more.")] = 10_000,
    max_matches: Annotated[int, typer.Option(help="The most that are made from scores or votes.")] = 30_000_000,
    max_pairs: Annotated[int, typer.Option(help="The most pairs whose records --json holds.")] = 50_000,
    as_json: options.Json = False,
) -> None:
    """Rank agents from results, with confidence intervals and diagnostics."""
    given = options.keywords(locals(), "file")
    given["outcomes"] = options.parse_pairs("--outcome", "VALUE=MEANING, as in resigned=b", outcomes, str.rpartition)
    _print_rating(sparring.rate(file, **given), as_json=as_json)


def _as_saved(rated: "Rated") -> dict[str, Any]:
    from sparring.runs.saved import stamped

    found = {key: value for key, value in vars(rated).items() if key != "results"}
    found["ranking"] = [vars(line) for line in rated.ranking]
    found["first_seat"] = vars(rated.first_seat) if rated.first_seat else None
    found["head_to_head"] = {a: {b: vars(x) for b, x in row.items()} for a, row in rated.head_to_head.items()}
    found["records"] = rated.records and {x.name: getattr(rated.records, x.name) for x in fields(rated.records)}
    return stamped("rating", found)


def _print_rating(rated: "Rated", *, as_json: bool) -> None:
    if as_json:
        display.print_json(_as_saved(rated))
        return
    display.print_text(f"Read as: {rated.format}.\nRated by {rated.method}: {rated.unit}.\n")
    digits = 1 if rated.unit.startswith("Elo") else 3

    def number(value: float | None, places: int = digits) -> str | None:
        return None if value is None else f"{value:z.{places}f}"

    several = rated.ranking[-1].component > 0
    rows: list[dict[str, Any]] = [
        {
            "group": line.component + 1 if several else None,
            "rank": line.rank,
            "agent": line.name,
            "rating": number(line.rating),
            "interval": None if line.low is None else f"[{number(line.low)}, {number(line.high)}]",
            "games": number(line.games, 0),
            "mean return": number(line.mean_return, 3),
            "tokens per win": number(line.tokens_per_win, 0),
            "clear of next": {True: "yes", False: "no", None: None}[line.above_next],
        }
        for line in rated.ranking
    ]
    titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    display.print_table(titles, [[row[title] for title in titles] for row in rows])
    display.print_figures("\nAlso fitted", {key: x for key, x in rated.details.items() if isinstance(x, float)})
    for place, note in enumerate(rated.notes):
        display.print_text(("" if place else "\n") + f"Note: {note}")


def arena(
    games: Annotated[str | None, typer.Argument(help="One game, or several with commas between.")] = None,
    policies: Annotated[
        list[str] | None, typer.Argument(help="Two or more: random, RUN@best, api:MODEL@URL...")
    ] = None,
    budget: Annotated[int | None, typer.Option(help="How many games in all, earlier ones included.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder in which it is saved.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Go on with the arena in this folder.")] = None,
    add: Annotated[list[str] | None, typer.Option(help="A policy that joins; may be repeated.")] = None,
    schedule: Annotated[
        str | None, typer.Option(help="round-robin (the default), active(top=3, stop=0.95), uniform or ucb.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="Which of the games' sets of tasks. By default test.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same games. By default 0.")] = None,
    method: Method = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the rating method.")
    ] = None,
    anchor: Anchor = None,
    retries: Annotated[int | None, typer.Option(help="As in play, like the next four.")] = None,
    invalid: str | None = None,
    max_turns: int | None = None,
    timeout: float | None = None,
    at_once: int | None = None,
    max_cost: options.MaxCost = None,
    workers: options.Workers = 0,
    cluster: options.Cluster = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Run a tournament: schedule matches, play them with the seats swapped, and rate the policies."""
    given = options.keywords(locals(), "games", "policies")
    with display.exit_if_interrupted(), display.counted_progress("game") as progress:
        found = sparring.arena(games, *policies or (), progress=progress, **given)
    _print_rating(found, as_json=as_json)
    if not as_json:
        settled = ", after which the top was settled" if found.settled else ""
        saved = f" Saved in {found.path}." if found.path else ""
        display.print_text(f"\n{found.games:,} of {found.budget:,} games were played{settled}.{saved}")
        display.print_figures("Used", found.usage)
