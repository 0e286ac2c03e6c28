"""One conversation in each dialect is the same to `credit`, to `[data]` and to a task."""

import json
import math

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.games import Message, ToolCall
from sparring.games.tasks.rows import read_prompt
from sparring.learn.config import configure
from sparring.learn.sources.dataset import Data
from sparring.policies.chat.conversation import logged_conversation, logged_reply

CENTRED = "grpo(scale=none)"
ARGUMENTS = {"city": "Oslo"}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
FUNCTION = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(role, kind, key, value):
    return said(role, [{"type": kind, key: value}])


RULES, ASK, RESULT, ANSWER = (
    said("system", "Rules"),
    said("user", "Oslo?"),
    said("tool", "4"),
    said("assistant", "Cold"),
)
SHAREGPT = [("system", "Rules"), ("human", "Oslo?"), ("function_call", CALL), ("observation", "4"), ("gpt", "Cold")]
DIALECTS = {
    "OpenAI": [RULES, ASK, said("assistant", None, tool_calls=[{"id": "1", "function": FUNCTION}]), RESULT, ANSWER],
    "OpenAI's functions": [
        *(said("developer", "Rules"), said("User", "Oslo?")),
        *(said("assistant", None, function_call=FUNCTION), said("function", "4"), ANSWER),
    ],
    "Responses": [
        *(RULES, parts("user", "input_text", "text", "Oslo?")),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", **FUNCTION},
        {"type": "function_call_output", "call_id": "1", "output": "4"},
        parts("assistant", "output_text", "text", "Cold") | {"type": "message"},
    ],
    "Anthropic": [
        *(RULES, ASK),
        said(
            "assistant",
            [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "weather", "input": ARGUMENTS}],
        ),
        parts("user", "tool_result", "content", [{"type": "text", "text": "4"}]),
        parts("assistant", "text", "text", "Cold"),
    ],
    "ShareGPT": [{"from": role, "value": value} for role, value in SHAREGPT],
    "ms-swift": [RULES, ASK, said("tool_call", CALL), said("tool_response", "4"), ANSWER],
    "LLaMA-Factory": [
        *(RULES, parts("user", "text", "value", "Oslo?"), parts("assistant", "tool_call", "value", CALL)),
        *(parts("tool", "text", "value", "4"), parts("assistant", "text", "value", "Cold")),
    ],
    "Inspect": [
        *(RULES, ASK, said("assistant", "", tool_calls=[{"id": "1", "function": "weather", "arguments": ARGUMENTS}])),
        *(said("tool", "", error={"type": "unknown", "message": "4"}), ANSWER),
    ],
}
CALLED = Message("assistant", "", (ToolCall("weather", ARGUMENTS),))


def data(source):
    return Data(configure({"data": {"path": source}}, {}, ""), []).steps


@pytest.fixture
def saved(tmp_path):
    def save(value):
        (tmp_path / "log.json").write_text(json.dumps(value))
        return tmp_path / "log.json"

    return save


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_is_the_same_conversation(dialect):
    chat = DIALECTS[dialect]
    steps = sparring.credit([{"messages": chat, "reward": 1}, {"messages": [RULES, ASK], "reward": 0}], CENTRED).steps
    assert steps["observation"].tolist() == ["Oslo?", "4", None]
    assert steps["action"].tolist() == ['weather({"city": "Oslo"})', "Cold", None]
    assert steps["advantage"].tolist() == [0.5, 0.5, -0.5]
    expected = [Message("system", "Rules"), Message("user", "Oslo?"), CALLED, Message("tool", "4")]
    assert read_prompt(chat[:-1]) == expected
    first, second = data([{"conversations": chat}]).rows()
    assert (logged_reply(first, ()), logged_conversation(second).messages) == (CALLED, tuple(expected[1:]))
    assert first.get("reasoning") == ("Hm." if dialect in ("Responses", "Anthropic") else None)


def test_a_reply_in_pieces_is_one_action():
    chat = [ASK, said("assistant", "Both."), said("tool_call", CALL), said("tool_call", CALL), RESULT, RESULT, ANSWER]
    steps = data([chat])
    assert steps["response"].tolist() == ["Both.", "Cold"]
    assert steps["action"][0].count("weather(") == 2


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (said("critic", "No."), "unknown role 'critic'"),
        (parts("user", "hologram", "data", "x"), "not known.*hologram"),
        (said("user", [{"type": "text", "words": "x"}]), "not known"),
        ({"role": "user", "parts": [{"text": "x"}]}, "'parts' in place of 'content'"),
        ({"type": "web_search_call"}, "unknown type 'web_search_call'"),
        (said("tool_call", "weather in Oslo"), "tool call 'weather in Oslo'"),
        (said("assistant", "x", weight="high"), "weight 'high'"),
    ],
)
def test_what_is_not_known_is_refused(odd, message):
    with pytest.raises(SparringError, match=f"Row 2: 'messages' .*{message}"):
        sparring.credit([{"messages": [ASK, ANSWER], "reward": 1}, {"messages": [ASK, odd], "reward": 0}], CENTRED)
    with pytest.raises(SparringError, match=f"The prompt .*{message}"):
        read_prompt([ASK, odd])


