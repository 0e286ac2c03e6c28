"""Saves a network's layout and weights in a checkpoint, and loads them."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from sparring.core.errors import SparringError
from sparring.core.io import check_version, read_json, write_json
from sparring.games.layout import Layout

VERSION = 1
_LAYOUT, _WEIGHTS = "network.json", "network.safetensors"


def write_layout(layout: Layout, folder: Path) -> None:
    write_json(folder / _LAYOUT, {"version": VERSION, "layout": layout.as_table()})


def save_weights(module: nn.Module, folder: Path) -> None:
    save_file(module.state_dict(), folder / _WEIGHTS)


def read_layout(folder: Path) -> Layout:
    saved = read_json(folder / _LAYOUT)
    check_version(folder / _LAYOUT, saved, VERSION)
    return Layout.from_table(saved["layout"])


def load_weights(module: nn.Module, folder: Path) -> None:
    try:
        weights = load_file(folder / _WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise SparringError(f"{folder / _WEIGHTS} is damaged ({error}).") from error
    if "scale" in weights:  # only training gives a network one
        module.scale = weights["scale"]
    if {name: x.shape for name, x in weights.items()} != {name: x.shape for name, x in module.state_dict().items()}:
        raise SparringError(f"The network in {folder} has another shape. Leave out the settings that change it.")
    module.load_state_dict(weights)
