from typing import ClassVar

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import sparring
from sparring import SparringError, load_game
from tests.helpers import Script

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"
RPS_IN_TURNS = {"kind": "pettingzoo", "env": lambda: pettingzoo.make("aec", "classic/rps-v2", max_cycles=2)}


class Race(pettingzoo.ParallelEnv):
    """Runner n leaves after n steps. The last one has both flags set, or is only truncated. Its agents are numbers."""

    metadata: ClassVar = {}
    render_mode = None

    def __init__(self, finish=True):
        self.possible_agents, self.finish = [1, 3], finish

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = [1, 3], 0
        return dict.fromkeys(self.agents, np.array(0)), {a: {"action_mask": np.int8([0, 1, 1])} for a in self.agents}

    def step(self, actions):
        self.steps, live = self.steps + 1, self.agents
        self.agents = [agent for agent in live if agent > self.steps]
        terminated = {agent: agent == self.steps and (self.finish or agent == 1) for agent in live}
        observations, rewards = dict.fromkeys(live, np.array(self.steps)), {a: a * actions[a] for a in live}
        return observations, rewards, terminated, dict.fromkeys(live, self.steps == 3), {a: {} for a in live}


def after(game, *moves, seed=0):
    state = load_game(game).start(seed)
    for move in moves:
        state.step({state.to_act()[0]: move})
    return state


def test_both_agents_get_their_last_reward_and_dead_steps_make_no_rows():
    steps = sparring.play(TIC_TAC_TOE, Script(*"03142"), episodes=1).steps
    assert list(steps["agent"]) == ["player_1", "player_2"] * 2 + ["player_1"]
    assert list(steps["reward"]) == [0, 0, 0, -1, 1]
    assert list(steps["terminated"]) == [False, False, False, True, True]


def test_a_board_reads_the_same_from_both_seats_and_after_the_end():
    state = after(TIC_TAC_TOE, *"031")
    assert state.view("player_2").observation == "X O 6\nX 4 7\n2 5 8\nYou are O."
    assert state.view("player_1").observation == "X O 6\nX 4 7\n2 5 8\nYou are X."
    assert (state.view("player_2").actions, state.view("player_1").actions) == (tuple("245678"), ())
    ended = after(TIC_TAC_TOE, *"03142").view("player_2")
    assert (ended.observation, ended.actions) == ("X O 6\nX O 7\nX 5 8\nYou are O.", ())
    rows = after("pettingzoo:classic/connect_four_v3", *"332").view("player_1").observation.splitlines()
    assert rows[-3:] == [". . . O . . .", ". . X X . . .", "You are O."]


@pytest.mark.parametrize("move", ["0", "9"], ids=["masked out", "outside the space"])
def test_an_illegal_action_is_a_zero_sum_forfeit(move):
    played = sparring.play(TIC_TAC_TOE, Script("0", move), episodes=1)
    assert (played.returns, played.results.outcomes()) == ({"player_1": 1, "player_2": -1}, {"forfeit": 1})
    with pytest.raises(SparringError, match="cannot play"):
        after(TIC_TAC_TOE, "0", move)


def test_chess_actions_have_their_usual_names_from_both_sides():
    played = sparring.play("pettingzoo:classic/chess-v6", Script("f2f3", "e7e5", "g2g4", "d8h4"), episodes=1)
    assert played.returns == {"player_0": -1, "player_1": 1}


def test_go_boards_of_two_sizes_can_be_played_side_by_side():
    small, large = (load_game(f"pettingzoo:classic/go-v6(board_size={size})").start(0) for size in (3, 9))
    for state in (small, large):
        state.step({"black_0": "A1"})
    for agent, move in [("white_0", "B1"), ("black_0", "pass"), ("white_0", "A2")]:  # which takes A1
        small.step({agent: move}), large.step({agent: move})
    assert small.view("black_0").observation == "   A B C\n 3 . . .\n 2 O . .\n 1 . O .\nYou are X."
    assert [len(state.view("black_0").actions) for state in (small, large)] == [9 - 3 + 1, 81 - 3 + 1]


def test_rock_paper_scissors_is_played_at_once_and_ends_by_truncation():
    moves = Script("rock", "paper", "scissors", "paper")
    steps = sparring.play("pettingzoo:classic/rps-v2(max_cycles=2)", moves, episodes=1).steps
    assert (list(steps["tick"]), list(steps["reward"])) == ([0, 0, 1, 1], [-1, 1, 1, -1])
    assert list(steps["observation"][1:3]) == [
        "This is the first round.",
        "In the last round the other player chose paper.",
    ]
    assert list(steps["truncated"]) == [False, False, True, True]


