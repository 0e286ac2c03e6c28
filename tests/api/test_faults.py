import asyncio
import signal
import socket
import subprocess
import threading
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

import sparring
from sparring import SparringError
from tests.api.faulty import Answer, ask, ask_many, fails, first_move, says
from tests.helpers import SPARRING

PASSING_FAULTS = {
    **{str(status): (fails(status), f"answered {status}: It broke.") for status in (408, 409, 429, 500, 503)},
    "html error": (Answer("<html><h1>Bad\n Gateway</h1></html>", 502), "answered 502: Bad Gateway."),
    "html page": (Answer("<!doctype html><p>Sign in</p>"), "no chat completion: Sign in."),
    "dropped": (replace(says("[pass]"), cut=True), "failed: peer closed connection"),
    "error in a 200": (fails(200), "no chat completion: It broke."),
    "no choice": (Answer({"choices": []}), "no chat completion"),
    "aborted": (says("[pass]", "abort"), "no chat completion"),
    "bare error": (Answer({"object": "error", "message": "Old style"}, 500), "500: Old style."),
}


@pytest.mark.parametrize(("fault", "cause"), PASSING_FAULTS.values(), ids=PASSING_FAULTS)
def test_a_fault_is_retried_a_bounded_number_of_times_and_not_cached(server, fault, cause):
    server.script = [fault] * 5 + [says("[bet]")]
    policy = server.policy(max_retries=2, cache=True)
    failed = ask(policy)
    assert (failed.action, len(server.bodies)) == (None, 3)
    assert cause in failed.error
    assert (ask(policy).action, len(server.bodies)) == ("bet", 6)


@pytest.mark.parametrize("form", ["seconds", "milliseconds", "date"])
def test_no_retry_comes_before_the_time_that_the_server_names(server, form):
    due = []

    def busy(body):
        due.append(int(time.time() + 1.2) if form == "date" else time.time() + 0.3)
        named = {"seconds": {"Retry_After": 0.3}, "milliseconds": {"Retry_After_Ms": 300, "Retry_After": 500}}
        return fails(429, **named.get(form, {"Retry_After": formatdate(due[0], usegmt=True)}))

    server.script = [busy]
    assert ask(server.policy()).action == "pass"
    assert server.times[1] >= due[0] - 0.01


def test_retry_after_holds_back_the_other_requests_too(server):
    server.script = [fails(429, Retry_After=0.6), replace(says("[bet]"), before=lambda: time.sleep(0.3))]
    ask_many(server.policy(concurrency=2), 3)
    assert min(server.times[2:]) >= server.times[0] + 0.59


@pytest.mark.parametrize(("wait", "deadline", "tries"), [(3600, 9999, 1), (30, 20, 1), ("soon", 20, 2), (-5, 20, 2)])
def test_a_wait_that_is_too_long_ends_the_request_and_an_unreadable_one_is_ignored(server, wait, deadline, tries):
    server.script = [fails(429, Retry_After=wait)]
    decision = ask(server.policy(deadline=deadline))
    assert (len(server.bodies), decision.error is None) == (tries, tries == 2)


@pytest.mark.parametrize("limit", [{"timeout": 0.2, "max_retries": 0}, {"deadline": 0.2}], ids=["timeout", "deadline"])
@pytest.mark.parametrize("drip", [False, True], ids=["silent", "dripping"])
def test_a_hang_ends(server, limit, drip):
    server.otherwise = replace(says("[bet]"), drip=True) if drip else server.hang()
    assert "did not answer in time" in ask(server.policy(**limit)).error


def test_the_wait_for_a_turn_does_not_count_towards_the_deadline(server):
    server.script = [fails(500)]
    assert ask(server.policy(requests_per_minute=50, deadline=1)).action == "pass"


