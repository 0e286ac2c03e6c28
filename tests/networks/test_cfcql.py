from itertools import product
from math import exp, log

import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError
from sparring.learn.algorithms.offline.cfcql import counterfactuals, penalty
from sparring.learn.algorithms.online.qmix import MonotoneMixer, SumMixer
from sparring.policies.network.distributions import Categorical, gather_action
from tests.networks.teams import every_play, fitted
from tests.networks.toys import Arms, recipe


def listed(values):
    return Categorical(values, torch.ones_like(values, dtype=torch.bool))


def drawn(agents):
    """Five ticks of the agents' values of four moves, the logged moves, the state, and a clone's distribution."""
    generator = torch.Generator().manual_seed(0)
    own, cloned = torch.randn(2, 5, agents, 4, generator=generator)
    return (
        own,
        torch.randint(4, (5, agents), generator=generator),
        torch.randn(5, 2, generator=generator),
        listed(cloned),
    )


@pytest.mark.parametrize("agents", [1, 2, 7])
def test_the_penalty_on_constant_values_does_not_grow_with_the_team(agents):
    own, action, state, cloned = drawn(agents)
    values = counterfactuals(SumMixer(), torch.ones_like(own), action, state)
    assert_allclose(penalty(listed(values), torch.tensor(agents), cloned, 5.0), log(4), atol=1e-5)


def test_with_a_sum_it_is_the_joint_penalty_divided_by_the_team():
    own, action, state, cloned = drawn(3)
    joint, value = (
        own[:, range(3), torch.tensor([*product(range(4), repeat=3)])].sum(-1),
        gather_action(own, action).sum(-1),
    )
    found = penalty(listed(counterfactuals(SumMixer(), own, action, state)), value, cloned, 0.0)
    assert_allclose(found, (joint.logsumexp(-1) - value) / 3, atol=1e-5)


@torch.no_grad()
def test_a_counterfactual_changes_one_action():
    (own, action, state, _), mix = drawn(3), MonotoneMixer(3, 2, (8,), torch.Generator().manual_seed(0))
    found = counterfactuals(mix, own, action, state)
    for agent, move in product(range(3), range(4)):
        changed = action.index_fill(1, torch.tensor(agent), move)
        assert_allclose(found[:, agent, move], mix(gather_action(own, changed), state), atol=1e-4)


def test_the_agent_that_strays_from_its_logs_weighs_more():
    values, cloned = torch.tensor([[[0.0, 0], [1, 1]]]), torch.tensor([[[0.5, 0.5], [0.9, 0.1]]]).log()
    odds = exp(5 * (log(0.5 / 0.9) + log(0.5 / 0.1)) / 2)
    found = penalty(listed(values), torch.zeros(1), listed(cloned), 5.0)
    assert found.item() == pytest.approx(log(2) + odds / (1 + odds), abs=1e-3)


@pytest.mark.parametrize(("penalty_coef", "move"), [(0.0, "c"), (0.1, "b")])
def test_it_avoids_an_action_that_its_data_lack(tmp_path, penalty_coef, move):
    """All rewards are below the values that a network starts with, so the unseen move looks best."""
    game, learner = (
        Arms(pays=(-2.0, -1.0, -9.0), players=2),
        {"kind": "cfcql", "mixer": "sum", "penalty_coef": penalty_coef},
    )
    policy = fitted(tmp_path, game, learner, every_play(game, moves="ab"), 60).policy
    assert set(sparring.play(game, policy, episodes=4).steps["action"]) == {move}


def test_a_log_that_lacks_one_agents_row_is_refused_without_a_game_too(tmp_path):
    data = sparring.Steps(every_play(Arms(players=2)).rows()[:-1])
    with pytest.raises(SparringError, match=r"[Rr]ow 17 has no row of p1"):
        sparring.train(recipe(None, "cfcql", data={"path": data}), out=tmp_path)
