from functools import partial
from math import comb, cos, inf, pi
from statistics import NormalDist

import numpy as np
import pytest
import torch

import sparring
from sparring import Request, SparringError, Steps
from sparring.games.matrix.diagnostic import TwoModes
from sparring.learn import safety_offset
from sparring.learn.algorithms.offline.ofql import jump, mean_velocity_and_target
from sparring.policies import Critics, Situations
from tests.networks.test_iql import pulls
from tests.networks.toys import ONE_STATE, Arms, Parabola, assert_resumes_exactly, recipe, trained

CHOOSING, FLOW = {"kind": "choosing-network", "hidden": [16]}, {"kind": "flow-network", "hidden": [16]}
QUICK = {"learning_rate": {"start": 0.03, "end": 0.001}, "target_rate": 0.5, "batch_size": 64, "gradient_steps": 25}
MEAN, STD = 0.2, 0.3
NORMAL = pulls([([NormalDist(MEAN, STD).inv_cdf((rank + 0.5) / 100)], 0) for rank in range(100)])


class RiskyGap(TwoModes):
    """The gap on the right pays 2, and is unsafe."""

    def pay(self, actions):
        return super().pay(actions) * (1.0 + (actions[..., 0] > 0))


def risky_log(seed=0, episodes=400):
    """Of `RiskyGap`, aiming at each gap in turn."""
    moves = np.random.default_rng(seed).normal(np.resize([-0.5, 0.5], episodes), 0.05)
    rows = pulls([([move], pay) for move, pay in zip(moves, RiskyGap().pay(moves[:, None]), strict=True)])
    return [row | {"margin": 1.0 if row["reward"] == 2 else -1.0} for row in rows]


def exact_velocity(x, r, t, mean=MEAN, std=STD):
    """The mean velocity of the flow between normal actions and noise."""
    ratio = (((1 - r) ** 2 * std**2 + r**2) / ((1 - t) ** 2 * std**2 + t**2)) ** 0.5
    return (x - (1 - r) * mean - ratio * (x - (1 - t) * mean)) / (t - r)


def points(*values):
    return [torch.tensor([[value]], dtype=torch.float64) for value in values]


def chances(policy, game):
    agent = game.agents[0]
    request = Request(agent=agent, view=game.start(0).view(agent), seed=0)
    return sparring.load_policy(policy, game).probabilities([request])[0]


def moves_of(game, policy, episodes=400):
    return np.array([move for [move] in sparring.play(game, policy, episodes=episodes).steps["action"]])


def test_the_exact_flow_is_its_own_target():
    assert exact_velocity(*points(1, 0, 1)).item() == pytest.approx(0.5)
    velocity, target = mean_velocity_and_target(exact_velocity, *points(1, 0, 0.5, 1.3028))
    assert [velocity.item(), target.item()] == pytest.approx([0.5655, 0.5655], abs=1e-4)
    assert (1.3028 - target.item()) / 0.5 == pytest.approx(1.4744, abs=2e-4)
    assert 1 - target.item() == pytest.approx(0.4345, abs=1e-4)  # the target of meanflow-ql


def test_two_exact_jumps_make_a_long_one():
    halfway = jump(exact_velocity, *points(1, 0.5, 1))
    assert halfway.item() == pytest.approx(0.6220, abs=1e-4)
    assert jump(exact_velocity, halfway, *points(0, 0.5)).item() == pytest.approx(0.5)
    assert jump(exact_velocity, *points(1, 0, 1)).item() == pytest.approx(0.5)


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    log = pulls([([move], 0) for move in np.linspace(-1, 1, 9)])
    path = tmp_path_factory.mktemp("ofql")
    return trained(path, Parabola(), "ofql(times=uniform)", data={"path": log}, policy=CHOOSING, updates=0)


def probed(learner, u, **settings):
    """The cloning term for this u, with the logged actions and the arguments of its last call."""
    calls, batch = [], learner.batch().map(lambda x: x.double() if x.is_floating_point() else x)
    vars(learner).update(settings)

    def noted(*arguments):
        calls.append([torch.func.debug_unwrap(x).detach() for x in arguments])
        return u(*arguments)

    return learner.cloning_loss(noted, batch).item(), batch.action, *calls[-1]


