"""`random` in games that list no actions."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from sparring import Request, View, load_policy
from sparring.games import Message, Tool, read_move


class Part(BaseModel):
    name: str
    parts: list["Part"]


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    order: int
    size: Literal["small", "large"]
    count: Annotated[int, Field(gt=20, le=30)]
    share: Annotated[float, Field(gt=0, lt=1)]
    part: Part
    place: tuple[int, str]
    gift: bool | None = None


def moves(view, count=200):
    requests = [Request(view=view, agent="a", seed=seed) for seed in range(count)]
    return [decision.action for decision in load_policy("random").act(requests)]


def test_calls_fit_the_schema_and_some_actions_are_plain_replies():
    tools = [Tool("order", parameters=Order.model_json_schema()), Tool("wait")]
    view = View(observation="", messages=[Message("user", "Where is order 4711, for Ada?")], tools=tools)
    read = [read_move(move, tools) for move in moves(view)]
    calls = [call for message in read for call in message.calls]
    orders = [Order.model_validate_json(json.dumps(call.arguments)) for call in calls if call.name == "order"]
    assert {call.name for call in calls} == {"order", "wait"}
    assert {order.order for order in orders} == {4711}
    assert "Ada" in {order.part.name for order in orders}
    assert 40 < sum(bool(message.content) and not message.calls for message in read) < 80


def test_it_takes_example_actions_but_not_the_names_of_speakers():
    text = "[GAME] Reply as in '[9]'.\n[Player 1] [4]\n[GAME] Available moves: '[0]', '[1]'"
    played = moves(View(observation=text))
    assert set(played) == {"[0]", "[1]", "[4]", "[9]"}
    assert played.count("[0]") + played.count("[1]") > 150


def test_as_a_simulated_user_it_both_talks_and_leaves():
    view = View(observation="", rules="Reply with [END] to leave.", messages=[Message("user", "How can I help?")])
    assert 70 < moves(view).count("[END]") < 130


@pytest.mark.parametrize("text", ["", "Say anything at all."])
def test_an_action_depends_on_its_seed_alone(text):
    view = View(observation=text)
    assert moves(view)[:50] == moves(view, 50)
    assert all(moves(view))


def test_listed_actions_are_drawn_as_if_alone():
    listed = [Request(view=View(observation="", actions=list("abc")), agent="a", seed=seed) for seed in range(20)]
    mixed = [request for one in listed for request in (one, Request(view=View(observation="x"), agent="b"))]
    assert load_policy("random").act(mixed)[::2] == load_policy("random").act(listed)
