"""The shipped recipes on a real vLLM, if SPARRING_TEST_VLLM_URL names one. See test_vllm.py for that server."""

import gc

import pytest

import sparring
from tests.lm.test_vllm import REAL, REAL_URL, gaps_of

pytestmark = REAL


def history(recipe, out, sampler, **settings):
    rows = sparring.train(recipe, out=out, settings={"policy.sampler": sampler, **settings}).history
    gc.collect()  # which takes the adapter off the server
    return rows


def test_kuhn_lm_takes_the_steps_that_it_takes_without_a_server(tmp_path):
    """Actions are drawn in the trainer, from the server's probabilities, so both runs play the same games."""
    short = {"updates": 4, "evaluate.every": 1, "episodes": 1024, "graph": False}
    served = history("kuhn-lm", tmp_path / "served", f"vllm:{REAL_URL}", **short)
    assert len(gaps_of(tmp_path / "served")) == 4
    assert max(gaps_of(tmp_path / "served")) < 1e-4
    local = [row["exploitability"] for row in history("kuhn-lm", tmp_path / "local", "local", **short)]
    assert max(local) - min(local) > 0.05
    assert [row["exploitability"] for row in served] == pytest.approx(local, abs=1e-4)


def test_kuhn_reason_lm_runs(tmp_path):
    rows = history("kuhn-reason-lm", tmp_path, f"vllm:{REAL_URL}", **{"updates": 2, "evaluate.every": 0})
    assert [row.get("failed_episodes") for row in rows[1:]] == [None, None]
    assert rows[1]["grad_norm"] > 0  # so the second batch is from new weights
    assert max(gaps_of(tmp_path)) < 1e-4
