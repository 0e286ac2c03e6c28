import pytest

import sparring
from sparring import SparringError
from tests.helpers import Script


def played(game, *moves, seed=0):
    return sparring.play(game, Script(*moves), episodes=1, seed=seed).steps.rows()


def test_the_way_out_of_the_maze():
    ways = {
        "row 0, column 0": ["right", "right", "down", "down"],
        "row 0, column 3": ["down", "left", "down"],
        "row 2, column 0": ["up", "up", "right", "right", "down", "down"],
    }
    starts = {sparring.play("maze", "random", episodes=1, seed=s).steps["observation"][0]: s for s in range(20)}
    assert starts.keys() == {f"You are in {place}." for place in ways}
    for place, moves in ways.items():
        rows = played("maze", *moves, seed=starts[f"You are in {place}."])
        assert [row["reward"] for row in rows] == [0] * (len(moves) - 1) + [1]


def test_the_maze_is_lost_when_the_actions_run_out_and_its_states_repeat():
    steps = sparring.play("maze", lambda view: view.actions[0], episodes=1).steps
    assert (len(steps), steps["reward"].sum(), steps["terminated"][-1]) == (12, 0, True)
    assert len(set(steps["observation"])) < 6


@pytest.mark.parametrize(
    ("game", "value", "best"), [("stopping", 0.368, 2 * 0.8**3), ("maze(turns=3)", (1 / 12 + 1 / 18) / 3, 1 / 3)]
)
def test_exact_values_worked_by_hand(game, value, best):
    result = sparring.exploit(game, "random")
    assert (result.values["player_0"], result.nash_conv) == pytest.approx((value, best - value))
    assert sparring.play(game, "random", episodes=4000).returns["player_0"] == pytest.approx(value, abs=0.04)


def test_an_illegal_action_earns_nothing():
    assert [(row["reward"], row["invalid"]) for row in played("stopping", "dig")] == [(0, True)]
    with pytest.raises(SparringError, match="Legal: stop, go"):
        sparring.load_game("stopping").start(0).step({"player_0": "dig"})
