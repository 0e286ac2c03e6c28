"""Models unlike SmolLM2: multimodal ones, mixtures of experts, capped logits, and bfloat16."""

from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import sparring
from sparring import SparringError
from sparring.learn.model import TrainableModel, logprobs
from sparring.policies.lm.engines import prefix_tree
from sparring.policies.lm.engines.decoder import Decoder
from sparring.policies.lm.engines.packed import Packed
from sparring.policies.lm.model import choose_device
from tests.learn.test_export import run_card
from tests.lm.test_paths_agree import check, requests, sample, trained_a_little
from tests.tiny_models import CHAT_TEMPLATE, GROUPED, train_tokenizer

TEXT = {**GROUPED, "head_dim": 8, "vocab_size": 480, "initializer_range": 0.15, "pad_token_id": 1, "eos_token_id": 1}
VISION = {"hidden_size": 64, "intermediate_size": 256}  # larger than the language model
GEMMA4 = TEXT | {"global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 480}
LINEAR = {f"linear_{key}": 4 for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
MODELS = {
    "mixture": ("qwen3_moe", TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "capped": ("gemma4_text", GEMMA4 | {"final_logit_softcapping": 30.0}),
    "shared-keys": ("gemma4_text", GEMMA4 | {"layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 2}),
    "mistral3": (
        "mistral3",
        {
            "text_config": TEXT | {"model_type": "mistral"},
            "vision_config": VISION | {"model_type": "pixtral", "num_hidden_layers": 2, "num_attention_heads": 2},
        },
    ),
    "qwen3_5": (
        "qwen3_5",
        {
            "text_config": TEXT | LINEAR | {"layer_types": ["linear_attention", "full_attention", "full_attention"]},
            "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
        },
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(name):
        (kind, settings), folder, tokenizer = MODELS[name], tmp_path_factory.mktemp(name), train_tokenizer()
        loader = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
        torch.manual_seed(0)
        loader.from_config(AutoConfig.for_model(kind, **settings)).save_pretrained(folder)
        tokenizer.chat_template = CHAT_TEMPLATE
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


def test_a_mixtures_experts_are_trained(model, tmp_path):
    policy = check(model("mixture"), tmp_path, mode="reason", layers=2)
    trained = {name for name, weight in policy.weights().items() if ".experts." in name and weight.grad.any()}
    assert len(trained) == 2 * 2 * 2  # layers, the experts' two weights, and LoRA's two
    assert all("q_proj" in name for name in trained_a_little(model("mixture"), lora_targets=["q_proj"]).weights())


@pytest.mark.parametrize("name", ["mistral3", "qwen3_5", "mixture"])
def test_an_export_has_the_names_of_the_model_that_a_server_loads(model, tmp_path, name):
    recipe = {"game": "kuhn", "policy": f"hf:{model(name)}", "updates": 1, "episodes": 8, "evaluate": {"every": 0}}
    trained = sparring.train(recipe, out=tmp_path / "run", settings={"learner.learning_rate": 0.02})
    adapter, merged = (sparring.export(trained.path, out=tmp_path / str(x), merge=x).path for x in (False, True))
    loader = AutoModelForCausalLM if name == "mixture" else AutoModelForImageTextToText
    served, tokens = loader.from_pretrained(model(name)), torch.tensor([[5, 6, 7, 8]])
    before, expected = served(tokens).logits, trained.policy._model.network(tokens).logits
    served = PeftModel.from_pretrained(served, adapter, strict_adapter_check="error")
    torch.testing.assert_close(served(tokens).logits, expected, atol=1e-4, rtol=0)
    assert (before - expected).abs().max() > 0.01
    assert not any("vis" in key for key in load_file(adapter / "adapter_model.safetensors"))
    wanted = np.concatenate(trained.policy.probabilities(requests()))
    for folder in (adapter, merged):
        played = sparring.load_policy(f"hf:{folder}").probabilities(requests())
        assert np.concatenate(played) == pytest.approx(wanted, abs=1e-4)
        assert sum(run_card(folder)["probabilities"].values()) == pytest.approx(1)


def test_an_adapter_whose_weights_fit_nowhere_is_refused(tiny, tmp_path):
    trained_a_little(tiny()).save(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): x.clone() for key, x in load_file(file).items()}, file)
    with pytest.raises(SparringError, match="missing adapter keys"):
        sparring.load_policy(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [("capped", {"dtype": "bfloat16"}, "caps or scales its logits"), ("shared-keys", {"layers": 1}, "KeyError")],
)
def test_what_prefix_sharing_would_get_wrong_runs_on_padded_rows(model, caplog, name, settings, reason):
    policy = trained_a_little(model(name), **settings)
    assert not isinstance(policy._trainable.engine, Packed)
    assert reason in caplog.text
    assert len(policy.probabilities(requests())) == len(requests())


def test_a_kernel_that_misreads_the_mask_of_the_65th_token_is_noticed(tiny, monkeypatch):
    def faulty(query, key, value, mask, scale):
        mask = torch.cat([mask[:-1], mask[:1]]) if len(mask) % 64 == 1 else mask
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    monkeypatch.setattr(prefix_tree, "scaled_dot_product_attention", faulty)
    assert not any(
        isinstance(trained_a_little(tiny(), dtype=x)._trainable.engine, Packed) for x in ("float32", "bfloat16")
    )


def test_keys_have_no_stride_of_0_off_the_cpu(monkeypatch):
    strides = []
    monkeypatch.setattr(
        prefix_tree,
        "scaled_dot_product_attention",
        lambda q, k, v, *_, **__: strides.extend(k.stride() + v.stride()) or q,
    )
    decoder = Mock(Decoder, device=torch.device("meta"))
    query, key = torch.empty(3, 2, 2, 8, device="meta"), torch.empty(3, 2, 8, device="meta")
    decoder.run = lambda tokens, positions, attend, *_, **__: (attend(0, query, key, key, 1.0), key)
    prefix_tree.PrefixTree(decoder, range(1)).extend([(5, 6, 7)])
    assert min(strides) > 0


def test_auto_does_not_pick_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize("mode", ["choose", "reason"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "long-window"])
def test_the_paths_agree_in_bfloat16(tiny, name, mode):
    tuned, plain = (trained_a_little(tiny(name), mode=mode, dtype="bfloat16", tuned=x) for x in (True, False))
    assert isinstance(tuned._trainable.engine, Packed)
    steps = sample(tuned, requests())
    sampled = np.concatenate(steps["token_logprobs"])
    for policy in (tuned, plain):
        gap = np.abs(logprobs(TrainableModel(policy, None), steps) - sampled)
        assert gap.max() < 0.1
        assert gap.mean() < 0.02
    logits = plain._model.network(torch.tensor([[5, 6]], device=choose_device("auto"))).logits
    assert (logits != logits.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize(
    "loss", ["ppo-clip(clip_low=1e-6, clip_high=1e-6)", "ppo-clip(ratio=turn, clip_low=1e-6, clip_high=1e-6)"]
)
def test_rounding_in_the_sampler_is_not_clipped(tiny, tmp_path, loss):
    policy = f"hf:{tiny()}(mode=reason, max_new_tokens=9, dtype=bfloat16, trunk_cache_mb=0)"  # or it is reused
    recipe = {"game": "kuhn", "policy": policy, "updates": 1, "episodes": 8, "invalid": "random"}
    recipe |= {"learner": {"loss": loss, "invalid_penalty": 1}, "evaluate": {"every": 0}}
    metrics = sparring.train(recipe, out=tmp_path / "run").metrics
    assert metrics["clip_fraction"] == 0 < 1e-4 < metrics["ratio_gap"]
