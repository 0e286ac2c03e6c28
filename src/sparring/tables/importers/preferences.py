"""Preference pairs in TRL's forms: `chosen` and `rejected`, as text or as messages, with or without a `prompt`."""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_letters, digits
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables.cells import decoded
from sparring.tables.importers.base import Log, Row, numbered, replaced, values
from sparring.tables.importers.chat import as_steps, is_chosen, replies, with_system
from sparring.tables.messages import calls_of, is_chat, read_messages, text_of
from sparring.tables.schema import ROW_NUMBER

SIDES = ("chosen", "rejected")
_KEPT = (ROW_NUMBER, "tools")  # any other column is about the pair, and might pass for one of a step table
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_Said = str | list[Row]


def convert(table: pa.Table) -> Log:
    """Two episodes for each pair. The chosen one is `preferred` and earns 1, and the other 0."""
    prompts, steps = [], []
    records = zip(*(values(table, name) for name in ("system", "prompt", *SIDES)), strict=True)
    for row, (system, *cells) in enumerate(records):
        try:
            prompt, *sides = _pair(*map(_said, ("prompt", *SIDES), cells))
            for name, side in zip(SIDES, sides, strict=True):
                _check_reply(name, side)
        except SparringError as error:
            raise SparringError(f"Row {row + 1} {error}") from error
        prompts.append(prompt if prompt[0]["role"] == "system" else with_system(prompt, system))
        steps += [replies(prompts[-1], side) for side in sides]
    pair = [index // 2 for index in range(len(steps))]
    preferred, groups = [index % 2 == 0 for index in range(len(steps))], numbered(map(_gist, prompts))
    columns = {"group": [groups[index] for index in pair], "pair": pair, "preferred": preferred}
    kept = {name: table[name].take(pa.array(pair, pa.int64())) for name in _KEPT if name in table.column_names}
    episodes = replaced(pa.table(columns), kept | {"reward": pa.array(map(float, preferred), pa.float64())})
    note = "The chosen side earns 1 and the rejected one 0. Pairs with the same prompt are a group."
    return Log("preference pairs", as_steps(episodes, steps), [note])


def _said(name: str, cell: Any) -> _Said:
    """A cell's messages, or else its text."""
    parsed = decoded(cell)
    listed = [parsed] if isinstance(parsed, dict) else parsed
    if not is_chat(listed) and (cell is None or isinstance(cell, str | int | float)):
        text = "" if cell is None else str(cell)
        return _transcript(text) if name in SIDES else text
    try:
        return read_messages(listed)
    except SparringError as error:
        raise SparringError(f"has a {name!r} that {error}") from error


def _transcript(text: str) -> _Said:
    before, *turns = _SPEAKER.split(text)
    if before or turns[:1] != ["Human"] or "Assistant" not in turns[::2]:
        return text
    return read_messages([{"role": role, "content": said} for role, said in zip(turns[::2], turns[1::2], strict=True)])


def _pair(prompt: _Said, chosen: _Said, rejected: _Said) -> tuple[list[Row], list[Row], list[Row]]:
    """The prompt and the two continuations. Whatever both sides begin with belongs to the prompt."""
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str) and chosen and rejected:
        prompt = chosen[: _shared(chosen, rejected)].rstrip(ascii_letters + digits).rstrip()  # no word is cut in two
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    asked, better, worse = _as_chat(prompt, "user"), _as_chat(chosen, "assistant"), _as_chat(rejected, "assistant")
    common_start = better[: _shared(_gist(better), _gist(worse))]
    has_question = any(message["role"] == "user" for message in common_start)
    repeated = has_question and (isinstance(prompt, str) or _gist(common_start[: len(asked)]) == _gist(asked))
    asked = common_start if repeated else asked + common_start
    if better and worse and not any(map(text_of, asked)):
        raise SparringError(
            "has no 'prompt', and its two sides do not begin alike. If another column has it: --column prompt=NAME."
        )
    return asked, better[len(common_start) :], worse[len(common_start) :]


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items both begin with, short of the last of either."""
    return sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(first[:-1], second[:-1], strict=False)))


def _gist(messages: list[Row]) -> list[object]:
    """What is said, in which ids and times play no part."""
    return [(message["role"], text_of(message), calls_of(message)) for message in messages]


def _as_chat(said: _Said, role: str) -> list[Row]:
    if isinstance(said, str):
        return [{"role": role, "content": said}] if said.strip() else []
    return said


def _check_reply(name: str, side: list[Row]) -> None:
    own = [message for message in side if is_chosen(message)]
    if not own or not all(text_of(message) or calls_of(message) for message in own):
        raise SparringError(f"has no reply in {name!r}. Fill it in, or delete the row.")