def test_the_term_of_ofql(untrained):
    """u = x r + t^2 has the derivative v r + 2 t."""
    loss, a, x, r, t = probed(untrained, lambda x, r, t: x * r + t**2, cloning="mean-velocity", anchor=0.25, power=1)
    v = (x - a) / t
    error = (x * r + t**2 - v + (t - r) * (v * r + 2 * t)) ** 2
    assert loss == pytest.approx((error / (error + 1e-3)).mean().item(), rel=1e-4)
    assert (r <= t).all()
    assert (r == t).float().mean().item() == pytest.approx(0.25, abs=0.08)


def test_the_term_of_meanflow_ql(untrained):
    """g = 3 x t has the derivative 3 (v t + x)."""
    loss, a, x, r, t = probed(untrained, lambda x, r, t: x - 3 * x * t, cloning="direct", power=0.2)
    v = (x - a) / t
    target = x + (t - 1) * v - t * 3 * (v * t + x)
    error = (3 * x * t - target.clamp(-5, 5)) ** 2
    assert loss == pytest.approx((error * (error + 1e-4) ** -0.2).mean().item(), rel=1e-4)
    assert target.abs().max() > 5
    assert not r.any()


def test_the_terms_of_bfq(untrained):
    def still(x, r, t):
        return 0 * x

    long_jumps = [probed(untrained, u, cloning="bootstrap", anchor=0, power=0)[0] for u in (exact_velocity, still)]
    assert long_jumps == pytest.approx([0, 0], abs=1e-10)  # so without an anchor it may collapse
    assert probed(untrained, lambda x, r, t: x)[0] > 1e-4
    loss, a, x, r, t = probed(untrained, still, anchor=1)
    assert loss == pytest.approx(((x - a) / t).square().mean().item(), rel=1e-4)
    assert 0 <= (t - r).min() < (t - r).max() <= 1.001e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "activation", "steps"),
    [
        ("ofql(learning_rate=0.02, power=0, times=uniform)", "silu", 1500),
        ("meanflow-ql(learning_rate=0.02)", "silu", 800),
        ("bfq(learning_rate=0.01)", "relu", 3000),
        ("idql(learning_rate=0.02, flow_steps=50)", "silu", 800),
    ],
)
def test_a_clone_of_normal_actions_maps_noise_onto_them(tmp_path, kind, activation, steps):
    policy = CHOOSING | {"hidden": [32, 32], "activation": activation}
    learner = trained(tmp_path, Parabola(), kind, data={"path": NORMAL}, policy=policy, updates=0)
    policy, optimizer = learner.policy, learner.adam(learner.policy.module)
    for step in range(steps):
        batch = learner.batch()
        u = partial(policy.velocity, batch.features, batch.seat)
        loss = learner.imitation_loss(batch).mean() if "idql" in kind else learner.cloning_loss(u, batch)
        learner.minimize(optimizer, loss, (1 + cos(pi * step / steps)) / 2)
    moves = policy.generate(torch.ones(3, 1), torch.zeros(3, dtype=torch.int64), torch.tensor([[-1.0], [0], [1]]))
    assert moves[:, 0].tolist() == pytest.approx([MEAN - STD, MEAN, MEAN + STD], abs=0.06)


@pytest.mark.slow
def test_the_term_of_ofql_finds_the_normal_flow_among_all_such(tmp_path):
    """With the default settings an MLP gets only to a std of about 0.2. This shows that the term is not biased."""
    learner = trained(tmp_path, Parabola(), "ofql(batch_size=2048)", data={"path": NORMAL}, policy=CHOOSING, updates=0)
    weights = torch.nn.Parameter(torch.tensor([0.0, 1.0], dtype=torch.float64))
    optimizer = learner.adam(torch.nn.ParameterList([weights]))
    for step in range(400):
        loss = learner.cloning_loss(
            lambda x, r, t: exact_velocity(x.double(), r.double() - 1e-6, t.double(), *weights), learner.batch()
        )
        learner.minimize(optimizer, loss, 100 * (1 - step / 400) ** 2)
    assert weights.tolist() == pytest.approx([MEAN, STD], abs=0.03)


@pytest.mark.slow
def test_the_q_term_moves_the_flow_to_the_best_action(tmp_path):
    """The log is centred on 0, and 0.3 is best."""
    learner, data = QUICK | {"kind": "meanflow-ql", "q_coef": 10}, {"policy": "random", "episodes": 200}
    trained(tmp_path, Parabola(), learner, data=data, policy=CHOOSING, updates=10)
    assert abs(moves_of(Parabola(), f"{tmp_path}(candidates=1)") - 0.3).mean() < 0.12


