"""The packed and padded engines against the slowest possible oracle: a stock model, one row at a time."""

import random
from functools import partial
from math import inf

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparring
from sparring import Request, Steps, View
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.packed import Packed
from sparring.policies.lm.engines.padded import longest_stored
from sparring.policies.lm.engines.prefix_tree import packs
from tests.tiny_models import ARCHITECTURES

ACTIONS = [("1", "10", "11", "2"), ("play 0", "play 1", "hint red", "hint 1"), ("pass", "bet"), ("only",)]
FALLS_BACK = {"scaled-logits", "recurrent"}


def requests(count=14, seed=0):
    draw = random.Random(seed)
    words = ["the king", "a queen", "card", "Both players", "pot"]
    views = [
        View(
            observation=" ".join(draw.choices(words, k=draw.randint(1, 9))),
            actions=ACTIONS[i % 4],
            rules="Win the pot.",
        )
        for i in range(7)
    ]
    return [Request(view=views[i % 7], agent="a", seed=draw.getrandbits(60)) for i in range(count)]


def trained_a_little(model, **settings):
    """On CUDA if it is there, where the default would be bfloat16."""
    defaults = {"kind": "hf", "model": model, "max_new_tokens": 9, "temperature": 0.7, "dtype": "float32"}
    policy = sparring.load_policy(defaults | settings)
    policy.start_training(0)
    noise = torch.Generator().manual_seed(1)
    with torch.no_grad():  # a fresh adapter is 0, which would hide half of its gradient
        for weight in policy.weights().values():
            weight += 0.05 * torch.randn(weight.shape, generator=noise).to(weight)
    return policy


def sample(policy, asked):
    """In two rounds, as in a game, so that the second attends to what the first has left."""
    decisions = policy.act(asked[:3]) + policy.act(asked[3:])
    return Steps([{"episode": i, "reward": 0, **decision.columns} for i, decision in enumerate(decisions)])


def objective(positions, logprob, entropy):
    return (torch.sin(torch.as_tensor(positions) + 1.0) * (logprob + 0.3 * entropy).cpu()).sum() / 10


def oracle(policy, base, steps, folder, *, entropy=True):
    policy.save(folder)
    if policy.lora_rank:
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, is_trainable=True)
        model = model.get_base_model().eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, logprobs, entropies = AutoTokenizer.from_pretrained(base), [], []
    for row in steps.rows():
        prompt, reply = row["prompt_tokens"], row["tokens"]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :] / policy.temperature
        moves = [[*tokenizer.encode(move, add_special_tokens=False), 1] for move in row["legal"]]
        for t, token in enumerate(reply):
            allowed = sorted({move[t] for move in moves if move[:t] == reply[:t]})
            allowed = allowed if policy.mode == "choose" else list(range(logits.shape[1]))
            distribution = torch.distributions.Categorical(logits=logits[t, allowed])
            logprobs.append(distribution.logits[allowed.index(token)])
            entropies.append(distribution.entropy())
    logprobs, entropies = torch.stack(logprobs), torch.stack(entropies)
    entropies = entropies * entropy
    objective(range(len(logprobs)), logprobs, entropies).backward()
    return logprobs.detach(), entropies.detach(), {name: weight.grad for name, weight in model.named_parameters()}


def check(model, folder, *, entropy=True, ends=None, **settings):
    policy = trained_a_little(model, **settings)
    policy._ends = ends or policy._ends
    with policy.learning():
        steps = sample(policy, requests())
        logprobs, entropies, gradients = oracle(policy, model, steps, folder, entropy=entropy)
        seen = []
        for scores in policy.score(steps, entropy=entropy):
            torch.testing.assert_close(scores.logprob.cpu(), logprobs[scores.positions], atol=1e-4, rtol=0)
            torch.testing.assert_close(scores.entropy.cpu(), entropies[scores.positions], atol=1e-4, rtol=0)
            if scores.logprob.requires_grad:
                objective(*scores).backward()
            seen += scores.positions.tolist()
    assert sorted(seen) == list(range(len(logprobs)))
    sampled = torch.tensor([x for row in steps.rows() for x in row["token_logprobs"]])
    torch.testing.assert_close(sampled, logprobs, atol=1e-4, rtol=0)  # so every first ratio is 1
    assert max(gradients[name].abs().max() for name in policy.weights()) > 0.01
    for name, weight in policy.weights().items():
        torch.testing.assert_close(weight.grad.cpu(), gradients[name], atol=1e-4, rtol=0)
    return policy


@pytest.mark.parametrize("mode", ["choose", "reason"])
@pytest.mark.parametrize("settings", [{}, {"layers": 1}, {"tuned": False}], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(tiny, tmp_path, name, mode, settings):
    policy = check(tiny(name), tmp_path, mode=mode, **settings)
    assert isinstance(policy._trainable.engine, Packed) == (policy.tuned and name not in FALLS_BACK)


@pytest.mark.parametrize("mode", ["choose", "reason"])
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 0},
        {"lora_rank": 0, "layers": 2},
        {"token_budget": 1, "kv_budget": 1},
        {"token_budget": 100, "kv_budget": 200},
        {"token_budget": 100, "kv_budget": 200, "tuned": False},
        {"token_budget": 100, "layers": 2, "trunk_cache_mb": 0.02},
        {"layers": 2, "trunk_cache_mb": 0},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "layers": 2, "token_budget": 100},
        {"gradient_checkpointing": True, "lora_rank": 0},
        {"gradient_checkpointing": True, "tuned": False},
        {"trunk_cache_mb": 0},
        {"trunk_cache_mb": 0.06},
        {"lora_targets": ["v_proj", "up_proj"], "lora_alpha": 5},
        {"entropy": False},
        {"entropy": False, "lora_rank": 0},
    ],
    ids=str,
)
def test_full_weights_and_tight_budgets(tiny, tmp_path, mode, settings):
    check(tiny(), tmp_path, mode=mode, **settings)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradient_checkpointing_gives_the_same_gradient(tiny, tmp_path, name):
    check(tiny(name), tmp_path, mode="reason", gradient_checkpointing=True)


