"""Plain conversations with a reward each: `messages`, or `prompt` and `completion`."""

from itertools import takewhile

import pyarrow as pa

from sparring.tables.logs.conversation import as_steps, conversations, replies
from sparring.tables.logs.log import Log, numbered, values, with_defaults

_TASKS = ("group", "group_id", "task_id", "prompt_id", "example_id")


def matches(columns: set[str]) -> bool:
    is_steps = not columns.isdisjoint({"turn", "response", "action"})  # ours have `messages` too
    return not is_steps and ("messages" in columns or {"prompt", "completion"} <= columns)


def convert(table: pa.Table) -> Log:
    if "messages" in table.column_names:
        completions = conversations(table, "messages")
        prompts = [list(takewhile(lambda message: message["role"] != "assistant", own)) for own in completions]
        completions = [own[len(prompt) :] for prompt, own in zip(prompts, completions, strict=True)]
    else:
        prompts, completions = conversations(table, "prompt", "user"), conversations(table, "completion", "assistant")
    task = next((name for name in _TASKS if name in table.column_names), None)
    table = with_defaults(table, group=values(table, task) if task else numbered(prompts))
    note = f"Episodes with the same {task or 'opening messages'} are a group."
    return Log("OpenAI messages", as_steps(table, map(replies, prompts, completions), ["messages"]), [note])
