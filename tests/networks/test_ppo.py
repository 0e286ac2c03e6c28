from dataclasses import dataclass

import numpy as np
import pytest
import torch

import sparring
from sparring.games import ArrayGame
from sparring.learn import PPO, LearnerContext
from sparring.learn.algorithms.online.ppo_loss import PPOLoss, Samples
from sparring.policies import AgentMLP, MLPShape
from sparring.policies.network.backprop import Backprop
from sparring.policies.network.distributions import Categorical
from tests.networks.toys import ONE_STATE, Arms, Parabola, recipe, trained

QUICK = {"kind": "ppo", "learning_rate": 0.02, "epochs": 4, "batch_size": 0}
FALLING = {"learning_rate": {"start": 0.02, "end": 0}}


@dataclass
class Secret(ArrayGame):
    """Only the first agent sees the coin, and only the second is paid: 4 for heads, and 2 more if the first says b."""

    agents, moves = ("seer", "blind"), ("a", "b")

    def initial(self, seeds):
        return self.uniforms(seeds, 1) < 0.5

    def features(self, states):
        return np.stack([states, 0 * states], 1)

    def advance(self, states, actions, seeds):
        return states, np.outer(4 * states[:, 0] + 2 * actions[:, 0], [0, 1]), True


def value(learner, *inputs):
    return learner.scale.restore(learner.critic(*inputs)).ravel().tolist()


@pytest.mark.parametrize("kind", ["ppo", "mappo"])
@pytest.mark.parametrize(
    ("game", "segment", "worth"),
    [(Arms((1, 1)), 0, 1), (Arms((1, 1), terminates=False, ticks=2), 0, 2), (Arms((1, 1), False, 99), 1, 2)],
    ids=["terminated", "truncated", "cut into segments"],
)
def test_the_critic_bootstraps_unless_the_episode_terminates(tmp_path, kind, game, segment, worth):
    learner = trained(tmp_path, game, QUICK | {"kind": kind, "gamma": 0.5}, updates=25, episodes=4, segment=segment)
    assert value(learner, *ONE_STATE) == pytest.approx([worth], abs=0.03)


def test_the_first_step_is_the_policy_gradient(tmp_path):
    """From uniform play that is, for each logit, its arm's pay less the mean."""
    learner = trained(
        tmp_path, Arms((3, 1, -1, 0)), QUICK | {"epochs": 1, "max_grad_norm": 0}, updates=1, episodes=8000
    )
    bias = learner.policy.module.stacks[0].bias1
    [place] = [index for index, weight in enumerate(learner.optimizer.weights) if weight is bias]
    gradient = -10 * learner.optimizer.state_dict()[f"{place}/exp_avg"].ravel()  # Adam's first mean is a tenth of it
    pays = np.array([3, 1, -1, 0])
    assert gradient.tolist() == pytest.approx((pays - pays.mean()) / pays.std() / 4, abs=0.015)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("entropy_coef", "value_clip", "seats"), [(0.0, None, 1), (0.3, 0.2, 3)])
def test_the_gradient_by_hand_is_autograds(activation, entropy_coef, value_clip, seats):
    rng, rows, shape = torch.Generator().manual_seed(0), 200, MLPShape((6, 5), activation, seats)
    actor, critic = AgentMLP(3, 4, shape, rng), AgentMLP(2, 1, shape, rng)
    features, state = torch.randn(rows, 3, generator=rng), torch.randn(rows, 2, generator=rng)
    actor.standardize(features * 2 + 1)
    seat, action = torch.randint(seats, (rows,), generator=rng), torch.randint(4, (rows,), generator=rng)
    legal = (torch.rand(rows, 4, generator=rng) < 0.6).scatter(1, action[:, None], True)
    head, value = Categorical(actor(features, seat)[0], legal), critic(state, seat).view(-1)
    moved, advantage, drifted, target = 0.3 * torch.randn(4, rows, generator=rng)
    old_logprob, old_value = head.log_prob(action).detach() + moved, value.detach() + drifted
    batch = Samples(features, seat, legal, action, old_logprob, advantage, state, old_value, target)
    loss, weights = PPOLoss(0.2, entropy_coef, 0.7, value_clip), [*actor.parameters(), *critic.parameters()]

    metrics = loss(batch, head, value)
    expected = torch.autograd.grad(metrics["loss"], weights)
    by_hand = loss(batch, *loss.backward_by_hand(batch, Backprop(actor), Backprop(critic)))
    assert 0.1 < metrics["clip_fraction"] < 0.9
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), atol=1e-6, rtol=1e-4)
    torch.testing.assert_close(by_hand, metrics)


