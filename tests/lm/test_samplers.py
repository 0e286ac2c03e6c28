"""A second sampler on a stock Transformers model, in play and in training; and the batches of the local one."""

import asyncio
import tomllib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import Outage, Request, SparringError, Steps, View
from sparring.core import registry
from sparring.policies.lm.engines.packed import Packed
from sparring.policies.lm.samplers import Completion, SamplingParams
from sparring.runs import Run
from tests.helpers import run_contents
from tests.lm.test_paths_agree import requests

SPEC = f"{__name__}:Stock"


def logits_of(network, prompt, tokens=()):
    """A row for each of the tokens, and one for the token after them."""
    return network(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 :]


class Stock:
    """Has its own copy of the model. With a `scale` on the logits other than 1, it disagrees with the trainer."""

    def __init__(self, model, scale=1.0):
        self.model, self.scale, self.versions, self.calls = model, scale, [], 0
        self.network = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)

    def set_weights(self, weights, version):
        with TemporaryDirectory() as folder:
            weights.save(Path(folder))
            self.network = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.versions.append(version)

    async def generate(self, prompt, params):
        rng, tokens, logprobs = torch.Generator().manual_seed(params.seed), [], []
        while len(tokens) < params.max_tokens and not set(tokens) & set(params.stop_token_ids):
            logits = logits_of(self.network, [*prompt, *tokens])[0]
            scores = (self.scale * logits / max(params.temperature, 1e-6)).log_softmax(-1)
            tokens.append(torch.multinomial(scores.exp(), 1, generator=rng).item())
            logprobs.append(scores[tokens[-1]].item())
        return self.completion(tokens, logprobs, "stop" if tokens[-1] in params.stop_token_ids else "length")

    async def logprobs(self, prompt, continuations):
        scores = {x: (self.scale * logits_of(self.network, prompt, x)).log_softmax(-1) for x in continuations}
        return [self.completion(x, scores[x][range(len(x)), x].tolist()) for x in continuations]

    def completion(self, tokens, logprobs, finish_reason=None):
        self.calls += 1
        return Completion(
            tokens=tokens, logprobs=logprobs, finish_reason=finish_reason, version=[0, *self.versions][-1]
        )


class Scripted:
    """Goes on with a fixed reply from wherever the prompt ends in it, and then with x."""

    def __init__(self, tokenizer, text):
        self.script, self.start, self.seeds = tokenizer.encode(text + "x" * 40), None, []

    async def generate(self, prompt, params):
        self.start = self.start or len(prompt)
        self.seeds.append(params.seed)
        tokens = self.script[len(prompt) - self.start :][: params.max_tokens]
        tokens = tokens[: tokens.index(1) + 1] if 1 in tokens else tokens
        reason = "stop" if 1 in tokens else "length"
        return Completion(tokens=tokens, logprobs=[-1.0] * len(tokens), finish_reason=reason, version=7)

    async def logprobs(self, prompt, continuations):
        raise Outage("The server is down.")

    def set_weights(self, weights, version):
        pass


def load(model, **settings):
    return sparring.load_policy({"kind": "hf", "model": model, "max_new_tokens": 4, **settings})


def recipe(model, sampler, mode="choose", **learner):
    policy = {"kind": "hf", "model": model, "sampler": sampler, "mode": mode, "max_new_tokens": 3, "temperature": 0.8}
    policy |= {"layers": 1, "lora_targets": ["v_proj"]}
    run = {"game": "kuhn", "updates": 2, "episodes": 8, "steps_every": 1, "checkpoint_every": 1, "invalid": "random"}
    return run | {"policy": policy, "learner": {"learning_rate": 0.02, **learner}, "evaluate": {"every": 0}}


def steps_of(run, update):
    [path] = [path for path in Path(run, "steps").iterdir() if int(path.stem) == update]
    return Steps.read(path)


def network_of(run, update):
    [path] = [path for path in Path(run, "checkpoints").iterdir() if path.name.isdigit() and int(path.name) == update]
    return AutoModelForCausalLM.from_pretrained(path)


