"""Saved results: the JSON that `audit`, `rate`, `arena` and `crossplay` print, which `report` reads again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_json
from sparring.runs.workspace import what_is_wrong

VERSION = 1
_LARGEST = 50_000_000  # bytes; a larger file is a log, which should not be read twice


def stamped(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"sparring": kind, "version": VERSION, **content}


def read_saved(path: Path, kinds: Mapping[str, type]) -> Any:
    """The result in a file, as the class for its kind. None if the file is something else."""
    try:
        content = read_json(path) if path.suffix.lower() == ".json" and path.stat().st_size < _LARGEST else None
    except SparringError:
        return None
    if not isinstance(content, dict) or str(content.get("sparring")) not in kinds:
        return None
    kind = content["sparring"]
    check_version(path, content, VERSION)
    try:
        return TypeAdapter(kinds[kind]).validate_python(content)
    except ValidationError as error:
        raise SparringError(f"{path} is a damaged {kind}: {what_is_wrong(error)} Save it again.") from error
