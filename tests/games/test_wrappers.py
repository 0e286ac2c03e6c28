"""The base classes of wrappers, through a user's own."""

import pickle
from dataclasses import dataclass, replace

import pydantic
import pytest

import sparring
from sparring import SparringError
from sparring.games import GameInfo, GameWrapper, StateWrapper, load_game
from sparring.play.timeout import is_self_contained


@pydantic.dataclasses.dataclass(eq=False)
class Scaled(GameWrapper):
    base: str
    factor: float = 2.0
    repeats_moves: bool = False

    keeps = ("agents", "starts", "scoring")

    def wrap(self, state, seed):
        return ScaledState(state, self)


@dataclass
class ScaledState(StateWrapper):
    state: object
    game: Scaled

    def view(self, agent):
        view = self.state.view(agent)
        return replace(view, actions=[*view.actions] * 2) if self.game.repeats_moves else view

    def step(self, actions):
        return self.paid(self.state.step(actions))

    def around_successors(self, hook, actions):
        return ((p, replace(self, state=state), self.paid(outcome)) for p, state, outcome in hook(actions))

    def paid(self, outcome):
        return replace(outcome, rewards={agent: x * self.game.factor for agent, x in outcome.rewards.items()})


def test_it_has_the_hooks_that_it_keeps_and_no_others():
    game = Scaled("kuhn", 3)
    assert sparring.exploit(game, "random").exploitability == pytest.approx(3 * 11 / 24)
    assert (GameInfo(game).scoring, GameInfo(game).return_bounds) == ("margin", None)
    assert game.as_table() == {"base": {"kind": "kuhn"}, "factor": 3, "repeats_moves": False}
    assert pickle.loads(pickle.dumps(game.start(0))).view("player_0") == game.start(0).view("player_0")


def test_a_users_wrapper_round_our_game_is_verified_and_timed():
    with pytest.raises(SparringError, match="List each once"):
        sparring.exploit(Scaled("kuhn", repeats_moves=True), "random")
    assert not is_self_contained(Scaled("kuhn"))


def test_a_task_in_a_context_still_gives_its_row():
    task = sparring.Task([{"prompt": "Say a word.", "answer": "yes"}], lambda reply: 0)
    game = load_game({"kind": "in-context", "base": task, "contexts": [{"name": "plain"}]})
    assert game.start(0).facts()["row"]["answer"] == "yes"
