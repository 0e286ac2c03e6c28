"""Fingerprints: hashes that tell whether a policy or a game is still the one that it was. In doubt, it is not.

A name or a table counts by its resolved settings and the contents of the files that they name. A Python object counts
by its source and its state. Arenas store these hashes, so what goes into that of a table must not change.
"""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import os
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from sparring.core.io import read_json, read_text
from sparring.core.specs import anchored, texts_in
from sparring.core.user_files import file_hash, imported_by, is_installed, modules_of, source_of
from sparring.policies.base import PolicyInfo
from sparring.runs.contents import ADAPTER, CONTENTS, located, source_hash
from sparring.runs.workspace import absolute

UNKNOWN = "unknown"  # the fingerprint of an object that cannot be hashed, which matches nothing
OBJECT = "source:"  # starts that of any other object
_HARMLESS_IMPORTS = {*sys.stdlib_module_names, "sparring", "numpy"}


def incidental_settings(cls: Any) -> Sequence[str]:
    """The settings of a policy's class that do not change how it plays, such as the folder of its cache."""
    return getattr(cls, "incidental", ())


def with_absolute_paths(table: Any, cls: Any = None) -> Any:
    """The settings of a `cls`, with the files and folders that they name made absolute."""
    if isinstance(table, Mapping):
        left_alone = {*incidental_settings(cls), *getattr(cls, "literal", ())}  # an API's model is no path
        return {key: value if key in left_alone else with_absolute_paths(value) for key, value in table.items()}
    if isinstance(table, list | tuple):
        return [with_absolute_paths(value) for value in table]
    looks_like_a_path = isinstance(table, str) and (os.sep in table or "." in table.strip(".")) and table.strip(os.sep)
    if looks_like_a_path and os.path.exists(os.path.expanduser(table)):  # noqa: PTH110, PTH111
        return str(Path(table).expanduser().resolve())
    return anchored(table, Path.cwd())


def of_table(table: Mapping[str, Any], incidental: Collection[str] = (), *, copies: bool = True) -> str:
    """The fingerprint of resolved settings. Files count by what they hold, so one that was moved is the same.

    An adapter's base is read from the adapter's own copy, or without `copies` from the original.
    """
    digest = hashlib.sha256()
    for part in _settings({key: value for key, value in table.items() if key not in incidental}, copies):
        digest.update((part if isinstance(part, bytes) else part.encode(errors="replace")) + b"\0")
    return digest.hexdigest()


def further_files(table: Any) -> dict[str, str]:
    """The hashes of what `of_table` does not see: files that the code names, and modules imported from elsewhere."""
    read, nodes, dynamic = set[Path](), list[ast.AST](), set[Path]()
    for source, member in filter(None, map(_code_named, texts_in(table))):
        if not is_installed(source):
            seen = set[Path]()
            own = [node for code in _code_of(source, member, seen) for node in _nodes(code)]
            if any(map(_looks_up_names, own)):
                dynamic.add(source)
            read |= seen
            nodes += own
    return _hashes(dynamic | _files_used(nodes, (), read))


def of_object(policy: Any) -> tuple[str, dict[str, str]]:
    """The fingerprint of a function or an object, and the hashes of the further files that it names or imports."""
    hasher = _ObjectHasher()
    try:
        hasher.dump(policy)
    except Exception:  # it has no source, or holds what does not pickle, which may raise anything
        return UNKNOWN, {}
    return OBJECT + hasher.digest.hexdigest(), _hashes(_files_used(hasher.nodes, hasher.texts, ()))


def _settings(value: Any, copies: bool) -> Iterator[str | bytes]:
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield key
            yield from _settings(value[key], copies)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _settings(inner, copies)
    elif not isinstance(value, str):
        yield repr(value)
    elif os.path.isabs(value) and value.strip(os.sep) and os.path.exists(value):  # noqa: PTH110, PTH117
        yield from _contents(Path(value), copies)
    elif code := _code_named(value):
        source, member = code
        yield member
        yield from _code_of(source, member, set())
    else:
        kind, _, argument = value.partition(":")
        if os.path.isabs(argument) and "//" not in argument:  # noqa: PTH117
            yield kind
            yield from _settings(argument, copies)
        else:
            yield value


