"""Budgets from free memory, set against what a model really holds, and the error when it runs out."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sparring
from sparring import SparringError
from sparring.policies.lm.engines import budgets
from sparring.policies.lm.engines.decoder import Decoder
from tests.lm.test_paths_agree import trained_a_little

GB = 2**30


@pytest.mark.parametrize("name", ["llama", "wide-llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("layers", [0, 1])
def test_the_estimates_are_near_what_a_pass_holds(tiny, name, layers):
    policy = trained_a_little(tiny(name), layers=layers, mode="reason", device="cpu")
    network, held, tokens = policy._model.network, {}, list(range(5, 105))
    steps = sparring.Steps([{"episode": 0, "reward": 0, "prompt_tokens": tokens, "tokens": [5]}])

    def note(x):
        held[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        scores = list(policy.score(steps))
    assert len(scores) == 1
    weights = {weight.untyped_storage().data_ptr() for weight in network.parameters()}
    kept = sum(size for place, size in held.items() if place not in weights) / len(tokens)
    assert 0.4 < kept / budgets.activation_bytes(network, checkpointing=False) < 1.5  # and it gets half of the memory
    cache = network(torch.tensor([tokens]), use_cache=True).past_key_values
    assert sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) == 100 * budgets.kv_bytes(network)


def test_an_8b_model_on_80_gb():
    """A token has 36 * (12 * 4096 + 5 * 12288) * 2 + 8 * 151936 bytes of activations, 9.2 MB, and 147 kB of keys."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes), dtype=torch.bfloat16)
    network.requires_grad_(False)
    assert budgets.within(62 * GB, network, checkpointing=False) == (2048, 32768, 4096)
    assert budgets.within(62 * GB, network, checkpointing=True) == (16384, 32768, 4096)
    assert budgets.within(6 * GB, network, checkpointing=False) == (256, 4096, 512)
    assert budgets.within(62 * GB, network.requires_grad_(True), checkpointing=False) == (128, 1024, 1)


def test_a_given_budget_stands_and_a_cpus_are_fixed(tiny):
    assert trained_a_little(tiny(), kv_budget=77, device="cpu")._trainable.budgets == (512, 77, 1024)


@pytest.mark.parametrize("stage", ["sampling", "backward"])
def test_running_out_of_memory_names_the_budgets_and_a_resume_may_lower_them(tiny, tmp_path, monkeypatch, stage):
    run = Decoder.run

    def too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    def greedy(self, tokens, positions, *rest, **more):
        """It has room for one sequence."""
        hidden, stream = run(self, tokens, positions, *rest, **more)
        if hidden.requires_grad and len(tokens) > positions.max() + 1:
            too_much() if stage == "sampling" else hidden.register_hook(too_much)
        return hidden, stream

    monkeypatch.setattr(Decoder, "run", greedy)
    policy = {"kind": "hf", "model": tiny(), "token_budget": 4000, "device": "cpu"}
    with pytest.raises(SparringError, match=r"out of memory on cpu.*token_budget=4000, kv_budget=16384, trunk_"):
        sparring.train({"game": "kuhn", "policy": policy, "updates": 1, "episodes": 32}, out=tmp_path / "run")
    resumed = sparring.train(resume=tmp_path / "run", settings={"policy.token_budget": 1})
    assert (resumed.metrics["update"], resumed.policy.token_budget) == (1, 1)
