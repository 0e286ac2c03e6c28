import pytest

import sparring


def placed(red, blue, coin, owner):
    state = sparring.load_game("coin-game").start(0)
    state.cells, state.coin, state.owner = [red, blue], coin, owner
    return state


@pytest.mark.parametrize(
    ("red", "blue", "expected"),
    [("up", "up", (0, 0)), ("left", "up", (1, 0)), ("up", "down", (-2, 1)), ("left", "down", (-1, 1))],
)
def test_what_a_red_coin_pays(red, blue, expected):
    state = placed(red=(0, 0), blue=(2, 2), coin=(0, 2), owner=0)  # each is one move away, over an edge
    assert tuple(state.step({"red": red, "blue": blue}).rewards.values()) == expected
    if any(expected):
        assert state.owner == 1
        assert state.coin not in state.cells
    else:
        assert (state.owner, state.coin) == (0, (0, 2))
    assert ("The other took your last coin." in state.view("red").observation) == (expected[0] < 0)
    assert ("You took the other's last coin." in state.view("blue").observation) == (expected[0] < 0)


def test_a_view_is_from_the_agents_own_cell():
    state = placed(red=(0, 0), blue=(2, 2), coin=(0, 2), owner=0)
    assert state.view("red").observation == "The other is 1 up and 1 left. The coin is yours, and is 1 left."
    assert state.view("blue").observation == "The other is 1 down and 1 right. The coin is theirs, and is 1 down."


def test_it_is_a_dilemma():
    def earned(first, second):
        returns = sparring.play("coin-game(rounds=100)", f"bot:{first}", f"bot:{second}", episodes=6).returns
        return [total / 100 for total in returns.values()]

    # The coin is on one of the 8 other cells: 4 are one move away, and 4 two. So each agent gets one every 3 rounds.
    assert earned("always-cooperate", "always-cooperate") == pytest.approx([1 / 3] * 2, abs=0.02)
    assert earned("tit-for-tat", "tit-for-tat") == pytest.approx([1 / 3] * 2, abs=0.02)
    assert sum(earned("always-defect", "always-defect")) == pytest.approx(0, abs=0.05)
    greedy, victim = earned("always-defect", "always-cooperate")
    assert greedy > 0.5 > 0 > victim
    assert earned("always-defect", "tit-for-tat")[0] < 1 / 3
