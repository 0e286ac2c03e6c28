"""Our estimators inside TRL (a subclass) and verl (a plug-in), our games in PettingZoo, our policies in OpenSpiel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparring.core.errors import extras_explained

if TYPE_CHECKING:
    from sparring.bridges.open_spiel import to_openspiel
    from sparring.bridges.pettingzoo import to_pettingzoo
    from sparring.bridges.trl import GRPOTrainer

__all__ = ["GRPOTrainer", "to_openspiel", "to_pettingzoo"]

# Each bridge's module is named as its library.
_LIBRARIES = {"GRPOTrainer": "trl", "to_openspiel": "open_spiel", "to_pettingzoo": "pettingzoo"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that each bridge needs only its own library."""
    if name not in _LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    library = _LIBRARIES[name]
    with extras_explained():
        import_module(library)  # before what it builds on, so that the right extra is named
        return getattr(import_module(f"{__name__}.{library}"), name)
