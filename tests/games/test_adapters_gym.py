"""Gymnasium's environments, and what the three adapters share."""

import random
import sys
import threading
import time
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import sparring
from sparring import SparringError, load_game
from sparring.core import registry
from sparring.games.adapters import rng_isolation
from sparring.games.adapters.gymnasium import GymGame
from tests.helpers import Script, run_contents

DRY_LAKE = "gym:FrozenLake-v1(is_slippery=false)"
TO_THE_GOAL = ["down", "down", "right", "right", "down", "right"]
OWN_FILE = """
import gymnasium

def make(side=2):
    return gymnasium.make("FrozenLake-v1", desc=["S" + "F" * (side - 1), "H" * (side - 1) + "G"], is_slippery=False)
"""


class Dice(gymnasium.Env):
    """Rolls with the process-wide generators, ignores its seed, and never ends."""

    def __init__(self, actions=None, observations=None, mask=None, log=None, pause=lambda: None):
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.observation_space = spaces.Box(0, 1, (2,)) if observations is None else observations
        self.info, self.log, self.pause = {} if mask is None else {"action_mask": mask}, log or [], pause

    def reset(self, *, seed=None, options=None):
        return np.array([random.random(), np.random.normal()]), self.info

    def step(self, action):
        self.log.append(action)
        self.pause()
        return self.reset()[0], np.array([1]), False, False, self.info

    def close(self):
        self.log.append("closed")


def dice(**settings):
    ours = {key: settings.pop(key) for key in ("ticks", "worst_return", "move_names", "rules") if key in settings}
    return load_game({"kind": "gym", "env": lambda: Dice(**settings), **ours})


def test_frozen_lake_shows_where_you_are():
    played = sparring.play(DRY_LAKE, Script(*TO_THE_GOAL), episodes=1)
    assert played.steps["observation"][3] == "S F F F\nF H F H\nF @ F H\nH F F G\nYou (@) are in row 2, column 1."
    assert list(played.steps["reward"]) == [0, 0, 0, 0, 0, 1]
    assert "slippery" not in load_game(DRY_LAKE).rules
    assert "slippery" in load_game("gym:FrozenLake-v1").rules


def test_the_goal_on_the_last_allowed_step_is_a_termination():
    bare = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=6)
    bare.reset()
    assert [bare.step(action) for action in (1, 1, 2, 2, 1, 2)][-1][2:4] == (True, True)
    played = sparring.play("gym:FrozenLake-v1(is_slippery=false, ticks=6)", Script(*TO_THE_GOAL), episodes=1)
    assert (played.steps["terminated"][-1], played.steps["truncated"][-1]) == (True, False)


@pytest.mark.parametrize(
    ("game", "steps"),
    [(DRY_LAKE, 100), ("gym:FrozenLake-v1(is_slippery=false, ticks=130)", 130), ("gym:CliffWalking-v1", 1000)],
)
def test_a_walk_into_the_wall_is_truncated(game, steps):
    played = sparring.play(game, lambda view: "left", episodes=1)
    assert (len(played.steps), played.results.outcomes()) == (steps, {"truncated": 1})
    assert "column 0" in played.steps["next_observation"][-1]


def test_a_bad_action_or_one_after_the_end_never_reaches_the_library():
    state = load_game(DRY_LAKE).start(0)
    with pytest.raises(SparringError, match=r"cannot play '7'\. Legal: left, down, right, up"):
        state.step({"player_0": "7"})
    state.step({"player_0": "down"})
    assert state.step({"player_0": "right"}).terminated
    with pytest.raises(SparringError, match="over"):
        state.step({"player_0": "right"})


def test_the_taxi_is_offered_what_its_mask_allows():
    bare = gymnasium.make("Taxi-v4")
    number, info = bare.reset(seed=3)
    assert (bare.unwrapped.decode(number), list(info["action_mask"])) == ((0, 2, 0, 2), [1, 0, 1, 0, 0, 0])
    view = load_game("gym:Taxi-v4").start(3).view("player_0")
    assert view.actions == ("south", "east")
    assert view.observation.splitlines()[1::6] == [
        "|R: |@: :G|",
        "The taxi is in row 0, column 2. The passenger is at R, bound for Y.",
    ]


