"""An environment on an OpenEnv server, played as a conversation."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import FiniteFloat, PositiveInt, validate_call

from sparring.core.errors import SparringError, crashes_explained, unknown
from sparring.core.redaction import has_password
from sparring.games.adapters.base import Adapter, library_seed
from sparring.games.base import AGENT, Outcome, View, check_actions, forfeit_at
from sparring.games.messages import Message, Tool, ToolCall, read_move
from sparring.games.tasks.views import chat_view

if TYPE_CHECKING:
    from sparring.games.adapters.openenv_client import Session

_JSON_RULES = "You may think first. End your reply with your action, as a JSON object that fits this schema:"
_OBJECT = re.compile(r'\{\s*["}]')


class OpenEnvState:
    """One episode. It is no `AdapterState`, whose lock on the global generators would let only one wait at a time."""

    def __init__(self, game: "OpenEnvGame", seed: int) -> None:
        self._game, self._session = game, game.make()
        self._paid, self._steps, self._over = 0.0, 0, False
        with ExitStack() as failing:
            failing.callback(self.close)
            first = self._session.ask("reset", {**game.settings, "seed": library_seed(seed)})
            self._messages = [Message("user", game.told(first["observation"]) or "Your move.")]
            failing.pop_all()

    def to_act(self) -> Sequence[str]:
        return () if self._over else (AGENT,)

    def view(self, agent: str) -> View:
        return chat_view(self._game.rules, self._messages, self._game.tools)

    def step(self, actions: Mapping[str, str]) -> Outcome:
        check_actions(actions, dict.fromkeys(self.to_act()))
        move = read_move(actions[AGENT], self._game.tools)
        self._messages.append(move)
        self._steps += 1
        outcome = self._call_tools(move.calls) if self._game.tools else self._act(move.content)
        self._paid += outcome.rewards[AGENT]
        truncated = not outcome.terminated and self._steps == self._game.ticks
        self._over = outcome.terminated or truncated
        return replace(outcome, truncated=truncated)

    def forfeit(self, agents: Collection[str]) -> Outcome:
        self._over = True
        return forfeit_at(self._game.worst_return, agents, {AGENT: self._paid}, "solo", self._game.name)

    def close(self) -> None:
        self._session.close()

    def _act(self, reply: str) -> Outcome:
        action = {self._game.text_field: reply} if self._game.text_field else last_object(reply)
        answer = action is not None and self._session.step(action)
        if not answer:
            return replace(self._invalid(reply), metrics={"invalid_actions": 1})
        self._messages.append(Message("user", self._game.told(answer["observation"]) or "Your move."))
        reward = float(answer["reward"] or 0)
        return Outcome(rewards={AGENT: reward}, terminated=bool(answer["done"]), metrics={"invalid_actions": 0})

    def _invalid(self, reply: str) -> Outcome:
        if self._game.worst_return is None:
            raise SparringError(
                f"The reply {reply!r:.60} holds no action that fits the schema of {self._game.name}, and nothing says "
                "what that costs. Give the game its lowest possible return as the setting worst_return."
            )
        return self.forfeit([AGENT])

    def _call_tools(self, calls: Sequence[ToolCall]) -> Outcome:
        """As in a task, a reply without a call is the last."""
        reward, done = 0.0, not calls
        for call in calls:
            action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
            answer = None if done else self._session.step(action)
            if answer:
                reward, done = reward + float(answer["reward"] or 0), bool(answer["done"])
            text = _tool_result(answer["observation"]) if answer else "Error: This call was not run."
            self._messages.append(Message("tool", text))
        return Outcome(rewards={AGENT: reward}, terminated=done)


def last_object(reply: str) -> dict[str, Any] | None:
    """The last JSON object in the reply that is not within another."""
    found, end = None, 0
    while opening := _OBJECT.search(reply, end):
        end = opening.start() + 1
        with suppress(ValueError, RecursionError):
            found, end = json.JSONDecoder().raw_decode(reply, opening.start())
    return found


def _tool_result(observation: Mapping[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, Mapping) and isinstance(result.get("content"), list):  # as MCP has it
        return "\n".join(block.get("text", f"[{block.get('type')}]") for block in result["content"])
    return _as_text(result)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class OpenEnvGame(Adapter):
    """An environment on a running OpenEnv server, as in openenv:http://localhost:8000(worst_return=0).

    Settings that are not listed go to its `reset`, beside the seed.

    Args:
        env: The server's URL.
        rules: The system prompt. How to write an action is added to it.
        show: The fields of an observation that the agent sees. By default all but `metadata`.
        ticks: An episode is truncated after this many actions. By default 100.
        worst_return: What a forfeit ends on, as after a reply that does not fit the schema of actions.
        safe_to_repeat: It changes nothing outside its own episode, so a search may replay it.
    """

    prefix = "openenv"
    agents = (AGENT,)
    scoring = "solo"
    concurrency = 16

    @validate_call
    def __init__(
        self,
        env: str,
        rules: str | None = None,
        show: list[str] | None = None,
        ticks: PositiveInt | None = None,
        worst_return: FiniteFloat | None = None,
        safe_to_repeat: bool = False,
        **settings: Any,
    ) -> None:
        from sparring.games.adapters.openenv_client import action_schema

        if not re.fullmatch(r"https?://[^?#\s]+", env) or has_password(env):
            raise SparringError(
                "Give an OpenEnv server's URL, with no password or query, as in openenv:http://localhost:8000."
            )
        if "seed" in settings:
            raise SparringError("An OpenEnv game takes no seed: each episode has its own.")
        ours = {"rules": rules, "show": show, "ticks": ticks, "worst_return": worst_return}
        super().__init__(env.rstrip("/"), settings, **ours, safe_to_repeat=safe_to_repeat or None)
        self.ticks, self.worst_return, self.side_effects = ticks or 100, worst_return, not safe_to_repeat
        self._show = show
        schema = action_schema(self.source)
        fields = {name: x for name, x in schema.get("properties", {}).items() if name != "metadata"}
        self.tools = self._list_tools() if {"tool_name", "arguments"} <= fields.keys() else ()
        self.text_field = _only_text(fields)
        self.rules = "\n\n".join(filter(None, [rules, self._how_to_act(schema | {"properties": fields})]))

    def names_function(self, env: str) -> bool:
        return False

    def start(self, seed: int) -> OpenEnvState:
        return OpenEnvState(self, seed)

    def make(self) -> "Session":
        from sparring.games.adapters.openenv_client import Session

        return Session(self.source)

    def told(self, observation: Mapping[str, Any]) -> str:
        """An observation as text: JSON, unless it has one field that is text."""
        for name in self._show or ():
            if name not in observation:
                raise unknown(f"field of the observations of {self.name},", name, observation)
        names = self._show or [name for name in observation if name != "metadata"]
        if len(names) == 1 and isinstance(observation[names[0]], str):
            return observation[names[0]]
        return _as_text({name: observation[name] for name in names}) if names else ""

    def _list_tools(self) -> tuple[Tool, ...]:
        with crashes_explained(f"Cannot list the tools of {self.name}."), closing(self.make()) as session:
            listed = session.ask("step", {"type": "list_tools"})["observation"]["tools"]
        if not listed:
            raise SparringError(f"The actions of {self.name} are calls of tools, but it has none.")
        return tuple(Tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed)

    def _how_to_act(self, schema: Mapping[str, Any]) -> str:
        if self.tools:
            return ""
        if self.text_field:
            meaning = schema["properties"][self.text_field].get("description") or self.text_field
            return f"The environment gets your whole reply, as: {meaning}"
        return f"{_JSON_RULES}\n{_as_text({key: x for key, x in schema.items() if key != 'title'})}"


def _only_text(fields: Mapping[str, Any]) -> str | None:
    """The name of an action's one field, if that takes any text."""
    texts = [name for name, x in fields.items() if x.get("type") == "string" and not x.keys() & {"enum", "const"}]
    return texts[0] if len(fields) == len(texts) == 1 else None