def _contents(path: Path, copies: bool) -> Iterator[str | bytes]:
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        hidden = any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
        if file.is_file() and not hidden and file.name != CONTENTS:  # a run may add that list later
            yield from (str(file.relative_to(path)), bytes.fromhex(file_hash(file)))
    if (path / ADAPTER).is_file():
        base = read_json(path / ADAPTER).get("base_model_name_or_path")
        yield from _settings(located(base, path) if base and copies else base, copies)


def _code_named(text: str) -> tuple[Path, str] | None:
    """The file and the member that `file.py:name` or `package.module:name` stands for."""
    name, _, member = text.rpartition(":")
    source = source_of(name) if member.isidentifier() else None
    return (source, member) if source else None


def _code_of(path: Path, name: str | None, seen: set[Path]) -> Iterator[str]:
    """A file without its comments, and without what `name` does not use, so a second player can be added to it.

    The files and packages beside it that it imports count whole, and so does the package that it is part of.
    """
    seen.add(path)
    try:
        body = ast.parse(read_text(path)).body
    except SyntaxError:
        yield read_text(path)
        return
    defined = {statement: _only_defines(statement) for statement in body} if name else {}
    unused = {statement: names for statement, names in defined.items() if names and name not in names}
    while True:
        nodes = [node for statement in body if statement not in unused for node in ast.walk(statement)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)}
        if not any(names & used for names in unused.values()):
            break
        unused = {statement: names for statement, names in unused.items() if not names & used}
    yield from (ast.unparse(statement) for statement in body if statement not in unused)
    for file in imported_by(path, nodes):
        if file not in seen:
            yield from _code_of(file, None, seen)


def _only_defines(statement: ast.stmt) -> set[str]:
    """The names of a statement that does nothing else. A decorator or a base class could register what it is given."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        hooks = [ast.unparse(x) for x in [*statement.decorator_list, *getattr(statement, "bases", ())]]
        return set() if any("dataclass" not in hook for hook in hooks) else {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom) and modules_of(statement) <= _HARMLESS_IMPORTS:
        return {(x.asname or x.name).partition(".")[0] for x in statement.names} - {"*"}
    return set()


def _nodes(code: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(code))
    except SyntaxError:  # a file of the same package that is never imported
        return []


def _looks_up_names(node: ast.AST) -> bool:
    """Whether it reaches the module's functions without naming them."""
    if isinstance(node, ast.Attribute):
        return node.attr == "modules"
    return isinstance(node, ast.Name) and node.id in ("globals", "eval", "exec")


