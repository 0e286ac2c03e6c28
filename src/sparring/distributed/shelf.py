"""What a worker has made of the parcels that it was sent, and the calls that open them."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

from sparring.core import registry
from sparring.core.specs import each_text
from sparring.distributed.mirror import ROOT

things: dict[str, Any] = {}  # by the keys of their parcels
root = ""  # the folder that mirrors the driver's disk, or nothing if they share that


def take(key: str) -> Any:
    return things[key]


def located(text: str, kind: Callable[[str], Any] = str) -> Any:
    return kind(text.replace(ROOT, root))


def write(path: Path, content: bytes, *, names_others: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.replace(ROOT.encode(), root.encode()) if names_others else content)


class Copy:
    """A file of the driver's, for as long as it is on the shelf."""

    def __init__(self, path: str, content: bytes, names_others: bool) -> None:
        self._path = located(path, Path)
        write(self._path, content, names_others=names_others)
        self._written = self._path.stat().st_mtime_ns
        invalidate_caches()

    def __del__(self) -> None:
        with suppress(OSError, AttributeError):
            if self._path.stat().st_mtime_ns == self._written:  # or else a later copy has taken its place
                self._path.unlink()


def import_from(folder: str) -> None:
    if located(folder) not in sys.path:
        sys.path.append(located(folder))


def run_file(module: str, path: str) -> None:
    """Under the name that it has on the driver, by which pickles know its classes."""
    registry.run_as(module, located(path, Path))


def load_model(settings: Mapping[str, Any], serial: int) -> Any:
    """`serial` keeps apart two models that began alike."""
    return registry.build("policy", each_text(settings, located))


def assign(model: Any, weights: Mapping[str, Any]) -> None:
    import torch

    if model.weights().keys() != weights.keys():
        usual, model.temperature = model.temperature, 1.0  # it only plays, so it may do so at 0
        model.start_training(0)
        model.temperature = usual
    with torch.no_grad():
        for name, weight in model.weights().items():
            weight.copy_(torch.tensor(weights[name]))
