"""From views to the messages that a language model reads, here or behind an API, and from its reply to an action."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparring.core.errors import SparringError
from sparring.games import Message, Tool, ToolCall, View, read_move
from sparring.games.logged import as_messages
from sparring.games.messages import read_arguments
from sparring.policies.chat.reasoning import split_reasoning
from sparring.tables.cells import decoded
from sparring.tables.importers.base import field

# How calls begin in the families' own formats. Left in a reply's text, such a call would pass for a final answer.
_UNREAD_CALL = re.compile(
    r"</?tool_call>|<function=|<\|tool_call|<\|python_tag\|>|\[TOOL_CALLS]|<.tool▁call|<.DSML.|<function_calls>"
    r"|<atem:function_calls>|<\|content_invoke_tool|<\|START_ACTION\|>"
)


@dataclass(frozen=True)
class Conversation:
    """One agent's chat in one episode. A policy that keeps a history returns it as its memory.

    Attributes:
        heard: How many of the game's own messages it has taken in.
        refused: Its last reply held no valid action.
    """

    rules: str
    messages: tuple[Message, ...]
    tools: Sequence[Tool] = ()
    heard: int = 0
    refused: bool = False

    def after(self, reply: Message, *, valid: bool) -> "Conversation":
        return replace(self, messages=(*self.messages, reply), refused=not valid)

    def shortened(self) -> "Conversation | None":
        """Without its oldest turn, or None if none can go. The rules and the newest turn always stay.

        So does the opening of a game that is a conversation, which poses the task.
        """
        replies = [index for index, message in enumerate(self.messages) if message.role == "assistant"]
        if self.heard and len(replies) > 1:
            return replace(self, messages=self.messages[: replies[0]] + self.messages[replies[1] :])
        return replace(self, messages=self.messages[replies[0] + 1 :]) if replies and not self.heard else None


def hear(view: View, earlier: Conversation | None = None, *, reason: bool = True) -> Conversation:
    """The conversation that asks for an action in this view. With `reason` the action is to come in square brackets."""
    news = list(
        view.messages[earlier.heard if earlier else 0 :] if view.messages else [Message("user", view.observation)]
    )
    if earlier and news and news[0].role == "assistant":
        del news[0]  # the game's record of a reply that is already here, as it was written
    notice = "That reply held no valid move.\n" if earlier and earlier.refused else ""
    if not news or (news[-1].role != "user" and view.actions):
        news.append(Message("user", "Your move."))
    # What changes least comes first, since only a common beginning can be shared.
    rules, question = view.rules, news[-1].content
    if view.actions and reason:
        rules = f"{rules} You may think first. End your reply with your move in square brackets."
        question = f"{question}\nAnswer with {' or '.join(f'[{action}]' for action in view.actions)}."
    elif view.actions:
        rules = f"{rules} Reply with your move and nothing else."
        question = f"Legal moves: {', '.join(view.actions)}\n{question}"
    news[-1] = replace(news[-1], content=notice + question)
    return Conversation(rules.strip(), (*(earlier.messages if earlier else ()), *news), view.tools, len(view.messages))


def read_reply(text: str, actions: Sequence[str] | None) -> tuple[str | None, str]:
    """The action in a reply (None if it has no valid one), and the reasoning that led to it.

    The action is the last thing in square brackets after any thinking. In a free-text game it is all that
    follows the thinking.
    """
    thought, answer = split_reasoning(text, actions or ())
    if answer is None:
        return None, thought
    if actions is None:
        return answer.strip(), thought
    marked = answer[: answer.rfind("]") + 1]
    for action in sorted(actions, key=len, reverse=True):  # an action's own name may hold brackets
        if marked.endswith(f"[{action}]"):
            return action, thought or marked.removesuffix(f"[{action}]").strip()
    before, opened, inside = marked[:-1].rpartition("[")
    alike = [action for action in actions if action.casefold() == inside.strip().casefold()]
    return (alike[0], thought or before.strip()) if opened and len(alike) == 1 else (None, thought)


def has_malformed_call(reply: Message, tools: Sequence[Tool] = ()) -> bool:
    """Whether a reply tries to call a tool in a way that cannot be read, which makes it an invalid action."""
    begun = not reply.calls and reply.content.lstrip().startswith(tuple(f"{tool.name}(" for tool in tools))
    unread = any(isinstance(call.arguments, str) for call in reply.calls)
    return begun or unread or bool(_UNREAD_CALL.search(reply.content))


# A row's `messages` and reply, as they come from chat logs, in the form that a policy has them in play.

_CALL = re.compile(r"^([\w.-]+)\((.*?)\)(?=\n[\w.-]+\(|\Z)", re.DOTALL | re.MULTILINE)  # as an imported action has it


def logged_conversation(row: Mapping[str, Any]) -> Conversation:
    tools = _tools(decoded(row.get("tools")) or [])
    messages = [
        read_move(message.content, tools) if message.role == "assistant" and not message.calls else message
        for message in as_messages(decoded(row["messages"]))
    ]
    rules = messages.pop(0).content if messages[0].role == "system" and len(messages) > 1 else ""
    return Conversation(rules, tuple(messages), tools)


def logged_reply(row: Mapping[str, Any], tools: Sequence[Tool]) -> Message:
    action, text = (None if row.get(name) is None else str(row[name]) for name in ("action", "response"))
    if action and text is not None and action not in text and (calls := _CALL.findall(action)):
        return Message("assistant", text, tuple(ToolCall(name, read_arguments(given)) for name, given in calls))
    return read_move((action or "") if text is None else text, tools)


def _tools(schemas: Any) -> tuple[Tool, ...]:
    listed = schemas if isinstance(schemas, list) else [schemas]
    functions = [decoded(field(schema, "function") or schema) for schema in listed]
    if not all(field(function, "name") for function in functions):
        raise SparringError("needs in 'tools' a list of functions, each with a 'name', as OpenAI's API takes them.")
    return tuple(map(_tool, functions))


def _tool(function: Mapping[str, Any]) -> Tool:
    parameters = decoded(function.get("parameters") or function.get("input_schema"))  # Anthropic's name for them
    return Tool(
        function["name"], function.get("description") or "", **({"parameters": parameters} if parameters else {})
    )
