"""Our estimators inside other trainers: a subclass for TRL, and a plug-in that verl loads by itself."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparring.errors import extras_explained

if TYPE_CHECKING:
    from sparring.bridges.trl_trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that verl's plug-in does not need TRL."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with extras_explained():
        import_module("trl")  # before torch, as its extra brings both
        return getattr(import_module(f"{__name__}.trl_trainer"), name)
