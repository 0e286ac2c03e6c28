"""The sampler `vllm:URL`, against `serve --sampler`, and against a real vLLM if SPARRING_TEST_VLLM_URL names one.

That server must have SmolLM2-135M-Instruct in float32, with the flags in docs/how-to/vllm.md.
"""

import gc
import os
import threading
import time
from contextlib import ExitStack
from typing import NamedTuple

import httpx
import pytest

import sparring
from sparring import SparringError, Task
from sparring.policies.lm.engines.base import TokenSampler
from sparring.runs import Run
from sparring.server import sampling
from tests.helpers import REAL_MODEL, run_contents
from tests.lm.test_paths_agree import requests

REAL_URL = os.environ.get("SPARRING_TEST_VLLM_URL")
REAL = [pytest.mark.slow, pytest.mark.xdist_group("vllm"), pytest.mark.skipif(not REAL_URL, reason="needs a vLLM")]


class Served(NamedTuple):
    model: str
    url: str


def serving(model, port=0):
    return sparring.serve(f"hf:{model}", port=port, sampler=True)


@pytest.fixture(params=["serve", pytest.param("vllm", marks=REAL)])
def server(request, tiny):
    if request.param == "vllm":
        yield Served(REAL_MODEL, REAL_URL.removesuffix("/v1") + "/v1")
    else:
        with serving(tiny()) as url:
            yield Served(tiny(), url)


def policy_of(server, **settings):
    table = {"kind": "hf", "model": server.model, "max_new_tokens": 4, "layers": 2, "temperature": 0.8}
    return table | {"sampler": f"vllm:{server.url}"} | settings


def recipe(server, updates=3, **settings):
    learner = {"estimator": "reinforce", "learning_rate": 2e-3 if server.model == REAL_MODEL else 2e-2}
    short = {"updates": updates, "episodes": 4, "invalid": "random", "evaluate": {"every": 0}}
    return {"game": "kuhn", "policy": policy_of(server, **settings), "learner": learner, **short}


def adapters_on(url):
    return [card["id"] for card in httpx.get(f"{url}/models").json()["data"] if card["parent"]]


