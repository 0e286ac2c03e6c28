"""Games, policies, weights and files as pickles that are named after their content, so that each travels once."""

import hashlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ray import cloudpickle

from sparring.core import registry
from sparring.core.errors import SparringError, cause_of
from sparring.core.user_files import is_installed
from sparring.distributed import shelf
from sparring.distributed.mirror import ROOT, Luggage
from sparring.policies.wrappers import API, NETWORK, DriverOnly

_CACHED: Any = type(lru_cache(print))


@dataclass(eq=False)
class Parcel:
    """A worker keeps what it has made of one for as long as the parcel lives here.

    Attributes:
        content: The pickle, until the crew has put it into Ray's store; then the reference to it.
        needs: Those that must be opened first.
        changes: Whether what it was made from may be different by the next batch.
    """

    key: str
    content: Any
    needs: Sequence["Parcel"] = ()
    changes: bool = False

    def family(self) -> dict[str, "Parcel"]:
        """It and all that it needs, in the order of opening."""
        return {key: x for need in self.needs for key, x in need.family().items()} | {self.key: self}


class Order(NamedTuple):
    """A call for a worker to make, after it has given each of these language models its weights, if it has any."""

    call: Parcel
    models: Sequence[tuple[Parcel, Parcel | None]]

    def parcels(self) -> dict[str, Parcel]:
        return {weights.key: weights for _, weights in self.models if weights} | self.call.family()


@dataclass
class _Known:
    """What was last made of an object that is still alive."""

    serial: int
    parcel: Parcel | None = None
    weights: Parcel | None = None


