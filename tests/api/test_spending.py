import json
import subprocess
import threading
import time
from dataclasses import replace

import pytest

import sparring
from sparring import Request, SparringError
from tests.api.faulty import CARD, ask, ask_many, fails, first_move, says
from tests.helpers import SPARRING

PRICES = {"input_price": 9_000, "output_price": 10_000}  # so that a reply of the test server costs 1


def test_a_rerun_gives_the_same_rows_for_nothing(server):
    first, again = (sparring.play("kuhn", server.policy(**PRICES), episodes=5) for _ in range(2))
    assert len(server.bodies) == first.steps["cost"].sum() == 10
    assert again.steps["cost"].sum() == 0
    assert first.steps.arrow.drop(["cost", "seconds"]).equals(again.steps.arrow.drop(["cost", "seconds"]))


def test_the_key_of_an_entry_is_the_url_the_body_and_the_seed(server):
    ask(server.policy())
    ask(server.policy(name="other", concurrency=2, **PRICES))
    assert len(server.bodies) == 1
    ask(server.policy(), seed=1)
    assert server.bodies[0] == server.bodies[1]
    ask(server.policy(temperature=0.5))
    ask(server.policy(extra_body={"top_k": 2}))
    ask(server.policy(), replace(CARD, observation="You hold the jack."))
    ask(sparring.load_policy(f"api:large@{server.url}"))
    ask(sparring.load_policy(f"api:small@{server.url}/other"))
    assert len(server.bodies) == 7


def test_equal_requests_in_one_batch_are_paid_once(server):
    decisions = server.policy(**PRICES).act([Request(view=CARD, agent="a")] * 3)
    assert ([decision.columns["cost"] for decision in decisions], len(server.bodies)) == ([1, 0, 0], 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
    ids=["cut", "empty", "other shape", "other version"],
)
def test_a_damaged_entry_is_asked_for_again(server, cache, damage):
    server.script = [says("[pass]"), says("[bet]")]
    ask(policy := server.policy())
    [entry] = cache.iterdir()
    entry.write_text(damage(entry.read_text()))
    assert (ask(policy).action, ask(policy).action, len(server.bodies)) == ("bet", "bet", 2)


def test_the_cache_can_be_moved_or_turned_off(server, cache, tmp_path):
    for folder in (False, "False", "False", tmp_path / "here", str(tmp_path / "here")):
        ask(server.policy(cache=folder))
    assert (len(server.bodies), cache.exists()) == (4, False)
    (tmp_path / "file").touch()
    with pytest.raises(SparringError, match=r"Cannot write .*file.*`cache` to another folder, or to false"):
        ask(server.policy(cache=tmp_path / "file"))
    assert len(server.bodies) == 4


def test_processes_share_the_cache_and_a_kill_keeps_what_was_answered(server, cache):
    spec, together = f"api:small@{server.url}(concurrency=1)", threading.Barrier(2, timeout=60)
    server.script = [lambda body: replace(first_move(body), before=together.wait)] * 2
    server.otherwise = server.hang()
    processes = [subprocess.Popen([*SPARRING, "play", "kuhn", spec, "--episodes=1"]) for _ in range(2)]
    try:
        while len(server.bodies) < 4:  # both have written the first move's entry, and wait for the second move
            assert all(process.poll() is None for process in processes)
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [json.loads(entry.read_text())["version"] for entry in cache.iterdir()] == [1]
    server.otherwise = first_move
    assert sparring.play("kuhn", spec, episodes=1).results.outcomes() == {"finished": 1}
    assert len(server.bodies) == 5


def test_the_limit_is_shared_and_a_rerun_goes_on_from_it(server):
    policies = [server.policy(concurrency=1, temperature=t, **PRICES) for t in (0, 1)]
    with pytest.raises(SparringError, match=r"max_cost 6\.5, after spending 7\. A rerun pays nothing twice"):
        sparring.play("kuhn", *policies, episodes=5, max_cost=6.5)
    assert [body["temperature"] for body in server.bodies] == [0] * 5 + [1] * 2
    assert sparring.play("kuhn", *policies, episodes=5, max_cost=3).results.usage()["cost"] == 3
    assert sparring.play("kuhn", *policies, episodes=5, max_cost=0).results.outcomes() == {"finished": 5}
    assert len(server.bodies) == 10


def test_requests_in_flight_at_the_limit_are_waited_for_and_cached(server, cache):
    together = threading.Barrier(4, timeout=20)
    slow = replace(says("[bet]"), before=lambda: (together.wait(), time.sleep(0.2)))
    server.script = [slow, slow, slow, replace(slow, before=together.wait)]
    with pytest.raises(SparringError, match="after spending 4"):
        sparring.play("kuhn", server.policy(concurrency=4, **PRICES), episodes=50, max_cost=1)
    assert len(server.bodies) == len(list(cache.iterdir())) == 4


def test_the_limit_ends_the_wait_for_a_turn_and_promises_no_cache_that_is_off(server):
    policy = server.policy(concurrency=2, requests_per_minute=0.001, cache=False, **PRICES)
    with pytest.raises(SparringError, match=r"after spending 1\. A rerun pays again"):
        sparring.play("kuhn", policy, episodes=9, max_cost=1)


def test_a_limit_that_cannot_be_kept_is_an_error(server):
    with pytest.raises(SparringError, match="max_cost needs the prices of small"):
        sparring.play("kuhn", server.policy(), max_cost=5)
    assert not server.bodies
    sparring.play("kuhn", server.policy(input_price=0, output_price=0), episodes=1, max_cost=0)
    server.otherwise = says("[bet]", usage=None)
    assert ask_many(server.policy(**PRICES), 1)[0].columns["cost"] is None
    with pytest.raises(SparringError, match="does not count tokens"):
        sparring.play("kuhn", server.policy(**PRICES), episodes=1, seed=1, max_cost=5)


def test_the_models_of_an_arena_are_asked_at_the_same_time(server, tmp_path):
    waiting, both = set(), threading.Event()

    def once_both_have_asked(body):
        waiting.add(body["model"])
        if len(waiting) == 2:
            both.set()
        return first_move(body) if both.wait(5) else fails(400)

    server.otherwise = once_both_have_asked
    models = [f"api:{name}@{server.url}(cache='{tmp_path / name}')" for name in ("one", "two")]
    found = sparring.arena("kuhn", *models, budget=4, out=tmp_path / "out")
    assert (found.results.outcomes(), found.usage["output_tokens"]) == ({"finished": 4}, 80)
    assert [line.tokens_per_win for line in found.ranking] == [220, 220]
    # The cache has filled since, which does not make them other models.
    assert [line.games for line in sparring.arena(resume=tmp_path / "out", budget=8).ranking] == [8, 8]


@pytest.mark.parametrize(
    ("setting", "message", "most"), [({"max_cost": 3}, "Stopped at max_cost 3", 4), ({"learner.rate": 1}, "rate", 0)]
)
def test_making_a_recipes_data_keeps_to_the_limit_and_waits_for_good_settings(server, tmp_path, setting, message, most):
    teacher = server.policy(concurrency=1, **PRICES)
    with pytest.raises(SparringError, match=message):
        sparring.train("kuhn-clone", out=tmp_path, settings={"data.policy": teacher, "data.episodes": 50, **setting})
    assert len(server.bodies) <= most