def test_a_late_answer_is_not_played(server, cache):
    retried = threading.Event()
    server.script = [replace(says("[pass]"), before=retried.wait), replace(says("[bet]"), before=retried.set)]
    policy = server.policy(timeout=1, cache=True, input_price=1, output_price=2)
    decision = ask(policy)
    assert (decision.action, decision.columns["cost"]) == ("bet", pytest.approx(120e-6))
    assert (ask(policy).action, len(server.bodies), len(list(cache.iterdir()))) == ("bet", 2, 1)


@pytest.mark.parametrize("status", [500, 400], ids=["outage", "one prompt refused"])
def test_a_failed_request_costs_its_episode_only(server, caplog, status):
    server.script = [fails(status)]
    played = sparring.play("kuhn", server.policy(max_retries=0), episodes=6)
    assert played.results.outcomes() == {"failed": 1, "finished": 5}
    assert played.results["invalid_moves"].sum() == 0
    assert "1 of 6 episodes failed" in caplog.text


def test_a_refused_prompt_does_not_stop_a_rerun_in_which_all_others_are_cached(server):
    server.script, server.otherwise = [first_move] * 2, fails(400, "Flagged")
    for _ in range(2):
        assert [d.action for d in ask_many(server.policy(concurrency=1, cache=True), 20)].count("pass") == 2
    assert len(server.bodies) == 20 + 18


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (fails(401, "Bad token"), "401: Bad token. No key was sent.*api_key_env"),
        (fails(404, "No model small"), "404: No model small. Check the model's name"),
        (fails(400, "Unsupported parameter: 'top_p'"), "400: Unsupported parameter: 'top_p'.*check the settings"),
        (Answer({"detail": "Unexpected fields"}, 422), "422: Unexpected fields."),
        (fails(503, "Loading"), "Every episode failed.*503: Loading"),
    ],
    ids=["key", "model", "field", "detail", "down"],
)
def test_what_would_fail_every_request_stops_after_a_few(server, fault, expected):
    server.otherwise = fault
    with pytest.raises(SparringError, match=expected):
        sparring.play("kuhn", server.policy(concurrency=4, max_retries=0), episodes=200)
    assert len(server.bodies) < 20


def test_requests_that_hang_side_by_side_do_not_condemn_a_working_server(server):
    server.script = [server.hang(), first_move] * 8
    decisions = ask_many(server.policy(concurrency=8, timeout=1, max_retries=0), 30)
    assert [decision.action for decision in decisions].count("pass") == 22


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as silent:  # bound, so that the port is nobody else's
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        with pytest.raises(SparringError, match=f"Every episode failed.*connection to {url} failed"):
            sparring.play("kuhn", f"api:small@{url}(max_retries=0)", episodes=2)


@pytest.mark.parametrize(("settings", "width"), [({}, 32), ({"concurrency": 3}, 3)])
def test_as_many_requests_are_in_flight_as_concurrency_allows(server, settings, width):
    seen = []
    together = threading.Barrier(width, lambda: (time.sleep(0.05), seen.append(len(server.bodies))), timeout=20)
    server.otherwise = replace(says("[bet]"), before=together.wait)
    ask_many(server.policy(max_retries=0, **settings), 2 * width)
    assert seen == [width, 2 * width]


def test_the_rate_limit_spans_batches_and_counts_retries(server):
    server.script = [fails(500)]
    policy, start = server.policy(requests_per_minute=600), time.time()
    ask_many(policy, 2), ask_many(policy, 2)
    assert [arrived - start >= 0.099 * index for index, arrived in enumerate(server.times)] == [True] * 5


def test_it_plays_inside_a_running_event_loop(server):
    async def cell():
        return sparring.play("kuhn", server.policy(), episodes=2)

    assert asyncio.run(cell()).results.outcomes() == {"finished": 2}


@pytest.mark.slow
def test_ctrl_c_ends_the_process_with_requests_in_flight(server, request):
    asked = threading.Event()
    server.otherwise = lambda body: asked.set() or server.hang()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would hand down "ignore"
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with subprocess.Popen([*SPARRING, "play", "kuhn", f"api:small@{server.url}"], stderr=subprocess.PIPE) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, errors.strip()) == (130, b"")
