"""Each provider's errors, in the words of its source or of its users' reports."""

import time

import pytest

import sparring
from sparring import SparringError
from sparring.policies.api import traffic
from tests.api.faulty import Answer, ask, ask_many, fails, first_move, says
from tests.api.test_replies import TOOLS, Sum, call


def error(status, message, **fields):
    return Answer({"error": {"message": message, **fields}}, status)


def gemini(status, message, **fields):
    return Answer([{"error": {"code": status, "message": message, **fields}}], status)


def gemini_busy(seconds):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"}]
    return gemini(429, "You exceeded your current quota, please check your plan and billing details.", details=details)


def choice(**fields):
    return Answer({"choices": [{"message": {"content": ""}, **fields}]})


OVERFLOWS = {
    "gemini": gemini(400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)."),
    "xai": Answer({"error": "This model's maximum prompt length is 131072 but the request contains 537812"}, 400),
    "anthropic": error(400, "prompt is too long: 213462 tokens > 200000 maximum"),
    "groq": error(400, "Please reduce the length of the messages or completion."),
    "ollama": error(500, "the input length exceeds the context length"),
    "bedrock": error(400, "Too many input tokens. Max input tokens: 8192, request input token count: 9279"),
    "cohere": error(400, "too many tokens: total number of tokens in the prompt cannot exceed 4081 - received 4292"),
    "sglang": error(400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."),
    "glm": error(400, "Prompt exceeds max length"),
    "openai, one message": error(400, "Invalid 'messages[4].content': string too long. Expected a string with"),
    "vllm": error(400, "max_tokens must be at least 1, got -160."),
    "tgi": error(422, "Input validation error: `inputs` must have less than 4095 tokens. Given: 5000"),
    "in a 200": error(200, "This endpoint's maximum context length is 8192 tokens.", code=400),
    "in a 200, by name": error(200, "Too much", code="context_length_exceeded"),
    "in a 200, bare": Answer({"object": "error", "message": "This model's maximum context length is 64 tokens."}),
    "in a choice": choice(finish_reason="error", error={"code": 502, "message": "Input exceeds the context window"}),
}
MALFORMED = {
    "groq": error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="add(context length"),
    "ollama": error(500, "error parsing tool call: raw='{\"a\":', err=unexpected end of JSON input"),
    "ollama, qwen": error(500, "XML syntax error on line 8: element <function> closed by </parameter>"),
    "llama.cpp": error(500, "Failed to parse input at pos 184: <tool_call>add", type="server_error"),
    "llama.cpp, later": error(500, "The model produced output that does not match the expected peg-native format"),
    "llama.cpp, history": error(500, "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101]"),
    "gemini": choice(finish_reason="function_call_filter: MALFORMED_FUNCTION_CALL"),
    "openrouter": choice(finish_reason="error", native_finish_reason="MALFORMED_FUNCTION_CALL"),
    "passed on": says(None, "tool_calls", tool_calls=[call("x1", '{"a": 2,')]),
    "not a number": says(None, "tool_calls", tool_calls=[call("x1", '{"a": NaN}')]),
    "left in the text": says('<tool_call>{"name": "add", "argu</tool_call>'),
}
PASSING = {
    "groq's 413": error(413, "Request too large on tokens per minute (TPM): Limit 6000", code="rate_limit_exceeded"),
    "openrouter's 402": fails(402, "This request would exceed your available credits", Retry_After=0),
    "gemini's quota": gemini(429, "You exceeded your current quota, please check your plan and billing details."),
    "llama.cpp's shared memory": error(500, "Context size has been exceeded."),
    "429 in a 200": error(200, "Rate limited for this context window", code=429),
    "deepseek": says("[bet]", "insufficient_system_resource"),
    "the model's own words": says("My context length is insufficient_quota", "error"),
}
NO_CREDIT = {
    "anthropic": error(400, "Your credit balance is too low to access the Anthropic API."),
    "openai": error(429, "You exceeded your current quota.", type="insufficient_quota", code="insufficient_quota"),
    "openrouter": error(402, "Insufficient credits"),
    "in a 200": error(200, "Insufficient credits", code=402),
}
FILTERED = error(400, "The response was filtered due to the prompt triggering our policy.", code="content_filter")


@pytest.mark.parametrize("answer", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_overflow_is_neither_retried_nor_missing_data(server, answer):
    server.script = [answer]
    decision = ask(server.policy())
    assert (decision.error, len(server.bodies)) == (None, 1)
    assert "context of small is full" in decision.truncated


@pytest.mark.parametrize("answer", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_call_is_an_invalid_action_and_is_not_drawn_again(server, answer):
    server.script = [answer]
    for _ in range(2):
        decision = ask(server.policy(cache=True), TOOLS)
        assert (decision.action, decision.error, decision.truncated, len(server.bodies)) == (None, None, None, 1)
        assert decision.columns["finish_reason"] == "malformed_call"


def test_a_malformed_call_is_scored_and_its_text_is_kept(server):
    server.script = [MALFORMED["groq"], says("5")]
    played = sparring.play(Sum(), server.policy(), episodes=2, at_once=1)
    assert "failed" not in played.results.outcomes()
    assert (played.steps["invalid"].tolist(), played.steps["response"][0]) == ([True, False], "add(context length")


@pytest.mark.parametrize("answer", PASSING.values(), ids=PASSING)
def test_a_passing_error_is_tried_again(server, answer):
    server.script = [answer]
    assert (ask(server.policy()).action, len(server.bodies)) == ("pass", 2)


@pytest.mark.parametrize("answer", NO_CREDIT.values(), ids=NO_CREDIT)
def test_the_end_of_the_credit_stops_the_command(server, answer):
    server.script, server.otherwise = [first_move] * 3, answer
    with pytest.raises(SparringError, match="Check the account's credit"):
        sparring.play("kuhn", server.policy(concurrency=1), episodes=9)
    assert len(server.bodies) == 4


def test_the_wait_in_geminis_body_is_kept(server):
    server.script = [gemini_busy(0.1)]
    assert ask(server.policy()).action == "pass"
    assert server.times[1] >= server.times[0] + 0.1
    server.script = [gemini_busy(traffic._LONGEST_ASKED_WAIT + 1)]
    assert "asks for a wait" in ask(server.policy()).error


def test_no_request_is_lost_to_a_rate_limit_while_others_get_through(server):
    taken = []

    def two_at_a_time(body):
        with server.lock:
            if sum(moment > time.time() - 0.2 for moment in taken) >= 2:
                return fails(429, Retry_After=0.2)
            taken.append(time.time())
        return first_move(body)

    server.otherwise = two_at_a_time
    assert [decision.action for decision in ask_many(server.policy(max_retries=2), 12)] == ["pass"] * 12


def test_a_filter_counts_against_the_agent_once_its_own_words_are_in_the_prompt(server):
    server.script = [says(None, tool_calls=[call("x1", "{}")]), FILTERED, FILTERED]
    played = sparring.play(Sum(), server.policy(), episodes=2, at_once=1)
    assert played.steps["finish_reason"].tolist()[:2] == ["stop", "content_filter"]
    assert played.steps["invalid"].tolist()[:2] == [False, True]
    assert played.results.outcomes()["failed"] == 1  # the second, in which it had said nothing


def test_a_filtered_reply_is_an_invalid_action(server):
    server.script = [error(400, "Output blocked by content filtering policy")]
    decision = ask(server.policy())
    assert (decision.action, decision.error, decision.columns["finish_reason"]) == (None, None, "content_filter")
