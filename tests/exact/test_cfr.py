from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import pyspiel
import pytest
from scipy.optimize import linprog

import sparring
from sparring import Outcome, Request, SparringError, View, load_game, load_policy
from sparring.exact.graph import GameGraph
from tests.exact.slips import Bluff


@pytest.mark.parametrize(
    ("name", "iterations"), [("kuhn", 20), ("three-player-kuhn", 10), ("liars-dice:3", 5), ("leduc", 3)]
)
def test_every_iteration_is_openspiels(name, iterations):
    game = load_game(name)
    graph, solver = GameGraph(game), pyspiel.CFRPlusSolver(game.spiel)
    for iteration in range(1, iterations + 1):
        solver.evaluate_and_update_policy()
        average = solver.average_policy()
        expected = [p for _, key in graph.situation_of for _, p in sorted(average.action_probabilities(key).items())]
        ours = graph.profile(dict.fromkeys(game.agents, load_policy(f"cfr:{iteration}", game)))
        assert ours[1:] == pytest.approx(expected, abs=1e-9)


def matrix_value(payoff):
    rows, columns = payoff.shape
    return -linprog(
        [*[0] * rows, -1],
        A_ub=np.c_[-payoff.T, np.ones(columns)],
        b_ub=np.zeros(columns),
        A_eq=[[*[1] * rows, 0]],
        b_eq=[1],
        bounds=[(0, 1)] * rows + [(None, None)],
    ).fun


def bluff_return(heads_bets, tails_bets, calls):
    """The caller folds to heads and calls tails when it sees the coin, and else does as `calls` says."""
    heads = 0.25 * 1 + 0.75 * (2 if calls else 1) if heads_bets else 1
    tails = 0.25 * -2 + 0.75 * (-2 if calls else 1) if tails_bets else -1
    return (heads + tails) / 2


def test_it_solves_a_users_game():
    plans = np.array([[bluff_return(*bets, calls) for calls in (0, 1)] for bets in product((0, 1), repeat=2)])
    result = sparring.exploit(Bluff(), "cfr")
    assert result.exploitability < 1e-3
    assert result.values["a"] == pytest.approx(matrix_value(plans), abs=1e-3)


class Duel:
    """Both move at once, and are paid at every step. Many histories lead to each of the few rooms."""

    agents, scoring = ("row", "column"), "margin"
    STEPS, ROOMS, MOVES = 4, 3, 3

    def __init__(self, seed):
        draw, shape = np.random.default_rng(seed), (self.STEPS, self.ROOMS, self.MOVES, self.MOVES)
        self.pays, self.leads_to = draw.uniform(-1, 1, shape), draw.integers(self.ROOMS, size=shape)

    def start(self, seed):
        return Room(self)

    def starts(self):
        return [(1, Room(self))]

    def value(self):
        """By Shapley's backward induction."""
        values = np.zeros(self.ROOMS)
        for pays, leads_to in zip(self.pays[::-1], self.leads_to[::-1], strict=True):
            values = np.array([matrix_value(payoff) for payoff in pays + values[leads_to]])
        return values[0]


@dataclass
class Room:
    game: Duel
    time: int = 0
    room: int = 0

    def to_act(self):
        return Duel.agents if self.time < Duel.STEPS else ()

    def view(self, agent):
        return View(observation=f"Step {self.time}, room {self.room}", actions=list(map(str, range(Duel.MOVES))))

    def step(self, actions):
        place = (self.time, self.room, int(actions["row"]), int(actions["column"]))
        paid, self.time, self.room = self.game.pays[place], self.time + 1, int(self.game.leads_to[place])
        return Outcome(rewards={"row": paid, "column": -paid}, terminated=not self.to_act())

    def successors(self, actions):
        after = Room(self.game, self.time, self.room)
        return [(1, after, after.step(actions))]

    def key(self):
        return self.time, self.room

    def information_key(self, agent):
        return self.key()


@pytest.mark.parametrize("seed", range(2))
def test_simultaneous_moves_rewards_on_the_way_and_merged_states(seed):
    game = Duel(seed)
    result = sparring.exploit(game, "cfr")
    assert result.exploitability < 0.01
    assert result.values["row"] == pytest.approx(game.value(), abs=0.01)


def test_tic_tac_toe_is_a_draw():
    result = sparring.exploit("tic-tac-toe", "cfr:50")
    assert (result.values["player_0"], result.exploitability) == pytest.approx((0, 0), abs=0.01)


def test_a_lone_agent_gets_the_best_return():
    assert sparring.exploit("stopping", "cfr:100").values == pytest.approx({"player_0": 2 * 0.8**3}, abs=0.01)


def test_rounds_that_look_alike_are_played_alike():
    # No view of the prisoner's dilemma says which round it is. To defect, B, is best in all of them.
    played = sparring.play("ipd(rounds=3)", "cfr:200", episodes=20)
    assert set(played.steps["action"]) == {"B"}


def test_it_answers_a_non_player_agent_as_that_plays():
    class AgainstCaller(Bluff):
        cast: ClassVar = {"b": calling}

    # Heads bets and wins 2, and tails checks and loses 1.
    assert sparring.exploit(AgainstCaller(), "cfr:100").values["a"] == pytest.approx(0.5, abs=1e-3)


def calling(view):
    return "call"


calling.pure = True


def test_refusals():
    with pytest.raises(SparringError, match="rrps cannot be enumerated"):
        load_policy("cfr", "rrps")
    with pytest.raises(SparringError, match="solved kuhn, and cannot play another game"):
        load_policy("cfr:1", "kuhn").act([Request(view=View(observation="Chess", actions=["e4"]), agent="player_0")])
