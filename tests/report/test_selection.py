"""Which episodes get onto a page, and what they are called there."""

import json

import numpy as np
import pyarrow as pa

import sparring
from sparring import Steps
from sparring.report.credited import CreditedEpisodes
from sparring.report.viewer import viewer, viewer_link
from tests.report.sample_logs import said


def batch(**columns):
    return CreditedEpisodes(Steps(pa.table(columns)))


def shown(*batches, **options):
    return viewer(batches, 0, **options)["data"]["episodes"]


def test_keys_tell_episodes_apart_and_outlast_a_rewrite():
    ids = {"group": ["a", "a.b", "a", "b", "x" * 100 + "1"], "episode": ["b.c", "c", "1", "1", "1"]}
    first, last = (batch(**ids, update=[update] * 5, reward=[0] * 5) for update in (1, 9))
    assert len({episode["key"] for episode in shown(first, last)}) == 10
    grown = batch(group=["new", "a"], episode=["1", "1"], update=[9, 9], reward=[1, 0])
    assert viewer_link(last, 2) == viewer_link(grown, 1) == "#section=episodes&episode=9.a.1"


def test_a_sample_keeps_each_task_with_its_other_outcome_and_checkpoint():
    number = np.arange(6000)  # a task's tries lie in different groups, and one of its three passes
    tries = {"episode": number, "group": number, "task": number % 2000, "reward": 1 * (number < 2000)}
    episodes = shown(*(batch(**tries, update=np.full(6000, update)) for update in (1, 2)))
    found = {}
    for episode in episodes:
        found.setdefault(episode["task"], []).append((episode["update"], episode["players"][0]["outcome"]))
    assert 250 < len(episodes) <= 300
    for own in found.values():
        assert {word for pair in own for word in pair} == {"1", "2", "passed", "not passed"}


def test_an_evaluations_sample_finds_rare_failures_and_keeps_what_is_pinned():
    number = np.arange(20_000)
    log = batch(episode=number, group=number, reward=1 * (number % 5000 != 17))
    names = {episode["episode"] for episode in shown(log, evaluation=True, pinned=[3, 19_999])}
    assert names >= {"17", "5017", "10017", "15017", "3", "19999"}


def test_an_episode_is_about_the_policy_under_test():
    log = batch(episode=[0, 0], agent=["x", "o"], policy=["bot", "mine"], evaluated=["mine"] * 2, reward=[1, -1])
    [episode] = shown(log)
    assert episode["players"][episode["lead"]]["outcome"] == "lost"


def test_long_chats_with_long_fields_fit_a_page_and_stay_on_it_if_pinned(tmp_path):
    fields = json.dumps({f"field {place}": "<" * 4000 for place in range(4)})
    chats = [[said("user" if place % 2 else "system", "<" * 20_000) for place in range(8)]] * 120
    columns = {"episode": range(120), "reward": [0] * 120, "messages": chats, "task_fields": [fields] * 120}
    assert sparring.report(pa.table(columns), out=tmp_path / "page.html").path.stat().st_size < 5_000_000
    content = viewer([batch(**columns)], 0, pinned=range(100))
    assert {episode["key"] for episode in content["data"]["episodes"]} >= {*map(str, range(100))}
    assert len(json.dumps(content).replace("<", r"\u003c")) < 5_000_000
    assert "Long texts are cut" in content["note"]
