"""Public names that are imported on first use, as they need torch and the base install has none."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from sparring.core.errors import extras_explained


def on_first_use(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` has each module under `sparring`, with the names that come from it."""

    def attribute(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                with extras_explained():
                    return getattr(import_module(f"sparring.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return attribute
