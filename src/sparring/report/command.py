from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from sparring.errors import SparringError
from sparring.outputs import output_file
from sparring.report.sources import Request, page_of
from sparring.runs.workspace import REPORT, is_report


@dataclass(frozen=True, kw_only=True)
class Reported:
    """A page that was written.

    Attributes:
        kind: What the source was taken for: `run`, `comparison`, `arena`, `audit`, `rating` or `log`.
        warnings: Those at the top of the page, each in a few sentences.
    """

    path: Path
    kind: str
    warnings: list[str]


def report(
    source: Any,
    *,
    out: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
    force: bool = False,
) -> Reported:
    """Write one HTML page, which works offline, about a run, a comparison, an arena, an audit, a rating or a log.

    Args:
        source: A folder, in which work may still be going on; a file or frame that `credit` or `rate` reads; the saved
            `--json` of `audit`, `rate` or `arena`; or what one of these functions, `train`, `compare` or `play` gave.
        out: The page. By default a folder's `report.html`, a file's name with `.html`, or else `report.html` here.
        columns: Our column names to the source's, such as `{"reward": "score"}`.
        seed: Picks the episodes that are shown, if there are too many for one page.
        force: Replace `out` if it exists. A folder's own report is brought up to date without it.
    """
    path = _path_of(source)
    own = path / REPORT if path and path.is_dir() else None
    target = Path(out).expanduser() if out is not None else own or (path.with_suffix(".html") if path else Path(REPORT))
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise SparringError(f"A report is one HTML file, so it cannot be {target}. Give a name that ends in .html.")
    refresh = own is not None and own.resolve() == target.resolve() and is_report(own)
    with nullcontext(target.absolute()) if refresh else output_file(target, force=force) as file:
        page = page_of(path if path and not hasattr(source, "ranking") else source, Request(file, columns or {}, seed))
    page.write(file)
    return Reported(path=target, kind=page.kind, warnings=[str(alarm) for alarm in page.alarms])


def _path_of(source: Any) -> Path | None:
    """Also the folder of a result. `getattr` would find a frame's column of that name."""
    named = source if isinstance(source, str | PathLike) else getattr(source, "__dict__", {}).get("path")
    if named is None:
        return None
    if not (path := Path(named).expanduser()).exists():
        raise SparringError(f"There is no file or folder {path}.")
    return path
