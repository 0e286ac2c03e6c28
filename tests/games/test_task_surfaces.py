"""What a task offers and tells its agent, what a forfeit pays, and when a search may run its tools."""

import functools
import itertools
from dataclasses import dataclass

import pytest

import sparring
from sparring import Outage, SparringError, Task
from sparring.core.errors import Fatal
from sparring.games.classic.solo import AGENT
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.runner import play_out
from tests.games.test_tasks import ROWS, add, answer_to, correct
from tests.helpers import Script


def offered(*tools):
    return {tool.name: tool for tool in Task(ROWS, correct, tools).start(0).view(AGENT).tools}


def test_starred_parameters_can_be_given():
    def total(scale: int = 1, *numbers: float):
        return scale * sum(numbers)

    def update(order: str, key=None, **fields: int):
        """Set fields.

        Args:
            **fields: The new values.
        """
        return [order, key, fields]

    bound = functools.partial(update, key="ours")
    tools = offered(total, bound)
    assert tools["total"].parameters["properties"]["numbers"]["items"] == {"type": "number"}
    assert tools["update"].parameters["additionalProperties"] == {"type": "integer"}
    assert "The new values." in tools["update"].description
    assert answer_to("total(numbers=[1, 2.5])\ntotal(2, [3])\ntotal()", total) == ("3.5\n6.0\n0", 0)
    assert answer_to('update("a", size="3", fields=1)', bound) == ('["a", "ours", {"size": 3, "fields": 1}]', 0)
    assert answer_to('update("a", size="big")\nupdate("a", key=1)', bound)[1] == 2


def test_decorated_methods_are_tools():
    class Shop(dict):
        currency = "EUR"

        @functools.lru_cache  # noqa: B019
        def price(self, item: str):
            return len(item)

        def scaled(self, factor: int, amount: int):
            return factor * amount

        double = functools.partialmethod(scaled, 2)

        @functools.cached_property
        def stock(self):
            raise AssertionError

        def __init__(self): ...

        __hash__ = object.__hash__

    parameters = {name: list(tool.parameters["properties"]) for name, tool in offered(Shop).items()}
    assert parameters == {"price": ["item"], "scaled": ["factor", "amount"], "double": ["amount"]}
    assert answer_to('price("tea")\ndouble(4)', Shop) == ("3\n8", 0)


@pytest.mark.parametrize(
    ("section", "rest"),
    [
        ("Args:\n    to (str): Who\n        gets it.\n\n", "Returns:\n    The id.\n\nNever call it twice."),
        ("Args:\n    to: Who gets it.\n\n", "Warning:\n    It costs money."),
        ("Parameters\n----------\nto : str\n    Who gets it.\n\n", "Notes\n-----\nIt costs money."),
        (":param to: Who gets it.\n", ":returns: The id."),
    ],
)
def test_no_text_of_a_docstring_is_lost(section, rest):
    def send(to: str): ...

    send.__doc__ = f"Send it to them.\n\nAt once.\n\n{section}{rest}"
    tool = offered(send)["send"]
    assert tool.description == f"Send it to them.\n\nAt once.\n\n{rest}"
    assert tool.parameters["properties"]["to"]["description"] == "Who gets it."


@dataclass
class Page:
    rows: object


@pytest.mark.parametrize(
    ("make", "start"),
    [
        (itertools.count, "[0, 1, 2, 3,"),
        (lambda: {"a": (itertools.count(),)}, '{"a": [[0, 1'),
        (lambda: Page(itertools.repeat(None)), '{"rows": [nu'),
        (lambda: (itertools.count() for _ in itertools.count()), "[[0, 1, 2, 3"),
    ],
)
def test_an_endless_result_is_cut(make, start):
    def rows():
        return make()

    assert answer_to("rows()", rows, max_result=12)[0].startswith(f"{start}\n[cut: at least ")


