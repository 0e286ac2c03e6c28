import json

import pytest

import sparring
from sparring import Outcome, Steps, View
from sparring.games import Message, Tool, ToolCall, read_move
from tests.api.faulty import CARD, Answer, ask, fails, first_move, says

ADD = Tool("add", "Add two numbers.", {"type": "object", "properties": {"a": {}, "b": {}}})
FREE = View(observation="Say something.")
TOOLS = View(observation="Add.", messages=[Message("user", "Add.")], tools=[ADD])
FORTY_TWO = {"type": "text", "text": "42"}
FINAL_CHANNEL = "<|start|>assistant<|channel|>final<|message|>"
FULL = fails(400, "This model's maximum context length is 64 tokens.")


class Sum:
    """A conversation with one tool, which pays 1 for the answer 5."""

    agents = ("solver",)

    def start(self, seed):
        self.messages, self.calls, self.over = [Message("user", "What is 2 + 3?")], [], False
        return self

    def to_act(self):
        return [] if self.over else self.agents

    def view(self, agent):
        return View(rules="Use the tool.", observation=self.messages[-1].content, messages=self.messages, tools=[ADD])

    def forfeit(self, agents):
        return Outcome(rewards={"solver": 0}, terminated=True)

    def step(self, actions):
        move = read_move(actions["solver"], [ADD])
        results = [str(sum(call.arguments.values())) for call in move.calls]
        self.messages += [move, *(Message("tool", result) for result in results)]
        self.calls, self.over = [*self.calls, *move.calls], not move.calls
        return Outcome(rewards={"solver": move.content == "5"}, terminated=self.over)


def call(id, arguments, **more):
    return {"id": id, "type": "function", "function": {"name": "add", "arguments": arguments}, **more}


def roles(body):
    return [message["role"] for message in body["messages"]]


@pytest.mark.parametrize(
    ("view", "answer", "move", "reasoning"),
    [
        (CARD, says("not [pass], rather [bet]"), "bet", "not [pass], rather"),
        (CARD, says("[bet]", reasoning="Maybe [pass]"), "bet", "Maybe [pass]"),
        (CARD, says([{"type": "thinking", "text": "[pass]"}, {"type": "text", "text": "[bet]"}]), "bet", "[pass]"),
        (FREE, says([{"type": "thinking", "thinking": [{"type": "text", "text": "6 x 7"}]}, FORTY_TWO]), "42", "6 x 7"),
        (FREE, says("<thought>SECRET</thought>Hello"), "Hello", "SECRET"),
        (FREE, says("[THINK]SECRET[/THINK]Hello"), "Hello", "SECRET"),
        (FREE, says("<|channel|>analysis<|message|>SECRET<|end|>" + FINAL_CHANNEL + "Hello"), "Hello", "SECRET"),
        (CARD, says(None, reasoning_content="Surely [bet]"), None, "Surely [bet]"),
        (CARD, says("<think>maybe [bet]"), None, "maybe [bet]"),
        (CARD, says("I could [bet] or", "length"), None, "I could"),
        (CARD, says("I bet"), None, ""),
        (FREE, says("Hello", reasoning_content="SECRET"), "Hello", "SECRET"),
        (FREE, says("<think>SECRET</think>\nHello"), "Hello", "SECRET"),
        (FREE, says("Hello \ud83d"), "Hello ?", ""),
        (FREE, says("Hel", "length"), None, ""),
        (FREE, says("Hel", "content_filter"), None, ""),
        (FREE, says(None), None, ""),
        (FREE, says(" \n"), None, ""),
        (FREE, Answer({"choices": [{"message": {"content": "Hello"}}]}), "Hello", ""),
    ],
)
def test_a_reply_is_an_action_or_an_invalid_one_and_never_an_outage(server, view, answer, move, reasoning):
    server.script = [answer]
    decision = ask(server.policy(), view)
    assert (decision.action, decision.columns["reasoning"], decision.error) == (move, reasoning, None)


