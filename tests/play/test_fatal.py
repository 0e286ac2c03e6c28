"""A spent budget stops the command from wherever the user's code meets it."""

import pytest

import sparring
from sparring import Outcome, Task
from sparring.core.errors import Fatal
from tests.helpers import Script
from tests.play.test_forfeits import FULL, Deciding, Echo, Echoing, Sealed


def spent(*arguments):
    raise Fatal("The budget is spent.")


@pytest.mark.parametrize("move", [None, FULL, "no idea"], ids=["invalid", "overflow", "crash"])
def test_in_a_forfeit(move):
    with pytest.raises(Fatal):
        sparring.play(Echo(forfeit=spent), Deciding(lambda seen: move), episodes=1)


def test_in_the_last_view_of_a_forfeit(monkeypatch):
    def forfeit(agents):
        monkeypatch.setattr(Echoing, "view", spent)
        return Outcome(terminated=True)

    policy = Script(None)
    policy.ended = lambda *told: None
    with pytest.raises(Fatal):
        sparring.play(Echo(forfeit=forfeit), policy, episodes=1)


def test_in_the_replay_that_looks_for_the_culprit():
    starts = iter([Sealed])

    class Costly(Sealed):
        def start(self, seed):
            return next(starts, spent)(self.at_once)

    with pytest.raises(Fatal):
        sparring.play(Costly(at_once=True), Script("3", "a lot"), episodes=1)


def test_a_group_reward_is_not_asked_again():
    calls = []
    task = Task(["Hello"], group_reward=lambda reply: spent(calls.append(reply)))
    with pytest.raises(Fatal):
        sparring.play(task, lambda view: "Hi", episodes=3, group_size=3)
    assert len(calls) == 1