def test_blackjack_reads_its_tuple():
    assert gymnasium.make("Blackjack-v1").reset(seed=0)[0] == (11, 10, 0)
    assert load_game("gym:Blackjack-v1").start(0).view("player_0").observation == "You have 11. The dealer shows 10."


@pytest.mark.parametrize(
    "game",
    [
        *("FrozenLake-v1", "FrozenLake-v1(reward_schedule=[5, -1, -1], ticks=3)", "Blackjack-v1"),
        *("Taxi-v4(ticks=20)", "CliffWalking-v1(ticks=3)", "MountainCar-v0(ticks=5)"),
        *("Acrobot-v1(ticks=5)", "CartPole-v1", "CartPole-v1(sutton_barto_reward=true)"),
    ],
)
def test_a_forfeit_pays_no_more_than_legal_play(game):
    game = load_game(f"gym:{game}")
    legal = sparring.play(game, "random", episodes=8).results["return"]
    at_once = sparring.play(game, Script("?"), episodes=1).results
    later = sparring.play(game, Script(game.start(at_once["seed"][0]).view("player_0").actions[-1], "?"), episodes=1)
    assert at_once["outcome"][0] == "forfeit"
    assert max(at_once["return"][0], later.steps["reward"].sum()) <= legal.min()


def test_falling_off_the_cliff_at_every_step_is_no_worse_than_a_forfeit():
    for move in ("right", "?"):
        played = sparring.play("gym:CliffWalking-v1(ticks=7)", lambda view, move=move: move, episodes=1)
        assert played.returns == {"player_0": -700}


def test_an_unknown_worst_return_is_asked_for():
    with pytest.raises(SparringError, match="worst_return"):
        sparring.play(dice(), Script("?"), episodes=1)
    assert list(sparring.play(dice(worst_return=-5), Script("0", "?"), episodes=1).steps["reward"]) == [1, -6]


def test_a_wrapped_game_is_not_taken_for_the_one_inside():
    def blind():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("Taxi-v4"), lambda x: 0, spaces.Discrete(1))

    game = load_game({"kind": "gym", "env": blind})
    assert (game.start(0).view("player_0").observation, game.worst_return, game.ticks) == ("0", None, 200)


def test_interleaved_episodes_keep_their_own_rng_and_leave_the_callers():
    random.seed(1), np.random.seed(1)
    game = dice(ticks=4)
    together, apart = (sparring.play(game, "random", episodes=6, group_size=2, at_once=n).steps for n in (6, 2))
    assert together.rows() == apart.rows()
    assert len(set(together["observation"])) == 3 * 4  # a group shares its luck
    assert (random.random(), np.random.random()) == (random.Random(1).random(), np.random.RandomState(1).random())


def test_episodes_on_several_threads_keep_their_own_rng():
    def roll(seed):
        state = game.start(seed)
        for _ in range(20):
            state.step({"player_0": "0"})
        seen[seed].append(state.view("player_0").observation)

    game, seen = dice(pause=lambda: time.sleep(0.0005)), {0: [], 1: []}
    threads = [threading.Thread(target=roll, args=(seed,)) for seed in seen]
    [thread.start() for thread in threads], [thread.join() for thread in threads], roll(0), roll(1)
    assert [first == second for first, second in seen.values()] == [True, True]


def test_a_stuck_environment_costs_only_its_own_episode(monkeypatch):
    monkeypatch.setattr(rng_isolation, "_PATIENCE", 0.02)
    release, calls, stdout = threading.Event(), iter(range(99)), sys.stdout
    game = dice(ticks=2, pause=lambda: next(calls) or release.wait())
    game.quiet, before = True, random.getstate()
    played = sparring.play(game, "random", episodes=4, timeout=0.7)
    assert played.results.outcomes() == {"failed": 1, "truncated": 3}
    assert (sys.stdout, random.getstate()) == (stdout, before)
    release.set()


