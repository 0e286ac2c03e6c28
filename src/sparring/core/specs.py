"""The spec language, which names things and their settings: `name:argument(key=value)` and `dotted.key=value`."""

import json
import os
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from glob import glob, has_magic
from pathlib import Path
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.limits import NESTING, within_nesting

TABLE_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_FILE = re.compile(r"(\w{2,}:)?([^\n:]+\.(?:py|toml|jsonl?|csv|tsv|parquet|txt))(:[\w.]+)?(\(.*\))?", re.I | re.DOTALL)
MCP = "mcp:"  # before the command or the URL of a server of tools
_COMMAND = re.compile(rf"{MCP}(?!\s*\w+://)(.*?)(\(\s*\w+\s*=.*\))?\s*", re.DOTALL)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s"'])+""")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_RUN = re.compile(r"([^\n\0:@()]{1,250})((?:@\w+)?(?:\(.*\))?)")
_TOKEN = re.compile(r""""(?:\\.|[^"])*"|'[^']*'|[][(){},]""")
_UNCLOSED = "The brackets round a name's settings do not match. Write name(key=value, ...)."


def parse_value(text: str) -> Any:
    """A TOML value. Anything else is taken as a string, and `[a, b]` as a list of them."""
    try:
        return within_nesting(_value(text), "A setting has")
    except RecursionError:
        raise NESTING.refusal("A setting has") from None


def _value(text: str) -> Any:
    text = text.strip()
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            return [_value(part) for part in split_commas(text[1:-1])]
        return text


def written(value: Any) -> str:
    """Text that `parse_value` reads as this value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}={_quoted(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_quoted, value))}]"
    bare = isinstance(value, str) and re.fullmatch(r"[\w:./@-]+", value) and parse_value(value) == value
    return value if bare else json.dumps(value, default=str)


def _quoted(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else written(value)


def written_settings(settings: Mapping[str, Any]) -> list[str]:
    """Each as `key=value`, or as the bare key where it is unset."""
    return [key if value is None else f"{key}={written(value)}" for key, value in settings.items()]


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise SparringError(f"Expected key=value, got {text.strip()!r}.")
    return key.strip(), parse_value(value)


def parse_alternatives(text: str) -> tuple[str, list[Any]]:
    """Split `key=a,b` into the key and its values. A comma inside brackets or quotes belongs to a value."""
    key, equals, values = text.partition("=")
    parts = list(split_commas(values))
    if not (equals and key.strip() and parts and all(map(str.strip, parts))):
        raise SparringError(f"Expected key=value,value, got {text.strip()!r}.")
    return key.strip(), [parse_value(part) for part in parts]


def split_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `name(key=value, ...)` into the name and the settings."""
    call = re.fullmatch(r"(.+?)\((\s*|\s*\w+\s*=.*)\)", text.strip(), re.DOTALL)
    # Neither message repeats the text, which may hold a key.
    if not call:
        if re.search(r"\(\s*\w+\s*=", text) and not _brackets_match(text):
            raise SparringError(_UNCLOSED)
        return text.strip(), {}
    if not _brackets_match(call[2]):
        raise SparringError(_UNCLOSED)
    parts = [*split_commas(call[2])]
    for number, part in enumerate(parts, 1):
        if not re.match(r"\s*[^\s=][^=]*=", part):
            raise SparringError(f"Expected key=value as setting {number} in a name's brackets.")
    return call[1].strip(), dict(map(parse_assignment, parts))


def _brackets_match(text: str) -> bool:
    return sum((token in "([{") - (token in ")]}") for token in _TOKEN.findall(text)) == 0


def split_commas(text: str) -> Iterator[str]:
    """Split at the commas that are outside brackets and quotes."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()]
            start = token.end()
    if text[start:].strip():
        yield text[start:]


def anchored(value: Any, folder: Path) -> Any:
    """Make each name of a file or a run that is in `folder` absolute, so that a TOML file works from anywhere."""
    if isinstance(value, Mapping):
        return {key: _anchored_folder(key, anchored(inner, folder), folder) for key, inner in value.items()}
    if isinstance(value, list):
        return [anchored(inner, folder) for inner in value]
    if isinstance(value, str) and value.startswith(MCP):
        return _anchored_command(value, folder)
    if isinstance(value, str) and (name := file_in(value)) and os.path.isfile(folder / name):  # noqa: PTH113
        return with_file(value, (folder / name).resolve())
    return value


def files_named(path: Path) -> list[Path]:
    """The files that a setting's text names: a file, or the shards of a table. Any other text names none."""
    if os.path.isfile(path):  # noqa: PTH113
        return [path]
    is_pattern = path.suffix.lower() in TABLE_SUFFIXES and has_magic(str(path))
    return shards_in(path, TABLE_SUFFIXES) if is_pattern or os.path.isdir(path) else []  # noqa: PTH112