def weighted_chance(n):
    """Of the better of two equally frequent actions, when n candidates get the weights 0.7 and 0.3."""
    return sum(comb(n, k) / 2**n * 0.7 * k / (0.7 * k + 0.3 * (n - k)) for k in range(n + 1))


@pytest.mark.parametrize(
    ("pick", "candidates", "chance"),
    [
        ("best", 1, 0.5),
        ("best", 3, 7 / 8),
        ("softmax", 2, 0.25 + 0.5 / (1 + np.exp(-1))),
        ("expectile", 2, weighted_chance(2)),
        ("expectile", 64, 0.6974),
    ],
)
def test_the_choice_among_points(pick, candidates, chance):
    """Half of the candidates are worth 1, and the others 0."""
    assert weighted_chance(64) == pytest.approx(0.6974, abs=1e-4)
    policy, rows = sparring.load_policy(CHOOSING | {"pick": pick, "candidates": candidates}, Parabola()), 8000
    policy.generate = lambda features, seat, noise: noise.sign()
    policy.critics = Critics(
        lambda features, seat, action: action.T.relu(), lambda features, seat: 0.7 * features[None], None, expectile=0.7
    )
    seeds, features = np.arange(rows, dtype=np.uint64), np.ones((rows, 1), np.float32)
    moves, _ = policy.act_on(
        Situations(policy.layout, np.zeros(rows, int), features, np.ones((rows, 0), bool), seeds, seeds)
    )
    assert (moves > 0).mean() == pytest.approx(chance, abs=0.015)


class NoFirstArm(Arms):
    def legal(self, states):
        return super().legal(states) & [False, True, True]


def test_idql_weights_listed_actions_exactly(tmp_path):
    """The first arm pays 1, the second 0, and the log never pulls the third."""
    game, log = Arms(pays=(1.0, 0.0, 9.0)), pulls([("a", 1), ("b", 0)])
    learner = QUICK | {"kind": "idql", "batch_size": 512, "learning_rate": {"start": 0.05, "end": 0}}
    learner = trained(tmp_path, game, learner, data={"path": log}, policy=CHOOSING, updates=6)
    assert learner.value(*ONE_STATE).item() == pytest.approx(0.7, abs=0.02)
    answers = {"pick=expectile": 0.7, "pick=softmax": 0.7311, "candidates=1": 0.5, "candidates=3": 7 / 8}
    for setting, chance in answers.items():
        assert chances(f"{tmp_path}({setting})", game) == pytest.approx([chance, 1 - chance, 0], abs=0.015)
    for pick in ("best", "softmax", "expectile"):
        assert "a" not in sparring.play(NoFirstArm(), f"{tmp_path}(pick={pick})", episodes=50).steps["action"]


@pytest.mark.slow
def test_idql_takes_the_better_mode_of_its_flow(tmp_path):
    learner = QUICK | {"kind": "idql", "batch_size": 256, "learning_rate": {"start": 0.02, "end": 0}}
    policy = CHOOSING | {"hidden": [32, 32]}
    trained(tmp_path, RiskyGap(), learner, data={"path": risky_log()}, policy=policy, updates=16)
    for setting, chance in {"candidates=1": 0.5, "pick=expectile": 0.7, "pick=best": 1}.items():
        assert (moves_of(RiskyGap(), f"{tmp_path}({setting})", 1000) > 0).mean() == pytest.approx(chance, abs=0.07)


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
@pytest.mark.parametrize(("kind", "policy"), [("bfq", CHOOSING), ("safe-fql(flow_steps=1)", FLOW)])
def test_they_bootstrap_only_on_truncation(tmp_path, kind, policy, end, value):
    log = pulls([([move], 1) for move in np.linspace(-1, 1, 9)], margin=-1.0, **{end: True})
    learner = QUICK | {"kind": kind, "gamma": 0.5}
    critic = trained(tmp_path, None, learner, data={"path": log}, policy=policy, updates=3).critic
    assert critic(*ONE_STATE, torch.zeros(1, 1)).mean().item() == pytest.approx(value, rel=0.05)


@pytest.mark.slow
def test_the_start_of_a_forced_chain_is_already_unsafe(tmp_path):
    states, learner = torch.eye(3), QUICK | {"kind": "safe-fql", "gamma": 0.9, "flow_steps": 1}
    learner |= {"learning_rate": {"start": 0.01, "end": 0}}
    log = [
        {"episode": episode, "features": state, "action": [move], "reward": 1.0, "margin": margin}
        for episode, move in enumerate([-0.5, 0.5])
        for state, margin in zip(states.tolist(), [-1, -1, 1], strict=True)
    ]
    critics = trained(tmp_path, None, learner, data={"path": log}, policy=FLOW, updates=20).policy.critics
    assert critics.v(states, torch.zeros(3)).flatten().tolist() == pytest.approx([0.62, 0.8, 1], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("clone_safe", "least", "most"), [(True, 0.95, 1), (False, 0, 0.6)])
