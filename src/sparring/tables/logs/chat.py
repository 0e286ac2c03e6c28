"""Plain conversations with a reward each: `messages`, ShareGPT's `conversations`, or `prompt` and `completion`."""

import pyarrow as pa

from sparring.tables.logs.conversation import as_steps, conversations, is_chosen, replies, with_system
from sparring.tables.logs.log import Log, Row, numbered, values, with_defaults
from sparring.tables.messages import calls_of, media_in, text_of

_WHOLE = ("messages", "conversations", "conversation")
_TASKS = ("group", "group_id", "task_id", "prompt_id", "example_id")


def matches(columns: set[str]) -> bool:
    if "messages" in columns:
        return columns.isdisjoint({"turn", "response", "action"})  # our own rows have `messages` too
    has_whole = not columns.isdisjoint(_WHOLE)
    return "action" not in columns and (has_whole or ({"prompt", "completion"} <= columns and "turn" not in columns))


def convert(table: pa.Table) -> Log:
    if whole := next((name for name in _WHOLE if name in table.column_names), None):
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
