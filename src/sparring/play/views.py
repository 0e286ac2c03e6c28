"""The column `view`: the rest of what an agent was shown, from which any language model's prompt can be made."""

import json
from dataclasses import asdict, replace

from sparring.games import Message, Tool, ToolCall, View

_ENCODER = json.JSONEncoder(default=str)  # `json.dumps` would make one for each row


def news(view: View, earlier: View | None) -> str | None:
    """As JSON, the rules, tools and messages that the agent's `earlier` view did not have. None if there are none."""
    told: dict[str, object] = {} if earlier and view.rules == earlier.rules else {"rules": view.rules}
    if view.tools != (earlier.tools if earlier else ()):
        told["tools"] = [asdict(tool) for tool in view.tools]
    known = len(earlier.messages) if earlier else 0
    if messages := view.messages[known:]:
        told["after"] = known
        told["messages"] = [[m.role, m.content, *([c.name, c.arguments] for c in m.calls)] for m in messages]
    return _ENCODER.encode(told) if told else None


def after_news(earlier: View, text: str | None) -> View:
    """The inverse of `news`. Raises ValueError or TypeError for text that it did not write after this view."""
    told = dict(json.loads(text or "{}"))
    said = [
        Message(role, content, tuple(ToolCall(*call) for call in calls))
        for role, content, *calls in told.get("messages", ())
    ]
    known = told.get("after", len(earlier.messages))
    if known > len(earlier.messages):
        raise ValueError("earlier messages are missing")
    tools = [Tool(**tool) for tool in told["tools"]] if "tools" in told else earlier.tools
    return replace(
        earlier, rules=told.get("rules", earlier.rules), tools=tools, messages=(*earlier.messages[:known], *said)
    )
