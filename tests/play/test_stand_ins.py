"""The episodes that price a forfeit are announced, short and harmless."""

import pytest

import sparring
from sparring import Decision, Outcome, Task, View
from tests.helpers import Script
from tests.play.test_forfeits import FULL, Deciding, Doors, Echo


@pytest.mark.parametrize("move", [None, FULL, "<tool_call>{oops"], ids=["invalid", "overflow", "malformed"])
@pytest.mark.parametrize("passes", [lambda reply: reply == "0", lambda reply: True], ids=["some", "all"])
def test_an_invalid_action_costs_0_where_a_task_is_passed_or_failed(move, passes):
    asked = []

    def look():
        asked.append("tool")

    def judge(seen):
        asked.append("judge")
        return Decision("pass")

    task = Task(["Hello"], passes, [look], judge=Deciding(judge), rubric="Be fair.", weights={"judge": 0})
    assert sparring.play(task, Deciding(lambda seen: move), episodes=2).returns == {"player_0": 0}
    assert not asked


def test_they_are_announced_once_and_a_stated_worst_return_spares_them(caplog):
    replies = []

    def reward(reply):
        replies.append(reply)
        return 0

    sparring.play(Task(["Hello"], reward, worst_return=0, name="graded"), Script(None), episodes=1)
    assert (replies, caplog.text) == ([""], "")
    for _ in range(2):
        sparring.play(Task(["Hello"], reward, name="graded"), Script(None), episodes=1)
    assert caplog.text.count("in graded, a few stand-in episodes") == 1


def test_no_sandbox_is_set_up_for_them():
    made = []

    class Sandbox:
        def __init__(self):
            made.append(self)

        def run(self):
            pass

    assert sparring.play(Task(["Hello"], lambda: -1, Sandbox), Script(None), episodes=1).returns == {"player_0": -1}
    assert len(made) == 1


def test_they_make_no_action_in_a_game_with_side_effects():
    moves = []
    game = Echo(read=moves.append)
    game.side_effects = True
    sparring.play(game, Script(None), episodes=1)
    assert not moves


def test_they_give_up_a_game_that_their_reply_never_ends():
    moves = []

    class Riddle(Doors):
        def view(self, agent):
            return View(observation="Guess again.")

        def step(self, actions):
            moves.append(actions)
            return Outcome()

    assert sparring.play(Riddle(), Script(None), episodes=1).returns == {"a": 0}
    assert len(moves) == 3 * 200


def test_a_contract_that_only_they_break_stops_nothing():
    task = Task(
        ["Hello"], lambda reply: {"tidy": 1, "right": 1} if reply == "Hi" else {"tidy": 0}, weights={"right": 2}
    )
    assert sparring.play(task, Script("Hi", None), episodes=2).results["return"].tolist() == [3, 0]