def token_logprobs(network, steps, tokenizer=None, scale=1.0):
    """At temperature 0.8. With a tokenizer, among the tokens that go on to a legal action."""
    values = []
    for row in steps.rows():
        logits, reply = scale * logits_of(network, row["prompt_tokens"], row["tokens"]) / 0.8, row["tokens"]
        for position, token in enumerate(reply):
            allowed = list(range(logits.shape[1]))
            if tokenizer:
                actions = [[*tokenizer.encode(action), 1] for action in row["legal"]]
                allowed = list({action[position] for action in actions if action[:position] == reply[:position]})
            values.append(logits[position, token] - logits[position, allowed].logsumexp(0))
    return torch.stack(values)


@pytest.mark.parametrize(("mode", "scale"), [("choose", 1.0), ("choose", 5.0), ("reason", 0.3)])
def test_a_second_sampler_trains_with_the_importance_weights_of_its_own_logprobs(tiny, tmp_path, mode, scale):
    sampler, tokenizer = Stock(tiny(), scale), AutoTokenizer.from_pretrained(tiny()) if mode == "choose" else None
    sparring.train(recipe(tiny(), sampler, mode), out=tmp_path)
    assert sampler.versions == [0, 1, 2]
    steps, network, logged = steps_of(tmp_path, 2), network_of(tmp_path, 1), Run(tmp_path).metrics()[2]
    assert (set(steps_of(tmp_path, 1)["policy_version"]), set(steps["policy_version"])) == ({0}, {1})
    assert logged["output_tokens"] == pytest.approx(np.mean([len(tokens) for tokens in steps["tokens"]]))
    adapter = [weight.requires_grad_() for name, weight in network.named_parameters() if "lora" in name]
    assert all(weight.any() for weight in adapter)  # half of them began at 0
    trainers, samplers = (token_logprobs(network, steps, tokenizer, x) for x in (1.0, scale))
    assert_allclose(np.concatenate(steps["token_logprobs"]), samplers.detach(), atol=1e-4)

    ratios = (trainers - samplers).detach().exp()
    assert (ratios - 1).abs().max() > 0.1 if scale != 1 else (ratios == 1).all()
    assert logged["ratio_gap"] == pytest.approx((ratios - 1).abs().max().item(), abs=1e-3)
    assert logged["importance_weight"] == pytest.approx(ratios.clamp(max=2).mean().item(), abs=1e-4)

    def grad_norm(weights):
        advantages = torch.tensor(np.repeat(steps["advantage"], [len(tokens) for tokens in steps["tokens"]]))
        gradient = torch.autograd.grad(-(weights * advantages * trainers).mean(), adapter, retain_graph=True)
        return torch.cat([part.flatten() for part in gradient]).norm().item()

    assert logged["grad_norm"] == pytest.approx(grad_norm(ratios.clamp(max=2)), rel=1e-3)
    assert (logged["grad_norm"] == pytest.approx(grad_norm(1), rel=1e-2)) == (scale == 1)


def test_a_stale_sampler_resumes_exactly_and_its_checkpoint_plays_without_it(tiny, tmp_path):
    settings = recipe(tiny(), f"{SPEC}(scale=0.5)", sync_every=2) | {"updates": 4}
    whole = sparring.train(settings, out=tmp_path / "whole")
    sparring.train(settings | {"updates": 3}, out=tmp_path / "broken")
    resumed = sparring.train(resume=tmp_path / "broken", settings={"updates": 4})
    assert run_contents(tmp_path / "broken") == run_contents(tmp_path / "whole")
    assert (whole.policy.sampler.versions, resumed.policy.sampler.versions) == ([0, 2, 4], [2, 4])
    assert [set(steps_of(tmp_path / "whole", update)["policy_version"]) for update in (2, 3, 4)] == [{0}, {2}, {2}]
    assert sparring.load_policy(tmp_path / "whole").sampler == "local"


