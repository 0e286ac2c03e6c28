"""Results on stdout, progress on stderr. Text from a model, a game or a file is never read as markup."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from sparring.cli.status import TrainingStatus, interval_of, loss_names
from sparring.cli.streams import OUTPUT
from sparring.core.errors import Interrupted, printable

_SECONDS_BETWEEN_LINES = 15  # of progress, where there is no terminal to draw a bar in
_WIDEST = 1000


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_text(record.getMessage(), error=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, default=str), file=OUTPUT.get(), flush=True)


def print_text(text: str, *, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else OUTPUT.get(), flush=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_text(f"Note: {note}")


def print_figures(title: str, figures: Mapping[str, float]) -> None:
    """One line, or none if there are no figures."""
    shown = [f"{name} {x:,}" if isinstance(x, int) else f"{name} {x:.4g}" for name, x in figures.items()]
    if shown:
        print_text(f"{title}: {', '.join(shown)}")


def print_by_agent(titles: Sequence[str], columns: Sequence[Mapping[str, Any]]) -> None:
    print_table(["agent", *titles], [[agent, *(column[agent] for column in columns)] for agent in columns[0]])


def print_training(history: Sequence[Mapping[str, Any]]) -> None:
    """The headline figures before and after."""
    from sparring.tables.results import CUT_BY, cut_notes

    last = history[-1]
    if names := _headlines(last):
        first = next(row for row in history if not row.keys().isdisjoint(names))  # update 0 has only an evaluation
        rows = [[name, *(_with_interval(row, name) for row in (first, last))] for name in names]
        print_table(["", f"update {first['update']}", f"update {last['update']}"], rows)

    def total(column: str) -> Any:
        return sum(value for row in history for name, value in row.items() if name.endswith(column))

    print_notes(cut_notes({limit: total(column) for limit, column in CUT_BY.items()}))
    if cached := total("cached_replies"):
        print_text(f"Replies from a cache: {cached:,}")


def _with_interval(row: Mapping[str, Any], name: str) -> Any:
    interval = interval_of(row, name)
    return f"{row[name]:.4f}{interval}" if interval else row.get(name)


@contextmanager
def exit_if_interrupted() -> Iterator[None]:
    """Say how to resume, and exit with the status that a shell expects after the signal."""
    try:
        yield
    except Interrupted as stop:
        print_text(str(stop), error=True)
        raise typer.Exit(128 + stop.signal) from None


@contextmanager
def training_progress() -> Iterator[Callable[[dict[str, Any], int], None]]:
    with progress_bar("update", timed=False) as (bar, task):
        status, due = TrainingStatus(), -float("inf")

        def show(row: dict[str, Any], updates: int) -> None:
            nonlocal due
            done, now = row.get("done", row["update"]), time.monotonic()  # a comparison counts over all of its runs
            text = printable(status.after(row, updates - done, now))
            bar.update(task, completed=done, total=updates, live=text)
            if bar.disable and (now >= due or done == updates):
                print_text(f"update {done}/{updates}  {text}".rstrip(), error=True)
                if row["update"]:  # update 0 has no reward and no pace, so the next line must not wait
                    due = now + _SECONDS_BETWEEN_LINES

        yield show


@contextmanager
def counted_progress(unit: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """For work that reports how much more is done, and of what total unless that is known."""
    with progress_bar(unit) as (bar, task):
        yield lambda finished, total=total: bar.update(task, advance=finished, total=total)


@contextmanager
def progress_bar(unit: str, *, timed: bool = True) -> Iterator[tuple[bars.Progress, bars.TaskID]]:
    """A progress bar, which goes away for good once a person is asked for an action. `timed`: with the time left."""
    from sparring.policies.human import sharing_terminal

    console = _console(stderr=True)
    live = bars.TextColumn("{task.fields[live]}", markup=False)
    left = [bars.TimeRemainingColumn()] if timed else []
    columns: list[str | bars.ProgressColumn] = [unit, bars.MofNCompleteColumn(), bars.BarColumn(), *left, live]
    bar = bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with bar, sharing_terminal(bar.live.stop):
        yield bar, bar.add_task("", total=None, live="")


def _headlines(row: Mapping[str, Any]) -> list[str]:
    endings = ("exploitability", "/return", "normalized_return", "held_out_logprob", "held_out_accuracy", "expert_kl")
    evaluated = [name for name in row if name.endswith(endings)]
    evaluated += [name for name in row if "weight/" in name]
    if "exploitability" in row and row["score"] != -row["exploitability"]:
        evaluated.insert(0, "score")  # the return, as against a frozen player
    returns = [name for name in row if "return/" in name]
    if len(returns) == 1 and "return" in row:  # with one agent, its name adds nothing
        returns = ["return"]
    losses = [] if "decisions" in row and (evaluated or returns) else loss_names(row)  # on data, nothing is played
    failing = [name for name in row if name.endswith("invalid_rate") and row[name]]
    own = [name for name in row if "game/" in name]
    own = [name for name in own if "vs_" in name or "eval/game/" in name] or own  # these are also from before training
    return (evaluated or returns) + losses + own + failing


def print_sections(sections: Mapping[str, Sequence[tuple[str, str, str]]]) -> None:
    """Under each heading, rows of a name, a text and their style."""
    parts: list[RenderableType] = []
    width = max((len(name) for rows in sections.values() for name, _, _ in rows), default=0)
    for heading, rows in sections.items():
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(no_wrap=True, min_width=width + 2)
        for name, text, style in rows:
            table.add_row(f"  {name}", text, style=style)
        parts += [Text(heading, style="bold"), *([table] if rows else [])]
    _console().print(Group(*parts))


def print_table(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if x is None else f"{x:.4f}" if isinstance(x, float) else printable(str(x)) for x in row))
    console = _console()
    console.width = console.width if console.is_terminal else _WIDEST  # in a file, a folded name could not be found
    console.print(table)


def _console(*, stderr: bool = False) -> Console:
    return Console(file=None if stderr else OUTPUT.get(), stderr=stderr, markup=False, emoji=False, highlight=False)
