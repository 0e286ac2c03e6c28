"""Attention over entities: `set-network`, `set-sac` and `refil`."""

from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch.testing import assert_close

import sparring
from sparring import Request, SparringError, View, load_game, load_policy
from sparring.games import Box
from sparring.learn import LearnerContext, TargetNetwork
from sparring.learn.algorithms.base import build_learner
from sparring.policies.network.relational import Scene
from tests.methods.encoder_toys import Pursuit
from tests.networks.toys import Arms, assert_resumes_exactly, recipe

SET = {"kind": "set-network", "hidden": [16]}


@dataclass
class Aiming(Pursuit):
    """The action is a number, which should be half of the first offset of the only target."""

    moves, box = (), Box([-1.0], [1.0])

    def advance(self, states, actions, seeds):
        miss = actions[..., 0] - self.features(states)[..., 1] / 2
        return states, -(miss**2), np.ones(len(states), bool)


def randomised(module):
    """New weights give nearly the same output everywhere, under which any invariance holds."""
    generator = torch.Generator().manual_seed(1)
    for weight in module.parameters():
        weight.detach().normal_(0, 0.3, generator=generator)
    return module


def network(**settings):
    policy = load_policy(SET | settings, Pursuit())
    randomised(policy.module)
    return policy


def chances(policy, *targets):
    entities = (("self", 1, 1), ("targets", len(targets), 2), ("agents", 0, 2))
    view = View(observation="", actions=Pursuit.moves, features=(1.0, *np.ravel(targets).tolist()), entities=entities)
    return policy.probabilities([Request(view=view, agent="p0")])[0]


def attached(spec, game, **policy):
    learner = build_learner(spec)
    learner.attach(load_policy(SET | policy, game), LearnerContext([game], game.agents, updates=1))
    return learner


@pytest.mark.parametrize("nearest", [None, 1, 2])
def test_the_order_of_entities_changes_nothing_even_where_distances_tie(nearest):
    policy, targets = network(nearest=nearest), [(1, 0), (0, -1), (2, 2)]
    for order in permutations(targets):
        assert chances(policy, *order) == pytest.approx(chances(policy, *targets), abs=1e-6)
    assert chances(policy, (-1, 0), (0, 1), (2, 2)) != pytest.approx(chances(policy, *targets), abs=1e-3)


def test_a_thousand_entities_beyond_the_nearest_change_nothing():
    near, far = [(0.5, 0.1), (-0.2, 0.9)], np.random.default_rng(0).uniform(1, 9, (1000, 2))
    crowd = [*far[:500], *near, *far[500:]]
    assert chances(network(nearest=2), *crowd) == pytest.approx(chances(network(), *near), abs=1e-6)
    assert chances(network(), *crowd) != pytest.approx(chances(network(), *near), abs=1e-3)


def test_an_agent_that_sees_nothing_pools_zeros_and_has_a_finite_gradient():
    (attention,) = network().module.attention
    pooled = attention(Scene.of(torch.ones(1, 7), Pursuit().entities), torch.zeros(1, 3, dtype=torch.bool))
    pooled.sum().backward()
    assert not pooled[:, 16:].any()
    assert all(weight.grad.isfinite().all() for weight in attention.parameters())
    assert chances(network(nearest=0), (1, 2)) == pytest.approx(chances(network()), abs=1e-6)


@pytest.mark.parametrize("game", [Pursuit(targets=2), Aiming(targets=2)], ids=["listed", "continuous"])
def test_the_critics_attend_too(game):
    learner, seat = attached("set-sac", game, nearest=1), torch.zeros(4, dtype=torch.int64)
    features = torch.tensor([[1, 1, 0, 3, 3], [1, 3, 3, 1, 0], [1, 1, 0, -5, 2], [1, 0, 1, 3, 3.0]])
    action = torch.full((4, 1), 0.5) if game.box else seat
    q, v = learner.critic(features, seat, action), learner.build_value_network()(features, seat)[..., 0]
    for seen, reordered, far_moved, near_moved in [*q.tolist(), *v.tolist()]:
        assert seen == pytest.approx(reordered, abs=1e-5) == far_moved
        assert seen != pytest.approx(near_moved, abs=1e-3)
    assert not q[0].allclose(q[1])