@pytest.mark.parametrize("kind", ["ppo", "mappo"])
def test_a_run_by_hand_is_the_run_by_autograd(tmp_path, monkeypatch, kind):
    def last_row(name):
        learner = QUICK | {"kind": kind, "batch_size": 24, "learning_rate": 0.003}
        return sparring.train(recipe(Secret(), learner, updates=3), out=tmp_path / name).metrics

    monkeypatch.setattr(PPO, "_steps", None)
    by_hand = last_row("by hand")
    monkeypatch.undo()
    monkeypatch.setattr("sparring.learn.algorithms.online.ppo.can_backprop", lambda module: False)
    assert by_hand == pytest.approx(last_row("by autograd"), rel=1e-3, abs=1e-5)


def test_a_subclass_trains_the_critic_that_it_has_put_in():
    class Linear(PPO):
        def build(self):
            super().build()
            self.critic = AgentMLP(1, 1, MLPShape(()), self.rng)
            self.optimizer = self.adam(self.policy.module, self.critic)

    learner = Linear(learning_rate=0.05, epochs=200, batch_size=0)
    learner.attach(policy := sparring.load_policy("network", Arms((3, 3))), LearnerContext([Arms((3, 3))], ["p0"]))
    learner.update(sparring.play(Arms((3, 3)), policy, episodes=4).steps)
    assert value(learner, *ONE_STATE) == pytest.approx([3], abs=0.1)


def test_clipping_bounds_an_update_however_many_epochs_it_has(tmp_path):
    learner = QUICK | {"epochs": 150, "learning_rate": 1e-3, "clip": 0.1}
    policy = trained(tmp_path, Arms((1, 0)), learner, updates=1).policy
    assert 0.55 <= policy.head(*ONE_STATE, torch.ones(1, 2, dtype=torch.bool)).probs(1)[0, 0] < 0.62


def test_it_finds_the_top_of_a_parabola(tmp_path):
    policy = trained(tmp_path, Parabola(best=1.2, bound=2.0), QUICK | FALLING, updates=25, episodes=256).policy
    policy.temperature = 0
    assert sparring.play(Parabola(bound=2.0), policy, episodes=1).steps["action"][0] == pytest.approx([1.2], abs=0.1)


def test_mappo_sees_what_any_agent_sees_and_serves_the_team(tmp_path):
    learner = trained(tmp_path, Secret(), QUICK | {"kind": "mappo"}, updates=25)
    blind = torch.ones(2, dtype=torch.int64)
    assert value(learner, torch.tensor([[0.0, 0], [1, 0]]), blind) == pytest.approx([1, 3], abs=0.1)
    assert sparring.play(Secret(), learner.policy).steps.rows()[0]["action"] == "b"


def test_with_one_agent_mappo_is_ppo(tmp_path):
    runs = [
        sparring.train(recipe("gym:CartPole-v1", QUICK | {"central": x}, updates=2, episodes=3), out=tmp_path / str(x))
        for x in (False, True)
    ]
    assert runs[0].history == runs[1].history


def test_a_game_of_turns_is_learnt_through_the_runner(tmp_path):
    settings = {"updates": 12, "episodes": 128, "roles": {"player_1": {"policy": "random"}}}
    run = sparring.train(recipe("kuhn", QUICK, **settings), out=tmp_path)
    assert sparring.exploit("kuhn", run.path, "random").values["player_0"] > 0.4  # from 0.125; the best is 0.5
