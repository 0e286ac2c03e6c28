import json
import subprocess
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

import sparring
from sparring import Request, SparringError
from sparring.steer.best_of_n import BestOfN
from tests.api.faulty import CARD, ask, fails, first_move, says
from tests.helpers import SPARRING

PRICES = {"input_price": 9_000, "output_price": 10_000}  # so that a reply of the test server costs 1


def test_a_shared_cache_gives_the_same_rows_for_nothing_and_marks_them(server):
    first, again = (sparring.play("kuhn", server.policy(cache=True, **PRICES), episodes=5) for _ in range(2))
    assert len(server.bodies) == first.steps["cost"].sum() == 10
    assert again.steps["cost"].sum() == 0
    assert (first.steps["cached"].sum(), again.steps["cached"].sum()) == (0, 10)
    differing = ["cost", "seconds", "cached"]
    assert first.steps.arrow.drop(differing).equals(again.steps.arrow.drop(differing))


def test_a_steered_policy_marks_cached_replies_too(server):
    class First:
        def scores(self, ballots):
            return [[0.0] * len(ballot.candidates) for ballot in ballots]

    steered = BestOfN(base=server.policy(cache=True), scorer=First(), n=2)
    first, again = (sparring.play("kuhn", steered, episodes=1).results.usage() for _ in range(2))
    assert (first.get("cached_replies"), again["cached_replies"]) == (None, 2)


def test_by_default_a_new_model_behind_the_same_name_is_asked_and_nothing_is_left(server, cache):
    policy = server.policy()
    for move in ("Pass", "Bet"):
        server.otherwise = says(f"[{move}]")
        assert {action.title() for action in sparring.play("kuhn", policy, episodes=2).steps["action"]} == {move}
    assert not list(cache.parent.glob("*/*"))


def test_the_key_of_an_entry_is_the_url_the_body_and_the_seed(server):
    policy = partial(server.policy, cache=True)
    ask(policy())
    ask(policy(name="other", concurrency=2, **PRICES))
    assert len(server.bodies) == 1
    ask(policy(), seed=1)
    assert server.bodies[0] == server.bodies[1]
    ask(policy(temperature=0.5))
    ask(policy(extra_body={"top_k": 2}))
    ask(policy(), replace(CARD, observation="You hold the jack."))
    ask(sparring.load_policy(f"api:large@{server.url}(cache=true)"))
    ask(sparring.load_policy(f"api:small@{server.url}/other(cache=true)"))
    assert len(server.bodies) == 7


def test_equal_requests_in_one_batch_are_paid_once(server):
    decisions = server.policy(cache=True, **PRICES).act([Request(view=CARD, agent="a")] * 3)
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
    ask(policy := server.policy(cache=True))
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


@pytest.mark.slow
def test_processes_share_the_cache_and_a_kill_keeps_what_was_answered(server, cache):
    spec, together = f"api:small@{server.url}(concurrency=1, cache=true)", threading.Barrier(2, timeout=60)
    server.script = [lambda body: replace(first_move(body), before=together.wait)] * 2
    server.otherwise = server.hang()
    processes = [subprocess.Popen([*SPARRING, "play", "kuhn", spec, "--episodes=1"]) for _ in range(2)]
    try:
        while len(server.bodies) < 4:  # both have written the first action's entry, and wait for the second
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
