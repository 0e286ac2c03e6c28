"""A game as a chat: from views to the messages that a language model reads, and from its reply to an action."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from sparring.core.errors import SparringError
from sparring.games import Message, Tool, ToolCall, View, read_move
from sparring.games.logged import as_messages
from sparring.games.messages import read_arguments, write_action
from sparring.policies.base import Decision, Request
from sparring.policies.chat.parsers import split_reasoning
from sparring.policies.chat.renderer import Prompt, Renderer, Span
from sparring.tables.cells import decoded
from sparring.tables.importers.base import field

# How calls begin in the families' own formats. Left in a reply's text, such a call would pass for a final answer.
_UNREAD_CALL = re.compile(
    r"</?tool_call>|<function=|<\|tool_call|<\|python_tag\|>|\[TOOL_CALLS]|<.tool▁call|<.DSML.|<function_calls>"
    r"|<atem:function_calls>|<\|content_invoke_tool|<\|START_ACTION\|>"
)
_LOGGED_CALL = re.compile(r"^([\w.-]+)\((.*?)\)(?=\n[\w.-]+\(|\Z)", re.DOTALL | re.MULTILINE)  # in an imported action
_CACHED_PROMPTS = 16_384


@dataclass(frozen=True)
class Conversation:
    """One agent's chat in one episode. A policy that keeps a history returns it as its memory.

    Attributes:
        game_messages: How many of the game's own messages it has taken in.
        refused: Its last reply held no valid action.
    """

    rules: str
    messages: tuple[Message, ...]
    tools: Sequence[Tool] = ()
    game_messages: int = 0
    refused: bool = False

    def after(self, reply: Message, *, valid: bool) -> "Conversation":
        return replace(self, messages=(*self.messages, reply), refused=not valid)

    def shortened(self) -> "Conversation | None":
        """Without its oldest turn, or None if none can go. The rules and the newest turn always stay.

        So does the opening of a game that is a conversation, which poses the task.
        """
        replies = [index for index, message in enumerate(self.messages) if message.role == "assistant"]
        if self.game_messages and len(replies) > 1:
            return replace(self, messages=self.messages[: replies[0]] + self.messages[replies[1] :])
        if replies and not self.game_messages:
            return replace(self, messages=self.messages[replies[0] + 1 :])
        return None


def build_messages(view: View, earlier: Conversation | None = None, *, reason: bool = True) -> Conversation:
    """The conversation that asks for an action in this view. With `reason` the action is to come in square brackets."""
    known = earlier.game_messages if earlier else 0
    news = list(view.messages[known:]) if view.messages else [Message("user", view.observation)]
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


class Answer(NamedTuple):
    action: str | None  # None if the reply has no valid one
    reasoning: str


def read_reply(text: str, actions: Sequence[str] | None) -> Answer:
    """The action in a reply, and the reasoning that led to it.

    The action is the last thing in square brackets after any thinking. In a free-text game it is all that
    follows the thinking.
    """
    thought, answer = split_reasoning(text, actions or ())
    if answer is None:
        return Answer(None, thought)
    if actions is None:
        return Answer(answer.strip(), thought)
    marked = answer[: answer.rfind("]") + 1]
    for action in sorted(actions, key=len, reverse=True):  # an action's own name may hold brackets
        if marked.endswith(f"[{action}]"):
            return Answer(action, thought or marked.removesuffix(f"[{action}]").strip())
    before, opened, inside = marked[:-1].rpartition("[")
    alike = [action for action in actions if action.casefold() == inside.strip().casefold()]
    return Answer(alike[0], thought or before.strip()) if opened and len(alike) == 1 else Answer(None, thought)


def has_malformed_call(reply: Message, tools: Sequence[Tool] = ()) -> bool:
    """Whether a reply tries to call a tool in a way that cannot be read, which makes it an invalid action."""
    begun = not reply.calls and reply.content.lstrip().startswith(tuple(f"{tool.name}(" for tool in tools))
    unread = any(isinstance(call.arguments, str) for call in reply.calls)
    return begun or unread or bool(_UNREAD_CALL.search(reply.content))


class History(NamedTuple):
    """A local model's memory of an episode: the conversation, and the token ids that it had."""

    conversation: Conversation
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class ChatPrompt(Prompt):
    conversation: Conversation