def test_evaluation_and_the_reference_use_the_trainers_own_weights(tiny, tmp_path):
    """At scale 0 the sampler plays at random, whatever its weights."""
    evaluate = {"every": 1, "opponents": ["random"], "episodes": 16}
    settings = recipe(tiny(), Stock(tiny(), 0.0), estimator="aapo") | {"evaluate": evaluate, "updates": 1}
    sparring.train(settings, out=tmp_path / "other")
    sparring.train(settings | {"policy": settings["policy"] | {"sampler": "local"}}, out=tmp_path / "local")
    assert Run(tmp_path / "other").metrics()[0] == Run(tmp_path / "local").metrics()[0]
    ours, expected = (
        {(row["episode"], row["agent"]): row["ref_return"] for row in steps_of(tmp_path / name, 1).rows()}
        for name in ("other", "local")
    )
    assert ours == expected
    assert_allclose(steps_of(tmp_path / "other", 1)["logprob"], np.log(0.5))
    assert "sampler" not in tomllib.loads((tmp_path / "local/config.toml").read_text())["policy"]


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_choices_from_raw_logprobs_are_the_local_samplers(tiny, temperature):
    local, other = (load(tiny(), sampler=x, temperature=temperature) for x in ("local", SPEC))
    assert (local.samples_exactly, other.samples_exactly) == (True, False)
    for expected, decision in zip(local.act(requests()), other.act(requests()), strict=True):
        assert (decision.action, decision.columns["tokens"]) == (expected.action, expected.columns["tokens"])
        for name in ("token_logprobs", "token_entropies"):
            assert decision.columns[name] == pytest.approx(expected.columns[name], abs=1e-4)
    assert other.sampler.calls


def test_greedy_replies_are_the_local_samplers_also_after_a_prefix(tiny):
    asked = [replace(request, prefix=(7,) * (index % 2)) for index, request in enumerate(requests(4))]
    local, other = (load(tiny(), sampler=x, temperature=0, mode="reason").act(asked) for x in ("local", SPEC))
    for name in ("prompt_tokens", "tokens", "response", "finish_reason"):
        assert [decision.columns[name] for decision in other] == [decision.columns[name] for decision in local]
    assert "entropy" not in other[0].columns


@pytest.mark.parametrize(
    ("script", "budget", "before", "calls"),
    [
        ("<think>", 8, "<think>xx", 2),  # the tag has 6 tokens
        ("<think>", 0, "<think>", 3),
        ("xxx<think>", 2, "xxx<think>", 3),
        ("xxx", 2, None, 2),
        ("<think>x<|end|>", 12, None, 1),
    ],
)
def test_a_thinking_budget_needs_nothing_of_a_sampler(tiny, script, budget, before, calls):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    closing, sampler = tokenizer.encode("\n</think>\n\n"), Scripted(tokenizer, script)
    policy = load(tiny(), sampler=sampler, thinking_budget=budget, max_new_tokens=30)
    [decision] = policy.act([Request(view=View(observation="pot"), agent="a")])
    tokens, forced = tokenizer.encode(script) if script.endswith("<|end|>") else sampler.script[:30], []
    if before:
        start = len(tokenizer.encode(before))
        forced = list(range(start, start + len(closing)))
        tokens[start : start + len(closing)] = closing
    assert (decision.columns["tokens"], decision.columns["forced_tokens"]) == (tokens, forced)
    assert decision.columns["token_logprobs"] == [0 if place in forced else -1 for place in range(len(tokens))]
    assert (decision.columns["policy_version"], len(set(sampler.seeds))) == (7, calls)


def test_an_outage_of_the_sampler_is_missing_data(tiny):
    policy = load(tiny(), sampler=Scripted(AutoTokenizer.from_pretrained(tiny()), ""))
    with pytest.raises(SparringError, match="The server is down"):
        sparring.play("kuhn", policy, episodes=2)


