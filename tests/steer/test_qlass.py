from dataclasses import replace

import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Steps
from sparring.learn.algorithms.base import LearnerContext
from sparring.learn.algorithms.verifiers.qlass import QLASS, backed_up, scaled
from sparring.play.config import RolloutConfig, episode_specs
from sparring.play.tree_search import Explorer
from sparring.policies.loading import load_policy_mapping
from tests.helpers import reference_cases
from tests.networks.toys import assert_resumes_exactly


def test_the_reference_labels():
    for case in reference_cases("rating/qlass-labels"):
        q = backed_up(case["input"]["parent"], case["input"]["reward"], **case["params"])[1:]
        assert_allclose([q, scaled(q)], [case["expected"]["q"], case["expected"]["label"]], atol=1e-8)


def test_the_best_child_is_backed_up_even_if_it_loses():
    assert backed_up([-1, 0, 1, 1, 0], [0, 1, -4, -2, 3], 0.5) == [1.5, 0, -4, -2, 3]
    assert scaled([0, -4, 4]) == [0.5, 0, 1]
    assert scaled([1, 1]) == [0, 0]


@pytest.mark.parametrize(
    ("settings", "leaves"),
    [
        ({"depth": 1}, 2),
        ({"depth": 3}, 6),  # the root has 2 rollouts, and each new child one more, down to that depth
        ({"depth": 3, "success_above": -1, "min_depth": 0}, 8),  # all of every chain is expanded
        ({"depth": 3, "success_above": -1, "min_depth": 0, "rollouts": 7}, 7),
    ],
)
def test_which_nodes_are_expanded(settings, leaves):
    game, explorer = sparring.load_game("maze(turns=3)"), Explorer(RolloutConfig())
    [root] = explorer.plant(episode_specs([(game, load_policy_mapping(["random"], game))], 1, 1, 0), game.agents)
    QLASS(**settings).grow(explorer, [root])
    assert sum(node.ended for node in root.family()) == leaves


def test_it_learns_the_maze_and_resumes_exactly(tmp_path):
    run = sparring.train(
        "maze-qlass", out=tmp_path / "run", settings={"updates": 3, "episodes": 6, "evaluate.every": 3}
    )
    assert run.history[0]["score"] < 0.25 < 0.45 < run.metrics["score"]
    settings = {"game": "two-step", "policy.scorer": "value-model(model=network)", "learner.nodes": 3}
    settings |= {"updates": 3, "episodes": 2, "learner.gradient_steps": 2, "evaluate.every": 0}
    [last] = (assert_resumes_exactly(tmp_path, "maze-qlass", settings).path / "steps").iterdir()
    assert len(Steps.read(last)) == 2 * 3


class Remembering:
    """Plays as `policy` does, and takes no memory but its own."""

    def __init__(self, policy, game):
        self.policy, self.asked = sparring.load_policy(policy, game), 0

    def as_table(self):
        return {}

    def act(self, requests):
        assert all(request.memory in (None, self) for request in requests)
        self.asked += len(requests)
        return [replace(decision, memory=self) for decision in self.policy.act(requests)]


def test_the_experts_branch_gives_labels_where_the_base_finds_no_reward():
    game, explorer = sparring.load_game("lock(length=4)"), Explorer(RolloutConfig())
    solver = game.bots["solver"]
    base = Remembering(lambda view: next(x for x in view.actions if x != solver(view)), game)
    specs = episode_specs([(game, load_policy_mapping([base], game))], 1, 1, 0)

    def labels(**settings):
        learner = QLASS(depth=3, **settings)
        policy = sparring.load_policy({"kind": "best-of-n", "base": base, "scorer": "value-model"}, game)
        learner.attach(policy, LearnerContext([game], game.agents))
        return sorted(columns["label"] for _, columns in learner.examples(explorer, explorer.plant(specs, game.agents)))

    assert labels() == [0, 0]
    # The base has two rollouts from the root, and one from each of the expert's states above that depth.
    assert labels(expert=Remembering("bot:solver", game)) == pytest.approx([0] * 4 + [0.9**3, 0.9**2, 0.9, 1])
    assert base.asked == 2 + 4


def test_with_an_expert_it_opens_a_long_lock_and_resumes_exactly(tmp_path):
    settings = {"game": "lock(length=12)", "updates": 3, "episodes": 4, "learner.rollouts": 2, "learner.depth": 12}
    settings |= {"policy.n": 12, "evaluate.every": 3}
    assert sparring.train("maze-qlass", out=tmp_path / "alone", settings=settings).metrics["score"] < 0.05
    run = assert_resumes_exactly(tmp_path, "maze-qlass", settings | {"learner.expert": "bot:solver"})
    assert run.metrics["score"] == pytest.approx((1 - 2**-12) ** 12)  # it fails only if no try is right