def eventually(condition):
    """Old weights are cleared away in the background. The deadline only ends a test that would hang."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gaps_of(run):
    return [row["ratio_gap"] for row in Run(run).metrics()[1:]]


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_the_server_agrees_with_the_trainer_after_every_sync(server, mode, tmp_path):
    trained = sparring.train(recipe(server, mode=mode), out=tmp_path)
    assert len(gaps_of(tmp_path)) == 3
    assert max(gaps_of(tmp_path)) < 1e-4
    eventually(lambda: adapters_on(server.url) == [])  # the last version has had no request yet
    with trained.policy.using_sampler():
        assert [decision.columns["policy_version"] for decision in trained.policy.act(requests(2))] == [3, 3]
    assert len(adapters_on(server.url)) == 1
    del trained
    gc.collect()
    assert adapters_on(server.url) == []

    def logprobs(model, sampler):
        policy = sparring.load_policy({"kind": model, "sampler": sampler, "mode": "choose", "temperature": 0.8})
        return [decision.columns["logprob"] for decision in policy.act(requests(2))]

    after = logprobs(str(tmp_path), "local")
    assert logprobs(str(tmp_path), f"vllm:{server.url}") == pytest.approx(after, abs=1e-4)
    assert logprobs(f"hf:{server.model}", f"vllm:{server.url}") != pytest.approx(after, abs=1e-2)
    gc.collect()


def test_greedy_replies_are_the_local_ones(server):
    local, served = (
        sparring.load_policy(policy_of(server, mode="reason", temperature=0, max_new_tokens=24, **sampler))
        for sampler in ({"sampler": "local"}, {})
    )
    for expected, decision in zip(local.act(requests(2)), served.act(requests(2)), strict=True):
        for name in ("tokens", "finish_reason", "token_logprobs"):
            assert decision.columns[name] == expected.columns[name]


def test_all_weights_are_trained(server, tmp_path):
    settings = recipe(server, updates=2, lora_rank=0, mode="reason")
    settings["learner"]["learning_rate"] = 1e-3 if server.model == REAL_MODEL else 0.3
    try:
        sparring.train(settings, out=tmp_path)
        assert max(gaps_of(tmp_path)) < 1e-4
    finally:
        gc.collect()
        start = {"method": "reload_weights", "kwargs": {"weights_path": str(min((tmp_path / "checkpoints").iterdir()))}}
        for path, body in (("collective_rpc", start), ("reset_prefix_cache", None)):
            httpx.post(server.url.removesuffix("v1") + path, json=body, timeout=600).raise_for_status()


def test_another_model_or_tokenizer_is_refused_at_once(server, tiny):
    relative = REAL_MODEL.replace("135M", "360M") if server.model == REAL_MODEL else tiny("deep-llama")
    for model, cause in ((tiny("qwen2"), "another tokenizer"), (relative, "other weights")):
        with pytest.raises(SparringError, match=f"has {cause} than the policy.*vllm serve {model}"):
            sparring.load_policy(policy_of(server, model=model))


def test_raw_log_probabilities_are_refused_with_the_flag(tiny, monkeypatch):
    monkeypatch.setattr(sampling, "TokenSampler", lambda temperature, *rest: TokenSampler(1.0, *rest))
    with serving(tiny()) as url, pytest.raises(SparringError, match="--logprobs-mode processed_logprobs"):
        sparring.load_policy(policy_of(Served(tiny(), url)))


def test_a_server_that_is_not_there_or_is_no_sampler(tiny):
    with sparring.serve(f"hf:{tiny()}", port=0) as url, pytest.raises(SparringError, match="404 to /tokenize"):
        sparring.load_policy(policy_of(Served(tiny(), url)))
    with pytest.raises(SparringError, match="does not answer"):
        sparring.load_policy(policy_of(Served(tiny(), url)))
    with pytest.raises(SparringError, match="holds no key"):
        sparring.load_policy(policy_of(Served(tiny(), "http://me:secret@localhost:1")))


@pytest.mark.parametrize("rank", [8, 0], ids=["an adapter", "all weights"])
@pytest.mark.parametrize("seen", [True, False], ids=["down for a while", "back unseen"])
@pytest.mark.slow
def test_a_restart_loses_nothing(tiny, tmp_path, rank, seen):
    """With `sync_every`, no new weights are due when it is back."""

    def train(name, restart):
        with ExitStack() as first, ExitStack() as second:
            url = first.enter_context(serving(tiny()))

            def progress(row, updates):
                if restart and row["update"] == 3:
                    first.close()
                    back = threading.Timer(0.3 * seen, second.enter_context, [serving(tiny(), httpx.URL(url).port)])
                    back.start()
                    back.join(None if not seen else 0)

            settings = recipe(Served(tiny(), url), updates=4, lora_rank=rank, mode="reason")
            settings["learner"]["sync_every"] = 2
            sparring.train(settings, out=tmp_path / name, progress=progress)
        gc.collect()
        return [row for _, rows in sorted(run_contents(tmp_path / name)["steps"].items()) for row in rows]

    for expected, row in zip(train("whole", False), train("broken", True), strict=True):
        assert (row["tokens"], row["failed"]) == (expected["tokens"], False)
        assert row["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-3)


@pytest.mark.parametrize("rank", [8, 0], ids=["an adapter", "all weights"])
@pytest.mark.slow
def test_a_server_that_stays_down_stops_the_run_and_a_resume_may_name_another(tiny, tmp_path, rank):
    with ExitStack() as stack:
        url = stack.enter_context(serving(tiny()))
        settings = recipe(Served(tiny(), f"{url}(patience=5)"), lora_rank=rank) | {"checkpoint_every": 1}
        with pytest.raises(SparringError, match=r"Every episode failed.*does not answer"):
            sparring.train(settings, out=tmp_path, progress=lambda row, updates: row["update"] == 1 and stack.close())
    with serving(tiny()) as url:
        sparring.train(resume=tmp_path, settings={"policy.sampler.url": url})
    assert len(gaps_of(tmp_path)) == 3
    assert max(gaps_of(tmp_path)) < 1e-4


def test_several_servers_share_the_episodes_and_each_keeps_its_own(tiny, monkeypatch):
    asked, complete = [], sampling.SamplingService._complete

    async def watched(self, request: sampling.Request):
        asked.append((request.url.port, tuple((await request.json())["prompt"])))
        return await complete(self, request)

    monkeypatch.setattr(sampling.SamplingService, "_complete", watched)
    task = Task([f"Topic {number}" for number in range(6)], lambda: 0, user=lambda view: "Go on.", turns=3)
    with serving(tiny()) as first, serving(tiny()) as second:
        policy = policy_of(Served(tiny(), f"{first},{second}"), max_new_tokens=200)
        rows = [row for row in sparring.play(task, policy, episodes=6).steps.rows() if row["agent"] == "player_0"]
    port_of = {prompt: port for port, prompt in asked}
    ports = [{port_of[tuple(row["prompt_tokens"])] for row in rows if row["episode"] == n} for n in range(6)]
    assert len(rows) == 18
    assert [len(own) for own in ports] == [1] * 6
    assert len(set.union(*ports)) == 2


def test_a_frozen_role_is_a_further_adapter(tiny, tmp_path):
    with serving(tiny()) as url:
        sparring.train(recipe(Served(tiny(), url), updates=1), out=tmp_path / "first")
        gc.collect()
        frozen = {"player_1": {"policy": {"kind": str(tmp_path / "first"), "sampler": f"vllm:{url}"}}}
        settings = recipe(Served(tiny(), url), updates=1) | {"roles": frozen}
        settings["learner"]["sync_every"] = 2  # so that the learner's first adapter stays
        counts = []
        sparring.train(settings, out=tmp_path / "second", progress=lambda *_: counts.append(len(adapters_on(url))))
    assert counts[-1] == 2


@pytest.mark.parametrize("ranks", [(0, 0), (0, 8), (8, 0)])
def test_whole_weights_need_a_server_to_themselves(tiny, ranks):
    with serving(tiny()) as url:
        first = sparring.load_policy(policy_of(Served(tiny(), url), lora_rank=ranks[0]))
        with pytest.raises(SparringError, match="Two policies cannot share the server"):
            sparring.load_policy(policy_of(Served(tiny(), url), lora_rank=ranks[1]))
        del first
        sparring.load_policy(policy_of(Served(tiny(), url), lora_rank=ranks[1]))