def test_a_class_is_told_what_it_lacks(tiny):
    class Blocking:
        def generate(self, prompt, params): ...

        def set_weights(self, weights, version): ...

    with pytest.raises(
        SparringError, match=r"Blocking lacks `async def generate\(.*` and `async def logprobs[^`]*`\.$"
    ):
        load(tiny(), sampler=Blocking)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([5, 1], "returned a list from `generate`"),
        (Completion(tokens=[5, 1], logprobs=[0.0], finish_reason="stop", version=0), "1 logprobs for 2 tokens"),
        (Completion(tokens=[5], logprobs=[0.0], finish_reason="stop", version=0), "must end with its first stop token"),
        (Completion(tokens=[5], logprobs=[0.0], finish_reason="abort", version=0), "finish_reason 'abort'"),
        (Completion(tokens=[1], logprobs=[0.4], finish_reason="stop", version=0), "the logprob 0.4"),
        (Completion(tokens=[1], logprobs=[None], finish_reason="stop", version=0), "the logprob None"),
        (Completion(tokens=[1], logprobs=[0.0], finish_reason="stop", version="v1"), "the version 'v1'"),
        (Completion(tokens=[10**6, 1], logprobs=[0.0, 0.0], finish_reason="stop", version=0), "the token 1000000"),
        (Completion(tokens=[-100, 1], logprobs=[0.0, 0.0], finish_reason="stop", version=0), "the token -100"),
    ],
)
def test_an_answer_that_training_could_not_use_is_refused(tiny, answer, message):
    class Wrong(Scripted):
        def __init__(self): ...

        async def generate(self, prompt, params):
            return answer

    with pytest.raises(SparringError, match=message):
        load(tiny(), sampler=Wrong, mode="reason").act(requests(2))


def test_a_sampler_may_answer_with_tensors(tiny):
    class Tensors(Scripted):
        def __init__(self): ...

        async def generate(self, prompt, params):
            return Completion(tokens=torch.tensor([5, 1]), logprobs=-torch.ones(2), finish_reason="stop", version=0)

    steps = sparring.play("kuhn", load(tiny(), sampler=Tensors, mode="reason"), episodes=1).steps
    assert (steps.arrow["tokens"].to_pylist(), list(steps["logprob"])) == ([[5, 1]], [-2])


@pytest.mark.parametrize("sampler", ["local", SPEC])
def test_act_works_inside_a_running_event_loop(tiny, sampler):
    policy = load(tiny(), sampler=sampler, mode="reason")

    async def cell():
        return policy.act(requests(3))

    assert asyncio.run(cell()) == policy.act(requests(3))


def test_the_requests_of_one_act_are_one_batch_of_the_local_sampler(tiny, monkeypatch):
    sizes, generate = [], Packed.generate
    monkeypatch.setattr(Packed, "generate", lambda self, x, how: (sizes.append(len(x)), generate(self, x, how)))
    load(tiny(), mode="reason").act(requests(5))
    assert sizes == [5]


def test_the_local_sampler_keeps_to_the_interface(tiny):
    sampler, stock = load(tiny()).local_sampler, Stock(tiny())
    params = SamplingParams(max_tokens=3, temperature=0, seed=0, stop_token_ids=(1,))
    asked = [((5, 6), params), ((7,), replace(params, max_tokens=2)), ((8, 9), params)]

    async def ask(sampler):
        calls = [sampler.generate(*call) for call in asked]
        return await asyncio.gather(sampler.logprobs((5, 6), [(7, 8), (9,)]), *calls)

    [scored, *replies], [expected_scores, *expected_replies] = asyncio.run(ask(sampler)), asyncio.run(ask(stock))
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected_replies]
    for completion, expected in zip(scored, expected_scores, strict=True):
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_ctrl_c_interrupts_the_local_sampler_and_leaves_it_usable(tiny, monkeypatch):
    def interrupted(self, samples, sampler):
        raise KeyboardInterrupt

    policy = load(tiny(), mode="reason")
    expected = policy.act(requests(3))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Packed, "generate", interrupted)
        policy.act(requests(5))
    assert policy.act(requests(3)) == expected


def test_a_users_policy_that_passes_attributes_on_to_a_model_can_be_recorded(tiny):
    class Logged:
        def __init__(self):
            self.inner = load(tiny())

        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert registry.describe("policy", Logged(), None).keys() == {"kind"}
