"""Games, policies and weights as payloads in Ray's object store, which a worker fetches once for each version."""

import gc
import hashlib
import io
import pickle
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import ray
from ray import cloudpickle

from sparring.core import registry
from sparring.core.errors import SparringError
from sparring.core.specs import each_text
from sparring.core.user_files import is_installed
from sparring.distributed.files import MIRROR, Uploads, paths_in
from sparring.policies.wrappers import API, NETWORK, DriverOnly

_LRU_CACHE: Any = type(lru_cache(print))
_loaded: dict[str, Any] = {}  # on a worker: its games and policies, by the keys of their payloads
_assigned: dict[str, str] = {}  # and the key of the weights that each of its language models has


@dataclass(eq=False)
class Payload:
    """A pickle, named by its hash.

    Attributes:
        data: The pickle, or its object ref once a task has needed it.
        parts: The payloads that it refers to, in the order of loading.
        mutable: Whether its object may be different by the next batch.
        weights: Of a language model, those that are trained.
    """

    data: Any
    parts: dict[str, "Payload"] = field(default_factory=dict)
    mutable: bool = False
    weights: "Payload | None" = None

    def __post_init__(self) -> None:
        self.key = hashlib.sha256(self.data).hexdigest()

    def put_parts(self) -> "Payload":
        for part in self.parts.values():
            for payload in (part, part.weights):
                if payload and isinstance(payload.data, bytes):
                    payload.data = ray.put(payload.data)
        return self

    def load(self, keep: set[str]) -> Any:
        """On a worker: fetch the parts that it lacks, and drop those that the driver does not `keep`."""
        for key in _loaded.keys() - keep - self.parts.keys():
            del _loaded[key]
            if _assigned.pop(key, None):
                gc.collect()  # a model refers to itself
        for key, part in self.parts.items():
            if key not in _loaded:
                _loaded[key] = pickle.loads(ray.get(part.data))
            if part.weights and _assigned.get(key) != part.weights.key:
                _set_weights(_loaded[key], pickle.loads(ray.get(part.weights.data)))
                _assigned[key] = part.weights.key
        return pickle.loads(self.data)


class Serializer:
    """Makes the driver's payloads, and keeps each for as long as its object lives.

    Its methods take the payloads of the `batch` so far, by their objects' ids. They raise DriverOnly for what cannot
    be sent. Without `uploads`, the workers read this machine's disk.
    """

    def __init__(self, uploads: Uploads | None) -> None:
        self.uploads = uploads
        self._latest: dict[int, Payload] = {}

    def share(self, thing: Any, batch: dict[int, Payload]) -> Payload:
        """The payload of a game or a policy. It is a new one only if that has changed."""
        if id(thing) in batch:
            return batch[id(thing)]
        payload = known = self._latest.get(id(thing))
        if _is_language_model(thing):
            payload = known or self._model(thing)
            weights = {name: x.detach().float().cpu().numpy() for name, x in thing.weights().items()}
            payload.weights = _reused(payload.weights, Payload(pickle.dumps(weights, 5)))
        elif payload is None or payload.mutable:
            payload = _reused(known, self.dump(thing, type(thing).__name__, batch))
        with suppress(TypeError):  # without a weak reference, it is sent with every batch
            if not known:
                weakref.finalize(thing, self._latest.pop, id(thing), None)
            self._latest[id(thing)] = payload
        batch[id(thing)] = payload
        return payload

    def dump(self, thing: Any, name: str, batch: dict[int, Payload]) -> Payload:
        pickler = _Pickler(file := io.BytesIO(), self, batch)
        try:
            pickler.dump(thing)
        except SparringError:
            raise
        except Exception as error:
            raise DriverOnly(f"{name} cannot be copied ({type(error).__name__}: {error})") from None
        if self.uploads:
            self.uploads.add_named(pickler.files)
            for module, source in pickler.modules.items():
                self.uploads.add_module(module, Path(source))
        scripts = {name: source for name, source in pickler.modules.items() if name.startswith(registry.FILE_MODULE)}
        return Payload(pickle.dumps(_Deferred(_load, scripts, file.getvalue())), pickler.parts, pickler.mutable)

    def alive(self) -> set[str]:
        return {payload.key for payload in list(self._latest.values())}  # a finalizer may change the dict meanwhile

    def _model(self, model: Any) -> Payload:
        """A worker builds a language model from its spec. From then on only the trained weights travel."""
        if not model.samples_exactly:
            raise DriverOnly("a language model with a sampler of its own gets its new weights here")
        spec = model.blueprint()
        if self.uploads:
            self.uploads.add_named(spec["model"])
        return Payload(pickle.dumps(_Deferred(_build_model, spec, uuid.uuid4())), mutable=True)


