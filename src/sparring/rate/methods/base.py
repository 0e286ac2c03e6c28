"""The interface of a rating method: `Evidence` in, `Ratings` out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import log
from typing import Annotated, Any

from pydantic import Field

from sparring.rate.data import Evidence
from sparring.rate.fit import Uncertainty
from sparring.tables.table import Floats

ELO = 400 / log(10)  # rating points for each unit of log-odds
MIDDLE = 1000.0
Level = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True, eq=False)
class Ratings:
    """One value for each agent. Higher is better.

    Attributes:
        unit: What the values are, in a few words.
        elo: Whether only their differences have a meaning, so that they can be anchored.
        uncertainty: Works out their covariance, which can cost more than they did.
        bounds: Intervals that are not symmetric, in place of those of `uncertainty`.
    """

    values: Floats
    unit: str
    elo: bool = False
    uncertainty: Callable[[], Uncertainty] | None = None
    bounds: tuple[Floats, Floats] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()


Method = Callable[[Evidence], Ratings]
