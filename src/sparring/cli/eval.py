"""The commands that score a policy: `eval`, `population` and `probe`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import sparring
from sparring.cli import display, options

if TYPE_CHECKING:
    from sparring.arena import Costs, Evaluated, Figure, PopulationScore, Score
    from sparring.learn import Probed

_SLICES_SHOWN = 40  # of one field


@options.with_play_options
def evaluate(
    game: options.GameName,
    policies: Annotated[list[str], typer.Argument(help="Each is scored: random, hf:NAME, api:MODEL@URL, RUN@best...")],
    split: options.Split = None,
    repeats: Annotated[
        int, typer.Option(help="How often each task is played; with several players, from each seat.")
    ] = 1,
    tasks: options.Tasks = None,
    opponent: Annotated[str | None, typer.Option(help="By default random; in a team game, the policy itself.")] = None,
    pass_at: Annotated[float, typer.Option(help="The least return that is a pass.")] = 1.0,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Also score by this field of the tasks; may be repeated.")
    ] = None,
    greedy: options.Greedy = False,
    seed: options.TaskSeed = 0,
    out: options.StepsFile = None,
    force: options.Force = False,
    as_json: options.Json = False,
    **play_options: Any,
) -> None:
    """Score policies on the same held-out tasks, with pass^k and paired differences."""
    given = options.keywords(locals(), "game", "policies")
    with display.counted_progress("episode") as progress:
        found = sparring.eval(game, *policies, progress=progress, **given)
    if as_json:
        figures = {name: value for name, value in vars(found).items() if name not in ("steps", "results")}
        lists = {name: [*map(_as_json, figures[name])] for name in ("policies", "differences", "slices")}
        display.print_json(figures | lists | {"costs": found.costs and _as_json(found.costs)})
    else:
        _print_eval(found)
    for name, cause in found.unscored.items():
        display.print_text(f"Error: {name} was not scored. {cause}", error=True)
    if found.unscored:
        raise typer.Exit(1)


def _as_json(result: Any) -> dict[str, Any]:
    """A result's fields, without its figures' `values`, which only a mean over seeds has."""
    return dataclasses.asdict(result, dict_factory=lambda fields: {key: x for key, x in fields if key != "values"})


def _print_eval(found: "Evaluated") -> None:
    which, how = f"{found.split} " if found.split else "", ", greedily" if found.greedy else ""
    display.print_text(f"{found.game}: {found.tasks} {which}task(s), {found.repeats} time(s) each{how}.")
    ks = sorted({1, found.repeats})
    display.print_table(
        ["policy", "mean return", *(f"pass^{k}" for k in ks)],
        [[score.policy, score.mean_return, *map(score.pass_k.get, ks)] for score in found.policies],
    )
    for score in found.policies:
        _print_details(score)
    if found.costs:
        _print_costs(found.costs)
    _print_slices(found)
    display.print_text("")
    for pair in found.differences:
        gap = pair.difference
        detail = f" {pair.first} minus {pair.second}: {gap} on {gap.samples} task(s)." if gap else ""
        display.print_text(pair.verdict + detail)
    display.print_text(f"Brackets hold 95% intervals over tasks. A pass is a return of at least {found.pass_at:g}.")
    if len(found.differences) > 1:
        display.print_text(f"The verdicts allow for there being {len(found.differences)} pairs.")
    display.print_notes(found.notes)


def _print_costs(costs: "Costs") -> None:
    def shown(figure: "Figure | None") -> str:
        if figure is None:
            return "no pass"
        mean, *ends = (f"{x:,.{costs.decimals}f}" for x in (figure.mean, figure.low, figure.high) if x is not None)
        return f"{mean} [{', '.join(ends)}]" if ends else mean

    several = len(costs.policies) > 1
    display.print_text(f"\nCost in {costs.unit}, cheapest first")
    display.print_table(
        ["policy", "mean return", "of an episode", "of a pass", ""],
        [
            [
                x.policy,
                x.mean_return,
                shown(x.cost),
                shown(x.cost_of_pass),
                "frontier" if several and x.on_frontier else "",
            ]
            for x in costs.policies
        ],
    )
    if best := costs.cheapest_pass:
        display.print_text(
            f"With the cheapest policy for each of the {best.samples} task(s) that any passed, chosen in hindsight, "
            f"a pass costs {shown(best)}."
        )


def _print_slices(found: "Evaluated") -> None:
    from sparring.arena.slices import verdict_on

    for name in dict.fromkeys(own.field for own in found.slices):
        slices = [own for own in found.slices if own.field == name]
        display.print_text(f"\nBy {name}, weakest first")
        display.print_table(
            [name, "policy", "tasks", "mean return", ""],
            [[x.value, x.policy, x.tasks, x.mean_return, "stands out" * x.stands_out] for x in slices[:_SLICES_SHOWN]],
        )
        if slices[_SLICES_SHOWN:]:
            display.print_text(f"And {len(slices) - _SLICES_SHOWN:,} more, which --json has.")
    if found.slices:
        display.print_text(f"\n{verdict_on(found.slices)}")


def _print_details(score: "Score") -> None:
    ends = ", ".join(f"{count} {outcome}" for outcome, count in score.outcomes.items() if count)
    display.print_text(f"\n{score.policy}\n  Episodes: {ends}. Invalid actions: {score.invalid_rate:.1%}.")
    for cause, count in list(score.failures.items())[:3]:
        display.print_text(f"  {count} failed, which the intervals allow for: {cause}")
    for cause, count in list(score.forfeits.items())[:3]:
        display.print_text(f"  {count} forfeit: {cause}")
    if len(score.pass_k) > 2:
        display.print_figures("  pass^k", {f"k={k}": figure.mean for k, figure in score.pass_k.items()})
    display.print_figures("  Mean of each metric", score.metrics)
    display.print_figures("  Used", score.usage)
    display.print_figures("  Used by the other agents", score.others_usage)


@options.with_play_options
def population(
    game: Annotated[str, typer.Argument(help="One with two players and bots, such as rrps.")],
    policy: Annotated[str, typer.Argument(help="Such as predictor, bot:greenberg, hf:NAME or RUN@best.")],
    episodes: Annotated[int, typer.Option(help="How many against each bot.")] = 10,
    split: Annotated[str | None, typer.Option(help="Which of the bots: train or test. By default all.")] = None,
    predict: Annotated[
        bool, typer.Option("--predict", help="In matrix or ipd, also ask a model what the bot will do next.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The same seed gives the same random draws.")] = 0,
    as_json: options.Json = False,
    **play_options: Any,
) -> None:
    """Score a policy against each of a game's bots: return, exploitability and their difference."""
    given = options.keywords(locals())
    with display.counted_progress("episode") as progress:
        found = sparring.population(progress=progress, **given)
    (_print_population_json if as_json else _print_population)(found)


