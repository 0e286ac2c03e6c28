"""The critic's linear head, on arrays as on a CPU and on tensors as on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from sparring.learn.algorithms.policy_gradient.critic import ValueHead


def head_on(device, states):
    policy = SimpleNamespace(hidden_states=lambda steps, **_: (np.arange(len(states)), states))
    head = ValueHead(policy, None, 1e-12, torch.device(device))
    return head, head.inputs(None, per_token=False)[1]


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_one_whole_step_reaches_the_least_squares_fit(kind):
    rng = np.random.default_rng(0)
    states, targets = rng.normal(size=(20, 4)).astype(np.float32), rng.normal(size=20)
    head, inputs = head_on("cpu", kind(states))
    assert type(inputs) is type(kind(states))
    head.descend(inputs, -targets / 20, np.full(20, 1 / 20))  # of half the mean squared error, at values of 0

    design = np.c_[states / np.linalg.norm(states, axis=1, keepdims=True), np.ones(20)]
    assert_allclose(head.predict(inputs), design @ np.linalg.lstsq(design, targets)[0], atol=1e-6)


def test_the_inputs_go_to_the_model_s_device():
    _, inputs = head_on("meta", np.ones((3, 4), np.float32))
    assert (inputs.device.type, inputs.dtype) == ("meta", torch.float64)
