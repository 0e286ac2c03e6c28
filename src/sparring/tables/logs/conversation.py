"""Conversations in OpenAI's format as steps: one for each message of the assistant."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from sparring.errors import SparringError
from sparring.tables.logs.log import Row, check_keys, check_rewards, decoded, field, spread, values, with_defaults


def conversations(table: pa.Table, column: str, role: str | None = None) -> list[list[Row]]:
    """The message lists in a column. Given a `role`, plain text counts as one message of that role."""
    found: list[list[Row]] = []
    for row, value in enumerate(values(table, column)):
        parsed = [] if value is None else decoded(value)
        if isinstance(parsed, list) and all(field(message, "role") for message in parsed):
            found.append([decoded(message) for message in parsed])
        elif role and isinstance(value, str | int | float):  # a CSV column of answers may hold only numbers
            found.append([{"role": role, "content": str(value)}])
        else:
            raise SparringError(f"Row {row + 1}: {column!r} must be a list of messages, each with a 'role'.")
    return found


def replies(prompt: Sequence[Row], completion: Sequence[Row]) -> list[Row]:
    """The assistant's messages in `completion`. Those in `prompt` are examples, which it did not choose."""
    return [
        step([*prompt, *completion[:index]], message)
        for index, message in enumerate(completion)
        if message["role"] == "assistant"
    ]


def step(seen: Sequence[Row], reply: Row) -> Row:
    """The observation is what has come in since the assistant last spoke, without the system's rules."""
    spoke = max((index for index, message in enumerate(seen) if message.get("role") == "assistant"), default=-1)
    news = [text_of(message) for message in seen[spoke + 1 :] if message.get("role") not in ("system", "developer")]
    calls = [_call(decoded(call)) for call in decoded(reply.get("tool_calls")) or ()]
    row = {"observation": "\n".join(news), "action": "\n".join(calls) or text_of(reply), "response": text_of(reply)}
    reasoning = {"reasoning": reply["reasoning_content"]} if reply.get("reasoning_content") else {}
    return row | reasoning | {"messages": list(seen)}


def ended(steps: Sequence[Row], reward: Any, truncated: bool) -> list[Row]:
    """Put the outcome on the last step. An agent that never spoke gets an empty step, so that it still counts."""
    *before, last = steps or [{}]
    going_on = {"reward": 0.0, "terminated": False, "truncated": False}
    outcome = {"reward": None if reward is None else float(reward), "terminated": not truncated, "truncated": truncated}
    return [*(row | going_on for row in before), last | outcome]


def as_steps(episodes: pa.Table, steps: Iterable[Sequence[Row]], without: Iterable[str] = ()) -> pa.Table:
    """The steps of a table with a row, and a reward, for each episode."""
    check_rewards(episodes)
    check_keys(episodes, "group")
    outcomes = zip(steps, values(episodes, "reward"), values(episodes, "truncated"), strict=True)
    turns = [
        [{"turn": turn, **row} for turn, row in enumerate(ended(own, reward, bool(truncated)))]
        for own, reward, truncated in outcomes
    ]
    return spread(with_defaults(episodes, episode=range(len(episodes))), turns, without)


def text_of(message: Row) -> str:
    content = message.get("content")
    if isinstance(content, list):  # parts, of which some may be images
        return "".join(part if isinstance(part, str) else field(part, "text") or "" for part in content)
    return "" if content is None else str(content)


def _call(call: Any) -> str:
    """Without the call's random id, so that equal calls are equal actions."""
    function = field(call, "function") or call
    arguments = field(function, "arguments")
    if isinstance(arguments, dict):  # Arrow has given it the keys of every other call
        arguments = json.dumps({key: x for key, x in arguments.items() if x is not None}, ensure_ascii=False)
    return f"{field(function, 'name')}({arguments or ''})"
