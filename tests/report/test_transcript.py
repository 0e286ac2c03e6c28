"""What each turn of a chat shows, whoever played it."""

import json

import pytest

import sparring
from sparring import Steps
from sparring.report.credited import CreditedEpisodes
from sparring.report.viewer import viewer
from sparring.tables.importers import _IMPORTERS, chat, importer_of, read_log, recognise
from tests.api.conftest import cache, server  # noqa: F401
from tests.api.faulty import says
from tests.helpers import ROOT, Script
from tests.report.sample_logs import IMPORTABLE, calling, result, said

RULES, ASK = said("system", "Be brief."), said("user", "Who?")
SHOP = str(ROOT / "examples/tasks/shop.toml")
PRICES = [("price", [["item", "jam"]], "5"), ("price", [["item", "rice"]], "2")]


def turns_of(source):
    steps = source if isinstance(source, Steps) else Steps(recognise(read_log(source)).steps)
    return viewer([CreditedEpisodes(steps)], 0)["data"]["episodes"][0]["turns"]


def asked(*calls):
    """The turns of an episode in which each call is a prompt and its reply."""
    return turns_of([{"episode": 0, "reward": 0, "messages": prompt, "response": reply} for prompt, reply in calls])


def seen(turn):
    return [(message["role"], message.get("text")) for message in turn.get("seen", ())]


def calls_in(turn):
    return [(call["name"], call["arguments"], call.get("result")) for call in turn["reply"]["calls"]]


def test_every_importer_has_a_sample():
    sampled = {importer_of(set(records[0])) for records in IMPORTABLE.values()}
    assert sampled == {chat.convert, *(convert for _, convert in _IMPORTERS)}


def test_results_find_their_calls_by_id():
    both = calling(a=("sql", {"query": "SELECT 1"}), b=("sql", {"query": "SELECT 2", "limit": 5}))
    messages = [ASK, both, result("b", "two"), result("z", "stray"), result("a", "one"), said("assistant", "Done.")]
    first, second = turns_of([{"messages": messages, "reward": 1}])
    assert calls_in(first) == [
        ("sql", [["query", "SELECT 1"]], "one"),
        ("sql", [["query", "SELECT 2"], ["limit", "5"]], "two"),
    ]
    assert (seen(second), second.get("note")) == ([("tool", "stray")], None)


def test_a_result_that_could_be_either_calls_goes_to_neither():
    both = said("assistant", None, tool_calls=[{"function": {"name": "sql", "arguments": {"n": n}}} for n in (1, 2)])
    messages = [ASK, both, result("b", "two"), result("a", "one")]
    [turn] = turns_of([{"messages": messages, "reward": 1}])
    assert [found for *_, found in calls_in(turn)] == [None, None]
    assert [message["text"] for message in turn["after"]] == ["two", "one"]


def test_a_scripted_policys_chat_comes_from_its_views():
    script = Script('price(item="jam")\nprice(item="rice")', "7")
    first, second = turns_of(sparring.play(SHOP, script, episodes=1).steps)
    assert [role for role, _ in seen(first)] == ["system", "tools", "user"]
    assert "The price of one item" in seen(first)[1][1]
    assert calls_in(first) == PRICES
    assert (seen(second), second.get("note"), second["reply"]) == ([], None, {"text": "7"})


def test_an_api_models_chat(server):  # noqa: F811
    calls = calling(a=("price", {"item": "jam"}), b=("price", {"item": "rice"}))["tool_calls"]
    server.script += [says("<think>Hm.</think>Looking.", "tool_calls", tool_calls=calls), says("7")]
    first, second = turns_of(sparring.play(SHOP, f"api:m@{server.url}", episodes=1).steps)
    assert (first["reply"]["text"], first["reply"]["reasoning"], calls_in(first)) == ("Looking.", "Hm.", PRICES)
    assert (seen(second), second.get("note")) == ([], None)


def test_a_local_model_is_told_its_results_as_a_user():
    """And writes its calls in its own way, which the action has in ours."""
    written = "<function=price>jam</function><function=price>rice</function>"
    calls = (json.dumps({"name": "price", "arguments": {"item": item}}) for item in ("jam", "rice"))
    action = "\n".join(f"<tool_call>{call}</tool_call>" for call in calls)
    later = [ASK, said("assistant", f"<think>\n{written}"), said("user", "Result: 5\nResult: 2")]
    rows = [{"messages": [ASK], "response": written, "action": action}, {"messages": later, "response": "7"}]
    first, second = turns_of([row | {"episode": 0, "reward": 0} for row in rows])
    assert (calls_in(first), first["reply"]["whole"]) == (PRICES, written)
    assert (seen(second), second.get("note")) == ([], None)


