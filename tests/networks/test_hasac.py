from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.utils import parameters_to_vector

import sparring
from sparring import SparringError, load_game
from sparring.learn.schedule import Schedule
from tests.networks.teams import every_play, set_outputs, untrained
from tests.networks.toys import Arms, Parabola, recipe, trained

APART = {"kind": "network", "hidden": [], "shared": False}
FIXED = {"kind": "hasac", "tune_entropy_coef": False, "critic_hidden": [32]}


def heads(learner):
    agents = len(learner.layout.agents)
    legal = torch.ones(agents, len(learner.layout.actions), dtype=torch.bool)
    return learner.policy.head(torch.ones(agents, 1), torch.arange(agents), legal)


@pytest.fixture(scope="module")
def knows_the_trap(tmp_path_factory):
    game = load_game("trap")
    settings = FIXED | {"learning_rate": 0.1}
    learner = untrained(tmp_path_factory.mktemp("trap"), game, settings, every_play(game), 1, policy=APART)
    for _ in range(150):
        learner.fit_critics(learner.logged)
    return learner


@pytest.mark.parametrize(
    ("alpha", "expected"),
    [(1, [1, 0, 0]), (5, [0.9849, 0.0075, 0.0076]), (10, [0.0221, 0.0224, 0.9555]), (15, [0.1278, 0.1354, 0.7368])],
)
def test_a_high_temperature_leaves_the_trap(knows_the_trap, alpha, expected):
    learner, batch = knows_the_trap, knows_the_trap.logged.take(torch.zeros(2048, dtype=torch.int64))
    learner.actor_optimizer = learner.adam(learner.policy.module, betas=(0.5, 0.9))
    learner.rng.manual_seed(0)  # or its luck would depend on which tests came before
    learner.temperature.log_alpha.data.fill_(np.log(alpha))
    set_outputs(learner.policy.module, np.log([0.6, 0.2, 0.2]))
    learner.learning_rate = Schedule(start=0.1, end=0, over=70)
    for learner.updates in range(70):
        learner.improve(batch, 0)
        learner.improve(batch, 1)
    assert_allclose(heads(learner).probs(1.0).detach(), [expected] * 2, atol=0.015)


@pytest.mark.parametrize("game", [Arms(terminates=False), Parabola(terminates=False)], ids=["listed", "continuous"])
def test_with_one_agent_it_is_sac(tmp_path, game):
    settings = {"learning_rate": 0.01, "gradient_steps": 5, "warmup": 0}
    learners = [trained(tmp_path / kind, game, settings | {"kind": kind}, updates=2) for kind in ("sac", "hasac")]
    for part in (lambda x: x.policy.module, lambda x: x.critic, lambda x: x.temperature):
        assert torch.equal(*(parameters_to_vector(part(learner).parameters()) for learner in learners))


def test_one_agents_step_moves_no_other(tmp_path):
    game = Arms(players=3)
    learner = untrained(tmp_path, game, {"kind": "hasac"}, every_play(game), 10, policy=APART)
    learner.step(learner.logged)  # all now have momentum
    before = [parameters_to_vector(stack.parameters()) for stack in learner.policy.module.stacks]
    learner.improve(learner.logged, 1)
    after = [parameters_to_vector(stack.parameters()) for stack in learner.policy.module.stacks]
    assert [*map(torch.equal, before, after)] == [True, False, True]


@pytest.mark.parametrize(("terminates", "y"), [(True, 0.5), (False, 0.5 + 0.5 * (3 + 0.25 * 2 * np.log(3)))])
def test_both_entropies_are_bootstrapped_only_on_truncation(tmp_path, terminates, y):
    """The agents are paid 1 and 0, and play uniformly. Both critics say 0, and their targets 3."""
    game, settings = Arms(terminates=terminates, players=2), FIXED | {"entropy_coef": 0.25, "gamma": 0.5}
    learner = untrained(tmp_path, game, settings, sparring.Steps(every_play(game).rows()[2:4]), 1, policy=APART)
    for module, value in (
        (learner.policy.module, 0),
        (learner.critic.last.layers, 0),
        (learner.target.copy.last.layers, 3),
    ):
        set_outputs(module, [value] * 3)
    assert learner.step(learner.logged)["value_loss"].item() == pytest.approx(2 * y**2)


@dataclass
class Mirror(Parabola):
    """The first agent should play `best`, and the second the opposite of the first."""

    def advance(self, states, actions, seeds):
        first, second = actions[..., 0].T
        paid = -((first - self.best) ** 2) - (first + second) ** 2
        return states, np.column_stack([paid, paid]), np.ones(len(states), bool)


def test_agents_with_continuous_actions_answer_each_other(tmp_path):
    rate = {"learning_rate": {"start": 0.04, "end": 0.01}, "gradient_steps": 30, "critic_warmup": 3, "batch_size": 128}
    game, settings = Mirror(players=2, best=0.4), FIXED | rate | {"entropy_coef": 0.02}
    learner = trained(tmp_path, game, settings, updates=5, episodes=300, policy=APART)
    moves = heads(learner).inverse_cdf(torch.linspace(0.005, 0.995, 100)[:, None, None], 1.0).detach()
    assert_allclose(moves.mean(0)[:, 0], [0.4, -0.4], atol=0.08)


def test_shared_weights_are_refused(tmp_path):
    with pytest.raises(SparringError, match=r"policy\.shared=false"):
        sparring.train(recipe("trap", "hasac"), out=tmp_path)