def test_the_soft_equilibrium_of_resource():
    def values(p):  # of small and of large, when each of two others takes large with the chance p
        others = np.array([(1 - p) ** 2, 2 * p * (1 - p), p**2])
        return np.array([others @ [1 / 3, 1 / 2, 1], others @ [2, 1, 2 / 3]])

    alpha, game = build_learner("set-sac").entropy_coef, load_game("resource(players=3)")
    p = brentq(lambda p: expit(np.diff(values(p))[0] / alpha) - p, 0, 1)
    earned = [game.exact_metrics(lambda agent, views, x=x: [[1 - x, x]])["return"] for x in (p, 1)]
    assert [p, *earned] == pytest.approx([0.6618, 0.8776, 0.6667], abs=5e-5)


@pytest.mark.slow
def test_set_sac_reaches_it_and_crowds_one_resource_when_greedy(tmp_path):
    settings = {"evaluate.held_out": [], "updates": 60}
    run, game = sparring.train("resource-set-sac", out=tmp_path, settings=settings), load_game("resource")
    assert run.metrics["large"] == pytest.approx(0.6618, abs=0.03)
    assert run.metrics["return"] == pytest.approx(0.8776, abs=0.01)
    greedy = load_policy(f"{run.path}(temperature=0)", game)
    assert sparring.play(game, greedy, episodes=2).steps["reward"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_it_learns_among_two_targets_and_with_nearest_plays_among_fifty(tmp_path):
    learner = "set-sac(learning_rate=0.01, gradient_steps=10, batch_size=64)"
    run = sparring.train(recipe(Pursuit(targets=2), learner, policy=SET | {"nearest": 1}, updates=15), out=tmp_path)
    crowded = Pursuit(players=2, targets=1)
    greedy = load_policy(f"{run.path}(temperature=0)", crowded)
    far = np.random.default_rng(0).uniform(2, 3, (49, 2))
    for move, target in enumerate([(1, 0.2), (-0.2, 0.8), (-0.7, 0.1), (0.3, -1)]):
        assert chances(greedy, *far, target)[move] == 1
    assert len(sparring.play(crowded, greedy, episodes=2).steps) == 4


@pytest.mark.slow
def test_it_learns_continuous_actions(tmp_path):
    learner = "set-sac(learning_rate=0.003, gradient_steps=10, batch_size=64, entropy_coef=0.05)"
    policy = SET | {"hidden": [16, 32], "temperature": 0}
    settings = {"policy": policy, "updates": 35, "evaluate": {"every": 35, "episodes": 200}}
    run = sparring.train(recipe(Aiming(targets=1), learner, **settings), out=tmp_path)
    assert run.metrics["score"] > -0.03  # the best action that ignores the target gets -1/6


def refil_and_batch(weight=0.5):
    learner = attached(f"refil(weight={weight})", Pursuit(players=3, targets=2))
    for module in (learner.policy.module, learner.mix):
        randomised(module)
    steps = sparring.play(learner.context.games[0], learner.policy, episodes=8).steps
    batch = learner.transitions(learner.trajectories(steps))
    return learner, replace(batch, discount=batch.discount + 0.9, next_features=batch.features.flip(0))


def gradient(learner, batch):
    found = []
    learner.minimize = lambda optimizer, loss: found.extend(torch.autograd.grad(loss, optimizer.weights)) or 0.0
    learner.step(batch)
    return torch.cat([x.flatten() for x in found])


def test_without_its_weight_refil_has_the_gradient_of_qmix_with_the_same_networks():
    refil, batch = refil_and_batch(0)
    qmix = attached("qmix", refil.context.games[0])
    randomised(qmix.policy.module)
    qmix.mix = deepcopy(refil.mix)
    qmix.target_mix, qmix.optimizer = TargetNetwork(qmix.mix), qmix.adam(qmix.policy.module, qmix.mix)
    qmix.target_mix.load_state_dict(refil.target_mix.state_dict())
    expected = gradient(qmix, batch)
    assert_close(gradient(refil, batch), expected)
    assert not gradient(*refil_and_batch(0.5)).allclose(expected, rtol=0.01)


def test_the_imagined_total_mixes_both_halves_and_learns_the_usual_target():
    learner, batch = refil_and_batch(0.25)
    batch, same = batch.take([0]), torch.tensor([[[1, 0, 1, 0], [1, 0, 1, 0], [0, 1, 0, 0]]]).bool()
    learner.split = lambda steps: same
    with torch.no_grad():
        views, seat, action = batch.features[0], batch.seat[0], batch.action[0]
        b1, w2, v = learner.mix.layers(views, seat)[0].mean(0)[32:].split(32)

        def total(*masks):
            hidden = b1.clone()
            for mask in masks:
                q, w1 = (x(views, seat, mask)[0] for x in (learner.policy.module, learner.mix.layers))
                hidden += sum(q[agent, action[agent]] * w1[agent, :32].softmax(0) for agent in range(3))
            return (torch.nn.functional.elu(hidden) @ w2.softmax(0) + v).item()

        best = learner.policy.module(batch.next_features, batch.seat)[0, 0].argmax(-1)
        later = learner.target(batch.next_features, batch.seat)[0, :, range(3), best]
        y = (batch.reward.mean() + 0.9 * learner.target_mix(later, batch.next_features.flatten(1))).item()
        expected = 0.75 * (total(None) - y) ** 2 + 0.25 * (total(same[0], ~same[0]) - y) ** 2
    assert learner.step(batch)["loss"].item() == pytest.approx(expected, rel=1e-4)


def test_two_entities_share_a_side_two_times_in_three_and_all_sizes_are_as_likely():
    same = attached("refil", Pursuit(players=3, targets=2)).split(60_000)
    assert same.float().mean(0).flatten().tolist() == pytest.approx([2 / 3] * 12, abs=0.01)
    # Each size k of a side has the chance 1 / 6, and there are two sides, of which an agent is in one with k / 5.
    sizes = (same[:, 0].sum(1) + 1).bincount()[1:] / 60_000
    assert sizes.tolist() == pytest.approx([2 * k / 5 / 6 for k in range(1, 6)], abs=0.01)
    for first, second, places in [(0, 1, (2, 2)), (0, 2, (3, 2)), (1, 2, (3, 3))]:  # where each lists the other
        together = same[:, first, places[0]]
        assert together.equal(same[:, second, places[1]])
        assert (same[:, first, :2] == same[:, second, :2]).equal(together[:, None].expand(-1, 2))


def test_an_entity_of_the_other_side_leaves_the_own_side_value_unchanged():
    learner, batch = refil_and_batch()
    same, moved = learner.split(len(batch)), batch.features.clone()
    moved[..., 1:] += ~same.repeat_interleave(2, -1)
    own, other = (
        [learner.policy.module(x, batch.seat, mask) for x in (batch.features, moved)] for mask in (same, ~same)
    )
    assert_close(*own)
    assert not other[0].allclose(other[1], atol=1e-3)


def test_the_teams_value_never_falls_when_an_agents_rises():
    learner, batch = refil_and_batch()
    q = torch.randn(8, 3, generator=learner.rng).requires_grad_()
    learner.mix(q, batch.features.flatten(1)).sum().backward()
    assert (q.grad > 0).all()


@pytest.mark.slow
def test_refil_learns_each_agents_move_from_the_teams_reward(tmp_path):
    learner = "refil(learning_rate=0.005, gradient_steps=10, batch_size=64)"
    settings = {"policy": SET, "updates": 25, "episodes": 128, "evaluate": {"every": 25, "episodes": 500}}
    assert sparring.train(recipe(Pursuit(2, 2), learner, **settings), out=tmp_path).metrics["score"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["set-sac", "refil"])
def test_it_resumes_exactly(tmp_path, name):
    learner = f"{name}(gradient_steps=2, batch_size=8, warmup=0)"
    assert_resumes_exactly(tmp_path, recipe(Pursuit(2), learner, policy=SET | {"nearest": 2}, updates=4, episodes=4))


def with_entities(*entities):
    game = Pursuit(3)
    game.entities = entities
    return game


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"game": Arms()}, "gives all agents the same `entities`"),
        ({"game": with_entities(("self", 1, 1))}, "list the others"),
        ({"game": ["resource", "resource(players=4)"]}, "To train on several, use mra"),
        ({"game": ["resource", Pursuit()]}, "was made for the entities self"),
        ({"learner": "refil", "policy": "network"}, "Set policy=set-network"),
        ({"learner": "refil", "game": with_entities(("self", 1, 1), ("agents", 1, 2))}, "all 2 other agents"),
        ({"learner": "riql", "data": {"policy": "random", "episodes": 2}}, "learner.standardize=false"),
        ({"policy": SET | {"nearst": 2}}, "nearst"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe("resource", "set-sac", policy=SET, updates=1) | settings, out=tmp_path)
