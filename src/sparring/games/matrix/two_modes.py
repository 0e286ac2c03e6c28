"""`GAP`, until its one importer takes it from `diagnostic`."""

from sparring.games.matrix.diagnostic import GAP

__all__ = ["GAP"]
