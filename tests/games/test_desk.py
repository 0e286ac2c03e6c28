import json
import re

import pytest

import sparring
from sparring.core import registry
from sparring.games.base import AGENT
from sparring.games.tasks.support_desk import customer, solver
from tests.helpers import Script

GAME = sparring.load_game("support-desk")
MOVING = next(seed for seed in range(50) if "address" in GAME.start(seed).view(AGENT).observation)


def email_of(state):
    return re.search(r"buyer\d+@example.com", state.view("user").rules)[0]


def settle(seed, *calls):
    """The reward for these calls, with the request and the order that it is about."""
    state = GAME.start(seed)
    request, address = state.view(AGENT).observation, re.findall('"(.*)"', state.view("user").rules)
    state.step({AGENT: f'find_orders("{email_of(state)}")'})
    orders = json.loads(state.view(AGENT).observation)
    order, other = sorted(orders, key=lambda order: order["item"] not in request)[:2]
    for call in calls:
        state.step({AGENT: call.format(order["order"], "".join(address).upper() + ".", other["order"])})
    return state.wind_up().rewards[AGENT], request, order


def test_only_what_the_policy_calls_for_is_paid():
    calls = {"cancel": "cancel_order({0})", "refund": "refund_order({0})", "address": 'change_address({0}, "{1}")'}
    calls["decline"], seen = "decline_request({0})", set()
    for seed in range(60):
        nothing, request, order = settle(seed)
        [asked] = [word for word in calls if word in request]
        fresh = order["status"] == "delivered" and order["days_since_delivery"] <= 30
        right = asked if (fresh if asked == "refund" else order["status"] == "pending") else "decline"
        assert nothing == 0
        assert [word for word, call in calls.items() if settle(seed, call)[0]] == [right]
        assert settle(seed, calls[right], "cancel_order({2})")[0] == 0
        seen.add((asked, right))
    assert len(seen) == 6


@pytest.mark.parametrize("split", ["train", "test"])
def test_the_solver_scores_one(split):
    results = sparring.play(GAME.for_split(split), "bot:solver", episodes=60).results.split("agent")[AGENT]
    assert set(results["return"]) == {1}
    assert all(task.startswith(split) for task in results["task"])


def test_the_customer_leaves_an_agent_that_only_talks():
    results = sparring.play(GAME, lambda view: "Hmm.", episodes=10).results.split("agent")[AGENT]
    assert set(results["return"]) == {0}
    assert set(results["decisions"]) == {4}


@pytest.mark.parametrize(
    ("said", "heard"),
    [
        ("Sure! Could you please provide your e-mail address?", {"email"}),
        ("To get it changed, I need the email on your account.", {"email"}),
        ("I can help.\n\n1. What is your **email**?\n2. Where should it go?", {"email", "new address"}),
        ("What's your order ID?", {"email", "order number"}),
        ("Please give me the new shipping address.", {"new address"}),
        ("It can be changed. Shall I proceed?", {"Yes"}),
        ("Your address can be changed.", {"different address"}),
        ("Which item is it about?", {"different address"}),
        ("I have updated the address. Is there anything else I can help with?", {"END"}),
        ("Sorry, I can\N{RIGHT SINGLE QUOTATION MARK}t do that, as it has shipped.", {"END"}),
        ("That isn't possible. Please let me know if you have any other questions.", {"END"}),
    ],
)
def test_the_customer_tells_just_what_is_asked(said, heard):
    state = GAME.start(MOVING)
    state.step({AGENT: said})
    reply = customer(state.view("user"))
    assert set(re.findall("email|new address|order number|Yes|different address|END", reply)) == heard


def test_nothing_private_is_in_view_until_it_is_asked_for():
    state = GAME.start(MOVING)
    email = email_of(state)
    assert not re.search(r"@|\d{3}|\d [A-Z]", repr(state.view(AGENT)))
    state.step({AGENT: f'find_orders("{email}")\nfind_orders("")\ncancel_order(1)'})
    assert len(set(re.findall(r"\b\d{4}\b", repr(state.view(AGENT))))) == 3
    assert set(re.findall(r"buyer\d+", repr(state.view(AGENT)))) == {email.partition("@")[0]}
    state.step({AGENT: "Found it."})
    assert not re.search(r"\b\d{4}\b|find_orders|pending", repr(state.view("user")))


def test_any_policy_can_be_the_customer_and_is_recorded():
    user = Script("I will not say. [END]")
    game = sparring.load_game({"kind": "support-desk", "user": user})
    assert sparring.play(game, solver, episodes=1).returns[AGENT] == 0
    assert user.requests[0].view.observation == "What is your email?"
    assert sparring.load_game(registry.describe("game", game)).cast == {"user": user}
    assert registry.describe("game", GAME)["user"] == "bot:customer"


def test_the_customer_is_refused_as_the_agent():
    with pytest.raises(sparring.SparringError, match="plays the user of support-desk, not its agent"):
        sparring.play("support-desk", "bot:customer", episodes=1)
