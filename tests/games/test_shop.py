import pytest

import sparring
from sparring.exact.graph import GameGraph
from tests.helpers import Script


def openings(game):
    return [game.start(task).view("player_0") for task in range(game.task_count)]


@pytest.mark.parametrize(
    ("moves", "reward"),
    [(["kitchen", "cup", "red"], 1), (["kitchen", "cup", "blue"], 0.5), (["garden", "hose", "red"], 0)],
)
def test_only_the_purchase_pays(moves, reward):
    state = sparring.load_game("shop(split=test)").start(0)
    assert state.view("player_0").observation == "You want something red to drink from. Which aisle?"
    outcomes = [state.step({"player_0": move}) for move in moves]
    assert [(x.rewards.get("player_0", 0), x.terminated) for x in outcomes] == [(0, False), (0, False), (reward, True)]


def test_the_options_depend_on_the_earlier_picks():
    sparring.play("shop", script := Script("office", "lamp", "blue"), episodes=1)
    assert [request.view.actions for request in script.requests[1:]] == [
        ("pen", "lamp", "chair"),
        ("blue", "green", "black", "white"),
    ]
    assert len({request.view.features for request in script.requests}) == 3


def test_the_splits_share_no_start():
    train, test = (openings(sparring.load_game("shop").for_split(name)) for name in ("train", "test"))
    assert (len(train), len(test)) == (36, 12)
    assert len({view.observation for view in train + test}) == len({view.features for view in train + test}) == 48


def test_no_view_of_a_test_episode_comes_up_in_training():
    graphs = [GameGraph(sparring.load_game(f"shop(split={name})"), 10_000) for name in ("train", "test")]
    train, test = ({view.observation for _, view in graph.situations} for graph in graphs)
    assert len(test) == 12 * (1 + 4 + 12)
    assert not train & test


@pytest.mark.parametrize("game", ["shop", "shop(split=test)"])
def test_exact_values_worked_by_hand(game):
    by_chance = 1 / 4 * 1 / 3 * (1 / 4 + 3 / 4 * 0.5)
    result = sparring.exploit(game, "random")
    assert (result.values["player_0"], result.nash_conv) == pytest.approx((by_chance, 1 - by_chance))
    assert sparring.play(game, "bot:solver", episodes=36).returns["player_0"] == 1