@pytest.mark.parametrize(
    ("system", "shown"),
    [
        ("You serve {Name}, in {home town}.", "You serve Ada, in Bern."),
        ('Reply {"a": {"name": "{name}"}}, or {}, or {', 'Reply {"a": {"name": "Ada"}}, or {}, or {'),
        (r"Write \boxed{answer}, {{answer}} or {your move}.", r"Write \boxed{answer}, {answer} or {your move}."),
    ],
)
def test_fields_are_filled_in_the_system_prompt_and_other_braces_stay(system, shown, caplog):
    rows = [ROWS[0] | {"name": "Ada", "home town": "Bern"}]
    assert Task(rows, correct, system=system).start(0).view(AGENT).rules == shown
    assert not caplog.text


def test_slips_in_the_system_prompt_are_named(caplog):
    with pytest.raises(SparringError, match="Did you mean 'answer'"):
        Task(ROWS, correct, system="{answr}")
    with pytest.raises(SparringError, match="only some rows have the field 'city'"):
        Task([ROWS[0], ROWS[0] | {"city": "Bern"}], correct, system="{city}")
    Task(ROWS, correct, system="End with {answer}.")
    assert "the field 'answer', which a reward reads" in caplog.text


@pytest.mark.parametrize("move", ["ask()", "5"], ids=["tool", "reward"])
def test_a_fatal_error_is_not_put_down_to_the_agent(move):
    def ask(reply="5"):
        if reply == "5":
            raise Fatal("The budget is spent.")
        return 0

    with pytest.raises(Fatal):
        sparring.play(Task(ROWS, ask, [ask], turns=1), Script(move), episodes=1)


def down_if_empty(reply):
    if not reply:
        raise Outage
    return -1


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": lambda reply: -len(reply)},
        {"reward": lambda reply: -1 if reply else 0},
        {"reward": lambda reply: {"correct": 0, "brief": len(reply) < 3}},
        {"reward": {"length": lambda reply: len(reply) - 3}, "weights": {"length": -1}},
        {"reward": lambda reply: -len(reply.split()[-1]), "metrics": {"first": lambda reply: ord(reply[0])}},
        {"reward": down_if_empty},
        {"turn_reward": lambda reply: 1 / len(reply) - 1},
        {"group_reward": lambda reply: [len(text) == min(map(len, reply)) for text in reply]},
        {"group_reward": lambda reply: [-ord(text[0]) for text in reply]},
    ],
)
def test_a_forfeit_pays_no_more_than_a_wrong_answer(settings):
    script = Script(None, "It is six.", "It must be seven.")
    forfeit, *wrong = sparring.play(Task(ROWS, **settings), script, episodes=3, group_size=3).results.rows()
    assert [row["outcome"] for row in (forfeit, *wrong)] == ["forfeit", "finished", "finished"]
    assert forfeit["return"] <= min(row["return"] for row in wrong)


def test_a_forfeit_gets_the_worst_return_and_counts_in_the_metrics():
    task = Task(ROWS, correct, worst_return=-3)
    [result] = sparring.play(task, Script(None), episodes=1).results.rows()
    assert (result["return"], result["reward/correct"]) == (-3, 0)


@pytest.mark.parametrize("search", ["particles(base=random, n=2)", "tree-search(base=random, iterations=1)"])
def test_a_search_needs_tools_that_are_safe_to_repeat(search):
    with pytest.raises(SparringError, match="safe_to_repeat = true"):
        sparring.play(Task(ROWS, correct, [add]), search, episodes=1)
    for task in (Task(ROWS, correct, [add], safe_to_repeat=True), Task(ROWS, correct)):
        assert sparring.play(task, search, episodes=1).results.outcomes() == {"finished": 1}


def test_no_branch_runs_a_tool_again():
    sent = []

    def send():
        sent.append(1)

    class Branching:
        def act(self, requests):
            return [requests[0].branch(0)]

    task = Task(ROWS, correct, [send])
    [episode] = play_out(
        episode_specs([(task, {AGENT: ("p", Script("send()", "5"))})], 1, 1, 0), RolloutConfig(), forkable=True
    )
    with pytest.raises(SparringError, match="safe_to_repeat"):
        play_out([episode.fork(1, 1)], RolloutConfig())
    with pytest.raises(SparringError, match="safe_to_repeat"):
        sparring.play(task, Branching(), episodes=1)
    assert sent == [1]