def test_results_are_matched_to_their_calls_by_id():
    calls = [{"id": key, "function": {"name": key}} for key in "ab"]
    results = [said("tool", f"of {key}", tool_call_id=key) for key in "ba"]
    messages = read_prompt([ASK, said("assistant", None, tool_calls=calls), *results])
    assert [message.content for message in messages[2:]] == ["of a", "of b"]


def test_an_image_is_not_dropped_from_what_is_learnt():
    [row] = data([[parts("user", "image_url", "image_url", {"url": "a.png"}), ANSWER]]).rows()
    with pytest.raises(SparringError, match="'image_url'"):
        logged_conversation(row)


def test_every_message_is_in_the_steps():
    late, denied = said("system", "Hurry."), said("tool", "denied")
    chats = [[RULES, ASK, ANSWER, late, ASK, ANSWER, denied, ASK], [RULES, ASK]]
    _, last, silent = sparring.credit([{"messages": chat, "reward": 0} for chat in chats], CENTRED).steps.rows()
    assert [*last["messages"], ANSWER, *last["final_messages"]] == chats[0]
    assert (last["observation"], silent["messages"]) == ("Hurry.\nOslo?", chats[1])


def test_a_greeting_does_not_make_one_group_of_all_and_ids_do_not_split_one():
    asked = [said("user", "a", id=1), said("user", "a", id=2), said("user", "b", id=3)]
    records = [{"system": "Rules", "messages": [said("assistant", "Hi"), own, ANSWER], "reward": 0} for own in asked]
    steps = sparring.credit(records, CENTRED).steps
    assert (steps["group"].tolist(), steps["messages"][0]) == ([0, 0, 0, 0, 1, 1], [RULES])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_calls_and_tools_are_written_as_the_log_has_them(tmp_path, suffix):
    arguments = [{"to": {"x": 1}, "speed": 2}, {"text": "hi", "lang": None}, {"speed": 0.5, "to": {"room": "hall"}}]
    chat = [
        ASK,
        *(said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": x}}]) for x in arguments),
    ]
    tools = [{"name": "f", "parameters": {"to": {}}}, {"name": "g", "parameters": {"text": {"default": None}}}]
    sparring.credit([{"messages": chat, "tools": tools, "reward": 1}], CENTRED, out=(out := tmp_path / f"o.{suffix}"))
    rows = Steps.read(out).rows()
    assert [row["action"] for row in rows] == [f"f({json.dumps(x)})" for x in arguments]
    assert json.dumps([rows[2]["messages"], rows[2]["tools"]]) == json.dumps([chat[:3], tools])


def test_conversations_of_mixed_shapes_pass_through_polars_and_join_plain_ones():
    mixed, plain = data([DIALECTS["OpenAI"]]), data([[ASK, ANSWER]])
    joined = Steps.joined([Steps(pl.from_arrow(mixed.arrow)), Steps(pl.from_arrow(plain.arrow))])
    assert joined.rows()[1]["messages"] == DIALECTS["OpenAI"][:4]
    assert joined.rows()[2]["messages"] == [ASK]


def test_keys_that_parquet_has_added_are_not_learnt(tmp_path):
    calls = [{"function": {"name": "f", "arguments": x}} for x in ({"a": 1}, {"b": "x"})]
    chats = [{"messages": [ASK, said("assistant", "", tool_calls=[call]), RESULT, ANSWER]} for call in calls]
    tools = [[{"name": "f", "parameters": {key: "x"}}] for key in "ab"]
    pq.write_table(pa.Table.from_pylist(chats).append_column("tools", pa.array(tools)), path := tmp_path / "a.parquet")
    rows = data(path).rows()
    conversation = logged_conversation(rows[3])
    assert (rows[0]["action"], conversation.messages[1].calls) == ('f({"a": 1})', (ToolCall("f", {"b": "x"}),))
    assert conversation.tools[0].parameters == {"b": "x"}


@pytest.mark.parametrize("mask", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"masked": True}])
def test_a_reply_of_weight_zero_is_context_and_no_action(mask):
    chat = [ASK, said("assistant", "Hot", **mask), said("user", "No."), said("assistant", "Cold", weight=1)]
    [row] = data([chat, chat[:2]]).rows()
    assert (row["response"], row["messages"]) == ("Cold", chat[:3])