class Chat:
    """Poses a game's views to a local model through its renderer, and reads its replies as actions.

    Attributes:
        limit: The most tokens of a prompt and its reply. To stay within it, a chat that `drops` loses early turns.
        full: The decision for when that is not enough.
    """

    def __init__(
        self, renderer: Renderer, *, reason: bool, history: bool = False, limit: float = inf, drops: bool = False
    ) -> None:
        self.renderer, self._template, self.limit = renderer, renderer.template, limit
        self._reason, self._history, self._drops = reason, history, drops
        self.full = Decision(None, truncated=f"The context of {limit} tokens is full.")
        self._first = lru_cache(_CACHED_PROMPTS)(lambda view: self._next(view, None))

    def chooses(self, view: View) -> bool:
        """Whether the model picks among the listed actions, and does not generate freely."""
        return not self._reason and view.actions is not None

    def remembers(self, view: View) -> bool:
        return self._history or bool(view.messages)

    def prompt(self, view: View, history: History | None = None) -> ChatPrompt:
        return self._first(view) if history is None else self._next(view, history)

    def fit(self, request: Request, room: int) -> ChatPrompt | None:
        """A prompt that leaves this much room for the reply, or None if there is none."""
        if room >= self.limit:
            raise SparringError(
                f"Replies of up to {room} tokens do not fit the {self.limit} positions of the model's context. "
                "Lower max_new_tokens."
            )
        prompt = self.prompt(request.view, request.memory)
        while len(prompt.tokens) + room > self.limit:
            shorter = prompt.conversation.shortened() if self._drops else None
            if not shorter:
                return None
            prompt = self.render(shorter, prompt.spans, direct=self.chooses(request.view))
        return prompt

    def render(self, conversation: Conversation, earlier: Sequence[Span], *, direct: bool = False) -> ChatPrompt:
        prompt = self.renderer.render(
            conversation.messages, conversation.tools, system=conversation.rules, earlier=earlier, direct=direct
        )
        return ChatPrompt(**vars(prompt), conversation=conversation)

    def read(self, text: str, view: View, prompt: Prompt) -> Answer:
        action, reasoning = read_reply(prompt.opening + text, view.actions)
        if action and view.tools and view.actions is None:
            message = self._template.tool_parser.parse(action, view.tools)
            action = None if has_malformed_call(message, view.tools) else write_action(message.content, message.calls)
        return Answer(action, reasoning)

    def reply_for(self, action: str, view: View, prompt: Prompt, thought: str = "") -> str:
        """A reply that is read as this action."""
        if view.actions is None and view.tools:
            action = self._template.format_message(read_move(action, view.tools))
        elif view.actions and self._reason:
            action = f"[{action}]"
        return self.renderer.format_reply(action, prompt, thought)

    def after(self, prompt: ChatPrompt, text: str, tokens: Sequence[int], *, valid: bool) -> History:
        """The history once a reply is added. Its `tokens` are without those that end it."""
        conversation = prompt.conversation.after(Message("assistant", prompt.opening + text), valid=valid)
        return History(conversation, (*prompt.spans, Span(self._template.escape_reply(text), tuple(tokens))))

    def _next(self, view: View, history: History | None) -> ChatPrompt:
        earlier, spans = history or (None, ())
        return self.render(build_messages(view, earlier, reason=self._reason), spans, direct=self.chooses(view))


def as_shown(stored: Sequence[Mapping[str, Any]]) -> tuple[str, list[Message]]:
    """The system prompt and the other messages in a row that a model has sampled."""
    messages = [Message(message["role"], message["content"]) for message in stored]
    return messages.pop(0).content if messages[0].role == "system" else "", messages


def logged_conversation(row: Mapping[str, Any]) -> Conversation:
    """A logged row's `messages` and `tools`, in the form that a policy has them in play."""
    schemas = decoded(row.get("tools")) or []
    tools = tuple(map(_tool, schemas if isinstance(schemas, list) else [schemas]))
    messages = [
        read_move(message.content, tools) if message.role == "assistant" and not message.calls else message
        for message in as_messages(decoded(row["messages"]))
    ]
    rules = messages.pop(0).content if messages[0].role == "system" and len(messages) > 1 else ""
    return Conversation(rules, tuple(messages), tools)


def logged_reply(row: Mapping[str, Any], tools: Sequence[Tool]) -> Message:
    """A logged row's `response`, with any tool calls that only its `action` has."""
    action, text = (None if row.get(name) is None else str(row[name]) for name in ("action", "response"))
    calls = _LOGGED_CALL.findall(action or "")
    if calls and text is not None and str(action) not in text:
        return Message("assistant", text, tuple(ToolCall(name, read_arguments(given)) for name, given in calls))
    return read_move((action or "") if text is None else text, tools)


def _tool(schema: Any) -> Tool:
    function = decoded(field(schema, "function") or schema)
    if not field(function, "name"):
        raise SparringError("needs in 'tools' a list of functions, each with a 'name', as OpenAI's API takes them.")
    parameters = decoded(function.get("parameters") or function.get("input_schema"))  # Anthropic's name for them
    return Tool(
        function["name"], function.get("description") or "", **({"parameters": parameters} if parameters else {})
    )
