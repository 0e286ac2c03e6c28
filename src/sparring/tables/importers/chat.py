"""Turns conversations into steps, one for each reply, and imports plain chat logs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from sparring.core.errors import SparringError
from sparring.tables.cells import decoded
from sparring.tables.importers.base import (
    Log,
    Row,
    check_keys,
    check_rewards,
    explained,
    numbered,
    spread,
    unread,
    values,
    with_defaults,
)
from sparring.tables.messages import calls_of, is_chat, media_in, read_messages, text_of, weight_of

_WHOLE = ("messages", "conversations", "conversation")
_TASKS = ("group", "group_id", "task_id", "prompt_id", "example_id")


def conversations(table: pa.Table, column: str, role: str | None = None) -> list[list[Row]]:
    """The message lists in a column. Given a `role`, plain text counts as one message of that role."""
    found: list[list[Row]] = []
    for row, value in enumerate(values(table, column)):
        parsed = [] if value is None else decoded(value)
        if role and isinstance(value, str | int | float) and not is_chat(parsed):  # answers may all be numbers
            parsed = [{"role": role, "content": str(value)}]
        try:
            found.append(read_messages(parsed))
        except SparringError as error:
            raise SparringError(f"Row {row + 1}: {column!r} {error}") from error
    return found


def with_system(messages: list[Row], system: Any) -> list[Row]:
    """With the system prompt of a log that keeps it apart."""
    return [{"role": "system", "content": system}, *messages] if system and isinstance(system, str) else messages


def is_chosen(message: Row) -> bool:
    """Whether it is the agent's own action. A reply with the weight 0 is only context."""
    return message["role"] == "assistant" and weight_of(message) != 0


def replies(prompt: Sequence[Row], completion: Sequence[Row]) -> list[Row]:
    """A step for each reply in `completion`, the last with all that followed it. Those in `prompt` are examples.

    An agent that never spoke gets a step without a reply, so that it still counts.
    """
    places = [index for index, message in enumerate(completion) if is_chosen(message)]
    if not places:
        only_context = any(message["role"] == "assistant" for message in completion)
        return [{"messages": [*prompt, *completion]} | ({"loss_weight": 0.0} if only_context else {})]
    steps = [step([*prompt, *completion[:index]], completion[index]) for index in places]
    final = completion[places[-1] + 1 :]
    if final:
        steps[-1] |= ending(completion[places[-1]], final)
    return steps


def ending(reply: Row, final: Sequence[Row]) -> Row:
    """The columns for what followed the last reply. No later prompt has the ids by which results find its calls."""
    ids = [str(call["id"]) for call in reply.get("tool_calls") or () if call.get("id")]
    return {"final_messages": list(final)} | ({"call_ids": ids} if len(ids) > 1 else {})


def step(seen: Sequence[Row], reply: Row) -> Row:
    """One reply's row. Its observation is what came since the assistant's last action, without the system prompt."""
    spoken = [index for index, message in enumerate(seen) if message["role"] == "assistant"]
    last = max([index for index in spoken if is_chosen(seen[index])] or spoken, default=-1)
    news = [text_of(message) for message in seen[last + 1 :] if spoken or message["role"] != "system"]
    calls = [_as_action(*call) for call in calls_of(reply)]
    row = {"observation": "\n".join(news), "action": "\n".join(calls) or text_of(reply), "response": text_of(reply)}
    reasoning = {"reasoning": reply["reasoning_content"]} if reply.get("reasoning_content") else {}
    weight = {"loss_weight": weight_of(reply)} if weight_of(reply) != 1 else {}
    return row | reasoning | weight | {"messages": list(seen)}


def _as_action(name: str, arguments: Any) -> str:
    """Without the call's random id, so that equal calls are equal actions."""
    written = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict | list) else arguments
    return f"{name}({written or ''})"


def ended(steps: Sequence[Row], reward: Any, truncated: bool) -> list[Row]:
    """Put the outcome on the last step. Without any, an empty one stands in."""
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


def matches(columns: set[str]) -> bool:
    """Whether each row is a plain chat: `messages`, ShareGPT's `conversations`, or `prompt` and `completion`."""
    if "messages" in columns:
        return columns.isdisjoint({"turn", "response", "action"})  # our own rows have `messages` too
    has_whole = not columns.isdisjoint(_WHOLE)
    return "action" not in columns and (has_whole or ({"prompt", "completion"} <= columns and "turn" not in columns))


def convert(table: pa.Table) -> Log:
    whole = next((name for name in _WHOLE if name in table.column_names), None)
    if whole:
        completions = conversations(table, whole)
        prompts: list[list[Row]] = [[] for _ in completions]
    else:
        prompts, completions = conversations(table, "prompt", "user"), conversations(table, "completion", "assistant")
    for row, system in enumerate(values(table, "system")):
        if not any(message["role"] == "system" for message in prompts[row] + completions[row][:1]):
            prompts[row] = with_system(prompts[row], system)
    task = next((name for name in _TASKS if name in table.column_names), None)
    table = with_defaults(table, group=values(table, task) if task else numbered(map(_opening, prompts, completions)))
    notes = [f"Episodes with the same {task or 'opening messages'} are a group."]
    if "reward" not in table.column_names and "label" in table.column_names and table["label"].type == pa.bool_():
        table = table.append_column("reward", table["label"].cast(pa.int64()))  # TRL's unpaired preferences
        notes.append("The reward is the column 'label'.")
    read = (*_WHOLE, *_TASKS, "prompt", "completion", "system", "tools", "step")
    table = explained(table, *unread(table, read), values(table, task) if task and task != "group" else ())
    return Log("OpenAI messages", as_steps(table, map(replies, prompts, completions), [whole or "messages"]), notes)


def _opening(prompt: list[Row], completion: list[Row]) -> list[object]:
    """All before the first reply to a user, as a greeting says nothing of the task. Ids and times play no part."""
    opening = list(prompt)
    ever_asked = any(message["role"] == "user" for message in completion)
    for message in completion:
        if is_chosen(message) and (not ever_asked or any(own["role"] == "user" for own in opening)):
            break
        if not is_chosen(message):
            opening.append(message)
    return [(x["role"], x["content"] if media_in(x) else text_of(x), calls_of(x)) for x in opening]
