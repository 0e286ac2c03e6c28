import pytest
import torch

import sparring
from sparring import SparringError
from tests.networks.test_iql import probs
from tests.networks.toys import ONE_STATE, Arms, assert_resumes_exactly, recipe, trained

PAYS = (0.5, 0.0, 1.0)
PORL = {"kind": "porl", "warmup": 1000, "critic_warmup": 3, "learning_rate": 0.01, "tune_entropy_coef": False}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A policy as sure of the first arm as long cloning of nothing else would leave it."""
    policy, folder = sparring.load_policy("network(hidden=[16])", Arms(pays=PAYS)), tmp_path_factory.mktemp("start")
    policy.module.stacks[0].bias1.data[..., 0] = 24
    return policy.save(folder) | {"start": str(folder)}


def test_the_warm_up_finds_every_arms_value_and_spares_the_policy(tmp_path, start):
    settings = PORL | {"gradient_steps": 1, "critic_warmup": 150}
    learner = trained(tmp_path, Arms(pays=PAYS), settings, policy=start, episodes=500, updates=2, steps_every=1)
    moves = sparring.Steps.read(min((tmp_path / "steps").iterdir()))["action"]
    assert (moves != "a").mean() == pytest.approx(0.1 * 2 / 3, abs=0.03)
    assert learner.critic(*ONE_STATE).flatten().tolist() == pytest.approx(PAYS * 2, abs=0.05)
    assert probs(learner) == pytest.approx([0.98, 0.01, 0.01], abs=0.009)


@pytest.mark.parametrize(("floor", "best"), [(0.01, 0.9933), (0, 0)])
def test_only_a_floor_brings_back_the_best_arm(tmp_path, start, floor, best):
    """With it, the policy is the softmax of the pays over alpha."""
    learner = trained(tmp_path, Arms(pays=PAYS), PORL | {"floor": floor}, policy=start, episodes=1000, updates=3)
    assert probs(learner)[2] == pytest.approx(best, abs=0.01)


def test_it_bootstraps_on_truncation(tmp_path, start):
    """Where the episode terminates, the first arm is worth its 0.5."""
    settings = PORL | {"gamma": 0.5, "target_rate": 0.5, "floor": 0, "gradient_steps": 1, "critic_warmup": 150}
    learner = trained(tmp_path, Arms(pays=PAYS, terminates=False), settings, policy=start, episodes=1000, updates=1)
    assert torch.allclose(learner.critic(*ONE_STATE), torch.tensor(PAYS) + 0.5, atol=0.05)


def test_a_run_that_is_stopped_in_its_warm_up_resumes_exactly(tmp_path, start):
    learner = PORL | {"warmup": 20, "critic_warmup": 3, "gradient_steps": 2}
    assert_resumes_exactly(tmp_path, recipe(Arms(pays=PAYS), learner, policy=start, episodes=8, updates=4))


def test_a_floor_needs_a_warm_up(tmp_path):
    with pytest.raises(SparringError, match="Set both"):
        sparring.train(recipe(Arms(), "porl(critic_warmup=0)"), out=tmp_path)
