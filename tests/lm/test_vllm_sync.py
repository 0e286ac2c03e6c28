"""New weights for the sampler `vllm:URL` while its requests are in flight, which a gate holds on the server."""

import asyncio
import copy
import gc
import threading
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch

import sparring
from sparring.policies.lm.samplers import SamplingParams
from sparring.policies.lm.samplers.external import LOOP
from sparring.server import sampling
from tests.lm.test_vllm import adapters_on, eventually, serving

DEADLINE = 120  # seconds, after which a test that hangs fails
BOTH = pytest.mark.parametrize("rank", [8, 0], ids=["an adapter", "all weights"])


class Gate:
    """Holds the requests whose prompt begins with a token that it has `shut`, before the server looks at their model.

    Attributes:
        loads: The version of each set of weights that a server has loaded.
    """

    def __init__(self, monkeypatch):
        self.shut, self.reached, self.loads = set(), defaultdict(threading.Event), []
        read, load = sampling.read_body, sampling.SamplingService._loaded

        async def held(request, model):
            body = await read(request, model)
            if model is sampling._Completions:
                self.reached[body.prompt[0]].set()
                while body.prompt[0] in self.shut:
                    await asyncio.sleep(0.01)
            return body

        async def noted(service, folder):
            self.loads.append(int(Path(folder).name.split("-")[-2]))
            return await load(service, folder)

        monkeypatch.setattr(sampling, "read_body", held)
        monkeypatch.setattr(sampling.SamplingService, "_loaded", noted)


class Trainee:
    """A policy on a server, with a plain copy of its network for each version."""

    def __init__(self, model, url, rank, folder):
        sampler = {"kind": "vllm", "url": url, "folder": str(folder)}
        self.policy = sparring.load_policy({"kind": "hf", "model": model, "lora_rank": rank, "sampler": sampler})
        self.policy.start_training(0)
        self.networks, self.folder = {}, folder

    def update(self, version):
        noise = torch.Generator().manual_seed(version)
        with torch.no_grad():
            for weight in self.policy.weights().values():
                weight += 0.05 * torch.randn(weight.shape, generator=noise)
        self.networks[version] = copy.deepcopy(self.policy._model.network)
        self.policy.set_sampler_weights(version)

    def ask(self, token):
        params = SamplingParams(max_tokens=3, temperature=1.0, seed=token, stop_token_ids=())
        return LOOP.start(self.policy.sampler.generate((token, 9), params))

    def score(self, token):
        async def first():
            return (await self.policy.sampler.logprobs((token, 9), [(4, 5, 6)]))[0]

        return LOOP.start(first())

    def version_of(self, asked, token):
        """The version that the completion claims, which must be the one network that gives its log-probabilities."""
        reply, fitting = asked.result(DEADLINE), []
        for version, network in self.networks.items():
            with torch.no_grad():
                logits = network(torch.tensor([[token, 9, *reply.tokens]])).logits[0, 1:-1]
            if logits.log_softmax(-1)[range(3), reply.tokens].tolist() == pytest.approx(reply.logprobs, abs=1e-4):
                fitting.append(version)
        assert fitting == [reply.version]
        return reply.version

    def on_disk(self):
        return sorted(int(path.name.split("-")[-2]) for path in self.folder.glob("*/*"))


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.shut.clear()
    gc.collect()


def settled():
    """Wait until all that was started on the samplers' loop has run up to its first wait."""
    LOOP.start(asyncio.sleep(0)).result(DEADLINE)


def hold(gate, ask, token):
    gate.shut.add(token)
    asked = ask(token)
    assert gate.reached[token].wait(DEADLINE)
    return asked


@pytest.mark.parametrize("call", ["ask", "score"])
def test_an_adapter_stays_until_its_last_request_has_ended(tiny, gate, tmp_path, call):
    with serving(tiny()) as url:
        trainee = Trainee(tiny(), url, 8, tmp_path)
        trainee.update(1)
        old = hold(gate, getattr(trainee, call), 11)
        trainee.update(2)
        assert trainee.version_of(trainee.ask(12), 12) == 2
        assert (len(adapters_on(url)), trainee.on_disk()) == (2, [1, 2])
        gate.shut.clear()
        assert trainee.version_of(old, 11) == 1
        eventually(lambda: trainee.on_disk() == [2])
        assert len(adapters_on(url)) == 1
    assert gate.loads == [1, 2]


@pytest.mark.parametrize("call", ["ask", "score"])
def test_whole_weights_wait_for_the_requests_before_them(tiny, gate, tmp_path, monkeypatch, call):
    with serving(tiny()) as url:
        trainee = Trainee(tiny(), url, 0, tmp_path)
        trainee.update(1)
        asked = {11: hold(gate, getattr(trainee, call), 11)}
        admitted, draining = trainee.policy.sampler._servers[0]._admitted, threading.Event()
        monkeypatch.setattr(admitted, "drained", lambda wait=admitted.drained: draining.set() or wait())
        for version in (2, 3):
            trainee.update(version)
            asked[10 + version] = trainee.ask(10 + version)
            settled()
        assert draining.wait(DEADLINE)
        assert (gate.loads, trainee.on_disk()) == ([0, 1], [1, 2, 3])
        gate.shut.clear()
        assert [trainee.version_of(each, token) for token, each in asked.items()] == [1, 2, 3]
        eventually(lambda: trainee.on_disk() == [3])
    assert gate.loads == [0, 1, 2, 3]


@BOTH
def test_a_cancelled_request_holds_nothing_up(tiny, gate, tmp_path, rank):
    with serving(tiny()) as url:
        trainee = Trainee(tiny(), url, rank, tmp_path)
        trainee.update(1)
        old = hold(gate, trainee.ask, 11)
        trainee.update(2)
        old.cancel()
        assert trainee.version_of(trainee.ask(12), 12) == 2
        eventually(lambda: trainee.on_disk() == [2])
        gate.shut.clear()


@BOTH
def test_a_request_that_a_restart_has_lost_is_repeated_under_the_newest_weights(tiny, gate, tmp_path, rank):
    with ExitStack() as first:
        url = first.enter_context(serving(tiny()))
        trainee = Trainee(tiny(), url, rank, tmp_path)
        trainee.update(1)
        lost = hold(gate, trainee.ask, 11)
        trainee.update(2)
    trainee.update(3)
    gate.shut.clear()
    gate.loads.clear()
    with serving(tiny(), httpx.URL(url).port):
        assert [trainee.version_of(*each) for each in ((trainee.ask(12), 12), (lost, 11))] == [3, 3]
        eventually(lambda: trainee.on_disk() == [3])
    assert gate.loads == [3]