def test_only_the_fields_that_are_set_are_sent(server):
    ask(server.policy())
    ask(server.policy(temperature=0, max_completion_tokens=9, send_seed=True, extra_body={"top_k": 5}), seed=2**40 + 7)
    bare, full = server.bodies
    assert bare.keys() == {"model", "messages"}
    assert full == bare | {"temperature": 0, "max_completion_tokens": 9, "seed": 7, "top_k": 5}


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_rows_hold_what_was_seen_said_and_used(server, tmp_path, suffix):
    details = {"prompt_tokens_details": {"cached_tokens": 60}, "completion_tokens_details": {"reasoning_tokens": 4}}
    move = sparring.load_game("kuhn").start(0).view("player_0").actions[0]
    server.otherwise = says(f"So [{move}]", usage={"prompt_tokens": 100, "completion_tokens": 10, **details})
    policy = server.policy(name="Tiny", input_price=2, cached_price=0.5, output_price=8)
    played = sparring.play("kuhn", policy, "random", episodes=4, invalid="random", out=tmp_path / f"steps.{suffix}")
    row = Steps.read(tmp_path / f"steps.{suffix}").rows()[0]
    expected = {"policy": "Tiny", "action": move, "response": f"So [{move}]", "finish_reason": "stop"}
    expected |= {"input_tokens": 100, "output_tokens": 10, "cached_tokens": 60, "reasoning_tokens": 4}
    assert {name: row[name] for name in expected} == expected
    assert row["cost"] == pytest.approx(190e-6)  # 40 at 2, 60 at 0.5 and 10 at 8
    assert row["seconds"] > 0
    assert move in row["legal"]
    assert played.steps.rows()[0]["messages"] in [body["messages"] for body in server.bodies]
    assert played.results.usage()["cost"] == pytest.approx(190e-6 * len(server.bodies))


def test_batches_with_unknown_and_known_costs_join(server):
    sparring.play("kuhn", server.policy(cache=True), episodes=1)
    steps = sparring.play("kuhn", server.policy(cache=True), episodes=2, at_once=1).steps
    assert [row["cost"] for row in steps.rows()] == [0, 0, None, None]


def test_native_calls_go_to_the_game_and_come_back_with_their_ids(server):
    calls = [call("x1", '{"a": 2, "b": 3}', signature="signed"), call("x2", "null")]
    server.script = [says(None, "tool_calls", tool_calls=calls, reasoning_content="SECRET"), says("5")]
    played = sparring.play(game := Sum(), server.policy(), episodes=1)
    assert played.returns == {"solver": 1}
    assert game.calls == [ToolCall("add", {"a": 2, "b": 3}), ToolCall("add", {})]
    assert "SECRET" not in str(game.messages)
    function = {"name": "add", "description": "Add two numbers.", "parameters": ADD.parameters}
    assert server.bodies[0]["tools"] == [{"type": "function", "function": function}]
    assert server.bodies[1]["messages"][2:] == [
        {"role": "assistant", "content": "", "tool_calls": [calls[0], call("x2", "{}")], "reasoning_content": "SECRET"},
        {"role": "tool", "content": "5", "tool_call_id": "x1"},
        {"role": "tool", "content": "0", "tool_call_id": "x2"},
    ]
    stored = played.steps.rows()[1]["messages"]
    assert {tuple(message) for message in stored} == {("role", "content")}
    assert read_move(stored[2]["content"], [ADD]).calls == tuple(game.calls)


@pytest.mark.parametrize(
    "answer",
    [
        says('<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'),
        says("add(2, b=3)"),
        says(None, tool_calls=[{"function": {"name": "add", "arguments": {"a": 2, "b": 3}}}]),
    ],
    ids=["tagged", "python", "no id"],
)
def test_calls_without_ids_get_their_own(server, answer):
    server.script = [answer, answer, says("5")]
    sparring.play(Sum(), server.policy(), episodes=1)
    _, _, first, result, second, _ = server.bodies[2]["messages"]
    [made], [again] = first["tool_calls"], second["tool_calls"]
    assert result["tool_call_id"] == made["id"] != again["id"]
    assert json.loads(made["function"]["arguments"]) == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("written", "read"),
    [("", {}), ("null", {}), (None, {}), (json.dumps('{"a": 2}'), {"a": 2}), ('{"a": "\\ud83d"}', {"a": "?"})],
    ids=["empty", "null", "absent", "encoded twice", "half an emoji"],
)
@pytest.mark.parametrize("native", [True, False])
def test_arguments_as_models_write_them(server, written, read, native):
    tagged = f"<tool_call>{json.dumps({'name': 'add', 'arguments': written})}</tool_call>"
    server.script = [says(None, tool_calls=[call("x1", written)]) if native else says(tagged)]
    move = ask(server.policy(), TOOLS).action
    assert read_move(move.encode().decode(), [ADD]).calls == (ToolCall("add", read),)