def test_every_environment_is_closed():
    log = ["start"]
    sparring.play(dice(log=log, ticks=1), "random", episodes=3)
    assert log.count("closed") == 1 + 3  # one was made to be looked at


@pytest.mark.parametrize(
    ("space", "mask", "names"),
    [
        (spaces.Discrete(3, start=-1), np.int8([1, 0, 1]), ("-1", "1")),
        (spaces.MultiDiscrete([2, 2], start=[0, 5]), (np.int8([0, 1]), np.int8([1, 1])), ("1 5", "1 6")),
        (spaces.MultiDiscrete([3, 2]), np.int8([1, 1, 0, 0, 1]), ("0 1", "1 1")),
        (spaces.MultiDiscrete([3, 2]), [False, True, True, True, False], ("1 0", "2 0")),
        (spaces.MultiDiscrete([2, 2]), np.int8([[0, 1], [1, 0]]), ("1 0",)),
        (spaces.MultiBinary(2), np.array([False, True, True, True]), ("1 0", "1 1")),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2])]), np.float32([0, 1, 1, 0]), ("(1, 0)",)),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(1)), {"b": [1], "a": [0, 1]}, ("a: 1, b: 0",)),
        (spaces.MultiBinary(3), np.int8([1, 2, 0]), ("1 0 0", "1 1 0")),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(1)]), None, ("(0, 0)", "(1, 0)")),
        (spaces.Dict(aim=spaces.Discrete(2), fire=spaces.Discrete(1)), None, ("aim: 0, fire: 0", "aim: 1, fire: 0")),
    ],
)
def test_any_finite_space_becomes_a_list_of_actions(space, mask, names):
    log = ["start"]
    state = dice(actions=space, mask=mask, log=log).start(0)
    assert state.view("player_0").actions == names
    state.step({"player_0": names[-1]})
    assert log[-1] in space


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3), [1, 1]),
        (spaces.Discrete(3), [0, 1, 2]),  # a list of the legal actions
        (spaces.Discrete(2), [0.0, -np.inf]),  # to be added to logits
        (spaces.MultiDiscrete([3, 2]), np.ones(6)),
        (spaces.MultiDiscrete([3, 2]), np.ones((3, 2))),
        (spaces.MultiDiscrete([3, 2]), [1, 1]),
        (spaces.MultiBinary(3), [1, 0]),
    ],
)
def test_a_mask_of_another_form_is_refused(space, mask):
    with pytest.raises(SparringError, match=r"the action_mask for .* must"):
        sparring.play(dice(actions=space, mask=mask), "random", episodes=1)


class Maskable(gymnasium.Env):
    """As sb3-contrib's MaskablePPO wants it. Only the legal actions pay."""

    action_space, observation_space = spaces.MultiDiscrete([3, 2]), spaces.Discrete(1)

    def reset(self, seed=None, options=None):
        return 0, {}

    def action_masks(self):
        return [True, True, False, False, True]

    def step(self, action):
        return 0, float(action[0] < 2 and action[1] == 1), True, False, {}


def test_a_mask_from_a_method_holds_in_play_and_in_a_vector_env(tmp_path):
    game = GymGame(lambda: gymnasium.wrappers.TimeLimit(Maskable(), 5))
    assert sparring.play(game, "random", episodes=20).returns == {"player_0": 1}
    recipe = {"game": GymGame(Maskable), "policy": "network", "learner": "ppo", "updates": 1, "episodes": 20}
    assert sparring.train(recipe, out=tmp_path).metrics["return/player_0"] == 1


def test_a_space_of_texts_takes_free_text_and_forfeits_what_it_does_not_hold():
    log = ["start"]
    game = dice(actions=spaces.Text(5), log=log, worst_return=0)
    assert game.start(0).view("player_0").actions is None
    assert list(sparring.play(game, Script("hello", "too long"), episodes=1).steps["reward"]) == [1, -1]
    assert log[-2:] == ["hello", "closed"]


