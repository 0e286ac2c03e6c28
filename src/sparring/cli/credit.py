"""The commands about advantage estimators: `credit` and `audit`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import sparring
from sparring.cli import display
from sparring.cli.options import Columns, Force, GameName, Json, Settings, StepsFile, keywords, names_of

if TYPE_CHECKING:
    from sparring.exact.findings import Audited, Figures
    from sparring.exact.staleness import StalenessAudit


def credit(
    file: Annotated[
        list[Path],
        typer.Argument(
            help="A step table, conversations, or a log of verl, TRL, verifiers, tau-bench, Inspect or NeMo Gym. "
            "Its shards may be several files, a folder or a pattern."
        ),
    ],
    method: Annotated[
        str,
        typer.Option(
            help="A name from `sparring list estimators`, or file.py:Class.", autocompletion=names_of("estimator")
        ),
    ],
    out: StepsFile = None,
    settings: Settings = None,
    columns: Columns = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Add advantages to a log, and count the groups that give no signal."""
    result = sparring.credit(file, **keywords(locals(), "file"))
    if as_json:
        display.print_json({key: value for key, value in vars(result).items() if key != "steps"})
        return
    lines = [
        f"Read as: {result.format}",
        f"Rows: {result.rows:,}",
        f"Episodes: {result.episodes:,} ({result.failed_episodes:,} failed, {result.truncated_episodes:,} truncated)",
        f"Groups: {result.groups:,} ({result.groups_without_signal:,} without signal)",
        *result.notes,
        f"Steps: {out}" if out else "To save the advantages, add -o FILE.",
    ]
    display.print_text("\n".join(lines))


def audit(
    game: GameName,
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            help="Such as 'gigpo(gamma=1)' or file.py:Class. By default all.",
            autocompletion=names_of("estimator"),
        ),
    ] = None,
    policies: Annotated[
        list[str] | None, typer.Option("--policy", help="One for all agents, or one each. By default random.")
    ] = None,
    episodes: Annotated[int, typer.Option(help="Episodes in each batch.")] = 64,
    group_size: Annotated[int, typer.Option(help="Rollouts for each seed or task.")] = 8,
    batches: Annotated[int | None, typer.Option(help="By default as many as hold half a million episodes.")] = None,
    warmup: Annotated[
        int, typer.Option(help="Earlier batches, for an estimator that keeps state to learn from.")
    ] = 100,
    against: Annotated[str, typer.Option(help="The method from which paired differences are taken.")] = "reinforce",
    value_noise: Annotated[float, typer.Option(help="The error of each state's value, for a critic.")] = 0.0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same batches.")] = 0,
    staleness: Annotated[
        int | None,
        typer.Option(metavar="K", help="Audit the corrections for a sampler that is K updates old, exactly."),
    ] = None,
    step_size: Annotated[float, typer.Option(help="How far each of those updates moves a logit, at most.")] = 0.1,
    max_states: Annotated[int, typer.Option(min=1, help="Refuse a game with more states.")] = 1_000_000,
    as_json: Json = False,
) -> None:
    """Measure estimators' bias and variance against the exact policy gradient."""
    given = keywords(locals(), "game", "methods", "policies")
    from sparring.exact import Audited
    from sparring.report.audit import no_gradient

    with display.progress_bar("batch") as (bar, task):
        given["progress"] = lambda done, total: bar.update(task, completed=done, total=total)
        audited = sparring.audit(game, *methods or (), policy=policies or "random", **given)
    if as_json:
        from sparring.runs.saved import stamped

        display.print_json(stamped("audit" if staleness is None else "staleness", dataclasses.asdict(audited)))
        return
    if audited.zero_gradient:
        display.print_text(no_gradient(audited.zero_gradient))
    if isinstance(audited, Audited):
        _print_audit(audited)
    else:
        _print_staleness(audited)


def _print_staleness(audited: "StalenessAudit") -> None:
    from sparring.report.staleness import COLUMNS, cells, summary

    if audited.corrections:
        display.print_table(["correction", *COLUMNS], [[x.name, *cells(x)] for x in audited.corrections])
        display.print_text("\n".join([*summary(audited), "--json has each agent's figures."]))


def _print_audit(audited: "Audited") -> None:
    if not audited.methods:
        return
    rows = [
        [
            found.method,
            "" if found.alignment is None else f"{found.alignment:.3f}",
            _with_interval(found.difference, "alignment", "+z.3f"),
            _with_interval(found, "bias", f"z.{found.bias_decimals}f") + (" *" if found.biased else ""),
            *("" if x is None else f"{x:.2f}" for x in (found.scale, found.noise)),
        ]
        for found in sorted(audited.methods, key=lambda found: -(found.alignment or 0))
    ]
    display.print_table(["method", "alignment", f"minus {audited.against}", "bias", "scale", "noise"], rows)
    display.print_text(
        f"{audited.batches} batches of {audited.episodes} episodes, in groups of {audited.group_size}. "
        "± is a 95% interval.\n* marks a bias whose interval leaves out 0. --json has each agent's figures."
    )
    if audited.warmed_up:
        display.print_text(audited.warmup_note)
    if any(found.bias is None for found in audited.methods):
        display.print_text("Lost in noise: the mean estimate cannot be told from 0. More --batches may show it.")
    claims = [(found, *claim) for found in audited.methods for claim in found.invariances.items()]
    display.print_text(f"Claimed invariances: {sum(held for *_, held in claims)} of {len(claims)} hold.")
    for found, claim, held in claims:
        if not held:
            size = found.violations[claim]
            why = "it refused the changed table" if size is None else f"an advantage is off by {size:.2g}"
            display.print_text(f"  {found.method} claims {claim}, which does not hold: {why}.")
    for reason in dict.fromkeys(audited.not_applicable.values()):
        names = ", ".join(name for name, why in audited.not_applicable.items() if why == reason)
        display.print_text(f"Not applicable: {names}. {reason}")


def _with_interval(figures: "Figures", name: str, spec: str) -> str:
    value, interval = getattr(figures, name), figures.intervals[name]
    if value is None:
        return "lost in noise"
    if not interval:
        return format(value, spec)
    low, _ = interval
    return f"{value:{spec}} ±{value - low:{spec.lstrip('+')}}"
