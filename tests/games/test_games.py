import random
from itertools import product

import pytest
from open_spiel.python.policy import TabularPolicy

import sparring
from sparring import SparringError, load_game
from sparring.games.adapters.openspiel import OpenSpielState
from tests.helpers import Script

NAMED = ["kuhn", "three-player-kuhn", "leduc", "liars-dice", "tic-tac-toe", "connect-four"]
NAMED += ["mini-hanabi", "simple-hanabi"]
OTHERS = ["kuhn_poker(players=3)", "matrix_rps", "goofspiel(num_cards=3)", "2048", "coop_box_pushing", "negotiation"]


def dealt(name, *history):
    game = load_game(name)
    spiel = game.spiel.new_initial_state()
    for action in history:
        spiel.apply_action(action)
    return OpenSpielState(game, spiel, 0)


@pytest.mark.parametrize("name", NAMED + [f"openspiel:{other}" for other in OTHERS])
def test_a_seed_repeats_and_rewards_add_up_to_openspiels_returns(name):
    game = load_game(name)

    def episode(seed):
        state, draw, seen, totals = game.start(seed), random.Random(seed), [], dict.fromkeys(game.agents, 0)
        while movers := state.to_act():
            seen += [state.view(agent) for agent in game.agents]
            for agent, reward in state.step({a: draw.choice(state.view(a).actions) for a in movers}).rewards.items():
                totals[agent] += reward
        assert list(totals.values()) == pytest.approx(state.spiel.returns())
        return seen, totals, [state.view(agent) for agent in game.agents]

    assert [episode(seed) for seed in range(8)] == [episode(seed) for seed in reversed(range(8))][::-1]


def test_the_second_seat_in_kuhn_sees_the_same_whatever_the_first_holds():
    jack, king = (dealt("kuhn", card, 1, 0).view("player_1") for card in (0, 2))
    assert jack == king
    assert (jack.observation, jack.actions) == ("Moves so far: opponent pass. Your card: queen", ("pass", "bet"))


def test_leduc_in_words():
    state = dealt("leduc", 0, 3, 2, 1, 5, 2)
    assert state.view("player_1") == dealt("leduc", 4, 3, 2, 1, 5, 2).view("player_1")
    assert state.view("player_1").observation == (
        "Round 1: opponent raise, you call.\nShared card: king.\nRound 2: opponent raise.\nPot: 10. Your card: queen"
    )
    assert state.view("player_1").actions == ("fold", "call", "raise")


def test_three_player_kuhn_in_words():
    view = dealt("three-player-kuhn", 3, 0, 1, 0, 1, 0).view("player_0")
    assert view.observation == "You are player 0. Moves so far: you pass, player 1 bet, player 2 pass. Your card: ace"


def test_liars_dice_in_words():
    view = dealt("liars-dice:4", 0, 2, 1, 5).view("player_0")
    assert view.observation == "Bids so far: you 'one 2', opponent 'two 2s'. Your die: 1"
    assert view.actions == ("two 3s", "two 4s", "liar")


def test_liars_dice_pays_as_its_rules_say():
    for first, second, count, face in product(range(1, 5), range(1, 5), (1, 2), range(1, 5)):
        state = dealt("liars-dice:4", first - 1, second - 1)
        state.step({"player_0": f"one {face}" if count == 1 else f"two {face}s"})
        true = sum(die in (face, 4) for die in (first, second)) >= count
        assert state.step({"player_1": "liar"}).rewards["player_0"] == (1 if true else -1)


@pytest.mark.parametrize(("name", "count"), [("three-player-kuhn", 48), ("liars-dice:4", 1024)])
def test_the_words_tell_apart_exactly_openspiels_information_states(name, count):
    game = load_game(name)
    states = TabularPolicy(game.spiel).states  # one for each information state
    assert len({game.observe(state, state.current_player()) for state in states}) == len(states) == count


def test_boards_in_words():
    assert dealt("tic-tac-toe", 4, 0, 5).view("player_1").observation == "Theirs: 4 5\nYours: 0"
    assert dealt("tic-tac-toe", 4).view("player_0").observation == "Theirs: none\nYours: 4"
    lines = dealt("connect-four", 3, 3).view("player_0").observation.splitlines()
    assert lines[:2] + lines[-2:] == ["You are X.", "0 1 2 3 4 5 6", ". . . O . . .", ". . . X . . ."]


def test_hanabi_shows_the_partners_cards_and_hides_ones_own():
    red1, red2, yellow1, yellow2 = range(4)
    first, second = (dealt("mini-hanabi", red1, red2, yellow1, own, red1, yellow1) for own in (yellow1, yellow2))
    for state in (first, second):
        state.step({"player_0": "hint red"})
    assert first.view("player_1") == second.view("player_1")
    assert first.view("player_0") != second.view("player_0")
    assert first.view("player_1").observation == (
        "Lives: 3. Hint tokens: 2. Deck: 2.\n"
        "Stacks: red 0, yellow 0. Discards: none.\n"
        "Partner's last move: hint red.\n"
        "Partner's cards: red 1 (knows nothing); red 2 (knows nothing); yellow 1 (knows nothing).\n"
        "You know of card 0: yellow; card 1: red; card 2: yellow."
    )


@pytest.mark.parametrize("name", ["mini-hanabi", "simple-hanabi"])
def test_hanabis_action_names_mean_what_openspiel_does(name):
    state = load_game(name).start(0)
    state.step({"player_0": "hint 1"})
    for move, action in state.legal(1).items():
        verb, what = move.split()
        hint = f"Reveal player +1 {'rank' if what.isdigit() else 'color'} {what[0].upper()}"
        assert state.spiel.action_to_string(action) == f"({hint if verb == 'hint' else move.capitalize()})"


def test_a_simultaneous_action_is_not_seen_by_the_other_agent():
    views = set()
    for move in ("Rock", "Paper", "Scissors"):
        sparring.play("openspiel:matrix_rps", Script(move), second := Script("Rock"), episodes=1)
        views.add(second.requests[0].view)
    assert len(views) == 1


def test_a_branch_redraws_only_what_is_hidden():
    state = dealt("kuhn", 0, 1, 0)
    branches = [state.branch("player_1", seed) for seed in range(30)]
    assert {branch.view("player_1") for branch in branches} == {state.view("player_1")}
    assert {branch.spiel.history()[0] for branch in branches} == {0, 2}


def test_an_illegal_action_never_reaches_openspiel():
    with pytest.raises(SparringError, match="cannot play 'fold'"):
        load_game("leduc").start(0).step({"player_0": "fold"})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("khun", "Did you mean 'kuhn'"),
        ("openspiel:liar_dice", "Did you mean 'liars_dice'"),
        ("openspiel:kuhn_poker(seats=3)", "Unknown parameter 'seats'"),
        ("openspiel:mfg_crowd_modelling", "mean-field"),
        ("kuhn:3", "takes no argument"),
        ("liars-dice:1", "sides: input should be greater than or equal to 2"),
    ],
)
def test_a_bad_name_gets_one_message(name, message, capfd):
    with pytest.raises(SparringError, match=message):
        load_game(name)
    assert capfd.readouterr().err == ""
