import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from sparring import SparringError, Steps
from tests.networks.toys import ONE_STATE, Arms, Parabola, trained

CLONE = {"kind": "clone", "learning_rate": {"start": 0.05, "end": 0.001}, "gradient_steps": 20, "batch_size": 0}


def shown(tmp_path, actions, **columns):
    rows = [{"episode": i, "features": [1.0], "action": x, "reward": 0.0} for i, x in enumerate(actions)]
    Steps(rows).with_columns(columns).without("reward").write(path := tmp_path / "shown.parquet")
    return str(path)


def probs(learner, moves=3):
    return learner.policy.head(*ONE_STATE, torch.ones(1, moves, dtype=torch.bool)).probs(1.0)[0].tolist()


def test_truncated_rows_count_and_invalid_ones_do_not(tmp_path):
    data = shown(tmp_path, "aaabcccc", truncated=np.arange(8) == 3, invalid=np.arange(8) > 4)
    learner = trained(tmp_path / "run", Arms(), CLONE | {"batch_size": 4}, data=data, updates=10)
    assert probs(learner) == pytest.approx([0.6, 0.2, 0.2], abs=0.02)


def test_continuous_actions(tmp_path):
    raw = np.array([0.1, 0.3, 0.8])
    data = shown(tmp_path, [[2 * x] for x in np.tanh(raw)])
    head = trained(tmp_path / "run", Parabola(bound=2.0), CLONE, data=data, updates=10).policy.head(*ONE_STATE, None)
    assert (head.mean.item(), head.log_std.exp().item()) == pytest.approx((raw.mean(), raw.std()), abs=0.01)


def test_l2_is_on_the_sum_of_squares(tmp_path):
    """A weight and a bias for each action share the gap d between the logits, so the penalty is l2 * d^2 / 4."""
    settings = {"data": shown(tmp_path, "a"), "updates": 10, "policy": {"kind": "network", "hidden": []}}
    learner = trained(tmp_path / "run", Arms(pays=(0, 0)), CLONE | {"l2": 0.4}, **settings)
    best = brentq(lambda p: 1 - p - 0.4 * np.log(p / (1 - p)) / 2, 0.5, 0.999)
    assert probs(learner, 2)[0] == pytest.approx(best, abs=0.002)


def test_an_unknown_action_is_named(tmp_path):
    with pytest.raises(SparringError, match=r"[Rr]ow 2 .*'z'"):
        trained(tmp_path / "run", Arms(), CLONE, data=shown(tmp_path, "az"))
