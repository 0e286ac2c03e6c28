"""Runs an agent's calls. Whatever goes wrong in one is the agent's to read, unless it is an outage."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial, partialmethod, singledispatchmethod
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from sparring.errors import CRASH, Fatal, Outage, SparringError, unknown
from sparring.games.messages import ToolCall
from sparring.games.tasks.asking import Asker, call_with
from sparring.games.tasks.awaiting import finish, is_async
from sparring.games.tasks.references import called, resolve
from sparring.games.tasks.rows import Row
from sparring.games.tasks.schemas import Signature
from sparring.redaction import redact


class Answer(NamedTuple):
    text: str
    failed: bool = False
    whole: bool = True


class Toolbox:
    """Plain functions, and the public methods of at most one class, of which each episode gets an instance.

    Attributes:
        maker: That class.
        functions: Each tool by name.
    """

    def __init__(self, specs: Any, max_result: int) -> None:
        self.maker: Asker | None = None
        self.functions: dict[str, Callable[..., Any]] = {}
        self._methods: set[str] = set()
        self._max_result = max_result
        self._add(specs)
        self._signatures = {name: Signature(name, function) for name, function in self.functions.items()}
        self.tools = tuple(signature.tool for signature in self._signatures.values())
        # A connection may belong to the thread that opened it, so an instance with async methods stays on theirs.
        self._on_loop = any(is_async(self.functions[name]) for name in self._methods)

    def open(self, row: Row) -> Any:
        """The state of a new episode."""
        if not self.maker:
            return None
        return finish(partial(self.maker, self.maker.arguments(row, {"row": row})), on_loop=self._on_loop)

    def close(self, state: Any) -> None:
        if hasattr(state, "close"):
            finish(state.close, on_loop=self._on_loop)

    def run(self, calls: Sequence[ToolCall], state: Any) -> list[Answer]:
        """An answer to each call, in order."""
        return [self._cut(self._answer(call, state)) for call in calls]

    def _answer(self, call: ToolCall, state: Any) -> Answer:
        try:
            arguments, method = self._read(call), call.name in self._methods
            function = getattr(state, call.name) if method else self.functions[call.name]
            work = partial(call_with, function, self._signatures[call.name].parameters, arguments)
            return _as_answer(finish(work, on_loop=method and self._on_loop), self._max_result)
        except (Outage, Fatal):
            raise
        except SparringError as error:
            return Answer(f"Error: {error}", failed=True)
        except CRASH as error:
            return Answer(f"{type(error).__name__}: {error}".removesuffix(": "), failed=True)

    def _read(self, call: ToolCall) -> dict[str, Any]:
        if not call.name:
            raise SparringError('Cannot read that call. Write JSON: {"name": ..., "arguments": {...}}.')
        if call.name not in self._signatures:
            raise unknown("tool", call.name, self._signatures)
        signature = self._signatures[call.name]
        usage = f"{call.name}({', '.join(signature.parameters)})"
        if isinstance(call.arguments, str):
            raise SparringError(f"Cannot read the arguments for {usage}.")
        try:
            return signature.validated(call.arguments)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, p['loc']))}: {p['msg']}" for p in error.errors())
            raise SparringError(f"Bad arguments for {usage}. {problems}.") from error

    def _cut(self, answer: Answer) -> Answer:
        masked = redact(answer.text)  # first, as half a secret would not be found
        text = masked[: self._max_result].encode(errors="replace").decode()  # half an emoji cannot be stored
        if (extra := len(masked) - self._max_result) > 0:
            text += f"\n[cut: {'' if answer.whole else 'at least '}{extra} more characters]"
        return answer._replace(text=text)

    def _add(self, spec: Any) -> None:
        tool = resolve(spec)
        if isinstance(tool, list | tuple):
            for inner in tool:
                self._add(inner)
        elif inspect.isclass(tool):
            self._add_class(tool)
        elif callable(tool) and called(tool) != "lambda":
            self._name(called(tool), tool)
        else:
            raise SparringError(f"A tool is a function with a name, a class or 'file.py:name', not {spec!r:.80}.")

    def _add_class(self, cls: type) -> None:
        if self.maker:
            raise SparringError(f"Only one class can hold an episode's state, not {self.maker.name} and {called(cls)}.")
        self.maker = Asker(cls, ["row"])
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        for name, member in members.items():
            if name.startswith("_") or name == "close":
                continue
            if isinstance(member, staticmethod | classmethod):
                self._name(name, getattr(cls, name))
            elif _is_method(member):
                self._name(name, member.__get__(cls, cls))  # bound, so that `self` is not among its parameters
                self._methods.add(name)

    def _name(self, name: str, function: Callable[..., Any]) -> None:
        if name in self.functions:
            raise SparringError(f"Two tools are called {name!r}. Rename one.")
        if inspect.isasyncgenfunction(function):
            raise SparringError(f"The tool {name} is an async generator. Let it return a list.")
        self.functions[name] = function


def _is_method(member: Any) -> bool:
    """Also one that is decorated, as with a cache. Those of built-in types, such as a dict's, are left out."""
    if isinstance(member, partialmethod | singledispatchmethod):
        return True
    return callable(member) and hasattr(type(member), "__get__") and not hasattr(member, "__objclass__")


def _as_answer(result: Any, most: int) -> Answer:
    """An iterator may never end, so no more items are drawn than the answer has room for."""
    if isinstance(result, str):
        return Answer(result)
    drawn = 0

    def bounded(value: Any) -> Any:
        nonlocal drawn
        if isinstance(value, Iterator):
            items = []
            for item in value:
                items.append(bounded(item))
                if (drawn := drawn + 1) > most:
                    break
            return items
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, dict):
            return {key: bounded(inner) for key, inner in value.items()}
        return [bounded(inner) for inner in value] if isinstance(value, list | tuple) else value

    text = json.dumps(to_jsonable_python(bounded(result), fallback=_plainer), ensure_ascii=False)
    return Answer(text, whole=drawn <= most)


def _plainer(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
