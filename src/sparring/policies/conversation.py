"""From views to the messages that a language model reads, here or behind an API, and from its reply to a move."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparring.games import Message, Tool, View
from sparring.policies.reasoning import split_reasoning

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
        refused: Its last reply held no valid move.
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
    """The conversation that asks for a move in this view. With `reason` the move is to come in square brackets."""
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
    """The move in a reply (None if it has no valid one), and the reasoning that led to it.

    The move is the last thing in square brackets after any thinking. In a free-text game it is all that
    follows the thinking.
    """
    thought, answer = split_reasoning(text, actions or ())
    if answer is None:
        return None, thought
    if actions is None:
        return answer.strip(), thought
    marked = answer[: answer.rfind("]") + 1]
    for action in sorted(actions, key=len, reverse=True):  # a move's own name may hold brackets
        if marked.endswith(f"[{action}]"):
            return action, thought or marked.removesuffix(f"[{action}]").strip()
    before, opened, inside = marked[:-1].rpartition("[")
    alike = [action for action in actions if action.casefold() == inside.strip().casefold()]
    return (alike[0], thought or before.strip()) if opened and len(alike) == 1 else (None, thought)


def has_malformed_call(reply: Message, tools: Sequence[Tool] = ()) -> bool:
    """Whether a reply tries to call a tool in a way that cannot be read, which makes it an invalid move."""
    begun = not reply.calls and reply.content.lstrip().startswith(tuple(f"{tool.name}(" for tool in tools))
    unread = any(isinstance(call.arguments, str) for call in reply.calls)
    return begun or unread or bool(_UNREAD_CALL.search(reply.content))