def test_safe_fql_leaves_the_better_gap_alone(tmp_path, clone_safe, least, most):
    """If the flow keeps the unsafe mode, that half of the actions stops where safety begins, in the wall."""
    settings = {"data": {"path": risky_log()}, "learner.clone_safe": clone_safe, "evaluate.every": 0}
    sparring.train("two-modes-safe-fql", out=tmp_path, settings=settings)
    steps = sparring.play(RiskyGap(), tmp_path, episodes=400).steps
    assert steps["reward"].max() == 1
    assert least <= steps["reward"].mean() <= most
    assert steps["safety_value"] == pytest.approx(-0.8, abs=0.1)  # the 0.1 expectile of -1 and 1
    assert safety_offset(steps.with_columns({"margin": np.full(400, -1.0)})) == pytest.approx(-0.2, abs=0.1)


def scored(scores):
    """Episodes of three rows, in which the worst margin exceeds the first safety value by these scores."""
    return Steps(
        [
            {"episode": episode, "turn": turn, "reward": 0.0, "margin": score + 1 - lower, "safety_value": 1.0 + turn}
            for episode, score in enumerate(scores)
            for turn, lower in [(2, 3.0), (0, 1.0), (1, 0.0)]
        ]
    )


def test_the_offset_is_the_95th_of_99_scores_and_so_covers_95_in_100():
    scores = np.random.default_rng(0).permutation(100) + 1.0
    assert safety_offset(scored(scores[scores < 100]), 0.05) == 95
    steps = scored(scores)
    assert sum(x <= safety_offset(steps.take(steps["episode"] != i)) for i, x in enumerate(scores)) == 95


def test_too_few_episodes_promise_nothing():
    assert [safety_offset(scored(range(1, n + 1))) for n in (18, 19)] == [inf, 19]
    with pytest.raises(SparringError, match="a finite safety_value"):
        safety_offset(scored([1]).without("safety_value"))
    with pytest.raises(SparringError, match="between 0 and 1"):
        safety_offset(scored([1]), 1)


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["meanflow-ql", "bfq", "idql(standardize=true, critics=3)"])
def test_the_variants_without_a_recipe_resume_exactly(tmp_path, learner):
    settings = {"policy": CHOOSING, "data": {"policy": "random", "episodes": 8}, "updates": 4}
    learner = {"kind": learner, "gradient_steps": 3, "batch_size": 16}
    assert_resumes_exactly(tmp_path, recipe("two-modes", learner, **settings, evaluate={"every": 1, "episodes": 4}))


HELD_OUT = {"data": {"policy": "random", "episodes": 4, "held_out": 0.5}}


@pytest.mark.parametrize(
    ("game", "learner", "settings", "message"),
    [
        (Parabola(), "ofql", {"policy": FLOW}, "Set policy=choosing-network"),
        (Parabola(), "fql", {}, "Set policy=flow-network"),
        (Arms(), "ofql", {}, "these are listed"),
        (Arms(), "iql", {}, "has no likelihood to learn by"),
        (Arms(), "idql(flow_steps=3)", {}, "Leave out learner.flow_steps"),
        (Arms(), "idql", {"policy": CHOOSING | {"pick": "softmax", "candidates": 2}}, "weights listed actions exactly"),
        (Arms(), "idql", HELD_OUT, "Set data.held_out=0"),
        (Parabola(), "ofql", HELD_OUT, "Set data.held_out=0"),
        (Parabola(), "ofql", {"policy": CHOOSING | {"pick": "expectile"}}, "Only idql learns the V"),
        (Parabola(), "meanflow-ql(anchor=1)", {}, "Leave out learner.anchor"),
        (Parabola(), "safe-fql", {"policy": FLOW}, "needs a finite margin in every row"),
        (Parabola(), "bfq(max_value=1e-6)", {}, "diverged"),
    ],
)
def test_what_does_not_go_together(tmp_path, game, learner, settings, message):
    usual = {"policy": CHOOSING, "data": {"policy": "random", "episodes": 4}}
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, learner, **usual | settings), out=tmp_path)
