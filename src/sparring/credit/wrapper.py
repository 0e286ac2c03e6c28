from collections.abc import Collection
from typing import Any

from sparring import catalogue
from sparring.credit.estimator import Formula


class Wrapper(Formula):
    """Reworks the result of another estimator, which keeps its needs, its settings and its state."""

    estimator: Any
    own_needs: Collection[str] = ()

    def __post_init__(self) -> None:
        self.estimator = catalogue.build("estimator", self.estimator)
        self.grouped = getattr(self.estimator, "grouped", False)

    @property
    def needs(self) -> Collection[str]:
        return (*getattr(self.estimator, "needs", ()), *self.own_needs)

    @property
    def wants(self) -> Collection[str]:
        return getattr(self.estimator, "wants", ())

    @property
    def invariances(self) -> Collection[str]:
        return getattr(self.estimator, "invariances", ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "estimator":
            raise AttributeError(name)
        return getattr(self.estimator, name)
