"""Pool members and teachers on vLLM servers, against plain Transformers. See test_vllm.py for the servers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import httpx
import pytest
import torch
from numpy.testing import assert_allclose
from peft import PeftModel
from transformers import AutoModelForCausalLM

import sparring
from sparring.policies.lm.samplers.local import LocalSampler
from sparring.runs import Run
from tests.helpers import run_contents
from tests.lm.test_vllm import Served, adapters_on, eventually, recipe, server, serving  # noqa: F401


@pytest.fixture
def plain():
    """Scores tokens with a base model and the adapter in a folder, if there is one."""

    @cache
    def network(model, adapter):
        base = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        return PeftModel.from_pretrained(base, str(adapter)) if adapter else base

    @torch.no_grad()
    def logprobs(model, adapter, prompt, tokens, temperature):
        logits = network(model, adapter)(torch.tensor([[*prompt, *tokens]])).logits[0]
        return (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)[range(len(tokens)), tokens]

    yield logprobs
    gc.collect()  # which takes a run's adapters off a server that other tests use


def rows_in(run):
    return [row for _, rows in sorted(run_contents(run)["steps"].items()) for row in rows]


def versions_on(url):
    return sorted(int(name.split("-")[-2]) for name in adapters_on(url))


def league(served, **settings):
    """Each update's checkpoint joins, and can be drawn in the next two."""
    pool = {"mode": "lagged", "every": 1, "active": 3}
    return recipe(served, updates=4, mode="reason", **settings) | {"pool": pool, "episodes": 6, "checkpoint_every": 1}


def test_pool_members_play_as_further_adapters_while_they_can_be_drawn(server, plain, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(LocalSampler, "generate_batch", only_on_a_server(LocalSampler.generate_batch))
    drawn = set()

    def progress(row, updates):
        if update := row["update"]:
            drawn.update(row["policy_version"] for row in rows_in(tmp_path) if "@" in row["policy"])
            eventually(lambda: versions_on(server.url) == sorted(drawn & {update - 2, update - 1}))

    sparring.train(league(server), out=tmp_path, progress=progress)
    assert {0, 1, 2} <= drawn
    for row in rows_in(tmp_path):
        version = int(row["policy"].partition("@")[2] or row["update"] - 1)
        adapter = Run(tmp_path).checkpoint(str(version)).path
        assert row["policy_version"] == version
        expected = plain(server.model, adapter, row["prompt_tokens"], row["tokens"], 0.8)
        assert_allclose(row["token_logprobs"], expected, atol=1e-4)


def only_on_a_server(method):
    """`serve --sampler` runs in this process too, on a thread of its own."""

    def checked(*arguments, **keywords):
        assert threading.current_thread().name == "sparring-batcher"
        return method(*arguments, **keywords)

    return checked


def test_members_of_a_policy_with_all_its_weights_on_the_server_play_in_the_trainer(tiny, plain, tmp_path):
    with serving(tiny()) as url:
        sparring.train(league(Served(tiny(), url), lora_rank=0) | {"updates": 2}, out=tmp_path)
    members = [row for row in rows_in(tmp_path) if "@" in row["policy"]]
    assert members
    for row in members:
        model = Run(tmp_path).checkpoint(row["policy"].partition("@")[2]).path
        assert_allclose(row["token_logprobs"], plain(model, None, row["prompt_tokens"], row["tokens"], 0.8), atol=1e-4)


@pytest.mark.slow
def test_a_pool_waits_for_a_server_that_restarts(tiny, tmp_path, caplog):
    """It comes back only once it was missed, so a new member meets a server that is down."""
    with serving(tiny()) as url:
        sparring.train(league(Served(tiny(), url)), out=tmp_path / "whole")
    with ExitStack() as first, ExitStack() as second, ThreadPoolExecutor() as threads:
        url = first.enter_context(serving(tiny()))

        def come_back():
            eventually(lambda: "is down" in caplog.text)
            second.enter_context(serving(tiny(), httpx.URL(url).port))

        def progress(row, updates):
            if row["update"] == 2:
                first.close()
                threads.submit(come_back)

        sparring.train(league(Served(tiny(), url)), out=tmp_path / "broken", progress=progress)
    for expected, row in zip(rows_in(tmp_path / "whole"), rows_in(tmp_path / "broken"), strict=True):
        assert (row["policy"], row["tokens"], row["failed"]) == (expected["policy"], expected["tokens"], False)
