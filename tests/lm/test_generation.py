"""Continuous batching, the prefix cache and the faster kernels, each against a plain computation."""

import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparring.policies.lm.engines import decoding, linear, prefix_cache
from sparring.policies.lm.engines.base import Sample, TokenSampler
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.decoding_attention import DecodingAttention, sharing
from sparring.policies.lm.engines.llama import FusedLayer
from sparring.policies.lm.engines.prefix_cache import PrefixCache
from sparring.policies.lm.engines.prefix_tree import TreeAttention, overlaps
from tests.lm.test_paths_agree import check, requests, sample, trained_a_little

RARE_ENDS = (1, *range(130, 145))


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 4)
    monkeypatch.setattr(prefix_cache, "_FIRST_SIZE", 1)


@pytest.fixture
def steps_taken(monkeypatch):
    """Each decoding step's number of replies, and the tokens that its attention has room for."""
    seen, run = [], Decoder.run

    def counted(self, tokens, positions, attend, *rest, **more):
        result = run(self, tokens, positions, attend, *rest, **more)
        if isinstance(attend, DecodingAttention):
            spans = attend._shared[0, "key"], attend._own[0, "key"]
            seen.append((len(tokens), sum(span.numel() for span in spans) // attend._own[0, "key"][0, :, 0].numel()))
        return result

    monkeypatch.setattr(Decoder, "run", counted)
    return seen


def random_prompts(draw, count):
    """Many begin with others, or are the same, and some are a single token."""
    prompts = [(draw.randrange(5, 9),)]
    while len(prompts) < count:
        start = draw.choice(prompts)
        prompts.append((*start[: draw.randint(1, 30)], *draw.choices(range(5, 9), k=draw.choice([0, 0, 1, 3, 12]))))
    return prompts


def generated(policy, prompts, max_new_tokens=30, **settings):
    samples = [Sample(prompt, seed, **settings) for seed, prompt in enumerate(prompts)]
    return policy.local_sampler.generate_batch(samples, TokenSampler(1.0, max_new_tokens, RARE_ENDS))


@pytest.mark.parametrize("seed", range(8))
def test_no_budget_changes_a_reply(tiny, short_rounds, seed):
    draw, name = random.Random(seed), ["llama", "gpt2"][seed % 2]
    budgets = {"kv_budget": draw.choice([1, 40, 100, 400]), "token_budget": draw.choice([1, 7, 512])}
    packed, padded = trained_a_little(tiny(name), **budgets), trained_a_little(tiny(name), tuned=False)
    prompts = random_prompts(draw, 10)
    for _ in range(2):  # the second turn goes on from the first, of which the cache has kept some
        ours, plain = generated(packed, prompts, cache=True), generated(padded, prompts)
        assert [reply.tokens for reply in ours] == [reply.tokens for reply in plain]
        for reply, expected in zip(ours, plain, strict=True):
            assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
            assert reply.entropies == pytest.approx(expected.entropies, abs=1e-4)
        prompts = [(*prompt, *reply.tokens[: draw.randint(0, 30)]) for prompt, reply in zip(prompts, ours, strict=True)]


def test_prompts_of_one_token(tiny):
    packed, padded = (generated(trained_a_little(tiny(), tuned=tuned), [(5,), (6,), (5,)]) for tuned in (True, False))
    assert [reply.tokens for reply in packed] == [reply.tokens for reply in padded]


@pytest.mark.parametrize("settings", [{}, {"kv_budget": 150}, {"kv_budget": 150, "layers": 2}], ids=str)
def test_replies_of_several_rounds_give_a_stock_models_gradient(tiny, tmp_path, short_rounds, settings):
    check(tiny(), tmp_path, mode="reason", ends=RARE_ENDS, max_new_tokens=20, **settings)


def test_no_reply_reserves_its_limit_and_ended_ones_make_room(tiny, steps_taken):
    policy = trained_a_little(tiny(), kv_budget=1100)
    replies = generated(policy, [(5, 6, 7)] * 64, max_new_tokens=1000)
    sizes = [size for size, _ in steps_taken]
    assert sizes[0] == 17  # with 64 tokens each, where the limit would allow one
    assert max(held for _, held in steps_taken) <= 1100
    lengths = [len(reply.tokens) for reply in replies]
    assert sum(sizes) == sum(lengths)
    in_waves = sum(max(lengths[start : start + 17]) for start in range(0, 64, 17))
    assert len(sizes) < in_waves
    refill = sorted(lengths[:17])[4]  # by this step no more than 12 of the first are left
    assert sizes[refill] > 12


def test_an_error_leaves_nothing_half_written_in_the_cache(tiny, monkeypatch):
    policy, prompts = trained_a_little(tiny()), [(5, 6, 7, 8), (5, 6, 9, 9)]
    generated(policy, [(9, 9, 9)])
    with monkeypatch.context() as patch:
        patch.setattr(TreeAttention, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generated(policy, prompts)
    assert generated(policy, prompts) == generated(trained_a_little(tiny()), prompts)


def test_a_group_reads_one_copy_of_its_prompt():
    pasts = [(0, group, *[7] * 98, reply) for group in range(4) for reply in range(8)]
    size, depth, group = sharing(np.array(list(map(len, pasts))), np.array(overlaps(pasts)))
    assert (size, depth, group.tolist()) == (4 * 100 + 32, 100, [index // 8 for index in range(32)])


def test_the_prefix_cache_drops_the_oldest_and_never_what_is_held():
    cache = PrefixCache(6)
    for sequence in [(1, 2, 3), (1, 4), (5, 6)]:
        cache.hold([sequence])
        cache.claim([], sequence)
    cache.hold([(1, 4)])
    assert cache.claim(path := [], (1, 4, 7, 8, 9, 10, 11)) == range(2, 6)  # in place of 2, 3, 5 and 6
    assert len(set(path)) == len(cache) == 6
    assert [len(cache.path(sequence)) for sequence in [(1, 2, 3), (5, 6)]] == [1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_tree_attention_is_causal_attention_along_each_path(seed):
    draw = random.Random(seed)
    sequences = sorted({tuple(draw.choices(range(2), k=draw.randint(1, 40))) for _ in range(25)})
    prefixes = list(dict.fromkeys(sequence[: end + 1] for sequence in sequences for end in range(len(sequence))))
    node = dict(zip(prefixes, draw.sample(range(len(prefixes)), len(prefixes)), strict=True))
    paths = {sequence: [node[sequence[: end + 1]] for end in range(len(sequence))] for sequence in prefixes}
    asked = [prefix for prefix in prefixes if len(prefix) > seed]
    torch.manual_seed(seed)
    query, planes = torch.randn(len(asked), 1, 1, 4), {(0, x): torch.randn(len(node), 1, 4) for x in ("key", "value")}
    new = [node[prefix] for prefix in asked]
    attend = TreeAttention([paths[s] for s in sequences], new, lambda name, _: planes[name], torch.device("cpu"))
    output = attend(0, query, None, None, 0.5)
    assert len(attend._masks) > 1
    for prefix, q, mixed in zip(asked, query[:, 0, 0], output[:, 0, 0], strict=True):
        keys, values = (plane[paths[prefix], 0] for plane in planes.values())
        torch.testing.assert_close(mixed, (0.5 * keys @ q).softmax(0) @ values)


@pytest.mark.parametrize(("name", "fused"), [("llama", True), ("qwen2", True), ("qwen3", True), ("long-window", False)])
def test_the_update_runs_a_recorded_layer_only_in_its_backward_pass(tiny, monkeypatch, name, fused):
    policy, calls, call = trained_a_little(tiny(name), mode="reason"), [], FusedLayer.__call__
    with policy.learning():
        steps = sample(policy, requests())
        monkeypatch.setattr(FusedLayer, "__call__", lambda *given, **how: calls.append(how) or call(*given, **how))
        [scores] = policy.score(steps)
        assert calls == []
        scores.logprob.sum().backward()
    assert calls == [{"gradient_only": True}] * 3 * fused


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="FBGEMM is for x86")
@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_weights_get_a_float16_copy_only_if_it_is_exact(tiny, tmp_path, mode):
    def copied(policy):
        return [bool(linear._float16_copies.get(policy._model.network.model.layers[0].mlp.down_proj.weight))]

    source, rounded = tiny("wide-llama"), str(tmp_path / "rounded")
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).float().save_pretrained(rounded)
    AutoTokenizer.from_pretrained(source).save_pretrained(rounded)
    assert copied(check(rounded, tmp_path / "a", mode=mode, entropy=False)) == [True]
    assert copied(check(rounded, tmp_path / "b", mode=mode, lora_rank=0)) == [False]
    assert copied(check(source, tmp_path / "c", mode=mode)) == [False]


@pytest.mark.parametrize("rows", [3, 13, 200])
def test_fused_linear_layers_give_autograds_gradient_also_after_a_pass_without_one(rows):
    torch.manual_seed(0)
    sizes = {"a": (5, True), "b": (7, False), "c": (3, True)}
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(6, size, bias) for name, (size, bias) in sizes.items()})
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["a", "c"], init_lora_weights=False), layers)
    x, grad = torch.randn(rows, 6, requires_grad=True), torch.randn(rows, 15)
    inputs, plain = [x, *layers.requires_grad_().parameters()], torch.cat([layer(x) for layer in layers.values()], 1)
    with torch.no_grad():
        fused = linear.FusedLinear(*layers.values())
        torch.testing.assert_close(fused(x), plain)
    expected = torch.autograd.grad(plain, inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(fused(x), inputs, grad), expected, atol=1e-4, rtol=1e-4)
