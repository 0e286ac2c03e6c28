import json

import pytest

import sparring
from sparring import Request, SparringError, View, load_policy

SEEN = "Moves so far: none. Your card: king"
KING = [Request(view=View(observation=SEEN, actions=["pass", "bet"]), agent="player_0")]


def table(tmp_path, row, encoding="utf-8", **more):
    path = tmp_path / "table.json"
    path.write_text(json.dumps({"version": 1, "agents": {"player_0": {SEEN: row}}, **more}), encoding=encoding)
    return f"table:{path}"


def test_cfr_finds_the_value_of_kuhn():
    result = sparring.exploit("kuhn", "cfr")
    assert result.exploitability < 0.001
    assert result.values["player_0"] == pytest.approx(-1 / 18, abs=0.001)


def test_cfr_solves_leduc_although_its_words_leave_out_the_suits():
    assert sparring.exploit("leduc", "cfr:60").exploitability < 0.04


def test_mcts_beats_random_from_the_worse_seat():
    assert sparring.play("tic-tac-toe", "random", "mcts:100", episodes=60).returns["player_1"] > 0.6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_file(tmp_path, encoding):
    assert load_policy(table(tmp_path, {"bet": 0.75, "pass": 0.25}, encoding)).probabilities(KING) == [[0.25, 0.75]]


def test_gaps_in_a_table_are_filled_only_on_request(tmp_path):
    with pytest.raises(SparringError, match="has no entry for player_0 at 'Moves so far"):
        sparring.exploit("kuhn", table(tmp_path, {"bet": 1}))
    # Against uniform play a king earns 1.5 by betting and 0.75 by passing; it is held a third of the time.
    values = sparring.exploit("kuhn", table(tmp_path, {"bet": 1}, missing="uniform")).values
    assert values["player_0"] == pytest.approx(0.125 + (1.5 - 1.125) / 3)


@pytest.mark.parametrize(
    ("row", "more", "message"),
    [
        ({"bet": 0.5}, {}, "sum to 0.5"),
        ({"bet": 1.5, "pass": -0.5}, {}, "1.5, not a number from 0 to 1"),
        ({"bet": float("nan")}, {}, "nan, not a number"),
        ({"bett": 1}, {}, "Did you mean 'bet'"),
        ([0.5, 0.5], {}, "must be a JSON object"),
        ({"bet": 1}, {"missing": "Uniform."}, 'can only be "uniform"'),
        ({"bet": 1}, {"version": 2}, "format version 2"),
    ],
)
def test_a_bad_table(tmp_path, row, more, message):
    with pytest.raises(SparringError, match=message):
        load_policy(table(tmp_path, row, **more)).probabilities(KING)


@pytest.mark.parametrize(
    ("game", "policy", "message"),
    [
        ("connect-four", "cfr", r"too large to enumerate.*cfr\(max_histories=N\)"),
        ("openspiel:matrix_rps", "mcts", "would peek"),
        ("mini-hanabi", "mcts", "would peek"),
        ("kuhn", "mcts:many", "iterations: input should be a valid integer"),
        ("kuhn", "mcts(rollout=2)", "Did you mean 'rollouts'"),
        ("kuhn", "CFR", "Did you mean 'cfr'"),
        ("kuhn", "hf", "needs its model"),
        ("kuhn", "runs/none@best", "no run folder"),
    ],
)
def test_a_policy_that_cannot_play(game, policy, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(game, policy, episodes=1)
