"""Exact answers for games that are small enough to enumerate."""

from sparring.exact.auditing import audit
from sparring.exact.exploitability import Exploitation, exploit
from sparring.exact.findings import Audited, Figures, Finding

__all__ = ["Audited", "Exploitation", "Figures", "Finding", "audit", "exploit"]
