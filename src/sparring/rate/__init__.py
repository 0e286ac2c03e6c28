"""Results in, a ranking out. Calling this package calls its `rate`."""

from sparring.core.callable_package import call_through
from sparring.rate.api import rate
from sparring.rate.findings import Rated, Record, Records, SeatAdvantage, Standing

__all__ = ["Rated", "Record", "Records", "SeatAdvantage", "Standing", "rate"]

call_through(__name__, rate)
