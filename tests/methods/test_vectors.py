"""Vector rewards, `mo-mix`, `ma-usfa` and `dqn`."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, load_game, load_policy
from sparring.games.wrappers.weighted import Weighted, hypervolume, undominated
from tests.helpers import shortened
from tests.networks.teams import every_play, fitted, set_outputs, untrained
from tests.networks.toys import Arms, assert_resumes_exactly, recipe, trained

ADDS = np.array([(1, 0), (0.7, 0.7), (0, 1)])
VECTOR = {"kind": "vector-network", "hidden": [32]}
FALLING = {"start": 0.02, "end": 0}


@dataclass
class Adding(Arms):
    """Each of two agents adds a row of `ADDS` to the team's reward."""

    players: int = 2
    parts: str = "xy"

    def reward_terms(self, states, actions):
        return dict(zip(self.parts, ADDS[actions].sum(1, keepdims=True).repeat(2, 1).transpose(2, 0, 1), strict=False))

    def restore(self, features, global_features):
        return np.zeros((len(features), 1))


@dataclass
class Agreeing(Adding):
    pays: tuple = (0, 0)

    def reward_terms(self, states, actions):
        return {"a": actions == 0, "b": actions == 1, "agree": actions == actions[:, ::-1]}


class Forgetful(Adding):
    def reward_terms(self, states, actions):
        return {"x": states + actions}

    def restore(self, features, global_features):
        return np.ones((len(features), 1))


def only_a(view):
    return "a"


def only_b(view):
    return view.actions[-1]


only_a.pure = only_b.pure = True
COMPOSED = {"kind": "composed", "hidden": [16], "library": [f"{__name__}:only_a", f"{__name__}:only_b"]}


def weighted(base, **settings):
    return {"kind": "weighted", "base": base, **settings}


def agreeing(*bonuses, base=f"{__name__}:Agreeing"):
    return weighted(base, pooled=True, weights=[[[1, 0, c], [0, 1, c]] for c in bonuses])


def team_return(game, policy):
    [total] = set(sparring.play(game, policy, episodes=4).results["return"].reshape(-1, 2).sum(1).round(6))
    return total


def test_the_hypervolumes_by_hand():
    front = undominated(np.array([a + b for a, b in product(ADDS, ADDS)]))
    assert_allclose(front, [(0, 2), (0.7, 1.7), (1.4, 1.4), (1.7, 0.7), (2, 0)])
    assert (hypervolume(front), hypervolume(2 * ADDS)) == pytest.approx((2.38, 1.96))
    assert hypervolume(np.array([(2, 1, 1), (1, 2, 1), (1, 1, 2), (9, 9, -1)])) == 4


@pytest.mark.parametrize("per_agent", [False, True])
def test_weights_are_uniform_on_the_simplex(per_agent):
    game = Weighted(Agreeing(), per_agent=per_agent)
    weights = game.features(game.initial(np.arange(4000, dtype=np.uint64)))[..., 1:]
    assert_allclose(weights.sum(-1), 1)
    assert_allclose((weights > 0.5).mean(0), 0.25, atol=0.03)
    assert np.array_equal(weights[:, 0], weights[:, 1]) != per_agent


def test_the_games_own_weights_give_back_its_rewards():
    base, seeds = load_game("mini-gems"), np.arange(500, dtype=np.uint64)
    game, actions = Weighted(base, weights=[[1, 6]]), np.random.default_rng(0).integers(5, size=(500, 2))
    rewards = base.advance(base.initial(seeds), actions, seeds)[1]
    assert rewards.max() == 6
    assert_allclose(game.advance(game.initial(seeds), actions, seeds)[1], rewards)


@pytest.mark.parametrize("pooled", [False, True])
def test_it_passes_the_check(pooled):
    game = weighted("mini-gems(ticks=3)", pooled=pooled, per_agent=True)
    assert sparring.check(game, episodes=2).problems == []


def test_the_grid_under_the_best_play():
    def best(agent, views):
        return [np.eye(3)[(ADDS @ view.features[1:] + [0, 1e-9, 0]).argmax()] for view in views]

    metrics = Weighted(Adding()).exact_metrics(best)
    front = [[metrics[f"front/{i}/{part}"] for part in "xy"] for i in range(3)]
    assert_allclose(front, [(0, 2), (1.4, 1.4), (2, 0)])
    assert metrics["hypervolume"] == pytest.approx(1.96)
    assert metrics["score"] == pytest.approx((2 * (2 + 1.8 + 1.6) + 5 * 1.4) / 11)
    assert Weighted(Adding(), reference=1).exact_metrics(best)["hypervolume"] == pytest.approx(0.16)


