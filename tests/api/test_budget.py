"""A job never spends more than `max_cost`, by the server's own books."""

import json
import re
import threading
from dataclasses import replace

import pytest

import sparring
from sparring import SparringError, View
from sparring.policies.api.budget import BUDGET, Meter, spending_limit
from sparring.policies.api.settings import Settings
from tests.api.faulty import Answer, Books, ask, ask_many, fails, first_move, says

# A reply of the plain test server costs 1, and could cost 2.
OUTPUT_ONLY = {"input_price": 0, "output_price": 100_000, "max_tokens": 20}
STOPPED = "Stopped at max_cost"


def spent(error):
    return float(re.search(r"after spending ([\d.]*\d)", str(error.value))[1])


@pytest.mark.parametrize("reasoning", [90, 290], ids=["within max_tokens", "beyond max_tokens"])
@pytest.mark.parametrize("command", ["play", "eval"])
def test_a_command_stops_within_the_limit(server, command, reasoning):
    books = Books(server, reasoning)
    options = {"play": {"episodes": 200}, "eval": {"opponent": "random", "tasks": 200}}[command]
    with pytest.raises(SparringError, match=STOPPED) as stop:
        getattr(sparring, command)("kuhn", books.spec(), max_cost=1.2, **options)
    assert 0.6 < books.billed <= spent(stop) + 1e-5
    assert books.billed <= 1.2


def test_all_32_requests_are_in_flight_where_their_worst_cases_fit(server):
    together = threading.Barrier(32, timeout=20)
    server.otherwise = replace(says("[bet]"), before=together.wait)
    with spending_limit(64):
        assert len(ask_many(server.policy(output_allowance=0, **OUTPUT_ONLY), 32)) == len(server.bodies) == 32


def test_a_server_is_tried_alone_until_it_shows_whether_it_keeps_to_the_token_limit(server, tmp_path):
    """The first reply is the only surprise, also after a resume."""
    books = Books(server, reasoning=5000, faults=0)
    for _ in range(2):
        stopped = pytest.raises(SparringError, match="beyond the token limit, so that allows for 131,072 more")
        with stopped, spending_limit(1, tmp_path):
            ask_many(sparring.load_policy(books.spec(output_allowance=131_072)), 32)
    assert len(server.bodies) == 1


def test_a_server_that_has_kept_to_the_token_limit_is_asked_side_by_side(server):
    together = threading.Barrier(4, timeout=20)
    server.script, server.otherwise = [first_move], replace(says("[bet]"), before=together.wait)
    with spending_limit(9):
        assert [decision.error for decision in ask_many(server.policy(**OUTPUT_ONLY), 5)] == [None] * 5


def test_without_a_token_limit_a_request_needs_room_for_the_longest_reply(server):
    policy = server.policy(input_price=0, output_price=1)
    with pytest.raises(SparringError, match=r"could cost 0\.131\..*131,072 tokens: set its max_tokens"):
        sparring.play("kuhn", policy, episodes=1, max_cost=0.13)
    assert not server.bodies
    assert sparring.play("kuhn", policy, episodes=2, max_cost=0.14).results.outcomes() == {"finished": 2}


def test_xai_is_known_not_to_count_reasoning_against_the_token_limit():
    """Nothing is sent, and no client is made."""
    with spending_limit(10), pytest.raises(SparringError, match="beyond the token limit"):
        Meter(Settings("grok@https://api.x.ai/v1", **OUTPUT_ONLY), BUDGET.get()).has_room(100)


def test_the_prompt_counts_by_its_bytes_and_by_what_the_server_has_added(server):
    policy = server.policy(input_price=1e6, output_price=0)
    with spending_limit(30_000), pytest.raises(SparringError, match=STOPPED):
        ask(policy, View(observation="語" * 10_000))
    assert not server.bodies
    server.otherwise = says("[bet]", usage={"prompt_tokens": 5000, "completion_tokens": 1})
    with spending_limit(9000), pytest.raises(SparringError, match="after spending 5000"):
        ask(policy, seed=0), ask(policy, seed=1)


