"""Sampling, scores and gradients in either dtype, on CUDA if it is there, against a stock float32 model on the CPU."""

import numpy as np
import pytest
import torch

import sparring
from sparring.policies.lm.engines.packed import Packed
from tests.gpu.random_model import save_random_model
from tests.lm.test_paths_agree import objective, oracle, requests, sample

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The largest gap in a log-probability, and the gradient's error over its length.
# In bfloat16 a CPU shows up to 0.055 and 0.025.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (0.15, 0.075)}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A GPU picks its attention kernel by the size of a head, so one model has a real width."""
    wide = save_random_model(tmp_path_factory.mktemp("wide"), num_hidden_layers=2, vocab_size=4096)
    return {"real-width": wide} | {name: tiny(name) for name in ("qwen3", "long-window")}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mode", ["choose", "reason"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("real-width", {}),
        ("real-width", {"layers": 1}),
        ("real-width", {"tuned": False}),
        ("real-width", {"gradient_checkpointing": True, "token_budget": 100, "kv_budget": 200}),
        ("qwen3", {}),
        ("long-window", {}),
    ],
    ids=str,
)
def test_the_device_agrees_with_a_stock_model(models, tmp_path, name, settings, mode, dtype):
    if (DEVICE, name, dtype) == ("cpu", "real-width", "bfloat16"):
        pytest.skip("bfloat16 at this width takes minutes on most CPUs")
    common = {"kind": "hf", "model": models[name], "max_new_tokens": 9, "temperature": 0.7}
    policy = sparring.load_policy(common | settings | {"mode": mode, "dtype": dtype})
    policy.start_training(0)
    assert {weight.device.type for weight in policy.weights().values()} == {DEVICE}
    assert isinstance(policy._trainable.engine, Packed) == policy.tuned  # a faulty kernel would fall back unseen
    noise = torch.Generator().manual_seed(1)
    with torch.no_grad():  # a fresh adapter is 0, which would hide half of its gradient
        for weight in policy.weights().values():
            weight += 0.02 * torch.randn(weight.shape, generator=noise).to(weight)

    with policy.learning():
        steps = sample(policy, requests())
        logprobs, _, gradients = oracle(policy, models[name], steps, tmp_path)
        scored = np.full(len(logprobs), np.nan)
        for positions, logprob, entropy in policy.score(steps):
            scored[positions] = logprob.detach().cpu().numpy()
            if logprob.requires_grad:
                objective(positions, logprob, entropy).backward()

    gap, error = TOLERANCES[dtype]
    np.testing.assert_allclose(np.concatenate(steps["token_logprobs"]), logprobs, atol=gap, rtol=0)
    np.testing.assert_allclose(scored, logprobs, atol=gap, rtol=0)
    ours = torch.cat([weight.grad.flatten().float().cpu() for weight in policy.weights().values()])
    expected = torch.cat([gradients[key].flatten() for key in policy.weights()])
    assert (ours - expected).norm() < error * expected.norm()