def _files_used(nodes: Sequence[ast.AST], texts: Iterable[str], read: Collection[Path]) -> set[Path]:
    """The user's modules that this code imports and that were not `read`, and the files that it or a text names."""
    modules = {module for node in nodes for module in modules_of(node)} - {path.stem for path in read}
    imported = {source for source in map(source_of, modules) if source and not is_installed(source)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names = {text for text in (*texts, *constants) if len(text) < 256 and "." in text}
    named = (absolute(folder / name) for folder in {Path.cwd(), *(path.parent for path in read)} for name in names)
    return imported | {path for path in named if path.suffix not in ("", ".py") and os.path.isfile(path)}  # noqa: PTH113


def _hashes(files: set[Path]) -> dict[str, str]:
    return {str(path): source_hash(path) for path in sorted(files)}


class _ObjectHasher(pickle.Pickler):
    """Pickles an object into a hash. The user's functions and classes go in as source, and a library's by name.

    Attributes:
        nodes, texts: The syntax of that source, and the strings and paths that the object holds.
    """

    def __init__(self) -> None:
        self.digest, self.nodes, self.texts = hashlib.sha256(), list[ast.AST](), set[str]()
        self._numbers: dict[Any, int] = {}
        super().__init__(SimpleNamespace(write=self.digest.update), protocol=4)

    def persistent_id(self, thing: Any) -> Any:
        """What is pickled in its place, where pickle would write only a name, or differ from process to process."""
        if isinstance(thing, str | Path):
            self.texts.add(str(thing))
            return str(thing).encode(errors="backslashreplace")
        if isinstance(thing, set | frozenset):
            return sorted(thing, key=repr)
        if isinstance(thing, ModuleType):
            return [thing.__name__]
        if isinstance(thing, FunctionType | type):
            if thing in self._numbers:
                return self._numbers[thing]
            self._numbers[thing] = len(self._numbers)
            return self._class(thing) if isinstance(thing, type) else self._function(thing)
        if isinstance(thing, property | cached_property):
            return [thing.fget if isinstance(thing, property) else thing.func]
        if inspect.isroutine(thing) and not inspect.ismethod(thing) and hasattr(thing, "__wrapped__"):
            return [type(thing), thing.__wrapped__]  # `staticmethod`, `classmethod` or `cache`
        if "torch" in sys.modules and isinstance(thing, sys.modules["torch"].Tensor):
            return [thing.detach().float().cpu().numpy()]
        if dataclasses.is_dataclass(thing) and type(thing).__module__.startswith("sparring.policies"):
            return _own_policy(thing)
        return None

    def _function(self, function: FunctionType) -> list[Any]:
        closure = inspect.getclosurevars(function).nonlocals
        if _is_library(function.__globals__["__name__"]):
            return [function.__qualname__, closure]  # a decorator's closure holds the user's function
        source = _definition(function.__code__)
        self.nodes += ast.walk(source)
        if any(map(_looks_up_names, ast.walk(source))):
            raise LookupError("What it uses cannot be told.")
        return [ast.unparse(source), function.__defaults__, function.__kwdefaults__, _referred_to(function, closure)]

    def _class(self, cls: type) -> list[Any]:
        if _is_library(cls.__module__):
            return [cls.__qualname__]
        members = {name: member for name, member in vars(cls).items() if not _is_generated(name, member)}
        factories = [x.default_factory for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        return [cls.__name__, cls.__bases__, members, factories]


def _own_policy(policy: Any) -> list[Any]:
    """Its settings, their files and its weights, without the caches that play fills."""
    names = [x.name for x in dataclasses.fields(policy) if x.name not in ("game", *incidental_settings(type(policy)))]
    settings = {name: getattr(policy, name) for name in names}
    texts = {name: value for name, value in settings.items() if isinstance(value, str)}
    others = {name: value for name, value in settings.items() if name not in texts}
    weights = PolicyInfo(policy).weights
    return [type(policy), of_table(with_absolute_paths(texts, type(policy))), others, weights() if weights else {}]


def _is_generated(name: str, member: Any) -> bool:
    """Whether Python or `dataclass` has put it in the class."""
    if not name.startswith("__") or name == "__call__":
        return name == "_abc_impl"
    return not inspect.isfunction(member) or inspect.unwrap(member).__code__.co_filename == "<string>"


def _definition(code: CodeType) -> ast.AST:
    """The `def` or `lambda` of this code.

    `inspect.getsource` would confuse two lambdas on one line, and trust a file that was edited after its import.
    """
    linecache.checkcache(code.co_filename)
    tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    units = [tree, *(ast.Module([statement], []) for statement in tree.body)]  # a notebook compiles each statement
    if not any(code in _with_nested(compile(unit, "", "exec", dont_inherit=True)) for unit in units):
        raise LookupError("Its source is gone.")
    *_, innermost = (node for node in ast.walk(tree) if _holds(node, code))
    return innermost


def _holds(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
        last = max((line, column) for line, _, column, _ in code.co_positions() if line and column is not None)
        return (node.body.lineno, node.body.col_offset) <= last < (node.end_lineno, node.end_col_offset)
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    return False


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _referred_to(function: FunctionType, closure: Mapping[str, Any]) -> dict[str, Any]:
    """The values from outside that it or any function within it names, also as attributes of the user's modules."""
    names = {name for code in _with_nested(function.__code__) for name in code.co_names}
    values = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())} | dict(closure)
    modules = [value for value in values.values() if isinstance(value, ModuleType)]
    for module in modules:  # it grows by their submodules
        for name in [] if _is_library(module.__name__) else sorted(names & vars(module).keys()):
            values[f"{module.__name__}.{name}"] = value = vars(module)[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
    return values


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module != "__main__" and (module in sys.stdlib_module_names or is_installed(file))
