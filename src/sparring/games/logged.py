"""Logs in a game's terms: their messages, and what stands in for a game that is known only from them."""

from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from sparring.core.errors import SparringError
from sparring.games.base import AGENT, Box
from sparring.games.layout import Layout
from sparring.games.messages import Message, ToolCall, read_arguments
from sparring.tables import Steps
from sparring.tables.cells import is_text
from sparring.tables.messages import ChatMessage, calls_of, media_in, read_messages, text_of
from sparring.tables.steps import require_actions


def as_messages(written: Any) -> list[Message]:
    """A logged conversation as `Message`s. Results follow in the order of their calls, as ids are lost.

    Its errors read on from "The prompt" or "Row 7".
    """
    messages: list[Message] = []
    ids: list[Any] = []
    for are_results, run in groupby(read_messages(written), lambda message: message["role"] == "tool"):
        own = list(run)
        if not are_results:
            ids = [call.get("id") for call in own[-1].get("tool_calls") or ()]
        elif all(result.get("tool_call_id") in ids for result in own):
            places = {key: place for place, key in enumerate(ids)}
            own.sort(key=lambda result: places[result.get("tool_call_id")])
        messages += map(_as_message, own)
    return messages


def _as_message(message: ChatMessage) -> Message:
    if media := list(media_in(message)):
        raise SparringError(
            f"has a part of the type {media[0]!r}, and a policy needs text. Leave out the rows with media."
        )
    calls = tuple(ToolCall(name, read_arguments(arguments)) for name, arguments in calls_of(message))
    return Message(message["role"], text_of(message), calls)


class LoggedGame:
    """Stands in for the game of an offline data set. It has the agents, features and actions that the steps show."""

    name = "its data"

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._agent = steps.arrow["agent"].cast(pa.string()) if "agent" in steps else pa.repeat(AGENT, len(steps))
        self.agents = tuple(pc.unique(self._agent).drop_null().to_pylist())

    def start(self, seed: int) -> NoReturn:
        raise SparringError("There is only data, and nothing to play. Give the recipe a `game`.")

    @cached_property
    def layout(self) -> Layout:
        steps = self._steps
        require_actions(steps)
        if "features" not in steps or "list<" not in str(steps.arrow["features"].type):
            raise SparringError(
                "A network needs a list of numbers in the column 'features'. Add --column features=NAME."
            )
        widths = {a: _usual_length(steps.arrow["features"].filter(pc.equal(self._agent, a))) for a in self.agents}
        whole = _usual_length(steps.arrow["global_features"]) if "global_features" in steps else 0
        box = self._box(steps.arrow["action"].drop_null())
        return Layout(widths, dict.fromkeys(self.agents, () if box else self._actions()), box, whole, numbered=False)

    def _box(self, actions: Any) -> Box | None:
        """The smallest that holds every action, unless they are names or whole numbers."""
        if is_text(actions):  # as every action from a CSV file is
            with suppress(pa.ArrowInvalid):
                actions = pc.utf8_trim_whitespace(actions).cast(pa.float64())
        if pa.types.is_nested(actions.type):
            size = _usual_length(actions)
            whole = actions.filter(pc.equal(pc.list_value_length(actions), size))
            points = pc.list_flatten(whole).cast(pa.float64()).to_numpy().reshape(-1, size)
        elif pa.types.is_floating(actions.type) and (actions.to_numpy() % 1).any():
            points = actions.to_numpy()[:, None]
        else:
            return None
        low, high = points.min(0), points.max(0)
        return Box(low - (low == high), high + (low == high))

    def _actions(self) -> list[str]:
        lists = [self._steps.arrow[name] for name in ("legal", "next_legal") if name in self._steps]
        columns = [self._steps.arrow["action"], *(pc.list_flatten(x) for x in lists if pa.types.is_nested(x.type))]
        actions = {
            action.strip()
            for column in columns
            for action in pc.unique(column.cast(pa.string())).drop_null().to_pylist()
        }
        return sorted(actions, key=lambda action: (len(action), action))


def _usual_length(lists: Any) -> int:
    """The commonest, so that it is the odd row that gets named."""
    modes = pc.mode(pc.list_value_length(lists)) if pa.types.is_nested(lists.type) else []
    return modes[0]["mode"].as_py() if len(modes) else 0
