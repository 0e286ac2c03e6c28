"""The results of tau-bench and tau2-bench: a record for each trial of each task."""

from typing import Any

import pyarrow as pa

from sparring.tables.importers.base import Log, Row, explained, field, replaced, values, with_defaults
from sparring.tables.importers.chat import as_steps, conversations, replies
from sparring.tables.task_fields import read_object

_LIMITS = ("max_steps", "timeout", "context_window_exceeded")
_NOT_THE_AGENTS = ("infrastructure_error", "user_error")  # the user is another model


def convert(table: pa.Table) -> Log:
    infos = values(table, "info")
    errors = [field(info, "error") for info in infos]  # a crash is logged as reward 0, with its cause here
    table = with_defaults(
        table,
        group=values(table, "task_id"),
        # A trial that hits the step limit is never scored. That is the only trace of it.
        truncated=[field(info, "task") is not None and field(info, "reward_info") is None for info in infos],
        failed=[error is not None for error in errors],
        error=errors,
    )
    fields = [read_object(field(info, "task")) for info in infos]
    metrics = [read_object(field(info, "reward_info", "info")) for info in infos]
    table = explained(table, fields, metrics, values(table, "task_id"))
    return Log("tau-bench", as_steps(table, (replies([], own) for own in conversations(table, "traj")), ["traj"]))


def convert_tau2(table: pa.Table) -> Log:
    reasons = values(table, "termination_reason")
    table = with_defaults(table, reward=[field(info, "reward") for info in values(table, "reward_info")])
    failed = [
        x in _NOT_THE_AGENTS or reward is None for x, reward in zip(reasons, values(table, "reward"), strict=True)
    ]
    table = with_defaults(
        table,
        group=values(table, "task_id"),
        truncated=[reason in _LIMITS for reason in reasons],
        failed=failed,
        error=[reason if own else None for reason, own in zip(reasons, failed, strict=True)],
    )
    infos = values(table, "reward_info")
    parts = [
        {f"reward/{name}": x for name, x in read_object(field(info, "reward_breakdown")).items()} for info in infos
    ]
    table = explained(table, map(_expected, infos), parts, values(table, "task_id"))
    chats = conversations(table, "messages")
    seen = [[message for message in chat if not _is_users_own(message)] for chat in chats]
    if seen != chats:
        table = replaced(table, {"original_messages": table["messages"]})
    return Log("tau2-bench", as_steps(table, map(_replies, seen), ["messages"]))


def _expected(reward_info: Any) -> Row:
    """The calls that the agent was to make, and what it was to say, as the checks of its reward name them."""
    checked = {"actions": ("action_checks", "action"), "outputs": ("communicate_checks", "info")}
    return {
        name: [field(check, key) for check in field(reward_info, checks) or ()] or None
        for name, (checks, key) in checked.items()
    }


def _is_users_own(message: Row) -> bool:
    """The user may have tools too. The agent sees neither the calls nor their results."""
    return message.get("requestor") == "user" or (message["role"] == "user" and bool(message.get("tool_calls")))


def _replies(chat: list[Row]) -> list[Row]:
    """The benchmark opens with a fixed greeting in the agent's name."""
    greets = bool(chat) and chat[0]["role"] == "assistant" and not chat[0].get("tool_calls")
    return replies(chat[:1], chat[1:]) if greets else replies([], chat)
