import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
from pettingzoo.test import api_test, seed_test

import sparring
from sparring import Outage, Outcome, SparringError, View
from sparring.bridges import to_pettingzoo
from sparring.core.built_in import CLASSES
from tests.helpers import SHORT_GAMES, Script

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # api_test's advice on style

WITH_ARGUMENT = SHORT_GAMES | {
    "openspiel": "openspiel:goofspiel(num_cards=3)",
    "matrix": "matrix(payoffs=[[3, 0], [5, 1]], rounds=3)",
    "gym": "gym:FrozenLake-v1",
    "pettingzoo": "pettingzoo:classic/rps-v2(max_cycles=3)",
    "textarena": "textarena:TicTacToe-v0",
    "in-context": {"kind": "in-context", "base": "kuhn", "contexts": [{"name": "bold", "note": "Be bold."}]},
    "in-turn": "in-turn(base=two-step, order=random)",
    "allowed": "allowed(base=trap, only=[A, B])",
    "dpa": {"kind": "dpa", "base": "tests.games.test_context:Replies", "parts": ["helpfulness", "verbosity"]},
    "weighted": {"kind": "weighted", "base": "mini-gems(ticks=3)", "worst_return": 0},
    "subtasks": {"kind": "subtasks", "base": "maze", "goals": {"left": "column 0", "right": "column 3"}},
    "task": {"kind": "task", "data": [{"prompt": "Say a word."}], "reward": lambda reply: len(reply)},
}
SLOW_TO_LOAD = {"gem", "openenv", "reasoning-gym"}  # a server, or seconds of imports
SKIPPED = SLOW_TO_LOAD | {"macro"}  # the caller plays its decoder too, for which a random text is an outage


@dataclass
class Auction:
    """One bid out of two that depend on the seed, which the auctioneer then accepts in words."""

    spread: int = 1
    agents = ("bidder", "auctioneer")
    cast: dict = field(default_factory=lambda: {"auctioneer": "random"})
    closed: list = field(default_factory=list)

    def start(self, seed):
        return Bidding(self, seed % self.spread)

    def score_group(self, states):
        assert not any(state in self.closed for state in states)
        return [Outcome(rewards={"bidder": 100 * len(states)}, metrics={"sold": 1}) for _ in states]


@dataclass(eq=False)
class Bidding:
    game: Auction
    lowest: int
    said: tuple = ()

    def to_act(self):
        return self.game.agents[len(self.said) :][:1]

    def view(self, agent):
        bids = [str(self.lowest), str(self.lowest + 1)]
        return View(observation=f"Gebote: {' → '.join(self.said)}", actions=bids if agent == "bidder" else None)

    def step(self, actions):
        self.said += tuple(actions.values())
        if self.said[-1] == "fire!":
            raise Outage("The hall is closed.")
        return Outcome(rewards={"bidder": -int(self.said[0])} if len(self.said) == 2 else {})

    def close(self):
        self.game.closed.append(self)


def play_out(env, *actions, seed=0):
    """What `last` reports each time: the agent, its reward and its two flags."""
    env.reset(seed=seed)
    actions, reports = iter(actions), []
    for agent in env.agent_iter():
        _, reward, terminated, truncated, _ = env.last()
        reports.append((agent, reward, terminated, truncated))
        env.step(None if terminated or truncated else next(actions))
    return reports


@pytest.mark.parametrize("game", [*(name for name in CLASSES["game"] if name not in SKIPPED), "own-game"])
def test_pettingzoos_own_tests_pass(game):
    game = sparring.load_game(Auction(1000) if game == "own-game" else WITH_ARGUMENT.get(game, game))
    envs = [to_pettingzoo(game), to_pettingzoo(game)]
    api_test(envs[0], num_cycles=100)
    seed_test(envs.pop, num_cycles=100)


def test_a_win_reaches_both_agents():
    reports = play_out(to_pettingzoo("tic-tac-toe"), 0, 3, 1, 4, np.int32(2))
    assert [report[1:] for report in reports[:5]] == [(0, False, False)] * 5
    assert reports[5:] == [("player_0", 1, True, False), ("player_1", -1, True, False)]


