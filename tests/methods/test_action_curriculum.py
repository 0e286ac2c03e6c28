"""The game wrapper `allowed`, and the stages that are built on it."""

import json

import numpy as np
import pytest
import torch

import sparring
from sparring import SparringError, Steps, load_game
from sparring.core import registry
from sparring.games.wrappers.allowed import Allowed
from sparring.learn import QMIX, configurable
from tests.helpers import run_contents
from tests.methods.blackjack import Blackjack, exact_return
from tests.networks.toys import ONE_STATE, Arms, assert_resumes_exactly, recipe, trained

DQN = {"kind": "qmix", "mixer": "sum", "gradient_steps": 2, "batch_size": 8}
TABLE = {"policy": "q-table", "learner": "q-learning"}
BOTH = pytest.mark.parametrize("kind", [{}, TABLE], ids=["network", "table"])


def moves_by_update(run):
    return [{*Steps.read(path)["action"]} for path in sorted(run.path.glob("steps/*"))]


@pytest.mark.parametrize(("moves", "best"), [(1, -0.1864), (2, -0.0466), (3, -0.0340)])
def test_the_optimum_of_each_stage_of_blackjack(moves, best):
    assert exact_return(Allowed(Blackjack(), Blackjack.moves[:moves])) == pytest.approx(best, abs=5e-5)


@pytest.mark.parametrize("spec", ["allowed(base=maze, only=[down, right])", "allowed(base=trap, only=[A, C])"])
def test_allowed_keeps_the_contracts_of_a_game(spec):
    game = load_game(spec)
    assert sparring.check(game, episodes=3).problems == []
    assert registry.build("game", registry.describe("game", game)).only == game.only


def test_only_the_named_players_lose_moves_and_none_is_left_without_one():
    game = load_game("allowed(base=trap, only=[B], players=[player_1])")
    state, env = game.start(0), game.vector_env(1)
    env.start(np.arange(1), np.zeros(1, np.uint64))
    assert [state.view(agent).actions for agent in game.agents] == [("A", "B", "C"), ("B",)]
    assert env.see(np.arange(1)).legal.tolist() == [[[True, True, True], [False, True, False]]]
    assert state.branch("player_1", 0).view("player_1").actions == ("B",)
    with pytest.raises(SparringError, match="player_1 cannot play 'A'"):
        state.step({"player_0": "A", "player_1": "A"})
    corner = next(x for _, x in load_game("allowed(base=maze, only=[up])").starts())
    assert corner.view("player_0").actions == ("down", "right")


@BOTH
def test_stages_end_by_updates_or_by_return_and_resume_exactly(tmp_path, kind):
    stages = [
        {"moves": ["c"], "updates": 1},
        {"moves": ["b"], "updates": 2, "min_return": 0.5},  # it pays 0, so it lasts
        {"moves": ["a"], "updates": 9, "min_return": 0.5},
        {},
    ]
    settings = recipe(Arms(), DQN, action_curriculum=stages, updates=5, episodes=24, steps_every=1) | kind
    run = assert_resumes_exactly(tmp_path, settings)
    assert [row["stage"] for row in run.history[1:]] == [1, 2, 2, 3, 4]
    assert moves_by_update(run) == [{"c"}, {"b"}, {"b"}, {"a"}, {"a", "b", "c"}]


@BOTH
def test_one_stage_with_every_move_is_the_plain_run(tmp_path, kind):
    plain = recipe("two-step", DQN, updates=3, episodes=8, steps_every=1) | kind
    staged = plain | {"action_curriculum": [{"moves": ["A", "B"]}]}
    one, other = (run_contents(sparring.train(x, out=tmp_path / str(len(x))).path) for x in (plain, staged))
    for row, line in zip(one.pop("metrics")[1:], other.pop("metrics")[1:], strict=True):
        assert json.loads(row) | {"stage": 1} == json.loads(line)
    assert one == other


@configurable
class Recording(QMIX):
    def exploring(self):
        self.explored = self.current(self.epsilon)
        return super().exploring()

    def learn(self, steps):
        return super().learn(steps) | {"epsilon": self.explored, "stored": len(self.replay)}


def test_epsilon_and_the_buffer_start_again_in_each_stage_and_the_rate_does_not(tmp_path):
    schedule = {"start": 1, "end": 0}
    learner = DQN | {"kind": Recording, "epsilon": schedule, "learning_rate": schedule}
    stages = [{"moves": ["a"], "updates": 2}, {}]
    history = sparring.train(recipe(Arms(), learner, action_curriculum=stages, updates=5, episodes=4), out=tmp_path)
    logged = [[row[name] for row in history.history[1:]] for name in ("epsilon", "stored", "learning_rate")]
    assert logged == [[1, 0, 1, 0.5, 0], [4, 8, 4, 8, 12], [1, 0.75, 0.5, 0.25, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stages", "values"),
    [([{"moves": ["b", "c"]}], [2, 1]), ([{"moves": ["b", "c"], "updates": 10}, {}], [4, 3])],
    ids=["locked", "unlocked"],
)
def test_a_move_counts_in_the_targets_only_once_it_is_unlocked(tmp_path, stages, values):
    """For ever, at gamma 0.5, b is worth 2, and a is worth 6."""
    learner = DQN | {"gamma": 0.5, "gradient_steps": 25, "batch_size": 32, "target_rate": 0.5, "epsilon": 1}
    learner["learning_rate"] = {"start": 0.03, "end": 0}
    game = Arms(pays=(3.0, 1.0, 0.0), terminates=False)
    policy = trained(tmp_path, game, learner, action_curriculum=stages, updates=20).policy
    with torch.no_grad():
        assert policy.module(*ONE_STATE)[0, 0, 1:].tolist() == pytest.approx(values, abs=0.05)


@pytest.mark.slow
def test_the_recipe_learns_when_to_hit(tmp_path):
    """On our own table, where the return is exact. Sticking alone earns -0.186, and the best play -0.047."""
    game = Allowed(Blackjack(), ("stick", "hit"))
    settings = {"game": Blackjack, "evaluate.every": 0}
    run = sparring.train("action-curriculum", out=tmp_path, settings=settings)
    assert np.mean([row["return"] for row in run.history[1:7]]) == pytest.approx(-0.1864, abs=0.075)  # 3 errors
    assert exact_return(game, run.policy) > -0.1


def test_the_recipe_runs_on_gymnasiums_blackjack(tmp_path):
    settings = {"updates": 7, "episodes": 16, "evaluate.every": 0, "steps_every": 1}
    run = sparring.train("action-curriculum", out=tmp_path, settings=settings)
    assert moves_by_update(run) == [{"stick"}] * 6 + [{"stick", "hit"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_curriculum": [{"moves": ["a"]}, {}]}, "each stage but the last needs its `updates`"),
        ({"action_curriculum": [{"min_return": 1}]}, "the last stage lasts to the end"),
        ({"action_curriculum": [{"move": ["a"]}]}, r"Did you mean '?action_curriculum.0.moves"),
        ({"action_curriculum": [{"moves": ["z"]}]}, "move of arms, 'z'"),
        ({"action_curriculum": [{"moves": ["z"]}], "game": "two-modes", "learner": "sac"}, "Only listed moves"),
        ({"action_curriculum": [{}], "segment": 4}, "cannot go with segment"),
        ({"action_curriculum": [{}], "graph": True}, "Only the runner can play with action_curriculum"),
        ({"action_curriculum": [{}], "learner": "clone", "data": {"policy": "random", "episodes": 2}}, "no effect"),
    ],
)
def test_bad_stages_are_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(recipe(Arms(), DQN) | settings, out=tmp_path)
