import pytest

import sparring
from tests.helpers import Script


def test_the_solver_plays_the_combination_and_only_the_end_pays():
    steps = sparring.play("lock(length=8)", "bot:solver", episodes=1).steps
    assert "".join(action[0] for action in steps["action"]) == "lrrlrllr"
    assert [*steps["reward"]] == [0] * 7 + [1]


def test_a_wrong_turn_ends_the_episode_with_nothing():
    steps = sparring.play("lock", Script("left", "right", "left"), episodes=1).steps
    assert ([*steps["reward"]], [*steps["terminated"]]) == ([0, 0, 0], [False, False, True])


@pytest.mark.parametrize("length", [1, 3, 12])
def test_uniform_play_wins_once_in_two_to_the_length(length):
    assert sparring.exploit(f"lock(length={length})", "random").values["player_0"] == pytest.approx(2**-length)