@pytest.mark.parametrize("mixer", ["sum", pytest.param("monotone", marks=pytest.mark.slow)])
def test_mo_mix_finds_the_best_total_for_each_weight(tmp_path, mixer):
    learner = {"kind": "mo-mix", "mixer": mixer, "epsilon": 1, "learning_rate": FALLING, "batch_size": 64}
    settings = {"policy": VECTOR, "updates": 3 if mixer == "sum" else 12, "episodes": 256, "evaluate": {"every": 99}}
    run = sparring.train(recipe(weighted(f"{__name__}:Adding", grid=5), learner, **settings), out=tmp_path)
    assert run.metrics["hypervolume"] == pytest.approx(1.96)
    assert run.metrics["score"] == pytest.approx((2 + 1.6 + 1.4) / 3)
    game = Weighted(Adding(), weights=[[0.85, 0.15]])
    assert set(sparring.play(game, load_policy(run.path), episodes=2).steps["action"]) == {"a"}


def test_with_one_objective_mo_mix_is_qmix(tmp_path):
    game, weights = weighted(f"{__name__}:Adding(parts=x, terminates=false, ticks=3)"), []
    for kind, policy in (("qmix", "network"), ("mo-mix", "vector-network")):
        learner = {"kind": kind, "gradient_steps": 3, "n_step": 2}
        found = trained(tmp_path / kind, game, learner, policy={"kind": policy, "hidden": [8]}, updates=2, episodes=8)
        weights.append(torch.cat([x.flatten() for x in (*found.policy.module.parameters(), *found.mix.parameters())]))
    assert torch.equal(*weights)


@pytest.mark.parametrize(("terminates", "y"), [(True, [1.7, 0.7]), (False, [1.7 + 20, 0.7 + 2])])
def test_the_vector_target(tmp_path, terminates, y):
    """They play a and b. Next, c is illegal, and the weights prefer b, which the target values at (20, 2) each."""
    game = Weighted(Adding(terminates=terminates), weights=[[0.2, 0.8]])
    data = sparring.Steps([row | {"next_legal": ["a", "b"]} for row in every_play(game).rows()[2:4]])
    learner = untrained(tmp_path, game, {"kind": "mo-mix", "mixer": "sum", "gamma": 0.5}, data, 1, policy=VECTOR)
    set_outputs(learner.policy.module, [[[3, 1, 9]], [[0, 1, 9]]])
    set_outputs(learner.target.copy, [[[30, 20, 40]], [[3, 2, 4]]])
    assert learner.step(learner.logged)["loss"].item() == pytest.approx(np.square(np.subtract([4, 1], y)).sum())


def test_the_rules_on_learnt_successor_features(tmp_path):
    learner = {"kind": "ma-usfa", "learning_rate": FALLING, "batch_size": 32, "gradient_steps": 30}
    run = sparring.train(recipe(agreeing(0, 1), learner, policy=COMPOSED, updates=4, episodes=32), out=tmp_path).path
    psi = load_policy(run, agreeing(0)).module.successors(torch.ones(1, 8))[0]
    assert_allclose(psi.detach(), [[[1, 0, 1], [0, 1, 1]]] * 2, atol=0.05)
    assert [team_return(agreeing(1), entry) for entry in (only_a, only_b)] == [3, 3]
    for rule, totals in (("independent", [2, 2]), ("synchronized", [1, 3]), ("composer", [2, 2])):  # as yet untrained
        assert [team_return(agreeing(c), f"{run}(rule={rule})") for c in (0, 1)] == totals


@pytest.mark.slow
def test_one_composer_earns_the_best_under_both_weights(tmp_path):
    learner = {"kind": "ma-usfa", "successor_updates": 4, "epsilon": 0.3, "buffer": 128, "batch_size": 64}
    learner |= {"learning_rate": {"start": 0.01, "end": 0}, "gradient_steps": 20}
    run = sparring.train(recipe(agreeing(0, 1), learner, policy=COMPOSED, updates=30), out=tmp_path).path
    assert [team_return(agreeing(c), str(run)) for c in (0, 1)] == [2, 3]


@pytest.mark.slow
def test_successor_features_are_bootstrapped_on_truncation(tmp_path):
    game, policy = agreeing(1, base=f"{__name__}:Agreeing(terminates=false)"), COMPOSED | {"rule": "independent"}
    learner = {"kind": "ma-usfa", "gamma": 0.5, "target_rate": 0.5, "learning_rate": FALLING, "batch_size": 32}
    found = trained(tmp_path, game, learner | {"successor_updates": 1}, policy=policy, updates=6)
    assert_allclose(
        found.policy.module.successors(torch.ones(1, 8))[0].detach(), [[[2, 0, 2], [0, 2, 2]]] * 2, atol=0.05
    )