def bytes_kept(model, **settings):
    policy, sizes = trained_a_little(model, **settings), []
    with policy.learning(), torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: 0):
        list(policy.score(sample(policy, requests())))
    return sum(sizes)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_gradient_checkpointing_keeps_far_less_for_the_gradient(tiny, mode, tuned):
    kept = partial(bytes_kept, tiny("deep-llama"), mode=mode, tuned=tuned, trunk_cache_mb=0)
    assert 4 * kept(gradient_checkpointing=True) < kept() == kept(gradient_checkpointing=False)


def test_an_update_from_the_recorded_stream_keeps_as_little(tiny):
    kept = partial(bytes_kept, tiny("deep-llama"), mode="reason")
    assert 4 * kept() < kept(trunk_cache_mb=0)


@pytest.mark.parametrize(("device", "longest"), [("cpu", inf), ("cuda", 512), ("mps", 512)])
def test_by_default_only_a_gpu_recomputes_and_only_past_the_budget(device, longest):
    assert longest_stored("auto", torch.device(device), 512) == longest


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_reply_depends_on_its_seed_and_not_on_its_batch_or_padding(tiny, name):
    tuned, plain = (trained_a_little(tiny(name), mode="reason", tuned=tuned) for tuned in (True, False))
    alone = [plain.act([request])[0].columns["tokens"] for request in requests()]
    assert len(set(map(len, alone))) > 2
    for policy in (tuned, plain):
        assert [decision.columns["tokens"] for decision in policy.act(requests())] == alone


def test_a_cached_frozen_output_does_not_depend_on_what_came_before(tiny):
    fresh, used, forgetful = (trained_a_little(tiny("wide-llama"), layers=1, trunk_cache_mb=mb) for mb in (9, 9, 0.05))
    used.probabilities(requests()[::-2] + requests(seed=5))
    with used.learning():
        assert used.probabilities(requests()) == fresh.probabilities(requests()) == forgetful.probabilities(requests())
    assert forgetful._trainable.engine.frozen_cache.size <= 0.05 * 2**20 < fresh._trainable.engine.frozen_cache.size


@pytest.fixture
def passes(monkeypatch):
    """Every pass through the model, as (tokens, layers)."""
    seen, run = [], Decoder.run

    def counted(self, tokens, positions, attend, layers, *rest, **more):
        seen.append((len(tokens), layers))
        return run(self, tokens, positions, attend, layers, *rest, **more)

    monkeypatch.setattr(Decoder, "run", counted)
    return seen


def prefixes(steps):
    return {tuple(prompt[:n]) for prompt in steps["prompt_tokens"] for n in range(1, len(prompt) + 1)}


@pytest.mark.parametrize("layers", [0, 1])
def test_an_update_computes_each_prefix_once(tiny, passes, layers):
    policy = trained_a_little(tiny(), layers=layers, temperature=5)
    for _ in range(2):  # the second finds the frozen layers' output cached
        passes.clear()
        with policy.learning():
            steps = sparring.play("kuhn", policy, episodes=200).steps
            assert all(scores.logprob.requires_grad for scores in policy.score(steps))
    assert sum(tokens for tokens, _ in passes) == len(prefixes(steps))
    assert {run for _, run in passes} == {range(3 - (layers or 3), 3)}


def test_generation_shares_prompts_and_drops_finished_replies(tiny, passes):
    policy = trained_a_little(tiny(), mode="reason")
    passes.clear()
    steps = Steps([{"episode": 0, "reward": 0, **decision.columns} for decision in policy.act(requests())])
    shared = {prefix for prefix in prefixes(steps) if list(prefix) not in list(map(list, steps["prompt_tokens"]))}
    assert sum(tokens for tokens, _ in passes) == len(shared) + sum(map(len, steps["tokens"]))  # each runs its last


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_no_pass_exceeds_the_token_budget(tiny, passes, mode):
    policy = trained_a_little(tiny(), mode=mode, token_budget=150, trunk_cache_mb=0)
    with policy.learning():
        steps = sample(policy, requests())
        list(policy.score(steps))
    assert max(tokens for tokens, _ in passes) <= 150 < len(prefixes(steps))


@pytest.mark.parametrize("seed", range(20))
def test_packs_cover_every_sequence_within_the_budget(seed):
    draw = random.Random(seed)
    sequences = sorted(tuple(draw.choices(range(3), k=draw.randint(1, 12))) for _ in range(40))
    parts = [sequences[pack] for pack in packs(sequences, 10)]
    assert [sequence for part in parts for sequence in part] == sequences
    for part in parts:
        assert len({s[: n + 1] for s in part for n in range(len(s))}) <= max(10, *map(len, part))
