import cProfile
import gc
import tracemalloc
from random import Random

import pytest

import sparring
from sparring import Interrupted
from sparring.learn.sources import pool
from sparring.runs import Run
from sparring.runs.checkpoint import thinned
from tests.helpers import run_contents
from tests.learn.test_resume import signal_at

RECIPE = {"game": "kuhn", "policy": "trainable-table", "episodes": 8, "evaluate": {"every": 0}}
FEW = {"checkpoint_every": 1, "keep_checkpoints": 4, "keep_steps": 4}


def kept(path):
    run = Run(path)
    return [c.update for c in run.checkpoints()], [int(file.stem) for file in run.step_files()]


def test_what_is_kept_spans_the_run():
    assert thinned(range(1, 101), 6) == {16, 32, 48, 64, 80, 96}
    assert thinned(range(50, 2401, 50), 3) == {800, 1600, 2400}
    assert thinned(range(5), 0) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("seed", range(5))
def test_thinning_as_they_arrive_is_thinning_once(seed):
    updates, most, so_far = sorted(Random(seed).sample(range(1000), 200)), seed + 1, set()
    for update in updates:
        so_far = thinned(so_far | {update}, most)
    assert so_far == thinned(updates, most)
    assert len(so_far) == most


def test_a_run_keeps_what_the_rule_says_whether_or_not_it_was_stopped(tmp_path):
    recipe = RECIPE | FEW | {"updates": 19}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    assert kept(whole.path) == ([0, 4, 8, 12, 16, 19], [4, 8, 12, 16, 19])
    assert len(whole.history) == 20
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=tmp_path / "stopped", progress=signal_at(9))
    assert run_contents(sparring.train(resume=tmp_path / "stopped").path) == run_contents(whole.path)


def test_a_limit_of_0_keeps_all(tmp_path):
    recipe = RECIPE | {"updates": 12, "checkpoint_every": 1, "keep_checkpoints": 0, "keep_steps": 0}
    assert kept(sparring.train(recipe, out=tmp_path).path) == ([*range(13)], [*range(1, 13)])


@pytest.mark.parametrize(("mode", "expected"), [("lagged", [0, 16, 18, 19]), ("match-quality", [0, 8, 12, 16, 18, 19])])
def test_a_pool_keeps_just_those_that_it_can_draw(tmp_path, mode, expected):
    settings = {"mode": mode, "every": 1, "active": 3, "size": 4}
    recipe = RECIPE | {"updates": 19, "keep_checkpoints": 1, "pool": settings}
    assert kept(sparring.train(recipe, out=tmp_path).path)[0] == expected


@pytest.mark.parametrize(
    "settings",
    [{"pool": {"mode": "match-quality", "every": 1, "size": 4}}, {"checkpoint_every": 1, "keep_checkpoints": 0}],
    ids=["a pool", "every checkpoint kept"],
)
def test_a_late_update_makes_no_more_calls_than_an_early_one(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(pool, "FITTED_TOGETHER", 4)
    early, late = cProfile.Profile(), cProfile.Profile()
    switches = {12: early.enable, 18: early.disable, 42: late.enable, 48: late.disable}
    recipe = RECIPE | settings | {"updates": 49, "keep_steps": 0}
    sparring.train(recipe, out=tmp_path, progress=lambda row, updates: switches.get(row["update"], lambda: None)())
    calls = [sum(entry.callcount for entry in profile.getstats()) for profile in (early, late)]
    assert calls[1] < 1.1 * calls[0]


def test_an_update_leaves_nothing_in_memory(tmp_path):
    held = {}

    def measure(row, updates):
        if row["update"] in (10, 40):
            gc.collect()
            held[row["update"]] = tracemalloc.get_traced_memory()[0]
        if row["update"] == 5:
            tracemalloc.start()

    try:
        sparring.train(RECIPE | FEW | {"updates": 40, "episodes": 64}, out=tmp_path, progress=measure)
    finally:
        tracemalloc.stop()
    assert held[40] - held[10] < 30 * 3000  # one batch's episodes take over 100 kB