def test_in_turns_a_reward_joins_the_row_that_earned_it_and_the_pending_action_is_hidden():
    assert list(sparring.play(RPS_IN_TURNS, Script(*"0121"), episodes=1).steps["reward"]) == [-1, 1, 1, -1]
    assert len({after(RPS_IN_TURNS, move).view("player_1") for move in "012"}) == 1


@pytest.mark.parametrize("form", [lambda env: env, parallel_to_aec], ids=["parallel", "aec"])
@pytest.mark.parametrize(("finish", "outcome"), [(True, "finished"), (False, "truncated")])
def test_agents_leave_one_by_one_and_both_flags_mean_terminated(form, finish, outcome):
    script = Script(*"2121")
    played = sparring.play({"kind": "pettingzoo", "env": lambda: form(Race(finish))}, script, episodes=1)
    assert (played.returns, played.results.outcomes()) == ({"1": 2, "3": 12}, {outcome: 1})
    assert [request.view.actions for request in script.requests] == [("1", "2")] * 2 + [("0", "1", "2")] * 2


@pytest.mark.parametrize("name", ["leduc_holdem-v4", "texas_holdem-v4", "texas_holdem_no_limit-v6"])
def test_a_poker_player_sees_only_their_own_cards(name):
    state = after(f"pettingzoo:classic/{name}")
    players = state.env.unwrapped.env.game.players
    hands = [[card.get_index() for card in np.atleast_1d(player.hand)] for player in players]
    for seat in (0, 1):
        text = state.view(f"player_{seat}").observation
        assert all(card in text for card in hands[seat])
        assert not any(card in text for card in hands[1 - seat])


def test_a_hanabi_player_sees_only_the_others_cards():
    state = after("pettingzoo:classic/hanabi-v5(colors=2, ranks=2, hand_size=2)", seed=2**62 + 1)
    own, other = state.view("player_0").observation.split("Hands:")[1].split("-----")
    assert (own.count("XX ||"), other.count("XX ||")) == (2, 0)
    assert state.view("player_0").actions[:2] == ("Play 0", "Play 1")


@pytest.mark.parametrize(
    ("name", "worst"),
    [("leduc_holdem-v4", -7), ("texas_holdem-v4", -25), ("texas_holdem_no_limit-v6", -100), ("rps-v2", -15)],
)
def test_a_forfeit_costs_what_the_most_reckless_legal_play_can(name, worst):
    def reckless(view):
        return next(move for move in ("all_in", "raise", "call", "check_call", "check", "rock") if move in view.actions)

    game, other = load_game(f"pettingzoo:classic/{name}"), (lambda view: "paper") if "rps" in name else reckless
    assert sparring.play(game, reckless, other, episodes=4).results["return"].min() == worst
    assert sparring.play(game, lambda view: "?", other, episodes=1).returns == {"player_0": worst, "player_1": -worst}


def test_a_forfeit_takes_back_the_whole_teams_points():
    game = {"kind": "pettingzoo", "env": Race, "scoring": "team", "worst_return": 0}
    assert sparring.play(game, Script("2", "2", "?"), episodes=1).returns == {"1": 0, "3": 0}
    assert sparring.play(game | {"scoring": "solo"}, Script("2", "2", "?"), episodes=1).returns == {"1": 2, "3": 0}
    assert load_game("pettingzoo:classic/hanabi-v5").scoring == "team"


def test_a_seed_repeats_however_episodes_are_interleaved():
    one, all_ = (sparring.play("pettingzoo:classic/leduc_holdem-v4", "random", episodes=8, at_once=n) for n in (1, 8))
    assert one.steps.rows() == all_.steps.rows()
    assert len(set(one.steps["observation"][one.steps["turn"] == 0])) > 2


def test_no_search_is_offered_as_a_copy_would_lose_the_position():
    assert not hasattr(after("pettingzoo:classic/connect_four-v3", "3"), "branch")


def test_the_step_limit_ends_a_game():
    played = sparring.play("pettingzoo:classic/chess-v6(ticks=3)", "random", episodes=1)
    assert (len(played.steps), played.results.outcomes()) == (3, {"truncated": 1})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pettingzoo:tictactoe-v3", "Did you mean 'classic/tictactoe-v3'"),
        ("pettingzoo:classic/rps-v2(num_actions=4)", "must be an odd number"),
        ("pettingzoo:not an id", "Unknown PettingZoo environment"),
        ({"kind": "pettingzoo", "env": dict}, "must give an AECEnv or a ParallelEnv, but gave dict"),
        ({"kind": "pettingzoo", "env": pettingzoo.ParallelEnv}, "no `possible_agents`"),
    ],
)
def test_refusals(spec, message):
    with pytest.raises(SparringError, match=message):
        load_game(spec)