def test_the_mask_and_the_names_agree_and_only_the_acting_agent_has_them():
    env = to_pettingzoo("maze")
    numbers = {}
    for seed in range(10):
        env.reset(seed=seed)
        observation, *_, info = env.last()
        assert list(np.flatnonzero(observation["action_mask"])) == sorted(info["moves"])
        assert set(info["moves"].values()) == set(info["view"].actions)
        assert all(numbers.setdefault(move, number) == number for number, move in info["moves"].items())
    env = to_pettingzoo("kuhn")
    env.reset(seed=0)
    assert [list(env.observe(agent)["action_mask"]) for agent in env.agents] == [[1, 1], [0, 0]]


def test_a_pending_action_is_hidden():
    env, seen = to_pettingzoo("openspiel:matrix_rps"), set()
    for move in range(3):
        env.reset(seed=0)
        env.step(move)
        seen.add(repr((env.agent_selection, env.last(), env.render())))
    assert len(seen) == 1
    assert [report[1] for report in play_out(env, 0, 1)] == [0, 0, -1, 1]  # rock and paper


def test_a_masked_action_is_a_forfeit_and_one_outside_the_space_is_an_error():
    env = to_pettingzoo("tic-tac-toe")
    assert [report[1:3] for report in play_out(env, 4, 4)[2:]] == [(1, True), (-1, True)]
    for action in (9, None, 1.5):
        with pytest.raises(SparringError, match="not in Discrete"):
            play_out(env, action)


def test_the_turn_limit_truncates():
    assert play_out(to_pettingzoo("tic-tac-toe", max_turns=2), 0, 1)[-1] == ("player_1", 0, False, True)


def test_a_non_player_agent_acts_and_the_group_of_one_is_scored_before_the_state_is_closed():
    game = Auction()
    env = to_pettingzoo(game)
    game.closed.clear()
    assert play_out(env, 1, "Sold, für 1 €.")[2:] == [("bidder", 99, True, False), ("auctioneer", 0, True, False)]
    env.close()
    assert [state.said for state in game.closed] == [("1", "Sold, für 1 €.")]


def test_an_action_that_random_play_never_met_gets_a_spare_number():
    env = to_pettingzoo(Auction(10**9))
    env.reset(seed=7)
    numbers = {move: number for number, move in env.last()[4]["moves"].items()}
    assert play_out(env, numbers["8"], "Sold.", seed=7)[2][1] == 92


def test_actions_can_be_given():
    env = to_pettingzoo("kuhn", moves=["fold", "call", "pass", "bet"])
    env.reset(seed=0)
    assert list(env.last()[0]["action_mask"]) == [0, 0, 1, 1]
    with pytest.raises(SparringError, match="'pass' has no number"):
        to_pettingzoo("kuhn", moves=["bet"]).reset()
    with pytest.raises(SparringError, match="none twice"):
        to_pettingzoo("kuhn", moves=["bet", "bet"])


def test_an_outage_is_raised_and_never_scored():
    env = to_pettingzoo(Auction())
    with pytest.raises(Outage, match="The hall is closed"):
        play_out(env, 0, "fire!")
    with pytest.raises(SparringError, match="reset"):
        env.step(0)


def test_a_reset_without_a_seed_goes_on_from_the_last_one():
    def deals(env):
        env.reset(seed=1)
        return [env.reset() or env.render() for _ in range(12)]

    first, second = deals(to_pettingzoo("leduc")), deals(to_pettingzoo("leduc"))
    assert first == second
    assert len(set(first)) > 1


def test_there_and_back_again():
    game = {"kind": "pettingzoo", "env": lambda: to_pettingzoo("tic-tac-toe")}
    assert list(sparring.play(game, Script(*"03142"), episodes=1).steps["reward"]) == [0, 0, 0, -1, 1]


def test_the_library_is_imported_on_first_use_and_its_absence_is_explained():
    code = "import sys; sys.modules['pettingzoo'] = None; import sparring.bridges; sparring.bridges.to_pettingzoo"
    assert "sparring[envs]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
