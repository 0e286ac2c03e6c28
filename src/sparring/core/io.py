"""Reading text, TOML and JSON files within the limits, atomic writes, and the checks on a command's output file."""

import json
import os
import shutil
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from sparring.core.errors import SparringError
from sparring.core.limits import MB, NESTING, RECORD_MB, within_nesting

PARTIAL = ".partial"


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, with or without a byte-order mark, and with any line ends."""
    try:
        _refuse_giant_record(path)
        data = path.read_bytes()
    except OSError as error:
        raise SparringError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = data.decode(json.detect_encoding(data))  # tells only the Unicode encodings apart, whatever the text is
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        if error.reason in ("unexpected end of data", "truncated data"):
            raise SparringError(f"{path} is cut off on line {line}, or is not UTF-8 text. Save it again.") from error
        raise SparringError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error
    return text if "\n" in text else text.replace("\r", "\n")


def _refuse_giant_record(path: Path) -> None:
    """Check the size limit before reading. A .json file may rightly be one line, but each record has a quote."""
    most = RECORD_MB.value * MB
    if path.stat().st_size <= most:
        return
    marks, line, length = (b'"',) if path.suffix.lower() == ".json" else (b"\n", b"\r"), 1, 0
    with path.open("rb") as file:
        while chunk := file.read(MB):  # no longer than the limit, so only a record that spans chunks can pass it
            ends = [place for mark in marks for place in (chunk.find(mark), chunk.rfind(mark)) if place >= 0]
            length += min(ends, default=len(chunk))
            if length > most:
                raise RECORD_MB.refusal(f"{path}, line {line}, has a record of")
            line, length = line + chunk.count(b"\n"), len(chunk) - max(ends) - 1 if ends else length


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return within_nesting(tomllib.loads(read_text(path)), f"{path} has")
    except RecursionError:
        raise NESTING.refusal(f"{path} has") from None
    except tomllib.TOMLDecodeError as error:
        raise SparringError(f"{path} is not valid TOML: {error}.") from error


class RepeatedKey(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"an object has the key {key!r} twice. Keep one")
        self.key = key


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for a JSON decoder, which would otherwise keep the last value without a word."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKey(key)
    return mapping


def read_json(path: Path) -> Any:
    try:
        return within_nesting(json.loads(read_text(path), object_pairs_hook=without_repeats), f"{path} has")
    except RecursionError:
        raise NESTING.refusal(f"{path} has") from None
    except RepeatedKey as error:
        raise SparringError(f"{path} has the key {error.key!r} twice in one object. Keep one.") from error
    except json.JSONDecodeError as error:
        raise SparringError(f"{path} is not valid JSON: {error}.") from error


def check_version(path: Path | str, content: Any, newest: int) -> None:
    """Refuse stored content whose `version` this release cannot read."""
    version = str(content.get("version") if isinstance(content, dict) else None).removesuffix(".0")
    if not version.isdecimal():
        raise SparringError(f"{path} has no format version. It needs the key 'version', set to {newest}.")
    if int(version) > newest:
        raise SparringError(f"{path} has format version {version}; this release reads up to {newest}. Upgrade it.")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    content = read_json(path)
    check_version(path, content, newest)
    return content


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when the system refuses a write, as on a full disk."""
    try:
        yield
    except Exception as error:
        # The safetensors and tokenizers libraries report Rust's I/O errors under classes of their own.
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        code = getattr(error, "errno", None)
        raise SparringError(f"Cannot write {path}: {os.strerror(code) if code else error}.") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` once it is whole and on disk."""
    target = path.resolve()  # a symbolic link stays, and leads to the new content
    scratch = target.with_name(f".{target.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
                if file.is_file():
                    with file.open("rb+") as handle:
                        os.fsync(handle.fileno())
                    with suppress(OSError):  # safetensors would let only the owner read; some disks have no modes
                        file.chmod(scratch.stat().st_mode & 0o666)
            if target.is_file():
                with suppress(OSError):
                    shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def remove(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that nobody finds half of it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path if path.name.endswith(PARTIAL) else path.rename(path.with_name(f".{path.name}{PARTIAL}")))
    else:
        path.unlink(missing_ok=True)


@dataclass(eq=False)
class _Replaced:
    """A file that a command is about to replace."""

    path: Path
    status: os.stat_result
    opened: bool = False

    def refusal(self) -> SparringError:
        return SparringError(
            f"{self.path} is an input of this command, so it cannot be its output. Choose another name."
        )


_replaced: list[_Replaced] = []


@contextmanager
def output_file(path: Path, *, force: bool) -> Iterator[Path]:
    """Yield the absolute path of a file that can be written once the block has ended, and is none of its inputs.

    An input is any file that the block opens, under whatever name, in our code or in a user's tool.
    """
    target = path.expanduser().absolute()
    with writing(path):
        exists = target.exists()
        if exists and not force:
            raise SparringError(f"{path} already exists. Choose another name, or pass --force to replace it.")
        _try_writing(target.resolve())
    if not exists:
        yield target
        return
    _watch_opened_files()
    _replaced.append(old := _Replaced(path, target.stat()))
    try:
        yield target
    finally:
        _replaced.remove(old)
        if old.opened:  # a user's code may have caught the first refusal
            raise old.refusal()


def _try_writing(path: Path) -> None:
    """In the nearest folder that exists, so that a command that fails leaves no new one behind."""
    folder = next(parent for parent in path.parents if parent.exists())
    NamedTemporaryFile(dir=folder, prefix=f".{path.name}.", suffix=PARTIAL).close()


@cache
def _watch_opened_files() -> None:
    """Python cannot remove an audit hook, so there is only ever one."""
    sys.addaudithook(_refuse_replaced)


def _refuse_replaced(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _replaced:
        return
    try:
        status = os.stat(arguments[0])  # noqa: PTH116 (it may be bytes or a descriptor)
    except (OSError, ValueError):
        return
    for old in _replaced:
        if os.path.samestat(status, old.status):
            old.opened = True
            raise old.refusal()