def test_a_summary_is_marked_and_kept_messages_are_not_repeated():
    ada, why, long = said("assistant", "Ada."), said("user", "Why?"), said("assistant", "A long story.")
    turns = asked(
        ([RULES, ASK], "Ada."),
        ([RULES, ASK, ada, why], "A long story."),
        ([RULES, said("user", "So far: Ada."), why, long, said("user", "Why?")], "No reason."),
    )
    assert [turn.get("note") for turn in turns[:2]] == [None, None]
    assert turns[2]["note"].startswith("The history was rewritten. The model sees the first 1 message of turn 2")
    assert seen(turns[2]) == [("user", "So far: Ada."), ("gap", "2 messages from earlier turns"), ("user", "Why?")]


@pytest.mark.parametrize("changed", ["Bob.", "", "Not Ada."])
def test_a_reply_that_the_history_has_changed_is_shown(changed):
    _, second = asked(([ASK], "Ada."), ([ASK, said("assistant", changed), said("user", "Sure?")], "Yes."))
    assert second["note"].startswith("The history was rewritten")
    assert seen(second) == [("assistant", changed or None), ("user", "Sure?")]


def test_two_roles_under_one_name_are_two_conversations():
    critic = [said("system", "Find faults."), said("user", "Is it Ada?")]
    turns = asked(
        ([RULES, ASK], "Ada."),
        (critic, "No."),
        ([RULES, ASK, said("assistant", "Ada."), said("user", "Wrong.")], "Bob."),
        (critic, "Still no."),
    )
    assert [turn.get("note", "").partition(".")[0] for turn in turns] == [
        "",
        "A new conversation begins",
        "This goes on from turn 1",
        "Asked again, with the same messages as in turn 2",
    ]
    assert [seen(turn) for turn in turns[1:3]] == [
        [("system", "Find faults."), ("user", "Is it Ada?")],
        [("user", "Wrong.")],
    ]


def test_a_card_game_shows_the_hand_and_folds_the_models_prompt():
    rows = [{"observation": hand, "messages": [RULES, said("user", f"Legal: bet\n{hand}")]} for hand in ("J", "J, bet")]
    turns = turns_of([row | {"episode": 0, "reward": 0, "legal": ["bet"], "action": "bet"} for row in rows])
    assert [seen(turn) for turn in turns] == [[("prompt", None), ("observation", hand)] for hand in ("J", "J, bet")]
    assert not any("note" in turn or "chat" in turn for turn in turns)


@pytest.mark.parametrize("odd", [[said("narrator", "«x»")], ["«x»"], [{"speaker": "«x»"}], [said("user", ["«x»", 1])]])
def test_messages_of_an_unknown_form_are_shown(odd):
    assert "«x»" in json.dumps(asked((odd, "Yes.")), ensure_ascii=False)


@pytest.mark.parametrize("stored", [False, True])
def test_the_last_replys_results_find_their_calls_by_id(stored, tmp_path):
    both = calling(a=("sql", {"query": "1"}), b=("sql", {"query": "2"}))
    source = [{"messages": [ASK, both, result("b", "two"), result("a", "one")], "reward": 1}]
    if stored:
        Steps(recognise(read_log(source)).steps).write(tmp_path / "steps.csv")
    [turn] = turns_of(tmp_path / "steps.csv" if stored else source)
    assert calls_in(turn) == [("sql", [["query", "1"]], "one"), ("sql", [["query", "2"]], "two")]


def test_a_script_reads_as_a_chat_in_evaluations(tmp_path):
    recipe = {"game": "kuhn", "policy": "trainable-table", "updates": 1, "episodes": 8}
    run = sparring.train(recipe | {"evaluate": {"opponents": ["random"], "episodes": 2}}, out=tmp_path / "run")
    assert seen(turns_of(Steps.read(max((run.path / "evaluations").glob("*.parquet"))))[0])[0][0] == "rules"
    turns = turns_of(sparring.eval("support-desk", "bot:solver", tasks=1).steps)
    assert [role for role, _ in seen(turns[0])] == ["system", "tools", "user"]
    assert any(call.get("result") for turn in turns for call in turn["reply"].get("calls", ()))