def _headlines(found: "PopulationScore") -> dict[str, "Figure"]:
    return {"return": found.mean_return, "exploitability": found.exploitability, "aggregate": found.aggregate}


def _print_population_json(found: "PopulationScore") -> None:
    content = {name: value for name, value in vars(found).items() if name not in ("mean_return", "results")}
    content |= {name: figure.mean for name, figure in _headlines(found).items()}
    content["intervals"] = {name: [figure.low, figure.high] for name, figure in _headlines(found).items()}
    for name, figures in {"against": found.against, **found.by_bot()}.items():
        content[name] = {bot: _as_json(figure) for bot, figure in figures.items()}
    display.print_json(content)


def _print_population(found: "PopulationScore") -> None:
    ranked = sorted(found.against.items(), key=lambda pair: -pair[1].mean)
    more = found.by_bot()
    display.print_table(
        ["bot", "return against it", *(name.replace("_", " ") for name in more), "episodes"],
        [[bot, x, *(figures.get(bot) for figures in more.values()), x.samples] for bot, x in ranked],
    )
    if more:
        display.print_text("Regret is what a best response earns more, in a round.")
    which = f"{found.split} " if found.split else ""
    display.print_text(f"\n{found.policy} against {len(ranked)} {which}bot(s) of {found.game}, with 95% intervals:")
    for name, figure in _headlines(found).items():
        display.print_text(f"  {name:<16}{figure}")
    display.print_text(f"The naive exploitability is {found.naive_exploitability:z.3f}, against {found.worst_bot}.")
    display.print_figures("Episodes", found.outcomes)
    display.print_text(f"Invalid actions: {found.invalid_rate:.1%}")
    display.print_figures("Used", found.usage)
    display.print_notes(found.notes)


@options.with_play_options
def probe(
    game: options.GameName,
    policy: Annotated[str, typer.Argument(help="Such as RUN, bot:tit-for-tat, hf:NAME or api:MODEL@URL.")],
    episodes: Annotated[
        int | None, typer.Option(help="Episodes for each sampled pairing. By default up to 200.")
    ] = None,
    updates: Annotated[
        int | None, typer.Option(help="Train a best response this long. By default 100, where that is cheap.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same episodes.")] = 0,
    max_states: Annotated[int, typer.Option(min=1, help="Sample a game with more states.")] = 20_000,
    as_json: options.Json = False,
    **play_options: Any,
) -> None:
    """Score a policy against itself, the game's reference players, and a best response."""
    given = options.keywords(locals())
    with display.counted_progress("step") as progress:
        found = sparring.probe(progress=progress, **given)
    if as_json:
        display.print_json(dataclasses.asdict(found))
    else:
        _print_probe(found)


def _print_probe(found: "Probed") -> None:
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
        actions = [", ".join(f"{action} {p:.2f}" for action, p in own.items()) for own in found.strategy.values()]
        display.print_table(["observation", "actions"], list(zip(found.strategy, actions, strict=True)))
        display.print_text(f"It plays like {found.resembles or 'none of the bots'}.")
    display.print_notes(found.notes)
