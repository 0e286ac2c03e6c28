import json

import pytest

import sparring
from sparring import SparringError, Steps
from sparring.core import registry
from sparring.credit import GRPO
from sparring.runs import Run
from tests.helpers import (
    FROM_DATA,
    ON_THE_MAZE,
    RECIPES,
    ROOT,
    STEERED,
    WITH_A_CHAT,
    WITH_A_NETWORK,
    WITH_A_Q_TABLE,
    run_contents,
)

QUICK = {"updates": 2, "episodes": 16}


@pytest.fixture(scope="module")
def kuhn(tmp_path_factory):
    return sparring.train("kuhn-table", out=tmp_path_factory.mktemp("kuhn"))


@pytest.mark.slow
@pytest.mark.xdist_group("kuhn-table")
class TestKuhnTable:
    def test_it_reaches_its_target(self, kuhn):
        assert kuhn.history[0]["exploitability"] == pytest.approx(11 / 24)
        assert kuhn.metrics["exploitability"] <= 0.02

    def test_checkpoints_by_name(self, kuhn):
        logged = {row["update"]: row["exploitability"] for row in kuhn.history if "exploitability" in row}
        last = Run(kuhn.path).checkpoint().path
        for name, expected in {
            kuhn.path: kuhn.metrics["exploitability"],
            last: kuhn.metrics["exploitability"],
            f"table:{last}/table.json": kuhn.metrics["exploitability"],
            f"{kuhn.path}@50": logged[50],
            f"{kuhn.path}@best": min(logged.values()),
        }.items():
            assert sparring.exploit("kuhn", name).exploitability == pytest.approx(expected, abs=1e-12)
        with pytest.raises(SparringError, match=r"no checkpoint '7'. It has: 0, 50, "):
            sparring.exploit("kuhn", f"{kuhn.path}@7")
        assert len(Run(kuhn.path).checkpoints()) <= 6


@pytest.mark.parametrize("estimator", ["mars", "grpo", "role-baseline", "state-baseline"])
def test_self_play_nears_an_equilibrium(tmp_path, estimator):
    """The rest of the catalogue, much of which is made for returns of 0 and 1, learns the maze in another file."""
    settings = {"updates": 15, "episodes": 256, "group_size": 8, "learner.estimator": estimator, "learner.optimism": 1}
    assert sparring.train("kuhn-table", out=tmp_path, settings=settings).metrics["exploitability"] < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        name
        for name in registry.recipes()
        if name not in ["generalist-lm", *ON_THE_MAZE, *WITH_A_CHAT, *WITH_A_NETWORK, *FROM_DATA, *STEERED]
        and name not in WITH_A_Q_TABLE  # which takes no gradient, and is in tests/methods
        and name not in ("pi-play", "sac-glam", "mace")  # they have files of their own
        and name != "targeted-acquisition"  # test_acquisition.py has it
        and "equilibrium-fit" not in name  # which takes no gradient
        and name not in ("maze-digi-q-actor", "dpo-lm")  # tests/steer and test_dpo.py have them
        and name not in ("optima-lm", "optima-dpo-lm", "dpa-lm")  # and test_self_training.py these
    ],
)
def test_every_recipe_changes_its_policy(tiny, tmp_path, recipe):
    model = {"policy.model": tiny(), "policy.layers": 1, "evaluate.episodes": 2}
    model = model if "-lm" in recipe or "policy.model" in RECIPES[recipe] else {}
    settings = {"learner.invalid_penalty": 1, **QUICK, **model} | ({"group_size": 8} if recipe == "ipd-lm" else {})
    if recipe == "distill-lm":
        settings["teacher"] = f"hf:{tiny('deep-llama')}"
    if recipe.startswith(("adhint", "actguide")):  # so that two small batches see a success
        settings["game"] = "lock(length=4)"
    if recipe == "lake-novelty":  # whose bonus has fallen to 0 in the last update
        settings["transforms.coef"] = 0.1
    if recipe.startswith("bazaar"):  # many seats, and long prompts that never repeat
        settings |= {"game.rounds": 1, "updates": 1, "episodes": 2, "evaluate.every": 0}
        settings |= {"game.buyers": 2, "game.guardians": 2} if "lemons" in recipe else {}
    assert sparring.train(recipe, out=tmp_path, settings=settings).metrics["grad_norm"] > 0


def test_the_generalist_mixes_three_games_and_is_judged_on_six(tiny, tmp_path):
    settings = {"policy.model": tiny(), "policy.layers": 1, "updates": 1, "episodes": 6, "evaluate.episodes": 2}
    metrics = sparring.train("generalist-lm", out=tmp_path, settings=settings).metrics
    steps = Steps.read(Run(tmp_path).step_files()[0])
    assert set(zip(steps["episode"], steps["game"], strict=True)) == set(
        enumerate(["tic-tac-toe", "kuhn", "mini-hanabi"] * 2)
    )
    for held_out in ("connect-four/vs_mcts:10", "leduc/vs_cfr", "simple-hanabi/vs_self"):
        assert {f"{held_out}/return/player_0", f"{held_out}/return/player_1"} <= metrics.keys()
    trained = [
        metrics["tic-tac-toe/vs_mcts:100/return"],
        -metrics["kuhn/exploitability"],
        metrics["mini-hanabi/vs_self/return"],
    ]
    assert metrics["score"] == pytest.approx(sum(trained) / 3)


def test_a_match_gives_each_seats_own_return(tmp_path):
    settings = {"updates": 0, "evaluate.opponents": ["random"], "evaluate.episodes": 1500}
    metrics = sparring.train("kuhn-table", out=tmp_path, settings={"game": "tic-tac-toe", **settings}).metrics
    assert metrics["vs_random/return/player_0"] == pytest.approx(0.2968, abs=0.07)
    assert metrics["vs_random/return/player_1"] == pytest.approx(-0.2968, abs=0.07)


