from pathlib import Path

import numpy as np
import pyspiel
import pytest
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import expected_game_score, exploitability, external_sampling_mccfr

import sparring
from sparring import SparringError, load_game
from sparring.bridges import to_openspiel
from tests.exact.test_exploit import Arbitrary

GAMES = ["kuhn", "leduc", "three-player-kuhn", "liars-dice:3", "openspiel:tiny_hanabi"]


def arbitrary(game):
    """It differs in every information state, so in Leduc by suit."""
    policy = spiel_policy.TabularPolicy(load_game(game).spiel)
    odds = np.random.default_rng(0).random(policy.legal_actions_mask.shape) ** 4 * policy.legal_actions_mask
    policy.action_probability_array = odds / odds.sum(1, keepdims=True)
    return policy


def gains(game, policy):
    found = exploitability.nash_conv(load_game(game).spiel, policy, return_only_nash_conv=False)
    return pytest.approx(found.player_improvements, abs=1e-9)


def our_gains(game, *policies):
    return list(sparring.exploit(game, *policies).gains.values())


class ByHistory:
    """Takes the legal action whose place is the game's first action. A board does not show which that was."""

    def action_probabilities(self, state):
        legal = state.legal_actions()
        return {legal[[*state.history(), 1][0] % len(legal)]: 1.0}


@pytest.mark.parametrize("game", GAMES)
def test_openspiels_policy_keeps_its_exploitability_here_and_back(game):
    theirs = arbitrary(game)
    expected, back = gains(game, theirs), to_openspiel(game, theirs)
    assert our_gains(game, theirs) == expected
    assert back.to_tabular().action_probability_array == pytest.approx(theirs.action_probability_array)
    assert our_gains(game, back) == expected


@pytest.mark.parametrize("game", GAMES)
def test_our_policy_keeps_its_exploitability_there_and_back(game):
    ours = Arbitrary(0)
    expected, there = our_gains(game, ours), to_openspiel(game, ours)
    assert expected == gains(game, there)
    assert our_gains(game, there) == pytest.approx(expected, abs=1e-9)


def test_a_policy_for_each_agent():
    both = to_openspiel("kuhn", "cfr:50", "random")
    values = expected_game_score.policy_value(both.game.new_initial_state(), [both, both])
    assert list(sparring.exploit("kuhn", "cfr:50", "random").values.values()) == pytest.approx(values)


def test_the_results_of_openspiels_solvers_in_python_and_in_cpp():
    spiel = pyspiel.load_game("kuhn_poker(players=2)")
    sampling, plus = external_sampling_mccfr.ExternalSamplingSolver(spiel), pyspiel.CFRPlusSolver(spiel)
    for _ in range(20):
        sampling.iteration()
        plus.evaluate_and_update_policy()
    assert our_gains("kuhn", sampling.average_policy()) == gains("kuhn", sampling.average_policy())
    found = sparring.exploit("kuhn", plus.average_policy()).nash_conv
    assert found == pytest.approx(pyspiel.nash_conv(spiel, plus.average_policy()))


def test_simultaneous_moves():
    game = load_game("openspiel:matrix_rps")
    rock, paper = ([(action, float(action == own)) for action in range(3)] for own in (0, 1))
    start = game.spiel.new_initial_state()
    theirs = pyspiel.TabularPolicy({start.information_state_string(0): rock, start.information_state_string(1): paper})
    assert sparring.exploit(game, theirs).values == {"player_0": -1, "player_1": 1}
    back = to_openspiel(game, theirs)
    assert back.action_probabilities(start, 1) == dict(paper)
    assert sparring.play(game, back, episodes=2).returns == {"player_0": -1, "player_1": 1}


def test_it_plays_by_suit_too():
    class BySuit:
        def action_probabilities(self, state):
            return {2 if state.private_card(state.current_player()) % 2 and 2 in state.legal_actions() else 1: 1.0}

    game, steps = load_game("leduc"), sparring.play("leduc", BySuit(), episodes=30)
    seeds = {row["episode"]: row["seed"] for row in steps.results.rows()}
    openings = {row["episode"]: row["action"] for row in steps.steps.rows() if row["turn"] == 0}
    assert openings == {n: ("call", "raise")[game.start(seed).spiel.private_card(0) % 2] for n, seed in seeds.items()}
    assert len(set(openings.values())) == 2


def test_it_plays_a_game_that_is_too_large_to_list():
    steps = sparring.play("connect-four", "random", ByHistory(), episodes=10).steps
    first, second = ([row["action"] for row in steps.rows() if row["turn"] == turn] for turn in (0, 1))
    assert first == second
    assert len(set(first)) > 1


def test_weight_on_illegal_actions_is_left_out():
    class Unmasked:
        def action_probabilities(self, state):
            return dict.fromkeys(range(3), 1 / 3)

    assert sparring.exploit("leduc", Unmasked()).exploitability == pytest.approx(2.3736, abs=1e-4)  # as uniform play


def test_one_in_a_file_enters_an_arena_that_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("theirs.py").write_text(
        "import pyspiel\n\nuniform = pyspiel.UniformRandomPolicy(pyspiel.load_game('kuhn_poker'))\n"
    )
    sparring.arena("kuhn", "theirs.py:uniform", "cfr:10", budget=4, out="arena")
    assert sparring.arena(resume="arena", budget=8).games == 8
    assert sparring.arena("kuhn", arbitrary("kuhn"), "random", budget=4).games == 4


class Gives:
    def __init__(self, chances):
        self.chances = chances

    def action_probabilities(self, state):
        return self.chances


@pytest.mark.parametrize(
    ("game", "policy", "message"),
    [
        ("maze", Gives({}), "needs a game of OpenSpiel's, such as leduc, and maze is not one"),
        ("three-player-kuhn", arbitrary("kuhn"), r"is for kuhn_poker\(\), but three-player-kuhn is"),
        ("kuhn", Gives({}), r"probabilities \[0.0, 0.0\] for player_0 of kuhn"),
        ("kuhn", Gives({0: 2, 1: -1}), r"probabilities \[2.0, -1.0\]"),
        ("kuhn", Gives({0: np.nan}), r"probabilities \[nan, 0.0\]"),
        ("kuhn", Gives([0.5, 0.5]), "failed for player_0 of kuhn at 'Moves so far"),
        ("mini-hanabi", Gives({0: 1}), "too large to list its states"),
    ],
)
def test_a_policy_that_cannot_play(game, policy, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(game, policy, episodes=1)


def test_a_policy_that_reads_more_than_the_view_is_not_judged_exactly():
    with pytest.raises(SparringError, match="tells apart histories"):
        sparring.exploit("openspiel:mnk(m=3,n=2,k=3)", ByHistory())


@pytest.mark.parametrize(
    ("game", "policy", "message"),
    [("maze", "random", "not a game of OpenSpiel's"), ("kuhn", "mcts", "does not know its own probabilities")],
)
def test_a_policy_that_cannot_go_there(game, policy, message):
    with pytest.raises(SparringError, match=message):
        to_openspiel(game, policy)
