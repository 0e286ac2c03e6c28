"""Renders a page as one HTML file, whose content security policy allows only its own style and script."""

import base64
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sparring.core.io import atomic
from sparring.report.alarms import Alarm
from sparring.report.charts import margin
from sparring.report.text import counted, number, shortened
from sparring.runs.workspace import SNAPSHOT, is_report

_FIRST = ("address", "figure-layout", "figures", "page")  # the other styles and scripts build on these
_LONGEST_TEXT = 4000


@dataclass(frozen=True, kw_only=True)
class Page:
    """A report's page. `kind` names the template that `content` fills.

    Attributes:
        facts: The headline figures.
        snapshot: Whether it shows work that had not ended.
        live_until: If it is opened before this time, it reloads itself.
    """

    kind: str
    title: str
    summary: str
    facts: Mapping[str, str] = field(default_factory=dict)
    alarms: Sequence[Alarm] = ()
    content: Mapping[str, Any] = field(default_factory=dict)
    snapshot: bool = False
    live_until: float | None = None

    def write(self, path: Path) -> None:
        text = _templates().get_template(f"{self.kind}.html").render(page=self, **self.content)
        with atomic(path) as scratch:
            scratch.write_bytes(text.encode(errors="replace"))  # as bytes: the policy's hashes cover the line ends

    def refresh(self, path: Path) -> None:
        """Write a folder's own page, unless a user's file has its name."""
        if path.is_file() and not is_report(path):
            logging.getLogger("sparring").warning("%s is not Sparring's, so it is left as it is.", path)
        else:
            self.write(path)


def as_json(content: Any) -> Markup:
    """JSON for a script element, which any "<" could end."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return Markup(text.replace("<", "\\u003c"))


@cache
def _templates() -> Environment:
    """The templates. They escape all content, so a model's text stays text, and cut it short to bound the page."""
    templates = Environment(
        loader=PackageLoader("sparring.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: shortened(value, _LONGEST_TEXT) if type(value) is str else value,
    )
    style, script = _joined(".css"), _joined(".js")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    templates.globals |= {"style": style, "script": script, "policy": Markup(policy), "snapshot": Markup(SNAPSHOT)}
    templates.filters |= {"json": as_json, "number": number, "counted": counted, "short": shortened, "margin": margin}
    return templates


def _joined(suffix: str) -> Markup:
    parts = [part for part in files("sparring.report").joinpath("templates").iterdir() if part.name.endswith(suffix)]
    parts.sort(key=lambda part: (part.name.removesuffix(suffix) not in _FIRST, part.name))
    return Markup("".join(part.read_text("utf-8") for part in parts))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