@pytest.mark.parametrize(
    ("fault", "cost"),
    [
        (fails(500), 2),
        (Answer("<p>Gateway</p>"), 2),
        (says("[bet]", "error"), 1),
        (says("[bet]", usage=None), 2),
        (says("[bet]", usage={"prompt_tokens": 2**64 - 1, "completion_tokens": 1}), 2),
        (fails(400, "tool_use_failed"), 2),
        (fails(429), 0),
        (fails(400, "maximum context length"), 0),
    ],
    ids=["500", "unreadable", "error with usage", "no usage", "absurd usage", "malformed call", "429", "overflow"],
)
def test_a_try_costs_its_usage_or_else_its_worst_case_unless_it_was_turned_away(server, fault, cost):
    server.script = [fault]
    with spending_limit(10):
        ask(server.policy(max_retries=0, **OUTPUT_ONLY))
        assert BUDGET.get().ledger.spent == cost


def test_a_row_costs_its_failed_tries_too(server):
    server.script = [says("[bet]", "error")]
    assert ask(server.policy(**OUTPUT_ONLY)).columns["cost"] == 2


def test_a_stop_without_a_folder_keeps_the_replies_and_says_how_to_use_them(server, caplog):
    def play(max_cost, **settings):
        models = [server.policy(temperature=t, **OUTPUT_ONLY, **settings) for t in (0, 1)]
        return sparring.play("kuhn", *models, episodes=5, max_cost=max_cost)

    with pytest.raises(SparringError, match=r"max_cost 8\.5, after spending 7\. The next request .* could cost 2\."):
        play(8.5)
    [kept] = re.findall(r"are kept \(7\).*cache='(.*)'", caplog.text)
    assert play(4, cache=kept).results.usage()["cost"] == 3
    assert play(0, cache=kept).results.outcomes() == {"finished": 5}
    assert len(server.bodies) == 10


def test_the_limit_ends_the_wait_for_a_turn(server):
    with pytest.raises(SparringError, match="after spending 1"):
        sparring.play("kuhn", server.policy(requests_per_minute=0.001, **OUTPUT_ONLY), episodes=9, max_cost=2)


def test_a_model_that_a_users_reward_asks_spends_from_the_same_budget(server):
    grader = server.policy(cache=False, **OUTPUT_ONLY)

    def reward(reply):
        return float(ask(grader).action == "pass")

    task = sparring.Task(data=["Hello."], reward=reward)
    with pytest.raises(SparringError, match=STOPPED):
        sparring.play(task, lambda view: "Hi", episodes=9, max_cost=4)
    assert len(server.bodies) == 3


def test_a_limit_needs_prices(server):
    with pytest.raises(SparringError, match="max_cost needs the prices of small"):
        sparring.play("kuhn", server.policy(), max_cost=5)
    assert not server.bodies
    sparring.play("kuhn", server.policy(input_price=0, output_price=0), episodes=1, max_cost=0)


@pytest.mark.parametrize(("outer", "inner", "requests"), [(5, None, 4), (5, 99, 4), (99, 3, 3), (None, 3, 3)])
def test_a_call_inside_a_job_joins_it_and_can_only_tighten_its_limit(server, tmp_path, outer, inner, requests):
    policy = server.policy(**OUTPUT_ONLY)
    with spending_limit(outer, tmp_path / "outer"):
        ask(policy, seed=99)
        with pytest.raises(SparringError, match=STOPPED), spending_limit(inner, tmp_path / "inner"):
            ask_many(policy, 20)
    assert (len(server.bodies), (tmp_path / "inner").exists()) == (requests, False)


@pytest.mark.parametrize("content", ["", json.dumps({"version": 1, "accounts": {"a": {"reported": -1}}})])
def test_a_damaged_ledger_is_not_taken_for_an_empty_one(tmp_path, content):
    (tmp_path / "spent.json").write_text(content)
    with pytest.raises(SparringError, match=r"spent\.json.*records what was spent"), spending_limit(1, tmp_path):
        pass


def test_crossplay_has_one_budget_and_keeps_the_pairings_that_it_paid_for(server):
    books = Books(server, 90)
    found = sparring.crossplay("kuhn", "random", books.spec(), tasks=200, max_cost=1.2)
    assert found.matrix["random"]["random"].samples == 200
    causes = [cause for row in found.unplayed.values() for cause in row.values()]
    assert [STOPPED in cause for cause in causes] == [True] * 3
    assert 0.6 < books.billed <= 1.2