class _Pickler(cloudpickle.Pickler):
    """Ray's pickler, which refers to the batch's payloads, and notes the user's code and files on the way."""

    def __init__(self, file: io.BytesIO, serializer: Serializer, batch: dict[int, Payload]) -> None:
        super().__init__(file, 5)
        self._serializer, self._batch = serializer, batch
        self.parts: dict[str, Payload] = {}
        self.modules: dict[str, str] = {}
        self.files: list[str] = []
        self.mutable = False

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if id(thing) in self._batch or _is_language_model(thing):
            part = self._serializer.share(thing, self._batch)
            self.parts |= {**part.parts, part.key: part}
            self.mutable |= part.mutable
            return _get, (part.key,)
        if hasattr(kind, "remote_session"):
            raise DriverOnly(API)
        if hasattr(kind, "act_on"):
            raise DriverOnly(NETWORK)
        self.mutable |= hasattr(kind, "start_training") or hasattr(kind, "adapted")
        if isinstance(thing, type | FunctionType | ModuleType):
            module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
            if source := _users_file(module):
                self.modules[module] = source
        elif kind is _LRU_CACHE and isinstance(thing.__wrapped__, MethodType):
            return _cached, (thing.__wrapped__, thing.cache_parameters())  # it has no name to be found by
        elif self._serializer.uploads and (kind.__module__ == "__main__" or _users_file(kind.__module__)):
            return self._with_files(thing.__reduce_ex__(5))
        return super().reducer_override(thing)

    def _with_files(self, reduced: Any) -> Any:
        """An attribute of a user's object may name a file that is read only in play."""
        match reduced:
            case (build, arguments, dict(state), *rest):
                paths = {key: x for key, x in state.items() if isinstance(x, str | Path) and any(paths_in(str(x)))}
                self.files += map(str, paths.values())
                return build, arguments, state | {key: _Deferred(_relocated, x) for key, x in paths.items()}, *rest
        return reduced


class _Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _reused(old: Payload | None, new: Payload) -> Payload:
    return old if old and old.key == new.key else new


def _is_language_model(thing: Any) -> bool:
    module = sys.modules.get("sparring.policies.lm.policy")  # which would import torch
    return module is not None and type(thing) is module.LanguageModel


def _users_file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file if file and module != "__main__" and not is_installed(file) else None


def _load(scripts: Mapping[str, str], data: bytes) -> Any:
    """A module from a `file.py:name` is first run under its name on the driver, by which pickles know its classes."""
    for module, path in scripts.items():
        registry.run_as(module, MIRROR.path(path))
    return pickle.loads(data)


def _get(key: str) -> Any:
    return _loaded[key]


def _cached(method: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(method)


def _relocated(path: str | Path) -> str | Path:
    return type(path)(MIRROR.relocated(str(path)))


def _build_model(spec: Mapping[str, Any], identity: uuid.UUID) -> Any:
    """`identity` keeps apart the payloads of two models that began alike."""
    return registry.build("policy", each_text(spec, MIRROR.relocated))


def _set_weights(model: Any, weights: Mapping[str, Any]) -> None:
    import torch

    if weights and model.weights().keys() != weights.keys():
        usual, model.temperature = model.temperature, 1.0  # it only plays, so it may do so at 0
        model.start_training(0)
        model.temperature = usual
    with torch.no_grad():
        for name, weight in weights.items():
            model.weights()[name].copy_(torch.tensor(weight))
