"""OpenAI's tool schemas as a task's tools."""

import json
import tomllib

import pytest
import tomli_w

import sparring
from sparring import SparringError, Task, load_game
from sparring.games.messages import ToolCall
from sparring.games.tasks.tools import Toolbox
from tests.helpers import Script

PARAMETERS = {
    "type": "object",
    "properties": {"item": {"type": "string", "enum": ["tea", None]}, "count": {"type": "integer", "default": None}},
    "required": ["item"],
    "additionalProperties": False,
}
PRICE = {"type": "function", "function": {"name": "price", "strict": True, "parameters": PARAMETERS}}
CODE = f"""
TOOLS = [{PRICE!r}]
def price(item, count=1):
    return 3 * count
def cost(item, count=1):
    return 4 * count
FUNCTIONS = {{"price": cost}}
def reward(reply):
    return 1
"""


def price(item: object, count: float = 1, discount=0):
    """Not for the agent."""
    return 3 * count - discount


def run(tools, **arguments):
    box = Toolbox(tools, 1000)
    [result] = box.run([ToolCall("price", arguments)], box.open({}))
    return result.text


def shown(task):
    script = Script("Done.")
    sparring.play(task, script, episodes=1)
    return json.dumps([tool.schema() for tool in script.requests[0].view.tools])


@pytest.mark.parametrize("schema", [PRICE, {"type": "function", **PRICE["function"]}])
def test_the_agent_is_shown_the_schema_as_written_also_after_a_resume(schema):
    task = Task(["Go."], tools=[price, schema], reward=lambda reply: 1)
    resumed = load_game({"kind": "task", **tomllib.loads(tomli_w.dumps(task.as_table()))})
    assert shown(task) == shown(resumed) == json.dumps([PRICE])


@pytest.mark.parametrize(
    ("tools", "result"),
    [
        ("shop.py:TOOLS", "6"),
        (["shop.py:TOOLS", "shop.py:FUNCTIONS"], "8"),
        (["tools.json", "shop.py:price"], "6"),
        (["tools.json", {"price": "shop.py:cost"}], "8"),
    ],
)
def test_a_schema_finds_its_function_by_name(tools, result, tmp_path):
    (tmp_path / "shop.py").write_text(CODE)
    (tmp_path / "tools.json").write_text(json.dumps([PRICE]))
    (tmp_path / "task.toml").write_text(tomli_w.dumps({"data": ["Go."], "reward": "shop.py:reward", "tools": tools}))
    script = Script('price("tea", 2)', "Done.")
    sparring.play(tmp_path / "task.toml", script, episodes=1)
    assert script.requests[1].view.observation == result
    assert shown(tmp_path / "task.toml") == json.dumps([PRICE])


def test_a_method_may_stand_behind_a_schema_and_other_tools_follow():
    class Shop:
        def stock(self):
            return 5

        async def price(self, **arguments):
            return arguments

    assert [tool.name for tool in Toolbox([Shop, PRICE], 100).tools] == ["price", "stock"]
    assert run([Shop, PRICE], item="tea", count="2") == '{"item": "tea", "count": "2"}'


def test_the_agent_sets_only_what_the_schema_offers():
    assert run([PRICE, price], item="tea") == "3"
    assert "Unknown argument of price, 'discount'" in run([PRICE, price], item="tea", discount=3)
    assert run([PRICE, price], count=2) == "Error: price needs the argument 'item'."
    anything = {"type": "function", "name": "price", "parameters": {"additionalProperties": True}}
    tools = [anything, {"price": lambda discount=0, **rest: rest}]
    assert run(tools, size=1) == '{"size": 1}'
    assert "Unknown argument" in run(tools, discount=1)


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([PRICE], "The schema 'price' has no function"),
        (f"{__name__}:LONELY", "The schema 'missing' has no function"),
        ([PRICE, PRICE, price], "Two schemas are called 'price'"),
        ([PRICE, {"price": lambda item: 1}], "has the parameter 'count', but its function has not"),
        ([PRICE, {"price": lambda item, count, shop: 1}], "needs 'shop', which its schema does not offer"),
        ([{"type": "web_search"}], '"type": "function"'),
        ([{"type": "function", "function": {}}], 'no "name"'),
        ([{"type": "function", "name": "price", "parameters": "item"}], "not the JSON Schema of an object"),
        ("nowhere.json", "Cannot read nowhere.json"),
    ],
)
def test_refusals(tools, words):
    with pytest.raises(SparringError, match=words):
        Toolbox(tools, 100)


LONELY = [{"type": "function", "name": "missing"}]
