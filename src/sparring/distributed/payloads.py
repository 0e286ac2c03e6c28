"""Games, policies and weights in Ray's object store: each version is put once, and a worker fetches it once.

Only a pickler sees all that an object holds, however it is wrapped. So `reducer_override`, the standard hook, is where
a language model becomes its spec and weights, an API key is held back, and the user's code and files are found.
"""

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
from functools import lru_cache, partial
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


@dataclass(eq=False)
class Payload:
    """A pickle, named by its hash.

    Attributes:
        data: The pickle, or its object ref once a task has needed it.
        parts: The payloads that it refers to, in the order of loading.
        mutable: Whether its object may be different by the next batch.
    """

    data: Any
    parts: dict[str, "Payload"] = field(default_factory=dict)
    mutable: bool = False

    def __post_init__(self) -> None:
        self.key = hashlib.sha256(self.data).hexdigest()

    def ref(self) -> ray.ObjectRef:
        if isinstance(self.data, bytes):
            self.data = ray.put(self.data)
        return self.data


class Serializer:
    """Makes the driver's payloads, and keeps each for as long as its object lives.

    It raises DriverOnly for what cannot be sent. Without `uploads`, the workers read this machine's disk.

    Attributes:
        batch: The payloads of the present batch, by their objects' ids.
    """

    def __init__(self, uploads: Uploads | None) -> None:
        self.uploads = uploads
        self.batch: dict[int, Payload] = {}
        self._latest: dict[int, Payload] = {}
        self._base_models: weakref.WeakKeyDictionary[Any, Payload] = weakref.WeakKeyDictionary()

    def share(self, thing: Any) -> Payload:
        """The payload of a game or a policy. It is a new one only if that has changed."""
        if id(thing) in self.batch:
            return self.batch[id(thing)]
        payload = known = self._latest.get(id(thing))
        if payload is None or payload.mutable:
            fresh = self._model(thing) if _is_language_model(thing) else self.dump(thing, type(thing).__name__)
            payload = known if known and known.key == fresh.key else fresh
        with suppress(TypeError):  # without a weak reference, it is sent with every batch
            if not known:
                weakref.finalize(thing, self._latest.pop, id(thing), None)
            self._latest[id(thing)] = payload
        self.batch[id(thing)] = payload
        return payload

    def dump(self, thing: Any, name: str) -> Payload:
        pickler = _Pickler(file := io.BytesIO(), self)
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
        return Payload(pickle.dumps(_Deferred(_load, pickler.modules, file.getvalue())), pickler.parts, pickler.mutable)

    def task(self, call: Payload) -> Callable[..., Any]:
        """What a worker runs for the payload of a call."""
        # `copy`, as a finalizer may change the dict meanwhile.
        alive = {payload.key for payload in (*self._latest.copy().values(), *self._base_models.values())}
        return partial(_call, call.data, {key: part.ref() for key, part in call.parts.items()}, alive)

    def _model(self, model: Any) -> Payload:
        """A worker builds a language model from its spec. From then on only the trained weights travel."""
        if not model.samples_exactly:
            raise DriverOnly("a language model with a sampler of its own gets its new weights here")
        if model not in self._base_models:
            spec = model.blueprint()
            if self.uploads:
                self.uploads.add_named(spec["model"])
            self._base_models[model] = Payload(pickle.dumps(_Deferred(_build_model, spec, uuid.uuid4())))
        base = self._base_models[model]
        weights = {name: x.detach().float().cpu().numpy() for name, x in model.weights().items()}
        return Payload(pickle.dumps(_Deferred(_with_weights, base.key, weights), 5), {base.key: base}, mutable=True)


class _Pickler(cloudpickle.Pickler):
    """Ray's pickler, which refers to the batch's payloads, and notes the user's code and files on the way."""

    def __init__(self, file: io.BytesIO, serializer: Serializer) -> None:
        super().__init__(file, 5)
        self._serializer = serializer
        self.parts: dict[str, Payload] = {}
        self.modules: dict[str, str] = {}
        self.files: list[str] = []
        self.mutable = False

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if id(thing) in self._serializer.batch or _is_language_model(thing):
            part = self._serializer.share(thing)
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


def _is_language_model(thing: Any) -> bool:
    module = sys.modules.get("sparring.policies.lm.policy")  # which would import torch
    return module is not None and type(thing) is module.LanguageModel


def _users_file(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file if file and module != "__main__" and not is_installed(file) else None


def _call(call: bytes, parts: Mapping[str, ray.ObjectRef], alive: set[str], *arguments: Any) -> Any:
    """On a worker: drop what the driver has dropped or changed, fetch the parts that it lacks, and make the call."""
    for key in _loaded.keys() - alive - parts.keys():
        del _loaded[key]
    for key, ref in parts.items():
        if key not in _loaded:
            _loaded[key] = pickle.loads(ray.get(ref))
    return pickle.loads(call)(*arguments)


def _load(modules: Mapping[str, str], data: bytes) -> Any:
    """A module from a `file.py:name` is first run under its name on the driver, by which pickles know its classes."""
    for module, path in modules.items():
        if module.startswith(registry.FILE_MODULE):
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
    gc.collect()  # a dropped model holds cycles, and would still be in memory
    return registry.build("policy", each_text(spec, MIRROR.relocated))


def _with_weights(base: str, weights: Mapping[str, Any]) -> Any:
    import torch

    model = _loaded[base]
    if weights and model.weights().keys() != weights.keys():
        usual, model.temperature = model.temperature, 1.0  # it only plays, so it may do so at 0
        model.start_training(0)
        model.temperature = usual
    with torch.no_grad():
        for name, weight in weights.items():
            model.weights()[name].copy_(torch.tensor(weight))
    return model
