import shutil
from dataclasses import replace

import numpy as np
import pytest

import sparring
from sparring import SparringError, Steps, load_game
from sparring.games.wrappers.macro import Macro
from tests.methods.boxes import Walk
from tests.networks.toys import Arms, Parabola, assert_resumes_exactly, recipe, trained

ONES = {"steepness": 0.0, "top": 1.0, "terminates": False}  # a parabola that always pays 1
BRIEF = {"kind": "sac", "gradient_steps": 2, "batch_size": 8, "warmup": 0}
WINDOWS = [[1.0, -0.5, 0.0], [-1.5, 0.5, 1.5]]
SIZES = {"codes": 2, "length": 3}
GAME = Parabola(best=0.0, bound=2.0, terminates=False, ticks=3)  # where those windows pay -1.25 and -4.75


def counting(view):
    """A decoder: the first code stands for 0, 0.1 and 0.2, and the second for 0.5, 0.6 and 0.7."""
    return [0.5 * view.features[-1] + tick / 10 for tick in range(3)]


def demonstrations():
    rows = [(episode, action) for episode, window in enumerate(WINDOWS) for action in window]
    return {"path": Steps([{"episode": episode, "features": [1.0], "action": [x], "reward": 0} for episode, x in rows])}


@pytest.fixture(scope="module")
def codebook(tmp_path_factory):
    learner = {"kind": "maq", "learning_rate": {"start": 0.03, "end": 0.001}}
    policy = {"kind": "codebook-network", "hidden": [16], **SIZES}
    settings = recipe(GAME, learner, policy=policy, data=demonstrations(), updates=4)
    return sparring.train(settings, out=tmp_path_factory.mktemp("codebook")).path


def test_a_code_is_played_out_until_the_episode_ends():
    game = Macro(Parabola(best=0.0, terminates=False, ticks=5), counting, **SIZES)
    steps = sparring.play(game, lambda view: "code_1", episodes=1).steps
    own = steps.take(steps["agent"] == "p0")
    assert own["reward"].tolist() == pytest.approx([-0.25 - 0.36 - 0.49, -0.25 - 0.36])
    assert (own["truncated"].tolist(), own["terminated"].tolist()) == ([False, True], [False, False])
    ends_at_once = Macro(Parabola(best=0.0), counting, **SIZES)
    assert sparring.play(ends_at_once, lambda view: "code_1", episodes=1).returns["p0"] == -0.25


def test_the_target_of_three_ticks(tmp_path):
    game = Macro(Parabola(**ONES, ticks=6), counting, **SIZES, gamma=0.9)
    batch = trained(tmp_path, game, BRIEF | {"gamma": 0.9**3}, updates=1, episodes=2).batch()
    assert batch.reward.tolist() == pytest.approx([2.71] * 8)
    assert (batch.reward + batch.discount * 10).tolist() == pytest.approx([10] * 8)


def test_the_wrapper_keeps_the_contracts_of_a_game():
    assert sparring.check(Macro(Walk(), "random", codes=3, length=5), episodes=2).problems == []


@pytest.mark.slow
@pytest.mark.parametrize(("codes", "points", "error", "earned"), [(2, [-0.5, 0.5], 0.0025, 1), (1, [0], 0.2525, 0)])
def test_two_modes_need_two_codes(tmp_path, codes, points, error, earned):
    run = sparring.train("two-modes-maq", out=tmp_path, settings={"policy.codes": codes})
    played = sparring.play("two-modes", tmp_path)
    assert np.unique(np.vstack(played.steps["action"]).round(4)) == pytest.approx(points, abs=0.05)
    assert run.metrics["error"] == pytest.approx(error, rel=0.15)
    assert played.returns["player_0"] == earned


def test_it_plays_the_plain_game_in_whole_windows(codebook):
    steps = sparring.play(Parabola(bound=2.0, terminates=False, ticks=6), codebook, episodes=8).steps
    windows = np.vstack(steps["action"])[np.lexsort((steps["turn"], steps["episode"]))].reshape(16, 3)
    assert sorted({*map(tuple, windows.round(1))}, reverse=True) == [*map(tuple, WINDOWS)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "sac(warmup=0, learning_rate=0.03)"},
        {"learner": "iql(learning_rate=0.03)", "data": {"policy": "random", "episodes": 30}},
    ],
    ids=["sac", "iql"],
)
def test_a_learner_for_listed_actions_picks_the_better_code(tmp_path, codebook, settings):
    game = Macro(GAME, codebook, **SIZES)
    sparring.train(recipe(game, None, updates=2, episodes=16) | settings, out=tmp_path)
    picker = f"{tmp_path}(temperature=0)"
    assert sparring.play(game, picker, episodes=2).returns["p0"] == pytest.approx(-1.25, abs=0.05)
    plain = sparring.play(replace(GAME, ticks=6), {"kind": str(codebook), "picker": picker}, episodes=2)
    assert plain.returns["p0"] == pytest.approx(-2.5, abs=0.1)


@pytest.mark.slow
def test_a_run_keeps_its_decoder(tmp_path, codebook):
    original = shutil.copytree(codebook, tmp_path / "original")
    settings = recipe({"kind": "macro", "base": GAME, "decoder": str(original), **SIZES}, BRIEF, updates=4, episodes=4)
    whole = assert_resumes_exactly(tmp_path, settings)
    shutil.rmtree(original)
    assert -4.8 < sparring.train(resume=whole.path, settings={"updates": 5}).history[5]["return"] < -1.2


@pytest.mark.slow
def test_the_codebook_resumes_exactly(tmp_path):
    assert_resumes_exactly(tmp_path, "two-modes-maq", {"updates": 4, "learner.gradient_steps": 2, "data.episodes": 9})


def test_what_it_refuses(tmp_path, codebook):
    for base in (Arms(), Parabola(players=2)):
        with pytest.raises(SparringError, match="one agent with continuous actions"):
            load_game({"kind": "macro", "base": base, "decoder": "random"})
        with pytest.raises(SparringError, match="one agent with continuous actions"):
            sparring.load_policy("codebook-network", base)
    with pytest.raises(SparringError, match="codes=2 and length=3"):
        sparring.play(Macro(GAME, codebook), "random", episodes=1)
    with pytest.raises(SparringError, match="No episode of the data has 9 actions"):
        sparring.train(recipe(GAME, "maq", policy="codebook-network", data=demonstrations()), out=tmp_path)
