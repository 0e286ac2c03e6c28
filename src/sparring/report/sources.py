"""Tells what a report is asked of, and has its page made."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sparring.errors import SparringError
from sparring.exact.findings import Audited
from sparring.rate import Rated, rate
from sparring.report.arena import arena_page
from sparring.report.audit import audit_page
from sparring.report.comparison import comparison_page
from sparring.report.log import log_page
from sparring.report.page import Page
from sparring.report.rating import rating_page
from sparring.report.run import run_so_far
from sparring.runs import Run
from sparring.runs.arena import ArenaFolder
from sparring.runs.comparison import Comparison
from sparring.runs.saved import read_saved
from sparring.tables import Steps, storage
from sparring.tables.columns import plain
from sparring.tables.logs import clean_log, importer_of, recognise

_OF_TURNS = {"turn", "observation", "obs", "action", "act"}  # no table of results, matches or scores has these


class Request(NamedTuple):
    out: Path
    columns: Mapping[str, str]
    seed: int


def page_of(source: Any, request: Request) -> Page:
    if not isinstance(source, Path):
        return _of_result(source, "", request)
    if source.is_dir():
        return _of_folder(source, request)
    return _of_result(read_saved(source, {"audit": Audited, "rating": Rated}) or source, source.name, request)


def _of_folder(path: Path, request: Request) -> Page:
    run, comparison, arena = Run(path), Comparison(path), ArenaFolder(path)
    if not (run.started() or comparison.started() or arena.started()):
        try:
            storage.files_of(path)
        except SparringError as error:
            raise SparringError(f"{path} holds no run, comparison or arena, and no table in shards. {error}") from None
        return _of_table(path, path.name, request)
    _refuse_columns(request)
    if run.started():
        return run_so_far(run, request.seed)
    return comparison_page(comparison, request.out) if comparison.started() else arena_page(arena, request.seed)


def _of_result(source: Any, name: str, request: Request) -> Page:
    parts = getattr(source, "__dict__", {})
    if not isinstance(source, Audited | Rated):
        table = parts["steps"] if len(parts.get("steps") or ()) else parts.get("results", source)
        return _of_table(table, name, request)
    _refuse_columns(request)
    if isinstance(source, Audited):
        return audit_page(source)
    return (
        arena_page(ArenaFolder(path), request.seed, source)
        if (path := parts.get("path"))
        else rating_page(source, name)
    )


def _of_table(source: Any, name: str, request: Request) -> Page:
    """A table is a log if its columns say so. Any other is offered to `rate`, which types the cells in its own way."""
    columns = request.columns
    raw = storage.load(source, [*columns.values()])
    if _is_log({plain(column) for column in (*raw.table.column_names, *columns)}):
        with storage.naming(source):
            return _of_log(clean_log(raw, columns), name, request.seed)
    try:
        return rating_page(rate(source, columns=request.columns), name)
    except SparringError as error:
        raise SparringError(
            f"{error} If it is a log of episodes, name its columns with --column episode=NAME --column reward=NAME."
        ) from error


def _is_log(names: set[str]) -> bool:
    required = names & {*Steps.required}
    return len(required) == 2 or bool(required and names & _OF_TURNS) or importer_of(names) is not None


def _of_log(table: pa.Table, name: str, seed: int) -> Page:
    if not len(table):
        raise SparringError("The table has no rows.")
    log = recognise(table)
    return log_page(Steps(log.steps), name, log.format, log.notes, seed)


def _refuse_columns(request: Request) -> None:
    if request.columns:
        raise SparringError("--column names the columns of a table, and this is none. Leave it out.")
