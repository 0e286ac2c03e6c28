"""One self-contained HTML page from tables and folders. Calling this package calls its `report`."""

from sparring.core.callable_package import call_through
from sparring.report.command import Reported, report

__all__ = ["Reported", "report"]

call_through(__name__, report)
