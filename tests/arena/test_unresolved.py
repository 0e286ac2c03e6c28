"""A policy that leaves its losses unresolved has no higher a lower end than one that takes them."""

from dataclasses import dataclass

import pytest

import sparring
from sparring import Outcome, View
from sparring.arena.matches import EvaluationSettings, Evaluator
from sparring.play.config import RolloutConfig


class Showdown:
    """One of two is ahead, and wins once both show. It does not say how it is scored."""

    agents = ("a", "b")

    def start(self, seed):
        return Hands(self.agents[seed % 2])


@dataclass
class Hands:
    ahead: str

    def to_act(self):
        return Showdown.agents

    def view(self, agent):
        return View(observation="ahead" if agent == self.ahead else "behind", actions=["show", "stall", "crash"])

    def step(self, actions):
        if "crash" in actions.values():
            raise RuntimeError
        if "stall" in actions.values():
            return Outcome()
        return Outcome(rewards={agent: 1 if agent == self.ahead else -1 for agent in actions}, terminated=True)


def when_behind(move):
    return lambda view: move if view.observation == "behind" else "show"


def test_in_eval():
    how = {"opponent": when_behind("show"), "tasks": 20, "max_turns": 4}
    [score] = sparring.eval(Showdown(), when_behind("stall"), **how).policies
    assert (score.mean_return.mean, score.mean_return.low) == (0.5, 0)  # in truth it wins one seat and loses the other
    [gap] = sparring.eval(Showdown(), when_behind("stall"), when_behind("show"), **how).differences
    assert gap.better is None


@pytest.mark.parametrize("trick", ["stall", "crash"])
def test_in_the_score_that_picks_a_checkpoint(trick, tmp_path):
    (tmp_path / "honest.py").write_text("def move(view): return 'show'")
    seats = dict.fromkeys(Showdown.agents, ("learner", sparring.load_policy(when_behind(trick))))
    settings = EvaluationSettings(opponents=[f"{tmp_path}/honest.py:move"], episodes=10)
    assert (
        Evaluator([(Showdown(), seats)], [], ["learner"], settings, RolloutConfig(max_turns=4), 0)().metrics["score"]
        == 0
    )