def test_a_weight_that_no_learner_honours_is_refused():
    with pytest.raises(SparringError, match=r"Row 2 has an? \w+ with the weight 0\.5"):
        data([[ASK, ANSWER], [ASK, said("assistant", "Hot", loss_weight=0.5)]])


def test_tau2_tells_an_outage_from_a_limit_and_keeps_the_users_tools_from_the_agent(saved):
    own = [said("user", None, tool_calls=[{"name": "reboot"}]), said("tool", "secret", requestor="user")]
    endings = [("user_stop", {"reward": 1.0}), ("max_steps", {"reward": 0.0}), ("infrastructure_error", None)]
    simulations = [
        {"task_id": "1", "termination_reason": why, "reward_info": info, "messages": [ANSWER, *own, ASK, ANSWER]}
        for why, info in endings
    ]
    got = sparring.credit(saved({"tasks": [{"id": "1"}], "simulations": simulations}), CENTRED)
    assert (got.format, got.failed_episodes, got.truncated_episodes) == ("tau2-bench", 1, 1)
    assert (got.steps["advantage"].tolist(), got.steps.rows()[0]["messages"]) == ([0.5, -0.5, 0], [ANSWER, ASK])
    assert "secret" in str(got.steps["original_messages"][0])


def test_inspects_grades_count_as_inspect_counts_them(saved):
    chat = [said("user", "attachment://ab", source="input"), said("assistant", "Yes", source="generate")]
    sample = {"id": 1, "target": "Yes", "messages": chat, "attachments": {"ab": "Well?"}}
    samples = [sample | {"epoch": n, "scores": {"match": {"value": x}}} for n, x in enumerate(["C", "I", "P"])]
    samples.append(sample | {"epoch": 3, "error": {"message": "No sandbox."}})
    got = sparring.credit(saved({"eval": {}, "samples": samples, "reductions": [{"scorer": "match"}]}), CENTRED)
    assert (got.format, got.steps["advantage"].tolist(), got.failed_episodes) == ("Inspect", [0.5, -0.5, 0, 0], 1)
    assert got.steps["observation"][0] == "Well?"
    samples[0]["scores"]["judge"] = {"value": "yes"}
    with pytest.raises(SparringError, match=r"--column 'reward=1.0\*scores.match.value\+1.0\*scores.judge.value'"):
        sparring.credit(saved(samples), CENTRED)
    steps = Steps.read(saved(samples), {"reward": "scores.match.value+scores.judge.value"})
    assert steps["reward"][:3].tolist() == [2, 0, 0.5]


def test_nemo_gyms_rollouts_are_conversations():
    request = {"instructions": "Rules", "input": "Oslo?", "tools": [{"type": "function", "name": "weather"}]}
    outputs = [
        {"output": DIALECTS["Responses"][2:]},
        {"output": [], "incomplete_details": {"reason": "max_output_tokens"}},
    ]
    rollouts = [{"responses_create_params": request, "response": x, "reward": 1 - n} for n, x in enumerate(outputs)]
    got = sparring.credit(rollouts, CENTRED)
    assert (got.format, got.steps["advantage"].tolist(), got.truncated_episodes) == ("NeMo Gym", [0.5, 0.5, -0.5], 1)
    conversation = logged_conversation(got.steps.rows()[1])
    assert (conversation.rules, conversation.tools[0].name, conversation.messages[1]) == ("Rules", "weather", CALLED)


def test_verls_padding_is_no_episode():
    uids = ["a_0_0", f"pad{'0f' * 16}_0_0", "a_1_0", f"pad{'0f' * 16}_1_0", "padlock_0_0"]
    got = sparring.credit([{"uid": uid, "step": 1, "input": "q", "output": "o", "score": 0} for uid in uids], CENTRED)
    assert (got.steps["uid"].tolist(), got.groups) == (uids[::2], 2)


@pytest.mark.parametrize("columns", [{}, {"reward": "2*right"}])
def test_a_completion_that_trl_could_not_score_is_missing_data(columns):
    rows = [{"step": 1, "prompt": "q", "completion": "a", "advantage": 0.0, "right": x} for x in (1, math.nan, 0)]
    got = sparring.credit(rows, CENTRED, columns=columns)
    assert (got.steps["advantage"].tolist(), got.failed_episodes) == ([1, 0, -1] if columns else [0.5, 0, -0.5], 1)
