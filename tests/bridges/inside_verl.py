"""verl's real plug-in loader, registry, configuration and `compute_advantage`. test_verl.py runs this file."""

import copy
import re
import shlex
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from numpy.testing import assert_allclose
from verl import DataProto
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY
from verl.trainer.ppo.ray_trainer import compute_advantage

from sparring import SparringError
from sparring.core import registry

LOADED = set(sys.modules)


@cache
def composed(arguments):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", shlex.split(arguments)).algorithm


def advantages(arguments, rewards, masks, groups):
    """As verl's trainers call it, with the configuration that these command-line arguments give."""
    algorithm = copy.deepcopy(composed(arguments))
    tensors = {"token_level_rewards": torch.tensor(rewards, dtype=torch.float32), "response_mask": torch.tensor(masks)}
    data = DataProto.from_dict(tensors, {} if groups is None else {"uid": np.array(list(groups), object)})
    by_std = algorithm.norm_adv_by_std_in_grpo
    batch = compute_advantage(data, algorithm.adv_estimator, norm_adv_by_std_in_grpo=by_std, config=algorithm).batch
    assert batch["advantages"].dtype == torch.float32
    assert torch.equal(batch["returns"], batch["advantages"])
    return batch["advantages"].tolist()


def test_importing_verl_registers_every_estimator_and_loads_none():
    assert {f"sparring-{name}" for name in registry.names("estimator")} <= ADV_ESTIMATOR_REGISTRY.keys()
    assert not LOADED & {"sparring.credit", "sparring.tables", "trl"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("sparring-grpo", "grpo"),
        ("sparring-rloo", "rloo"),
        ("sparring-opo", "opo"),  # weighs by the number of tokens
        ("sparring-grpo-passk", "grpo_passk"),
        ("sparring-grpo +algorithm.sparring.scale=none", "grpo algorithm.norm_adv_by_std_in_grpo=false"),
    ],
)
def test_ours_agree_with_verls_own(ours, theirs):
    random = np.random.default_rng(0)
    masks, rewards = random.integers(2, size=(24, 9)), np.zeros((24, 9))
    masks[:, 0], rewards[:, -1] = 1, random.normal(size=24)  # the score is often on a masked token
    batch = (rewards, masks, random.permutation(list("abcdef") * 4).tolist())
    expected = advantages(f"algorithm.adv_estimator={theirs}", *batch)
    assert_allclose(advantages(f"algorithm.adv_estimator={ours}", *batch), expected, atol=1e-5)


def test_every_estimator_runs_or_names_what_verl_lacks():
    rewards = torch.tensor([[0.5, 0, 0], [0, 0, 1], [0, 0, 0]])
    batch = {"token_level_rewards": rewards, "response_mask": torch.tensor([[1, 0, 1]] * 3), "index": ["a"] * 3}
    for name in registry.names("estimator"):
        function = ADV_ESTIMATOR_REGISTRY[f"sparring-{name}"]
        if needs := list(registry.build("estimator", name).needs):
            with pytest.raises(SparringError, match=f"'{needs[0]}'.* verl gives a plug-in only"):
                function(**batch)
        else:
            assert function(**batch)[0].any(dim=0).tolist() == [True, False, True], name


def test_rewards_go_to_the_turn_that_earned_them():
    # Turn rewards are [1 + 1, 4] and [1]. With gamma 0.5, returns to go are [4, 4] and [1]: mean 3.
    batch = ([[0, 1, 1, 0, 4], [1, 0, 0, 0, 0]], [[1, 1, 0, 1, 0], [0, 1, 1, 0, 0]], "aa")
    result = advantages("algorithm.adv_estimator=sparring-mars +algorithm.sparring.gamma=0.5", *batch)
    assert result == [[1, 1, 0, 1, 0], [0, -2, -2, 0, 0]]
    # Undiscounted they are [6, 4] and [1]: mean 11/3.
    result = advantages("algorithm.adv_estimator=sparring-mars", *batch)
    assert_allclose(result, np.array([[7, 7, 0, 1, 0], [0, -8, -8, 0, 0]]) / 3, atol=1e-6)


def test_padding_rows_and_unknown_rewards_are_left_out():
    batch = ([[1], [0], [np.nan], [0], [0]], [[1], [1], [1], [0], [0]], ["a", "a", "a", "pad0", "pad0"])
    arguments = "algorithm.adv_estimator=sparring-grpo +algorithm.sparring.scale=batch"
    assert_allclose(advantages(arguments, *batch), [[0.5**0.5], [-(0.5**0.5)], [0], [0], [0]], atol=1e-5)


def test_an_estimator_keeps_its_state_between_steps():
    arguments = "algorithm.adv_estimator=sparring-role-baseline +algorithm.sparring.decay=0.5"
    assert [advantages(arguments, [[4]], [[1]], "a") for _ in range(2)] == [[[4]], [[2]]]


def test_the_manuals_arguments(tmp_path, monkeypatch, pytestconfig):
    page = (pytestconfig.rootpath / "docs/how-to/verl.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "class Mine:\n    def __call__(self, steps):\n        return {'advantage': -steps['reward']}\n"
    )
    lines = re.findall(r"^algorithm\.adv_estimator=.*", page, re.MULTILINE)
    assert [advantages(line, [[3], [1]], [[1], [1]], "aa") for line in lines] == [[[1], [-1]], [[-3], [-1]]]


@pytest.mark.parametrize(
    ("arguments", "groups", "message"),
    [
        ("sparring-state-baseline", "aa", "needs 'observation'. verl gives a plug-in only"),
        ("sparring-mars +algorithm.sparring.gama=1", "aa", "Did you mean 'gamma'"),
        ("sparring-mars +algorithm.sparring=grpo", "aa", "Set its keys"),
        ("sparring-mars +algorithm.sparring.kind=grpo", "aa", "Name the estimator once"),
        ("sparring", "aa", "Name the estimator once"),
        ("sparring-mars", None, "no 'uid'"),
    ],
)
def test_bad_input(arguments, groups, message):
    with pytest.raises(SparringError, match=message):
        advantages(f"algorithm.adv_estimator={arguments}", [[1], [0]], [[1], [1]], groups)