def shards_in(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The files with these suffixes that are in a folder, or that match a pattern."""
    found = path.glob("*") if os.path.isdir(path) else map(Path, glob(str(path), recursive=True))  # noqa: PTH112, PTH207
    return sorted(file for file in found if file.suffix.lower() in suffixes)


def file_in(text: str) -> str | None:
    """The file that a name such as `table:FILE` or `FILE:Class(key=value)` would stand on, or a command's script."""
    if text.startswith(MCP):
        return next((word for word, _ in _words(text) if word.endswith(_SCRIPTS)), None)
    named = _FILE.fullmatch(text)
    return named[2] if named else None


def with_file(text: str, file: Path) -> str:
    """The same name, on another file. Any other text is taken for a bare path."""
    if text.startswith(MCP) and (script := file_in(text)):
        return _with_words(text, {script: str(file)})
    named = _FILE.fullmatch(text)
    return f"{text[: named.start(2)]}{file}{text[named.end(2) :]}" if named else str(file)


def split_command(command: str) -> list[str]:
    """Its words, as a shell would read them."""
    try:
        return shlex.split(command)
    except ValueError as error:
        raise SparringError(f"Cannot read a command: {error}.") from error


def program_of(words: list[str]) -> list[str]:
    """The `python` on the path is another one than ours, unless our virtual environment was activated."""
    return [sys.executable, *words[1:]] if words[:1] == ["python"] else words


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Nested tables and lists, with each text in them changed."""
    if isinstance(value, Mapping):
        return {key: each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(each_text(inner, change) for inner in value)
    return change(value) if isinstance(value, str) else value


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(inner)
    elif isinstance(value, str):
        yield value


def _words(text: str) -> list[tuple[str, slice]]:
    """The words of `mcp:COMMAND(settings)` as a shell would read them, each with its place in the text."""
    command = _COMMAND.fullmatch(text)
    found = _WORD.finditer(text, *command.span(1)) if command else ()
    try:
        return [("".join(shlex.split(word[0])), slice(*word.span())) for word in found]
    except ValueError:  # whoever runs it says what is wrong
        return []


def _with_words(text: str, changes: Mapping[str, str]) -> str:
    for word, place in reversed(_words(text)):
        if word in changes:
            text = f"{text[: place.start]}{shlex.quote(changes[word])}{text[place.stop :]}"
    return text


def _anchored_command(text: str, folder: Path) -> str:
    paths = {word: _anchored_word(word, folder) for word, _ in _words(text)}
    return _with_words(text, {word: path for word, path in paths.items() if path != word})


def _anchored_word(word: Any, folder: Path) -> Any:
    """A word without a dot or a slash may be a subcommand. Links stay, as a virtual environment's Python is one."""
    is_path = isinstance(word, str) and re.search(r"[./]", word) and os.path.exists(folder / word)  # noqa: PTH110
    return str(folder.resolve() / word) if is_path else word


def _anchored_folder(key: str, value: Any, folder: Path) -> Any:
    """Only data, a steered policy's parts and a program's words, as a run may well be named after its game."""
    if key == "agent_command" and isinstance(value, str | list):
        return [_anchored_word(word, folder) for word in (split_command(value) if isinstance(value, str) else value)]
    if key in ("data", "test", "path") and isinstance(value, list):
        return [_anchored_folder(key, inner, folder) for inner in value]
    if key in ("data", "test", "path") and isinstance(value, str) and value and files_named(folder / value):
        return str((folder / value).resolve())
    if key in ("base", "scorer") and isinstance(value, str) and (run := _RUN.fullmatch(value)):
        found = os.path.isdir(folder / run[1] / "checkpoints")  # noqa: PTH112
        return f"{(folder / run[1]).resolve()}{run[2]}" if found else value
    return value


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def assign(table: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of `table` with a dotted key set. A name that gains a setting becomes a table's `kind`."""
    head, _, rest = key.partition(".")
    if rest:
        inner = table.get(head, {})
        if isinstance(inner, str):
            inner = {"kind": inner}
        if not isinstance(inner, Mapping):
            raise SparringError(f"Cannot set {key}: {head} is {inner!r}, not a table.")
        value = assign(inner, rest, value)
    return {**table, head: value}
