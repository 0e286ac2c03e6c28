"""MAMQL and MA-AIRL, and the reward that they leave in a run's folder."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.optimize import fsolve
from scipy.special import softmax

import sparring
from sparring import SparringError, load_policy
from sparring.learn.algorithms.imitation.ma_airl import discriminator_loss
from sparring.learn.algorithms.imitation.mamql import critic_loss, reward_loss
from sparring.policies.network.distributions import gather_action
from sparring.runs import Run
from tests.helpers import reference_cases
from tests.networks.toys import ONE_STATE, Arms, Parabola, recipe, trained

SHARES = np.array([0.7, 0.2, 0.1])
QUICK = {"learning_rate": {"start": 0.1, "end": 0.005}, "l2": 0.0, "batch_size": 512, "gradient_steps": 10}
LINEAR = {"kind": "network", "hidden": []}


def shown(moves="aaaaaaabbc", **columns):
    """Demonstrations of one action each, without rewards."""
    return [{"episode": i, "features": [1.0], "action": move, **columns} for i, move in enumerate(moves)]


def ending(terminates):
    return {"terminated": True} if terminates else {"truncated": True, "next_features": [1.0]}


def q_of(learner):
    return learner.policy.module(*ONE_STATE)[0, 0].detach()


@pytest.mark.parametrize("name", ["mamql", "iq-learn"])
def test_the_authors_losses(name):
    for case in reference_cases(f"imitation/{name}"):
        given, settings = case["input"], dict(case["params"])
        given.setdefault("rollout_action", [0] * len(given["rollout_q"]))
        names = ("q", "next_q", "action", "terminated")
        q, after, action, ended = (torch.tensor(given[f"expert_{x}"] + given[f"rollout_{x}"]) for x in names)
        later = settings.pop("gamma") * ~ended * after.logsumexp(-1)
        loss = critic_loss(
            gather_action(q, action) - later, q.logsumexp(-1) - later, len(given["expert_q"]), **settings
        )
        assert loss.item() == pytest.approx(case["expected"]["loss"], rel=1e-5)


def test_each_term_reads_its_own_rows():
    r, w = torch.tensor([1.0, 3.0]), torch.tensor([10.0, 20.0])
    assert critic_loss(r, w, 1, 0.5, "rollout", "expert") == -1 + 20 + 0.5 * 1
    assert critic_loss(r, w, 1, 0.5, "both", "both") == -1 + 15 + 0.5 * 5
    assert critic_loss(r, w, 1, 0.5, "expert", "rollout") == -1 + 10 + 0.5 * 9


def test_offline_and_without_the_penalty_it_is_cloning():
    generator = torch.Generator().manual_seed(0)
    q, later, action = torch.randn(6, 4, generator=generator), torch.randn(6, generator=generator), torch.arange(6) % 4
    loss = critic_loss(gather_action(q, action) - later, q.logsumexp(-1) - later, 6, 0.0, "expert", "expert")
    assert loss.item() == pytest.approx(torch.nn.functional.cross_entropy(q, action).item())


@pytest.mark.parametrize("terminates", [True, False])
def test_the_one_step_optimum_bootstraps_only_on_truncation(tmp_path, terminates):
    """The implied rewards r are the same either way. After truncation Q = r + V / 2, so V / 2 = logsumexp r."""
    learner = {"kind": "iq-learn", "gamma": 0.5, "reward_penalty": 0.25, "rationality": 2, "batch_size": 10}
    learner |= {"learning_rate": 0.05, "l2": 0.0}
    learner = trained(tmp_path, None, learner, data=shown(**ending(terminates)), policy=LINEAR, updates=0)
    for _ in range(130):
        learner.step(learner.logged)
    r, table = np.array([0.3052, -0.5421, -1.0523]), learner.recovered().table
    assert q_of(learner).tolist() == pytest.approx(r + (0 if terminates else np.log(np.exp(r).sum())), abs=0.01)
    assert table["probability"] == pytest.approx([0.5932, 0.2542, 0.1526], abs=0.002)
    assert table["reward"] == pytest.approx(r / 1.25 / 2, abs=0.01)
    assert (table["action"].tolist(), table["chosen"].tolist(), table["visits"][0]) == ([*"abc"], [7, 2, 1], 10)


def test_the_stable_form_also_penalises_the_rewards_of_its_own_play(tmp_path):
    def slope(q):
        return (policy := np.exp(q) / np.exp(q).sum()) - SHARES + 0.5 * (SHARES + policy) * q

    learner = QUICK | {"kind": "mamql", "chi2": 0.5, "buffer": 900}
    learner = trained(tmp_path, Arms(), learner, data=shown(), policy=LINEAR, updates=6, episodes=300)
    assert q_of(learner).tolist() == pytest.approx(fsolve(slope, np.zeros(3)), abs=0.06)


def test_a_reward_over_joint_actions_would_fit_no_better():
    """Least squares over the other agent's three moves, with the sum over them taken exactly."""
    implied, penalty = np.array([1.0, 4.0, -2.0]), 0.5
    design = np.vstack([np.tile(SHARES, (3, 1)) / 3**0.5, np.diag((penalty * SHARES) ** 0.5)])
    joint, [least], *_ = np.linalg.lstsq(design, np.r_[implied / 3**0.5, 0, 0, 0])
    assert joint == pytest.approx([implied.mean() / 1.5] * 3)
    assert reward_loss(torch.tensor(joint), torch.tensor(implied), penalty).item() == pytest.approx(least)