def test_half_an_emoji_in_a_prompt_is_sent_as_a_question_mark(server):
    server.script = [says("Hello")]
    ask(server.policy(), View(observation="Hi \ud83d"))
    assert server.bodies[0]["messages"] == [{"role": "user", "content": "Hi ?"}]


def test_an_odd_name_of_a_tool_cannot_make_the_server_refuse_the_history(server):
    server.script = [says(None, tool_calls=[{"function": {"name": "add up!", "arguments": "{}"}}]), says("5")]
    sparring.play(Sum(), server.policy(), episodes=1)
    assert server.bodies[1]["messages"][2]["tool_calls"][0]["function"]["name"] == "add_up_"


def test_with_tools_every_reply_goes_back_with_its_reasoning(server):
    server.script = [
        says(None, "length", reasoning_content="One"),
        says(None, tool_calls=[call("x1", "{}")], reasoning_content="Two"),
        says(None, tool_calls=[call("x2", "{}")]),
        says("5"),
    ]
    sparring.play(Sum(), server.policy(), episodes=1, retries=1)
    replies = [message for message in server.bodies[3]["messages"] if message["role"] == "assistant"]
    assert [reply["reasoning_content"] for reply in replies] == ["One", "Two", ""]


@pytest.mark.parametrize(
    ("answer", "move", "finish_reason", "response"),
    [
        (says("Hi", "eos"), "Hi", "stop", "Hi"),
        (says("Hi", "STOP"), "Hi", "stop", "Hi"),
        (says("Hi", None, {"prompt_tokens": 5, "completion_tokens": 19}), "Hi", "stop", "Hi"),
        (says("Hi", None, {"prompt_tokens": 5, "completion_tokens": 20}), None, "length", "Hi"),
        (says("Hi", "length"), None, "length", "Hi"),
        (says("Hi", "MAX_TOKENS"), None, "length", "Hi"),
        (says("Hi", "model_length"), None, "length", "Hi"),
        (says("Hi", "recitation"), None, "recitation", "Hi"),
        (says(None, refusal="I cannot."), None, "refusal", "I cannot."),
        (says([{"type": "refusal", "refusal": "I cannot."}]), None, "refusal", "I cannot."),
        (Answer({"choices": [{"finish_reason": "content_filter"}]}), None, "content_filter", ""),
    ],
)
def test_only_a_reply_that_is_known_to_be_finished_is_played(server, answer, move, finish_reason, response):
    server.script = [answer]
    decision = ask(server.policy(max_tokens=20), FREE)
    assert (decision.action, decision.error) == (move, None)
    assert (decision.columns["finish_reason"], decision.columns["response"]) == (finish_reason, response)