def test_your_own_rules_and_names_of_actions():
    view = dice(rules="Roll.", move_names=["stay", "go"], mask=np.int8([0, 1])).start(0).view("player_0")
    assert (view.rules, view.actions) == ("Roll.", ("go",))


def test_observations_are_written_in_full():
    from sparring.games.adapters.spaces import as_text

    seen = {"map": np.eye(2, dtype=bool), "speed": np.float32([0.1, 1e-9]), "pair": (1, "a"), "action_mask": [1]}
    assert as_text(seen) == "map:\n1 0\n0 1\nspeed: 0.1 1e-09\npair: (1, a)"
    assert as_text(np.arange(2000)).split() == [str(number) for number in range(2000)]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"kind": "gym", "env": Dice, "actions": spaces.Box(-np.inf, 1)}, "between a finite low"),
        ("gym:Taxi-v3", "Did you mean 'Taxi-v4'"),
        ("gym:FrozenLake-v1(is_slipery=false)", "Cannot make .*is_slipery"),
        ("gym:FrozenLake-v1(ticks=0)", "ticks: input should be greater than 0"),
        ("gym:FrozenLake-v1(scoring=points)", "scoring: input should be"),
        ("gym:FrozenLake-v1(move_names=[a, b])", "one distinct name for each action"),
        ("gym:missing.py:make", "There is no file"),
        ("gym", "needs its env"),
        ({"kind": "gym", "env": Dice()}, "Bad gym setting: env"),
        ({"kind": "gym", "env": lambda: gymnasium.make_vec("CartPole-v1", 2)}, "a single gymnasium.Env"),
        ({"kind": "gym", "env": Dice, "actions": spaces.MultiBinary(40)}, "over 100,000 moves"),
        ({"kind": "gym", "env": Dice, "observations": spaces.Box(0, 1, (210, 160, 3))}, "over 10,000 numbers"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(SparringError, match=message):
        load_game(spec)


@pytest.mark.parametrize(
    "spec",
    [
        "gym:FrozenLake-v1(is_slippery=false, desc=[SF, HG], ticks=9)",
        "gym:lake.py:make(side=3, worst_return=0)",
        "pettingzoo:classic/go-v6(board_size=5)",
        "textarena:LiarsDice-v0(players=3, num_dice=2)",
    ],
)
def test_a_game_is_made_again_from_its_record_in_any_folder(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lake.py").write_text(OWN_FILE)
    game = load_game(spec)
    table = registry.describe("game", game, spec)
    monkeypatch.chdir(tmp_path.parent)
    again = load_game(table)
    assert (again.name, again.agents, registry.describe("game", again, table)) == (game.name, game.agents, table)
    assert again.start(1).view(game.agents[0]) == game.start(1).view(game.agents[0])


def test_a_setting_that_cannot_be_recorded_is_named():
    with pytest.raises(SparringError, match=r"Cannot record .*Discrete"):
        registry.describe("game", load_game({"kind": "gym", "env": Dice, "actions": spaces.Discrete(2)}))


def test_a_table_learns_a_lake_and_resumes_exactly(tmp_path):
    settings = {
        "game": "gym:FrozenLake-v1(desc=[SF, HG], is_slippery=false, ticks=2)",
        "episodes": 32,
        "evaluate.episodes": 24,
        "learner.learning_rate": 0.2,
        "learner.entropy_coef": 0.08,
    }
    whole = sparring.train("kuhn-table", out=tmp_path / "whole", settings=settings | {"updates": 8})
    sparring.train("kuhn-table", out=tmp_path / "parts", settings=settings | {"updates": 3})
    sparring.train(resume=tmp_path / "parts", settings={"updates": 8})
    assert run_contents(tmp_path / "parts")["metrics"][4:] == run_contents(tmp_path / "whole")["metrics"][4:]
    assert whole.history[-1]["score"] > 4 / 16  # random play finds the one way in 1 of 16 episodes
    assert tomllib.loads((tmp_path / "whole/config.toml").read_text())["game"]["env"] == "FrozenLake-v1"