def test_the_discriminator_sets_f_against_the_policy():
    f, logprob = torch.tensor([0.6, 0.1]).log(), torch.tensor([0.2, 0.3]).log()
    assert discriminator_loss(f, logprob, 1).item() == pytest.approx(-np.log(0.6 / 0.8 * 0.3 / 0.4) / 2)


def test_airl_learns_the_demonstrators_preferences(tmp_path):
    learner = QUICK | {"kind": "ma-airl", "discriminator_rate": 0.3, "buffer": 200}
    learner = trained(tmp_path, Arms(), learner, data=shown(), policy=LINEAR, updates=14, episodes=200)
    table = learner.recovered().table
    assert table["probability"] == pytest.approx(SHARES, abs=0.05)
    assert softmax(table["reward"]) == pytest.approx(SHARES, abs=0.05)


@pytest.mark.parametrize(("terminates", "f", "later"), [(True, 3 - 2, 0), (False, 3 + 1 - 2, (4 + np.log(3)) / 2)])
def test_airl_bootstraps_only_on_truncation(tmp_path, terminates, f, later):
    learner = {"kind": "ma-airl", "gamma": 0.5, "batch_size": 5, "target_every": 1}
    learner = trained(tmp_path, Arms(), learner, data=shown(**ending(terminates)), policy=LINEAR, updates=0)
    for module, value in {learner.policy.module: 0, learner.potential: 2, learner.reward: 3, learner.target: 4}.items():
        for weight in module.parameters():
            weight.data.fill_(value / 2)
    learner.steps_taken = 0
    assert learner.shaped_reward(learner.logged).tolist() == [f] * 10
    assert learner.step(learner.logged)["value_loss"].item() == pytest.approx((f + later) ** 2 / 2)
    assert learner.target(*ONE_STATE)[0, 0].tolist() == q_of(learner).tolist()


@pytest.mark.parametrize("kind", ["mamql", "ma-airl"])
def test_logged_rewards_are_never_read(tmp_path, kind):
    settings = {"updates": 1, "episodes": 4}
    runs = [
        trained(tmp_path, Arms(pays=(pay, 0, 0)), {"kind": kind, "gradient_steps": 2}, data=data, **settings)
        for pay, data in ((1, shown()), (9, shown(reward=5.0)))
    ]
    assert q_of(runs[0]).tolist() == q_of(runs[1]).tolist()


def test_a_diverging_run_stops_and_keeps_its_checkpoint(tmp_path):
    """An action that only the learner makes is not bounded by the released loss."""
    learner = {"kind": "mamql-released", "learning_rate": 1.0, "max_value": 20, "gradient_steps": 10}
    with pytest.raises(SparringError, match=r"diverged.*What was saved stands"):
        sparring.train(recipe(Arms(), learner, data=shown("a")), out=tmp_path)
    assert load_policy(tmp_path, Arms())


def test_with_patience_the_reward_is_that_of_the_best_checkpoint(tmp_path):
    data = [row | {"features": np.eye(12)[i].tolist()} for i, row in enumerate(shown("abcabcabcabc"))]
    learner, data = {"kind": "iq-learn", "gradient_steps": 5}, {"path": data, "held_out": 0.3, "patience": 2}
    run = Run(sparring.train(recipe(None, learner, data=data, evaluate={"every": 1}), out=tmp_path / "long").path)
    (table, about), best = run.read_reward(), run.checkpoint("best").update
    assert about["update"] == best < run.checkpoint().update
    short = sparring.train(recipe(None, learner, data=data | {"patience": 0}, updates=best), out=tmp_path / "short")
    assert Run(short.path).read_reward()[0].rows() == table.rows()
    assert len(table) == 8 * 3
    assert "logged_reward" not in table


@dataclass
class Choosy(Arms):
    players: int = 2

    def legal(self, states):
        return np.tile([[True, True, True], [True, False, True]], (len(states), 1, 1))

    def describe(self, state, seat):
        return "<script>"


def test_the_report_shows_each_roles_reward_and_what_is_not_identified(tmp_path):
    learner, data = {"kind": "mamql", "gradient_steps": 1}, {"policy": "random", "episodes": 20}
    settings = {"data": data, "roles": {"p1": {}}, "updates": 1, "episodes": 2}
    run = Run(sparring.train(recipe(Choosy(), learner, **settings), out=tmp_path).path)
    rows, page = run.read_reward()[0].rows(), run.report.read_text()
    paid = {("p0", "a"): 1, ("p0", "b"): 0, ("p0", "c"): -1, ("p1", "a"): 1, ("p1", "c"): -1}
    assert {(row["agent"], row["action"]): row["logged_reward"] for row in rows} == paid
    for text in ("Not identified:</b> the values themselves", "Nothing in this run sets", "By action", "never read"):
        assert text in page
    assert f"{rows[-1]['reward']:z.2f}</span><small>{rows[-1]['chosen']}&times;" in page
    assert "&lt;script&gt;" in page
    (tmp_path / "reward.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(SparringError, match="version"):
        run.read_reward()
    sparring.train(recipe(Arms(), "sac", updates=0), out=tmp_path, force=True)
    assert not [*tmp_path.glob("reward.*")]


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (None, {"data": shown()}, "has to play. Name a `game`, or set learner=iq-learn"),
        (Arms(), {}, "learns from a step table"),
        (Parabola(), {"data": shown([0.5])}, "needs listed actions"),
        (Arms(), {"data": shown("az")}, "Row 2 has the action 'z'"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(tmp_path, game, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(game, "mamql", **settings), out=tmp_path)
