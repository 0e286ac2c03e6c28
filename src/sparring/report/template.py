from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sparring.files import write_text
from sparring.runs.workspace import Workspace


def write_page(folder: Workspace, template: str, **content: Any) -> None:
    """Fill a template as the folder's report. All content is escaped, so text from a model stays text."""
    templates = Environment(loader=PackageLoader("sparring.report", "."), autoescape=True, undefined=StrictUndefined)
    write_text(folder.report, templates.get_template(template).render(name=folder.path.resolve().name, **content))
