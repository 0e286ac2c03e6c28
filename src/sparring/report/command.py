"""The `report` command: tells what kind of thing a source is, and writes its page."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from sparring.arena import CrossPlay
from sparring.core.errors import SparringError
from sparring.core.io import output_file
from sparring.exact.findings import Audited
from sparring.exact.staleness import StalenessAudit
from sparring.rate import Rated, rate
from sparring.report.audit import audit_page
from sparring.report.comparison import comparison_page
from sparring.report.crossplay import crossplay_page
from sparring.report.evaluation import evaluation_page, is_evaluation
from sparring.report.log import log_page
from sparring.report.page import Page
from sparring.report.rating import arena_page, rating_page
from sparring.report.run import run_so_far
from sparring.report.staleness import staleness_page
from sparring.report.watch import Work, watch_page
from sparring.results import Result
from sparring.runs import Run
from sparring.runs.arena import ArenaFolder
from sparring.runs.comparison import Comparison
from sparring.runs.saved import read_saved
from sparring.runs.workspace import REPORT, is_report
from sparring.tables import Steps, io
from sparring.tables.importers import clean_log, importer_of, recognise_filled
from sparring.tables.schema import plain

_OF_TURNS = {"turn", "observation", "obs", "action", "act"}  # no table of results, matches or scores has these
_NO_TASKS = "--by slices the episodes of an evaluation, a log or a run, and this is none of them. Leave it out."


def _page_of(source: Any, out: Path, columns: Mapping[str, str], seed: int, by: Sequence[str]) -> Page:
    name = source.name if isinstance(source, Path) else ""
    if isinstance(source, Path):
        source = _opened(source)
    parts = getattr(source, "__dict__", {})
    if not isinstance(source, Run | Comparison | ArenaFolder | Audited | StalenessAudit | CrossPlay | Rated):
        table = parts["steps"] if len(parts.get("steps") or ()) else parts.get("results", source)
        return _table_page(table, name, columns, seed, by)
    if columns:
        raise SparringError("--column names the columns of a table, and this is none. Leave it out.")
    if by and not isinstance(source, Run):
        raise SparringError(_NO_TASKS)
    return _result_page(source, name, out, seed, by)


def _result_page(source: Any, name: str, out: Path, seed: int, by: Sequence[str]) -> Page:
    match source:
        case Run():
            return run_so_far(source, out, seed, by)
        case Comparison():
            return comparison_page(source, out)
        case ArenaFolder():
            return arena_page(source, seed)
        case Audited():
            return audit_page(source)
        case StalenessAudit():
            return staleness_page(source)
        case CrossPlay():
            return crossplay_page(source, seed)
    path = getattr(source, "path", None)
    return arena_page(ArenaFolder(path), seed, source) if path else rating_page(source, name)


def _opened(path: Path) -> Any:
    """The work in a folder or the saved result in a file. Any other path is a table's, and is returned."""
    if not path.is_dir():
        kinds = {"audit": Audited, "staleness": StalenessAudit, "rating": Rated, "crossplay": CrossPlay}
        return read_saved(path, kinds) or path
    for folder in (Run(path), Comparison(path), ArenaFolder(path)):
        if folder.started():
            return folder
    try:
        io.files_of(path)
    except SparringError as error:
        raise SparringError(f"{path} holds no run, comparison or arena, and no table in shards. {error}") from None
    return path


def _table_page(source: Any, name: str, columns: Mapping[str, str], seed: int, by: Sequence[str]) -> Page:
    """A table is a log if its columns say so. Any other is offered to `rate`, which types the cells in its own way."""
    raw = io.load(source, [*columns.values()])
    if _is_log({plain(column) for column in (*raw.table.column_names, *columns)}):
        with io.naming(source):
            log = recognise_filled(clean_log(raw, columns))
            return evaluation_page(log, name, seed, by) if by or is_evaluation(log) else log_page(log, name, seed)
    if by:
        raise SparringError(_NO_TASKS)
    try:
        return rating_page(rate(source, columns=columns), name)
    except SparringError as error:
        raise SparringError(
            f"{error} If it is a log of episodes, name its columns with --column episode=NAME --column reward=NAME."
        ) from error


def _is_log(names: set[str]) -> bool:
    required = names & {*Steps.required}
    return len(required) == 2 or bool(required and names & _OF_TURNS) or importer_of(names) is not None


@dataclass(frozen=True, kw_only=True)
class Reported(Result):
    """A page that was written.

    Attributes:
        kind: What the source was taken for: `run`, `comparison`, `arena`, `audit`, `staleness`, `rating`,
            `evaluation`, `crossplay` or `log`.
        warnings: Those at the top of the page, each in a few sentences.
    """

    path: Path
    kind: str
    warnings: list[str]

    def _notes(self) -> list[str]:
        return self.warnings


def report(
    source: Any,
    *,
    out: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    by: str | Sequence[str] = (),
    seed: int = 0,
    force: bool = False,
    watch: bool = False,
) -> Reported:
    """Write one HTML page, which works offline, about a run, a comparison, an arena, an audit, a rating or a log.

    Args:
        source: A folder, in which work may still be going on; a file or frame that `credit` or `rate` reads; the saved
            `--json` of `audit`, `rate`, `arena` or `crossplay`; or what one of these functions, `train`,
            `compare` or `play` gave.
        out: The page. By default a folder's `report.html`, a file's name with `.html`, or else `report.html` here.
        columns: Our column names to the source's, such as `{"reward": "score"}`.
        by: Fields of the tasks to slice an evaluation by. By default those that look like categories.
        seed: Picks the episodes that are shown, if there are too many for one page.
        force: Replace `out` if it exists. A folder's own report is brought up to date without it.
        watch: Keep the page of a run, a comparison or an arena current, and return when that ends or at Ctrl-C.
    """
    path = _path_of(source)
    own = path / REPORT if path and path.is_dir() else None
    target = Path(out).expanduser() if out is not None else own or (path.with_suffix(".html") if path else Path(REPORT))
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise SparringError(f"A report is one HTML file, so it cannot be {target}. Give a name that ends in .html.")
    refresh = own is not None and own.resolve() == target.resolve() and is_report(own)
    with nullcontext(target.absolute()) if refresh else output_file(target, force=force) as file:
        fields = [by] if isinstance(by, str) else by
        shown: Any = path if path and not hasattr(source, "ranking") else source
        if watch:
            shown = _watchable(path, columns, fields)
        make = partial(_page_of, shown, file, columns or {}, seed, fields)
        page = None if watch else make()
    if page is None:
        page = watch_page(shown, make, file, sliced=bool(fields))
    else:
        page.write(file)
    return Reported(path=target, kind=page.kind, warnings=[str(alarm) for alarm in page.alarms])


def _watchable(path: Path | None, columns: Mapping[str, str] | None, by: Sequence[str]) -> Work:
    work = _opened(path) if path and path.is_dir() else None
    if columns or not isinstance(work, Work):
        raise SparringError("--watch follows the folder of a run, a comparison or an arena, and takes no --column.")
    if by and not isinstance(work, Run):
        raise SparringError(_NO_TASKS)
    return work


def _path_of(source: Any) -> Path | None:
    """The path that a source is, or the folder of a result. `getattr` would find a frame's column of that name."""
    named = source if isinstance(source, str | PathLike) else getattr(source, "__dict__", {}).get("path")
    if named is None:
        return None
    path = Path(named).expanduser()
    if not path.exists():
        raise SparringError(f"There is no file or folder {path}.")
    return path
