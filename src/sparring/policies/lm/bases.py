"""One copy of a base model's weights, however many adapters play on it."""

import copy
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from sparring.neighbours import file_hash
from sparring.runs.inputs import LARGE

_loaded: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def load_base(loader: Any, name: str, revision: str | None, device: torch.device, dtype: torch.dtype) -> Any:
    """A frozen model that is never run or changed. It is loaded once for as long as somebody holds it."""

    def key() -> Hashable:
        if Path(name).is_dir():  # whose files may have been written again, or be a run's copy of another's
            files = [file for pattern in ("*config.json", "*.safetensors") for file in Path(name).glob(pattern)]
            return device, dtype, *sorted((file.name, _identity(file)) for file in files)
        return name, device, dtype, commit_of(name, revision)

    if (network := _loaded.get((loader, key()))) is None:
        network = loader.from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=False, use_safetensors=True
        )
        _loaded[loader, key()] = network.requires_grad_(False).to(device)
    return network


def _identity(file: Path) -> Hashable:
    """A small file by what it holds, and a large one by its place on the disk, which its hard links share."""
    status = file.stat()
    return file_hash(file) if status.st_size < LARGE else (status.st_dev, status.st_ino, status.st_mtime_ns)


def twin(base: Any, *, share: bool) -> Any:
    """A model with modules of its own, which can take an adapter. With `share` its weights are the base's."""
    return copy.deepcopy(base, {id(weight): weight for weight in base.parameters()} if share else {})


def leaves_base_alone(folder: Path, config: Mapping[str, Any]) -> bool:
    """Loading some adapters writes to the base: those that hold embeddings, or that start from its weights."""
    from safetensors import safe_open

    path = folder / "adapter_model.safetensors"
    if not path.is_file() or config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return False
    with safe_open(path, "pt") as file:
        return all(".lora_" in name for name in file.keys())  # noqa: SIM118


def commit_of(name: str, revision: str | None) -> str | None:
    """The commit of a model that has been downloaded from the Hub."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision  # .../snapshots/COMMIT/config.json
