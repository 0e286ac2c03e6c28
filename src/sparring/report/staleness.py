"""The page of an audit of staleness. The command prints the same cells and sentences."""

from sparring.exact.staleness import ExactFigures, StalenessAudit
from sparring.report.alarms import Alarm
from sparring.report.audit import no_gradient
from sparring.report.page import Page
from sparring.report.text import counted

COLUMNS = {"bias": ".1e", "scale": ".3f", "noise": ".3f", "error": ".3f", "clipped": ".1%"}


def staleness_page(audited: StalenessAudit) -> Page:
    tables = {"All agents": [(correction.name, _row(correction)) for correction in audited.corrections]}
    for correction in audited.corrections:
        for agent, figures in correction.agents.items() if len(correction.agents) > 1 else ():
            tables.setdefault(f"Agent {agent}", []).append((correction.name, _row(figures)))
    return Page(
        kind="staleness",
        title=f"Audit of staleness on {audited.game}",
        summary=" ".join(summary(audited)),
        alarms=[Alarm("No gradient", no_gradient(audited.zero_gradient))] if audited.zero_gradient else [],
        content={"columns": COLUMNS, "tables": tables if audited.corrections else {}},
    )


def _row(figures: ExactFigures) -> list[tuple[float | None, str]]:
    return list(zip((getattr(figures, name) for name in COLUMNS), cells(figures), strict=True))


def cells(figures: ExactFigures) -> list[str]:
    values = ((getattr(figures, name), form) for name, form in COLUMNS.items())
    return ["" if value is None else format(value, form) if value else "0" for value, form in values]


def summary(audited: StalenessAudit) -> list[str]:
    sentences = [
        f"The sampler is {counted(audited.staleness, 'update')} of size {audited.step_size:g} behind. "
        f"No probability has moved by more than {audited.largest_move:.3f}.",
        f"Exact, over {audited.histories:,} histories, for a batch of {counted(audited.episodes, 'episode')}.",
    ]
    if any(len(correction.agents) > 1 for correction in audited.corrections):
        sentences.append("Other agents' moves are stale too. Only full-ratio corrects those, and training lacks it.")
    return sentences
