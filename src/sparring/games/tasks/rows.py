"""A task's rows, with every field as the user wrote it."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparring.errors import SparringError
from sparring.files import read_text
from sparring.games.messages import Message, ToolCall, read_arguments
from sparring.tables import cells, records, storage
from sparring.tables.columns import plain

Row = Mapping[str, Any]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_rows(source: Any, prompt: str, expected: Collection[str]) -> list[Row]:
    """The rows of a file, a frame or a list. `expected` are fields that help to find the header of a CSV file."""
    if isinstance(source, str | Path):
        found = _read_file(Path(source).expanduser(), prompt, expected)
    elif isinstance(source, Mapping) or hasattr(type(source), "columns"):
        found = storage.from_memory(source).to_pylist()
    elif isinstance(source, Iterable):
        found = list(source)
    else:
        raise SparringError(f"A task's data is a file, a list, a frame or a function of a seed, not {source!r:.60}.")
    with storage.naming(source):
        if not found:
            raise SparringError("There are no rows.")
    return [as_row(record, prompt) for record in found]


def as_row(record: Any, prompt: str) -> Row:
    return record if isinstance(record, Mapping) else {prompt: record}


def spelling(row: Row, name: str) -> str | None:
    """The row's own name for a field, which may differ in case and spaces."""
    return name if name in row else next((key for key in row if plain(str(key)) == plain(name)), None)


def read_prompt(prompt: Any) -> list[Message]:
    """Text, or chat messages that end where the agent is to speak."""
    if isinstance(prompt, str) and prompt.startswith("[") and "role" in prompt:  # as a CSV cell holds them
        with suppress(ValueError):
            prompt = read if _is_chat(read := cells.structure(prompt)) else prompt
    if isinstance(prompt, str) and prompt.strip():
        return [Message("user", prompt)]
    if not _is_chat(prompt):
        raise SparringError(f"A prompt is text, or a list of messages with a role and content, not {prompt!r:.60}.")
    messages = [message if isinstance(message, Message) else _message(message) for message in prompt]
    if messages[-1].role not in ("user", "tool"):
        raise SparringError(
            f"The prompt ends with a message from the {messages[-1].role}. It must end with the user's: "
            "move a reference answer to a field of its own."
        )
    return messages


def _is_chat(value: Any) -> bool:
    listed = value if isinstance(value, list | tuple) else ()
    return bool(listed) and all(isinstance(x, Message) or (isinstance(x, Mapping) and "role" in x) for x in listed)


def _message(written: Mapping[str, Any]) -> Message:
    role: Any = _ROLES.get(str(written["role"]).lower())
    if not role:
        raise SparringError(f"The prompt has the role {written['role']!r}. Use system, user, assistant or tool.")
    try:
        called = [call.get("function") or call for call in written.get("tool_calls") or ()]
        calls = tuple(ToolCall(call["name"], read_arguments(call.get("arguments"))) for call in called)
        content = (written.get("content") or "") if calls else written["content"]
        return Message(role, content if isinstance(content, str) else "".join(x["text"] for x in content), calls)
    except (AttributeError, KeyError, TypeError) as error:
        raise SparringError(f"A message of the prompt needs text as its content, but is {written!r:.80}.") from error


def _read_file(path: Path, prompt: str, expected: Collection[str]) -> list[Any]:
    suffix = storage.format_of(path, storage.ALSO_READ)
    if suffix in (".json", ".jsonl"):
        return _read_json(path, prompt)
    if suffix != ".parquet" and plain((parts := read_text(path).partition("\n"))[0].strip('"\r')) == plain(prompt):
        # With only one column, whatever looks like a separator is part of a prompt.
        with suppress(csv.Error):  # the reader of tables explains it
            lines = csv.reader(io.StringIO(parts[2], newline=""), strict=True)
            return [text for line in lines if (text := ",".join(line)).strip()]
    raw = storage.read_raw(path, [prompt, *expected])
    rows, names = raw.table.to_pylist(), raw.table.column_names
    for name in {name for name in names if names.count(name) > 1}:
        raise SparringError(f"{path} has two columns named {name!r}. Rename one.")
    return rows if suffix == ".parquet" else [{key: cell or "" for key, cell in row.items()} for row in rows]


def _read_json(path: Path, prompt: str) -> list[Any]:
    """Not through Arrow, which would give all values of a field one type."""
    text = storage.unfenced(read_text(path))
    with storage.naming(path):
        values = list(records.json_values(text))
        if len(values) != 1:
            return values
        row = as_row(values[0], prompt)
        held = row.get(spelling(row, prompt) or prompt)
        return values if isinstance(held, str) or _is_chat(held) else list(records.unwrapped(values[0]))
