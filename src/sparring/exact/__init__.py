"""Exact answers for games that are small enough to enumerate."""

from sparring.exact.auditing import audit
from sparring.exact.exploitability import Exploitation, exploit
from sparring.exact.findings import Audited, Figures, Finding
from sparring.exact.horizon import EffectiveHorizon, effective_horizon
from sparring.exact.staleness import Correction, ExactFigures, StalenessAudit

__all__ = [
    "Audited",
    "Correction",
    "EffectiveHorizon",
    "ExactFigures",
    "Exploitation",
    "Figures",
    "Finding",
    "StalenessAudit",
    "audit",
    "effective_horizon",
    "exploit",
]
