"""`serve` as the official clients see it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import sparring
from sparring import Decision, Request, SparringError, Task
from sparring.policies.wrappers import ByAgent
from tests.server.helpers import ADD, NUMBERS, TOOLS, Echo, adder, say, scripted_model, user


def clients(url, key="any"):
    settings = {"api_key": key, "max_retries": 0}
    return openai.OpenAI(base_url=url, **settings), anthropic.Anthropic(base_url=url.removesuffix("/v1"), **settings)


@pytest.fixture(scope="module")
def url():
    with sparring.serve(adder, port=0) as url:
        yield url


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_episode_in_chat_completions(url, stream):
    client, _ = clients(url)

    def ask(messages):
        request = {"model": "mine", "messages": messages, "tools": TOOLS}
        if not stream:
            return ChatCompletion.model_validate(
                client.chat.completions.with_raw_response.create(**request).http_response.json()
            )
        request["tools"] = [{"type": "function", "function": ADD | {"strict": True}}]
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    first = ask(user("2 + 3?"))
    [choice] = first.choices
    [call] = choice.message.tool_calls
    assert (first.model, choice.finish_reason, call.function.name) == ("mine", "tool_calls", "add")
    assert json.loads(call.function.arguments) == {"a": 2, "b": 3}
    assert first.usage is not None
    [last] = ask([*user("2 + 3?"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]).choices
    assert (last.message.content, last.finish_reason, last.message.tool_calls) == ("5", "stop", None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_episode_in_responses(url, stream):
    client, _ = clients(url)

    def ask(items):
        request = {"model": "mine", "input": items, "instructions": "Add.", "tools": [{"type": "function", **ADD}]}
        if not stream:
            return Response.model_validate(client.responses.with_raw_response.create(**request).http_response.json())
        with client.responses.stream(**request) as events:
            deltas = [event.delta for event in events if event.type.endswith(".delta")]
            response = events.get_final_response()
        assert deltas == [response.output_text or response.output[0].arguments]
        return response

    [call] = ask("2 + 3?").output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "add", {"a": 2, "b": 3})
    last = ask([*user("2 + 3?"), call, {"type": "function_call_output", "call_id": call.call_id, "output": "5"}])
    assert (last.output_text, last.status) == ("5", "completed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_episode_in_messages(url, stream):
    _, client = clients(url)

    def ask(messages):
        request = {"model": "mine", "max_tokens": 100, "messages": messages}
        request |= {"system": [{"type": "text", "text": "Add."}], "tools": [{"name": "add", "input_schema": NUMBERS}]}
        if not stream:
            return anthropic.types.Message.model_validate(
                client.messages.with_raw_response.create(**request).http_response.json()
            )
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    first = ask(user("2 + 3?"))
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 2, "b": 3})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "5"}
    last = ask([*user("2 + 3?"), {"role": "assistant", "content": first.content}, *user([result])])
    assert ([block.text for block in last.content], last.stop_reason) == (["5"], "end_turn")


def test_both_clients_list_the_model(url):
    assert [[model.id for model in client.models.list()] for client in clients(url)] == [["adder"], ["adder"]]


GOOD = {"model": "m", "max_tokens": 5, "messages": user("1 + 1?"), "input": "1 + 1?"}
ROBOT = [{"role": "robot", "content": "?"}]
IMAGE = user([{"type": "image_url", "image_url": {"url": "data:,"}}])


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "Invalid JSON"),
        (b"\xff\xfe", 400, "Invalid JSON"),
        (b"[]", 400, "object"),
        (b"[" * 100_000, 400, "Invalid JSON"),
        (json.dumps(GOOD | {"messages": user("\ud83d"), "input": "\ud83d"}).encode(), 400, "Invalid JSON"),
        ({}, 400, "model: field required"),
        (GOOD | {"messages": [], "input": []}, 400, "at least 1 item"),
        (GOOD | {"temperature": -1}, 400, "temperature"),
        (GOOD | dict.fromkeys(("messages", "input"), ROBOT), 400, "unknown role 'robot'"),
        (GOOD | dict.fromkeys(("messages", "input"), IMAGE), 400, "needs text"),
        (GOOD | {"tools": [{"type": "web_search"}]}, 400, "'web_search' is not supported"),
        (GOOD | dict.fromkeys(("messages", "input"), user("x" * 2_100_000)), 413, "over 4 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_api_s_own_error(url, path, body, status, cause):
    answer = httpx.post(f"{url}/{path}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = answer.json()["error"]
    assert answer.status_code == status
    assert cause in error["message"]
    if path == "messages":
        assert answer.json()["type"] == "error"
        assert error["type"] == {400: "invalid_request_error", 413: "request_too_large"}[status]
    else:
        assert error.keys() == {"message", "type", "param", "code"}


def test_no_field_of_a_wrong_type_is_a_server_error(tiny):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    said = [*user("?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    said.append({"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "5"}]})
    good = {"model": "m", "messages": said, "tools": TOOLS, "response_format": {"json_schema": {"schema": {}}}}

    def variants(value):
        yield from (None, 7, "x", [], [7], {"x": 7}, [{"x": 7}])
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for inner in variants(value[key]):
                changed = value.copy()
                changed[key] = inner
                yield changed

    with sparring.serve(f"hf:{tiny()}(max_new_tokens=1)", port=0, batch_size=1) as url, httpx.Client() as client:
        statuses = [(client.post(f"{url}/chat/completions", json=body).status_code, body) for body in variants(good)]
    assert [body for status, body in statuses if status not in (200, 400)] == []
    assert {status for status, _ in statuses} == {200, 400}


def test_what_is_not_supported_is_refused(url):
    ours, theirs = clients(url)
    with pytest.raises(openai.BadRequestError, match="`n` above 1"):
        say(ours, "1 + 1?", n=2)
    with pytest.raises(openai.BadRequestError, match="whole history"):
        ours.responses.create(model="m", input="?", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError, match="prefilled"):
        theirs.messages.create(model="m", max_tokens=1, messages=[*user("?"), {"role": "assistant", "content": "{"}])
    with pytest.raises(openai.NotFoundError, match="This server has /v1/chat/completions"):
        ours.embeddings.create(model="m", input="?")


def test_it_listens_beyond_the_loopback_only_with_a_key(monkeypatch):
    monkeypatch.delenv("SPARRING_API_KEY", raising=False)
    with pytest.raises(SparringError, match="requests need a key"), sparring.serve(adder, host="0.0.0.0", port=0):
        pass
    monkeypatch.setenv("SPARRING_API_KEY", "open-sesame-1")
    with sparring.serve(adder, port=0) as url:
        for client, module in zip(clients(url, "wrong"), (openai, anthropic), strict=True):
            with pytest.raises(module.AuthenticationError):
                client.models.list()
        assert all(list(client.models.list()) for client in clients(url, "open-sesame-1"))


def test_without_a_key_no_web_page_is_served(url):
    assert httpx.get(f"{url}/models").status_code == 200
    for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
        assert httpx.get(f"{url}/models", headers=headers).status_code == 403


def test_a_port_in_use_and_a_policy_that_writes_nothing(url):
    with pytest.raises(SparringError, match="Cannot listen on port"), sparring.serve(adder, port=httpx.URL(url).port):
        pass
    with pytest.raises(SparringError, match="no language model"), sparring.serve("trainable-table", port=0):
        pass


def test_requests_that_come_while_it_is_busy_are_one_batch_and_a_crash_costs_only_its_own(monkeypatch):
    from sparring.server.command import ChatService

    arrived, begun, submit = threading.Semaphore(0), threading.Event(), ChatService.submit
    monkeypatch.setattr(ChatService, "submit", lambda *a, **k: [submit(*a, **k), arrived.release()][0])

    class Busy(Echo):
        def act(self, requests):
            if not begun.is_set():
                begun.set()
                assert all(arrived.acquire(timeout=60) for _ in range(9))
            decisions = super().act(requests)
            return [1 / 0 if decision.action == "BAD" else decision for decision in decisions]

    with sparring.serve(policy := Busy(), port=0) as url, ThreadPoolExecutor(9) as pool:
        client, _ = clients(url)
        pool.submit(say, client, "first")
        begun.wait()
        *good, bad = [pool.submit(say, client, text) for text in [*"abcdefg", "bad"]]
        assert [future.result() for future in good] == [*"ABCDEFG"]
        assert bad.exception().status_code == 500
    assert [len(batch) for batch in policy.batches[:2]] == [1, 8]


def test_the_model_names_the_role():
    roles = ByAgent({"solver": sparring.load_policy(lambda view: "7"), "critic": Echo()})
    with sparring.serve(roles, port=0) as url:
        client, _ = clients(url)
        assert [say(client, "hi", model.id) for model in client.models.list()] == ["7", "HI"]
        with pytest.raises(openai.NotFoundError, match="Did you mean 'solver'"):
            say(client, "hi", "solvr")


def test_the_prompts_are_those_of_training_token_for_token(tiny):
    def add(a: int, b: int):
        """Add two numbers."""
        return a + b

    replies = "<think>hm</think>add(b = 3, a = 2)", "5"
    policy, in_training = scripted_model(tiny(), *replies)
    task = Task(["2 + 3?"], lambda reply: 0, tools=[add], system="Add.")
    sparring.play(task, policy, episodes=1)
    assert in_training.replies[0][:-1] == in_training.prompts[1][len(in_training.prompts[0]) :][: len(replies[0])]

    policy, served = scripted_model(tiny(), *replies)
    with sparring.serve(policy, port=0) as url:
        client, _ = clients(url)
        messages, tools = [{"role": "system", "content": "Add."}, *user("2 + 3?")], [task.toolbox.tools[0].schema()]
        first = client.chat.completions.create(model="m", messages=messages, tools=tools)
        assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (
            len(served.prompts[0]),
            len(replies[0]) + 1,
        )
        assert first.choices[0].message.reasoning_content == "hm"
        respelt = {"id": "other", "type": "function", "function": {"name": "add", "arguments": '{"a":2,"b":3}'}}
        messages += [{"role": "assistant", "tool_calls": [respelt]}, {"role": "tool", "content": "5"}]
        client.chat.completions.create(model="m", messages=messages, tools=tools)
        assert served.prompts == in_training.prompts

        respelt["function"]["arguments"] = '{"a":2,"b":4}'
        client.chat.completions.create(model="m", messages=messages, tools=tools)
        rewritten = policy._renderer.tokenizer.decode(served.prompts[2])
        assert "add(a=2, b=4)" in rewritten
        assert "hm" not in rewritten


def test_stop_texts_token_limits_and_a_full_context(tiny):
    policy, _ = scripted_model(tiny(), "<think>two</think>one two three", max_new_tokens=40, max_context=100)
    with sparring.serve(policy, port=0) as url:
        ours, theirs = clients(url)
        [choice] = (
            stopped := ours.chat.completions.create(model="m", messages=user("?"), stop=["three", "two"])
        ).choices
        assert (choice.message.content, choice.finish_reason) == ("one", "stop")
        assert stopped.usage.completion_tokens == len("<think>two</think>one two")
        said = theirs.messages.create(model="m", messages=user("?"), max_tokens=10_000, stop_sequences=["thr", "x"])
        assert (said.content[0].text, said.stop_reason, said.stop_sequence) == ("one two", "stop_sequence", "thr")
        [cut] = ours.chat.completions.create(model="m", messages=user("?"), max_tokens=20).choices
        assert (cut.message.content, cut.finish_reason) == ("on", "length")
        in_thought = ours.responses.create(model="m", input="?", max_output_tokens=9)
        assert (in_thought.output_text, in_thought.incomplete_details.reason) == ("", "max_output_tokens")
        with pytest.raises(openai.BadRequestError) as refused:
            say(ours, "word " * 100)
        assert refused.value.code == "context_length_exceeded"


def test_the_local_sampler_ends_early_with_the_same_tokens(tiny):
    from sparring.games import Message
    from sparring.games.tasks.views import chat_view
    from sparring.policies.base import ReplyOptions

    policy, view = sparring.load_policy(f"hf:{tiny()}(max_new_tokens=12)"), chat_view("", [Message("user", "Go.")])

    def columns(options):
        requests = [
            Request(view=view, agent="", seed=seed, options=ReplyOptions(**x)) for seed, x in enumerate(options)
        ]
        return [decision.columns for decision in policy.act(requests)]

    whole, decode = columns([{}] * 30), policy._renderer.tokenizer.decode
    assert [row["tokens"] for row in columns([{"max_tokens": 2}] * 30)] == [row["tokens"][:2] for row in whole]
    stopped = 0
    for row, full in zip(columns([{"stop": ("e",)}] * 30), whole, strict=True):
        tokens = full["tokens"]
        size = next((n for n in range(len(tokens)) if "e" in decode(tokens[:n])), len(tokens))
        assert row["tokens"] == tokens[:size]
        stopped += size < len(tokens)
    assert stopped > 3
    mixed = columns([{"temperature": 0.0}, {}] * 15)
    assert len({tuple(row["tokens"]) for row in mixed[::2]}) == 1
    assert [row["tokens"] for row in mixed[1::2]] == [row["tokens"] for row in whole[1::2]]


def test_an_api_model_gets_the_options_within_its_own_limit():
    with (
        sparring.serve(behind := Echo(), port=0) as inner,
        sparring.serve(f"api:m@{inner}(max_tokens=9)", port=0) as url,
    ):
        client, _ = clients(url)
        options = {"stop": ["!"], "temperature": 0, "response_format": {"type": "json_object"}}
        assert [say(client, "hi", max_tokens=most, **options) for most in (5, 50)] == ["HI", "HI"]
    first, second = (batch[0].options for batch in behind.batches)
    assert (first.max_tokens, second.max_tokens, first.stop, first.temperature) == (5, 9, ("!",), 0)
    assert first.response_format == {"type": "json_object"}


def test_an_outage_is_a_server_error():
    class Down:
        def act(self, requests):
            return [Decision(None, error="It is down.")] * len(requests)

    with sparring.serve(Down(), port=0) as url, pytest.raises(openai.InternalServerError, match="It is down"):
        say(clients(url)[0], "hi")