class Packer:
    """Without `with_files`, the workers read this machine's disk.

    Attributes:
        alive: The parcels that may be needed again.
    """

    def __init__(self, *, with_files: bool) -> None:
        self.with_files, self._serials = with_files, count()
        self.alive: weakref.WeakValueDictionary[str, Parcel] = weakref.WeakValueDictionary()
        self._files: weakref.WeakValueDictionary[Hashable, Parcel] = weakref.WeakValueDictionary()
        self._known: dict[int, _Known] = {}
        self._round: dict[int, Parcel | DriverOnly | None] = {}  # None while it is being packed
        self._models: dict[str, tuple[Parcel, Parcel | None]] = {}
        self._held: list[Any] = []

    @contextmanager
    def round(self) -> Iterator[None]:
        """Nothing changes inside, so nothing is packed twice."""
        try:
            yield
        finally:
            self._round, self._models, self._held = {}, {}, []

    def pack(self, thing: Any) -> Parcel:
        """A game or a policy, in a parcel of its own. Raises Homebound if it cannot travel."""
        if id(thing) not in self._round:
            self._round[id(thing)] = None
            self._held.append(thing)  # so that its id is not given out again
            try:
                self._round[id(thing)] = self._packed(thing)
            except DriverOnly as reason:
                self._round[id(thing)] = reason.with_traceback(None)
        if not isinstance(parcel := self._round[id(thing)], Parcel):
            raise DriverOnly(str(parcel))
        return parcel

    def order(self, function: Callable[..., Any], argument: Any, files: Sequence[Parcel] = ()) -> Order:
        """The worker calls `function(argument, progress)`."""
        call = self._pickled((function, argument), "what they start from", files)
        return Order(call, [self._models[key] for key in call.family() if key in self._models])

    def goes_apart(self, thing: Any) -> bool:
        """Whether it has a parcel of its own when it is met inside something else."""
        if id(thing) in self._round:
            return self._round[id(thing)] is not None
        return hasattr(type(thing), "start_training")

    def parcels_of(self, luggage: Luggage) -> list[Parcel]:
        files = [self._file(path, content) for path, content in luggage.files.items()]
        return [*files, *(self.call(shelf.import_from, f"{ROOT}{home}") for home in sorted(luggage.homes))]

    def call(self, function: Callable[..., Any], *arguments: Any, needs: Sequence[Parcel] = ()) -> Parcel:
        """A parcel that a worker opens by making this call."""
        return self._parcel(pickle.dumps(_Call(function, arguments), 5), needs)

    def _packed(self, thing: Any) -> Parcel:
        known = self._know(thing)
        if _is_language_model(thing):
            return self._model(thing, known)
        if known.parcel is None or known.parcel.changes:
            known.parcel = self._pickled(thing, type(thing).__name__)
            known.parcel.changes |= hasattr(thing, "start_training") or hasattr(thing, "adapted")
        return known.parcel

    def _know(self, thing: Any) -> _Known:
        known = self._known.get(id(thing)) or _Known(next(self._serials))
        if id(thing) not in self._known:
            with suppress(TypeError):  # without a weak reference, it is packed in every round
                weakref.finalize(thing, self._known.pop, id(thing), None).atexit = False
                self._known[id(thing)] = known
        return known

    def _model(self, model: Any, known: _Known) -> Parcel:
        """A worker loads a language model itself, once. From then on only the weights that are trained travel."""
        if known.parcel is None:
            luggage, kind = Luggage(), model.device.partition(":")[0]  # a worker sees only its own GPU
            settings = model.blueprint() | {"device": kind}
            settings |= {"model": luggage.settings(model.model)} if self.with_files else {}
            known.parcel = self.call(shelf.load_model, settings, known.serial, needs=self.parcels_of(luggage))
            known.parcel.changes = True  # so whatever holds it is looked at in every round, and it with that
        if weights := {name: x.detach().float().cpu().numpy() for name, x in model.weights().items()}:
            known.weights = self.call(dict, weights)
        self._models[known.parcel.key] = known.parcel, known.weights
        return known.parcel

    def _pickled(self, thing: Any, name: str, needs: Sequence[Parcel] = ()) -> Parcel:
        pickler = _Pickler(file := io.BytesIO(), self, thing)
        try:
            pickler.dump(thing)
        except SparringError:
            raise
        except Exception as error:
            raise DriverOnly(f"{name} cannot be copied ({type(error).__name__}: {error})") from None
        files = self.parcels_of(pickler.luggage) if self.with_files else []
        scripts = [self.call(shelf.run_file, *script, needs=files) for script in pickler.scripts.items()]
        return self._parcel(file.getvalue(), [*needs, *files, *scripts, *pickler.inner.values()])

    def _file(self, path: Path, content: bytes | None) -> Parcel:
        try:
            version = path, (status := path.stat()).st_mtime_ns, status.st_size
            if not (parcel := self._files.get(version)):
                body = path.read_bytes() if content is None else content
                parcel = self._files[version] = self.call(shelf.Copy, f"{ROOT}{path}", body, content is not None)
        except OSError as error:
            raise SparringError(f"Cannot send {path} to the workers: {error.strerror or cause_of(error)}.") from error
        return parcel

    def _parcel(self, content: bytes, needs: Sequence[Parcel]) -> Parcel:
        digest = hashlib.sha256(content)
        digest.update("".join(need.key for need in needs).encode())
        key = digest.hexdigest()
        return self.alive.setdefault(key, Parcel(key, content, needs, any(need.changes for need in needs)))


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _Pickler(cloudpickle.Pickler):
    """Refers to what has a parcel of its own, and notes the user's code and files on the way.

    Attributes:
        scripts: The paths of the modules that came from a `file.py:name`.
    """

    def __init__(self, file: io.BytesIO, packer: Packer, whole: Any) -> None:
        super().__init__(file, 5)
        self._packer, self._whole, self._root = packer, whole, ROOT if packer.with_files else ""
        self.luggage, self.scripts, self.inner = Luggage(), dict[str, str](), dict[str, Parcel]()
        self._own_code: dict[str | None, bool] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | FunctionType | ModuleType):
            self._is_users(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)
        elif isinstance(thing, _CACHED) and isinstance(thing.__wrapped__, MethodType):
            return _cached, (thing.__wrapped__, thing.cache_parameters())  # it has no name to be found by
        elif hasattr(type(thing), "act_meanwhile"):
            raise DriverOnly(API)
        elif hasattr(type(thing), "act_on"):
            raise DriverOnly(NETWORK)
        elif thing is not self._whole and self._packer.goes_apart(thing):
            parcel = self._packer.pack(thing)
            self.inner[parcel.key] = parcel
            return shelf.take, (parcel.key,)
        elif self._root and self._is_users(type(thing).__module__):
            return self._with_its_files(thing)
        return super().reducer_override(thing)

    def _is_users(self, module: str | None) -> bool:
        if module not in self._own_code:
            file = getattr(sys.modules.get(module or ""), "__file__", None)
            self._own_code[module] = module == "__main__" or bool(file and not is_installed(file))
            if module and file and module.startswith(registry.FILE_MODULE):
                self.scripts[module] = f"{self._root}{file}"
                self.luggage.add(Path(file))
            elif module and file and module != "__main__":
                self.luggage.module(module, Path(file))
        return self._own_code[module]

    def _with_its_files(self, thing: Any) -> Any:
        """An attribute may name a file that is read only in play."""
        reduced = thing.__reduce_ex__(5)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        return *reduced[:2], {name: self._rooted(value) for name, value in reduced[2].items()}, *reduced[3:]

    def _rooted(self, value: Any) -> Any:
        if not isinstance(value, str | Path) or (rooted := self.luggage.settings(str(value))) == str(value):
            return value
        return _Call(shelf.located, (rooted, type(value)))


def _cached(method: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(method)


def _is_language_model(thing: Any) -> bool:
    module = sys.modules.get("sparring.policies.lm.policy")  # which would import torch
    return module is not None and type(thing) is module.LanguageModel