def test_evaluation_never_uses_a_training_seed(tmp_path):
    game, seeds = sparring.load_game("connect-four"), []
    start, game.start = game.start, lambda seed: seeds.append(seed) or start(seed)
    sparring.train("kuhn-table", out=tmp_path, settings={"game": game, "evaluate.episodes": 16, **QUICK})
    before, training, after = seeds[:32], seeds[32:64], seeds[64:]
    assert before == after
    assert len(set(training) - set(before)) == 32


def test_objects_are_recorded_so_that_the_run_resumes(tmp_path):
    settings = {"learner.estimator": GRPO(scale="none"), "group_size": 4, **QUICK}
    whole = sparring.train("kuhn-table", out=tmp_path / "whole", settings=settings | {"evaluate.every": 1})
    sparring.train("kuhn-table", out=tmp_path / "part", settings=settings | {"evaluate.every": 1, "updates": 1})
    assert sparring.train(resume=tmp_path / "part", settings={"updates": 2}).history == whole.history


def test_a_runs_own_config_repeats_it(tmp_path):
    first = sparring.train("kuhn-table", out=tmp_path / "a", settings=QUICK, seed=3)
    assert run_contents(sparring.train(first.path / "config.toml", out=tmp_path / "b").path) == run_contents(first.path)


@pytest.mark.parametrize(("episodes", "size"), [(16, 8), (12, 6), (7, 7), (2, 2)])
def test_an_estimator_that_compares_within_groups_gets_groups(tmp_path, episodes, size):
    settings = QUICK | {"learner.estimator": "grpo", "episodes": episodes}
    assert Run(sparring.train("kuhn-table", out=tmp_path, settings=settings).path).config()["group_size"] == size


@pytest.mark.parametrize("key", ["learner.estimator", "roles.player_1.learner.estimator"])
def test_groups_of_one_are_refused_where_they_teach_nothing(tmp_path, key):
    with pytest.raises(SparringError, match="learn nothing from groups of 1"):
        sparring.train("kuhn-table", out=tmp_path / "run", settings=QUICK | {key: "rloo", "group_size": 1})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("game", ["gym:Taxi-v4", "nim.py:Nim", ROOT / "examples/tasks/shop.toml", object])
def test_a_game_in_place_of_a_recipe_is_told_where_it_goes(tmp_path, game):
    with pytest.raises(SparringError, match=r"is a game, not a recipe.*--set game=|is no recipe.*settings="):
        sparring.train(game, out=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update": 3}, "Unknown key 'update'. Did you mean 'updates'"),
        ({"batches": 3, "batchez": 3}, "Unknown key 'batches'. Known: action_curriculum, at_once, checkpoint_every"),
        ({"estimator": "grpo"}, "Did you mean 'learner.estimator'"),
        ({"evaluate.evry": 1}, "Did you mean 'evaluate.every'"),
        ({"learner.learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"learner.learning_rate.begin": 1}, "learning_rate.begin"),
        ({"learner.learning_rate": -1}, "greater than or equal to 0"),
        ({"learner.estimator": "marz"}, "Did you mean 'mars'"),
        ({"evaluate.opponents.leduc": ["random"]}, "Unknown game in evaluate.opponents"),
        ({"evaluate.held_out": ["kuhn"]}, "named twice"),
        ({"episodes": "many"}, "episodes: input should be a valid integer"),
        ({"episodes": 10, "group_size": 4}, "multiple of group_size"),
        ({"game": "poker"}, "Unknown game 'poker'"),
        ({"policy": "random"}, "cannot be trained"),
        ({"policy": "hf:/no/such/model"}, "Cannot load the model '/no/such/model'"),
    ],
)
def test_bad_settings_leave_no_folder_and_replace_no_run(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train("kuhn-table", out=tmp_path / "run", settings=settings, force=True)
    assert not (tmp_path / "run").exists()


def test_a_used_folder(tmp_path):
    before = run_contents(sparring.train("kuhn-table", out=tmp_path / "run", settings=QUICK).path)
    with pytest.raises(SparringError, match=r"already holds a run.*--resume.*--force"):
        sparring.train("kuhn-table", out=tmp_path / "run")
    with pytest.raises(SparringError, match="not empty, and holds no run"):
        sparring.train("kuhn-table", out=tmp_path, force=True)
    assert run_contents(tmp_path / "run") == before
    replaced = sparring.train("kuhn-table", out=tmp_path / "run", settings={"updates": 1}, force=True)
    assert [checkpoint.update for checkpoint in Run(replaced.path).checkpoints()] == [0, 1]


def test_a_checkpoint_from_a_later_release_is_refused(tmp_path):
    manifest = (
        Run(sparring.train("kuhn-table", out=tmp_path, settings=QUICK).path).checkpoint().path / "checkpoint.json"
    )
    manifest.write_text(json.dumps({"version": 99}))
    with pytest.raises(SparringError, match="format version 99"):
        sparring.load_policy(tmp_path)


def test_a_game_may_be_an_object_of_a_local_class(tmp_path):
    class Bandit:
        agents = ("a",)

        def start(self, seed):
            return self

        def to_act(self):
            return self.agents

        def view(self, agent):
            return sparring.View(observation="", actions=["x", "y"])

        def step(self, actions):
            return sparring.Outcome(rewards={"a": actions["a"] == "x"}, terminated=True)

    recipe = {"game": Bandit(), "policy": "trainable-table", "learner": {"learning_rate": 0.2}, "updates": 15}
    assert sparring.train(recipe, out=tmp_path).metrics["score"] > 0.9
    assert "Bandit" in (tmp_path / "report.html").read_text()