@pytest.mark.slow
def test_a_library_of_runs_plays_as_they_do(tmp_path):
    learner = {"kind": "dqn", "epsilon": 1, "learning_rate": 0.02, "gradient_steps": 20}
    runs = [tmp_path / "a", tmp_path / "b"]
    for run, pays in zip(runs, [(1, 0), (0, 1)], strict=True):
        sparring.train(recipe(Agreeing(pays=pays), learner, updates=1), out=run)
    policy = COMPOSED | {"library": [*map(str, runs)], "rule": "synchronized"}
    learner = {"kind": "ma-usfa", "learning_rate": FALLING, "batch_size": 32}
    run = sparring.train(recipe(agreeing(1), learner, policy=policy, updates=4), out=tmp_path / "both").path
    for weights, move in (([1, 0, 0], "a"), ([0, 1, 0], "b")):  # which it has never met
        game = Weighted(Agreeing(), weights=[weights], pooled=True)
        assert set(sparring.play(game, str(run), episodes=2).steps["action"]) == {move}


def test_the_correction_is_bounded_and_the_shares_sum_to_the_agents():
    module = load_policy(COMPOSED, agreeing(1)).module
    set_outputs(module.psi, [1, 0, 1, 0, 1, 1])
    set_outputs(module.learned[1], [-50, 50])
    set_outputs(module.learned[2], [np.log(3), 0])
    values = module(torch.tensor([[1.0, 1, 0, 1, 1, 0, 1, 1]] * 2), torch.arange(2))[0]
    assert_allclose(values.detach(), [[1.5 * (2 - 4), 1.5 * (1 + 4)], [0.5 * (1 - 4), 0.5 * (2 + 4)]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"), [("mini-gems-mo-mix", {}), ("mini-gems-ma-usfa", {"learner.successor_updates": 1})]
)
def test_they_resume_exactly(tmp_path, name, settings):
    assert_resumes_exactly(tmp_path, name, shortened(name) | {"updates": 4, "game.episodes": 1} | settings)


@pytest.mark.parametrize(("terminates", "values"), [(True, [1, 0, -1]), (False, [2, 1, 0])])
@pytest.mark.parametrize("players", [1, 2])
def test_under_dqn_each_agent_learns_the_values_of_its_own_reward(tmp_path, players, terminates, values):
    game = Arms(terminates=terminates, players=players)
    learner = fitted(tmp_path, game, {"kind": "dqn", "gamma": 0.5}, every_play(game), 150)
    found = learner.policy.module(torch.ones(players, 1), torch.arange(players))[0]
    assert_allclose(found.detach(), [values] * players, atol=0.02)


def test_under_dqn_agents_may_take_turns(tmp_path):
    settings = recipe("kuhn", {"kind": "dqn", "gradient_steps": 1}, updates=1, episodes=8)
    assert sparring.train(settings, out=tmp_path).metrics["loss"] > 0


@pytest.mark.parametrize(
    ("game", "policy", "learner", "message"),
    [
        ("weighted:trap", VECTOR, "mo-mix", "reward_terms and restore"),
        ("weighted(base=mini-gems, weights=[[1, 2, 3]])", VECTOR, "mo-mix", "own_gem, purple: one list"),
        ("weighted(base=mini-gems, weights=[[1, 2]], per_agent=true)", VECTOR, "mo-mix", "are for drawn weights"),
        ("trap", VECTOR, "mo-mix", "game=weighted"),
        (agreeing(1), "network", "mo-mix", "policy=vector-network"),
        (agreeing(1), VECTOR, "mo-mix", "the same weights"),
        (agreeing(1), VECTOR, "qmix", "learner=mo-mix"),
        (agreeing(1) | {"pooled": False}, COMPOSED, "ma-usfa", "pooled=true"),
        (agreeing(1), COMPOSED | {"library": ["random", "trainable-table"]}, "ma-usfa", "from features"),
        (agreeing(1), COMPOSED | {"seat_input": False}, "ma-usfa", "seat_input"),
        (agreeing(1), COMPOSED, "ma-usfa(n_step=2)", "n_step"),
        (weighted(f"{__name__}:Forgetful"), VECTOR, "mo-mix", "not the weighted parts"),
    ],
)
def test_refusals(tmp_path, game, policy, learner, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, policy=policy, updates=1, episodes=2), out=tmp_path)
