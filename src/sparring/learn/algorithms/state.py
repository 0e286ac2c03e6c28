"""How a learner's state is stored: as JSON and safetensors, and never as a pickle, which could run code on loading."""

import warnings
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.io import read_json, write_json
from sparring.core.user_code import is_ours
from sparring.distributed import ranks
from sparring.distributed.sharding import is_sharded

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_GROWING = (dict, list, set, deque)
_SHARDS = "learner.shards"


def save_state(state: Mapping[str, Any], folder: Path) -> None:
    """The tensors in each dict go to learner.safetensors, and all else to learner.json. Shards are left out."""
    from safetensors.torch import save_file
    from torch import Tensor

    tensors, plain, storages = {}, {}, set()
    for key, value in state.items():
        own = {name: x for name, x in value.items() if isinstance(x, Tensor)} if isinstance(value, dict) else {}
        if not own:
            plain[key] = value
        elif len(own) < len(value):
            plain[key] = {name: x for name, x in value.items() if name not in own}
        for name, tensor in own.items():
            if is_sharded(tensor):
                continue
            storage = tensor.untyped_storage().data_ptr()  # safetensors refuses a shared one, as of a common trunk
            tensors[f"{key}.{name}"] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
            storages.add(storage)
    save_file(tensors, folder / "learner.safetensors")
    try:
        write_json(folder / "learner.json", plain)
    except TypeError as error:
        raise SparringError(f"Each value of a state_dict must be JSON data or a dict of tensors: {error}.") from error


def save_shards(state: Mapping[str, Any], folder: Path) -> None:
    """Every rank writes its part of the sharded tensors. The writer is that for safetensors, as the default pickles."""
    import torch
    from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageWriter, save

    dicts = {key: value for key, value in state.items() if isinstance(value, dict)}
    shards = {f"{key}.{name}": x for key, value in dicts.items() for name, x in value.items() if is_sharded(x)}
    if not any(ranks.all_gather(bool(shards), "save_shards")):
        return
    writer = HuggingFaceStorageWriter(str(folder / _SHARDS), save_distributed=True)
    try:
        save(shards, storage_writer=writer, process_group=ranks.group_for(torch.device("cpu")))
    except CheckpointException as error:  # which every rank gets, with each one's cause
        rank, (cause, _) = min(error.failures.items())
        raise SparringError(f"Process {rank} cannot write its shard of the checkpoint: {cause}.") from error


def load_state(folder: Path, weights: Mapping[str, Any]) -> dict[str, Any]:
    """What was saved by any number of ranks. What belongs to one of these `weights` is sharded as that is now."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    state = read_json(folder / "learner.json")
    try:
        tensors = load_file(folder / "learner.safetensors")
        if any(map(is_sharded, weights.values())):
            tensors = {path: _placed(tensor, path, weights) for path, tensor in tensors.items()}
        if (folder / _SHARDS).is_dir():
            tensors |= _load_shards(folder / _SHARDS, weights)
    except (OSError, SafetensorError) as error:
        raise SparringError(f"{folder} is damaged ({error}). Delete it to resume from the one before.") from error
    for path, tensor in tensors.items():
        key, _, name = path.partition(".")
        state.setdefault(key, {})[name] = tensor
    return state


def _load_shards(folder: Path, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Each rank reads only the parts that it is to hold."""
    import torch
    from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageReader, load

    reader = HuggingFaceStorageReader(str(folder))
    saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {path: _placed(torch.empty(x.size, dtype=x.properties.dtype), path, weights) for path, x in saved.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # which `no_dist` asks for
            load(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise OSError(error.failures[0][0]) from error
    return tensors


def _placed(tensor: Any, path: str, weights: Mapping[str, Any]) -> Any:
    """This rank's part of a whole tensor, if its path, such as `optimizer.NAME/exp_avg`, names a sharded weight."""
    from torch.distributed.tensor import distribute_tensor

    weight = weights.get(path.partition(".")[2].partition("/")[0])
    if weight is None or not is_sharded(weight) or weight.shape != tensor.shape:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)


class PlainAttributes:
    """The plain data that a user's learner sets on itself, such as a running mean, as one part of its state.

    Plain data is a number, text, a tensor or an array, or a dict, list, tuple, set or deque of plain data.

    Args:
        learner: One that has just been built.
        before: Its attributes before that, which count only once they are replaced.
    """

    def __init__(self, learner: Any, before: Mapping[str, Any]) -> None:
        self._name, self._attributes, self._before = type(learner).__name__, vars(learner), before
        self._stores_the_rest = not is_ours(learner.state_dict)  # the user has overridden it
        self._sizes = {name: len(value) for name, value in vars(learner).items() if isinstance(value, _GROWING)}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name, value in self._attributes.items():
            if name in self._before and value is self._before[name]:
                continue
            tensors: dict[str, Any] = {}
            try:
                state |= {name: _encoded(value, name, tensors), **tensors}
            except TypeError:  # a module has its own `state_dict`, and `build` makes a function again
                grown = isinstance(value, _GROWING) and len(value) != self._sizes.get(name, 0)
                if grown and not self._stores_the_rest:
                    raise SparringError(
                        f"A checkpoint cannot hold what {self._name}.{name} collects. Keep transitions in a "
                        "ReplayBuffer, and anything else as plain data or in a class with `state_dict`."
                    ) from None
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in filter(str.isidentifier, state):  # the other keys are those of tensors
            self._attributes[name] = _decoded(state[name], state, self._attributes.get(name))


def _encoded(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """Plain data as JSON, which refers to what it adds to `tensors`. Raises TypeError for anything else."""
    import torch

    if isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_):
        key = f"{name}/{len(tensors)}"
        tensors[key] = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        return ["tensor" if isinstance(value, torch.Tensor) else type(value).__name__, key]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return ["dict", *([_encoded(x, name, tensors) for x in pair] for pair in value.items())]
    if isinstance(value, deque):
        return ["deque", value.maxlen, *(_encoded(x, name, tensors) for x in value)]
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, *(_encoded(x, name, tensors) for x in value)]
    raise TypeError


def _decoded(saved: Any, tensors: Mapping[str, Any], built: Any = None) -> Any:
    """The inverse of `_encoded`. `built` is what `build` has put in the same place, if anything."""
    match saved:
        case ["dict", *pairs]:
            like = built if isinstance(built, dict) else {}
            restored = like.copy()  # of the same kind, such as a Counter
            restored.clear()
            for saved_key, value in pairs:
                key = _decoded(saved_key, tensors)
                restored[key] = _decoded(value, tensors, like[key] if isinstance(like, defaultdict) else like.get(key))
            return restored
        case ["deque", maxlen, *items]:
            return deque((_decoded(item, tensors) for item in items), maxlen)
        case [kind, *items] if kind in _COLLECTIONS:
            each = dict(enumerate(built)) if isinstance(built, list | tuple) else {}
            return _COLLECTIONS[kind](_decoded(item, tensors, each.get(index)) for index, item in enumerate(items))
        case ["tensor", key] if getattr(built, "requires_grad", False):
            built.data.copy_(tensors[key])  # an optimiser refers to this very tensor
            return built
        case ["tensor", key]:
            return tensors[key].to(getattr(built, "device", "cpu"))
        case [kind, key]:
            return tensors[key].numpy() if kind == "ndarray" else tensors[key].numpy()[()]
    return saved