@pytest.mark.parametrize(
    ("usage", "output", "reasoning"),
    [
        ({"completion_tokens": 10, "total_tokens": 410}, 310, 300),
        ({"total_tokens": 400}, 300, 300),
        ({"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 300}}, 310, 300),
        (
            {"completion_tokens": 310, "total_tokens": 410, "completion_tokens_details": {"reasoning_tokens": 300}},
            310,
            300,
        ),
        ({"completion_tokens": 10, "total_tokens": 0}, 10, 0),
        ({"completion_tokens": -1}, None, 0),
        ({"prompt_tokens": 2**64 - 1, "completion_tokens": 1}, None, 0),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None, 0),
    ],
)
def test_output_counts_hidden_reasoning_and_impossible_figures_are_unknown(server, usage, output, reasoning):
    server.otherwise = says("[Pass]", usage={"prompt_tokens": 100, **usage})
    policy = server.policy(input_price=0, output_price=1e6)
    row = sparring.play("kuhn", policy, episodes=1, invalid="random").steps.rows()[0]
    assert (row["output_tokens"], row["cost"], row["reasoning_tokens"]) == (output, output, reasoning)


def test_a_cut_call_is_not_run_and_the_model_is_told(server):
    server.script = [says(None, "length", tool_calls=[call("x1", '{"a": 2')]), says("5")]
    played = sparring.play(game := Sum(), server.policy(), episodes=1, retries=1)
    assert (played.steps["invalid"].tolist(), game.calls) == ([True, False], [])
    *_, cut, notice = server.bodies[1]["messages"]
    assert cut == {"role": "assistant", "content": "(no reply)"}
    assert "no valid move" in notice["content"]


@pytest.mark.parametrize(("history", "lengths"), [(False, [2] * 5), (True, [2, 2, 4, 4, 6])])
def test_each_seat_has_its_own_history_and_no_thinking_is_in_it(server, history, lengths):
    def numbered(body):
        move = first_move(body).body["choices"][0]["message"]["content"]
        return says(f"<think>SECRET</think>Reply {len(server.bodies)} {move}")

    server.otherwise = numbered
    sparring.play("tic-tac-toe", server.policy(history=history), episodes=1, max_turns=5)
    assert [len(body["messages"]) for body in server.bodies] == lengths
    own = [message["content"][:7] for message in server.bodies[4]["messages"] if message["role"] == "assistant"]
    assert own == (["Reply 1", "Reply 3"] if history else [])
    assert "SECRET" not in str(server.bodies)


@pytest.mark.parametrize(
    "full",
    [FULL, Answer({"error": {"message": "No room", "type": "exceed_context_size_error"}}, 400), Answer("", 413)],
    ids=["vllm", "llama.cpp", "proxy"],
)
def test_a_full_context_forfeits_the_episode(server, caplog, full):
    server.otherwise = lambda body: full if len(body["messages"]) > 4 else first_move(body)
    played = sparring.play("tic-tac-toe", server.policy(history=True), episodes=2)
    assert (played.results.outcomes(), len(played.steps)) == ({"forfeit": 2}, 8)
    assert "context of small is full" in played.results["reason"][0]
    assert len(caplog.records) == 1


def test_drop_oldest_keeps_the_rules_the_task_and_whole_turns(server):
    turns = [says(None, tool_calls=[call(f"x{n}", json.dumps({"a": n, "b": 0}))]) for n in (1, 2)]
    server.script = [*turns, FULL, says("5")]
    assert sparring.play(Sum(), server.policy(overflow="drop-oldest"), episodes=1).returns == {"solver": 1}
    assert roles(server.bodies[3]) == ["system", "user", "assistant", "tool"]
    assert [m["content"] for m in server.bodies[3]["messages"]] == ["Use the tool.", "What is 2 + 3?", "", "2"]
    server.otherwise = FULL
    assert "64 tokens" in ask(server.policy(overflow="drop-oldest")).truncated


def test_roles_take_turns_in_what_is_sent(server):
    told = [Message("system", "Be brief."), Message("user", "Ada: hi"), Message("tool", "Bell rings")]
    server.script = [says("Hello")]
    ask(server.policy(), View(rules="Talk.", observation="", messages=told))
    assert server.bodies[0]["messages"] == [
        {"role": "system", "content": "Talk.\n\nBe brief."},
        {"role": "user", "content": "Ada: hi\n\nBell rings"},
    ]


def test_the_rows_of_an_episode_share_their_messages(server):
    policy = server.policy(history=True)
    first = ask(policy)
    second = ask(policy, memory=first.memory)
    earlier, later = first.columns["messages"], second.columns["messages"]
    assert [message["role"] for message in later] == ["system", "user", "assistant", "user"]
    assert [id(message) for message in later[:2]] == [id(message) for message in earlier]
