"""Exact answers for games that are small enough to enumerate."""

from sparring.exact.exploitability import Exploitation, exploit

__all__ = ["Exploitation", "exploit"]
