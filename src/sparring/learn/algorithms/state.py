"""How a learner's state is stored: as JSON and safetensors, and never as a pickle, which could run code on loading."""

from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparring.core.errors import SparringError
from sparring.core.io import read_json, write_json
from sparring.core.user_code import is_ours

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set}
_GROWING = (dict, list, set, deque)


def save_state(state: Mapping[str, Any], folder: Path) -> None:
    """The tensors in each dict go to learner.safetensors, and all else to learner.json."""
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
            storage = tensor.untyped_storage().data_ptr()  # safetensors refuses a shared one, as of a common trunk
            tensors[f"{key}.{name}"] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
            storages.add(storage)
    save_file(tensors, folder / "learner.safetensors")
    try:
        write_json(folder / "learner.json", plain)
    except TypeError as error:
        raise SparringError(f"Each value of a state_dict must be JSON data or a dict of tensors: {error}.") from error


def load_state(folder: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    state = read_json(folder / "learner.json")
    try:
        tensors = load_file(folder / "learner.safetensors")
    except (OSError, SafetensorError) as error:
        raise SparringError(f"{folder} is damaged ({error}). Delete it to resume from the one before.") from error
    for path, tensor in tensors.items():
        key, _, name = path.partition(".")
        state.setdefault(key, {})[name] = tensor
    return state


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
