"""A table never passes off uniform play as its own."""

import json
import runpy
import shutil

import pytest

import sparring
from sparring import SparringError
from tests.helpers import ROOT

Nim = runpy.run_path(str(ROOT / "examples/nim.py"))["Nim"]
BRIEF = {"updates": 1, "episodes": 8, "evaluate.every": 0}
KING = "Moves so far: none. Your card: king"
OLD = ROOT / "tests/releases/0.1.0/runs"


@pytest.fixture(scope="module")
def on_kuhn(tmp_path_factory):
    return sparring.train("kuhn-table", out=tmp_path_factory.mktemp("kuhn"), settings=BRIEF)


def written(folder, agents, **more):
    (path := folder / "mine.json").write_text(json.dumps({"version": 1, "missing": "uniform", "agents": agents} | more))
    return f"table:{path}"


@pytest.mark.parametrize(
    "use",
    [
        lambda game, run, out: sparring.exploit(game, run.path),
        lambda game, run, out: sparring.play(game, run.policy, episodes=2),
        lambda game, run, out: sparring.eval(game, run.path),
        lambda game, run, out: sparring.arena(game, run.path, "random", budget=2, out=out),
        lambda game, run, out: sparring.play(game, f"table:{run.path}/checkpoints/000001/table.json", episodes=2),
        lambda game, run, out: sparring.train(
            "kuhn-table", out=out, settings=BRIEF | {"game": game, "roles.player_1.policy": str(run.path)}
        ),
    ],
)
def test_a_table_of_another_wording_is_refused_wherever_it_would_play(on_kuhn, tmp_path, use):
    with pytest.raises(SparringError, match="match no state of openspiel:kuhn_poker"):
        use("openspiel:kuhn_poker", on_kuhn, tmp_path / "out")


def test_any_game_plays_it_all_the_same(on_kuhn):
    found = sparring.exploit("openspiel:kuhn_poker", f"{on_kuhn.path}(any_game=true)")
    assert found.exploitability == pytest.approx(11 / 24)  # uniform play's


def test_a_game_that_shares_only_some_states_is_another_game(tmp_path):
    settings = BRIEF | {"game": "openspiel:kuhn_poker", "episodes": 64}
    run = sparring.train("kuhn-table", out=tmp_path, settings=settings)
    with pytest.raises(SparringError, match="trained on openspiel:kuhn_poker"):
        sparring.exploit("openspiel:kuhn_poker(players=3)", run.path)


def test_a_game_whose_wording_has_changed_is_refused_and_one_that_was_renamed_is_not(tmp_path):
    run = sparring.train("kuhn-table", out=tmp_path / "run", settings=BRIEF | {"game": f"{ROOT}/examples/nim.py:Nim"})
    text = (ROOT / "examples/nim.py").read_text()
    (tmp_path / "reworded.py").write_text(text.replace("} left", "} stones"))
    (tmp_path / "renamed.py").write_text(text.replace("Nim", "Stones"))
    with pytest.raises(SparringError, match="knows no state of Nim"):
        sparring.play(f"{tmp_path}/reworded.py:Nim", run.path, episodes=2)
    (tmp_path / "other_moves.py").write_text(text.replace("str(count)", 'f"+{count}"'))
    with pytest.raises(SparringError, match="the game allows none of its actions"):
        sparring.play(f"{tmp_path}/other_moves.py:Nim", run.path, episodes=2)
    assert len(sparring.play(f"{tmp_path}/renamed.py:Stones", run.path, episodes=2).results) == 4


@pytest.mark.parametrize("game", ["leduc", "shop", ["kuhn", "maze"]])
def test_a_table_plays_the_states_of_its_own_games_that_it_has_not_met(tmp_path, game):
    run = sparring.train("kuhn-table", out=tmp_path, settings=BRIEF | {"game": game, "episodes": 2})
    for own in game if isinstance(game, list) else [game.replace("shop", "shop(split=test)")]:
        for spec in (run.path, f"table:{run.path}/checkpoints/000001/table.json"):
            assert len(sparring.play(own, spec, episodes=4).steps)


@pytest.mark.parametrize("name", ["table", "roles"])
@pytest.mark.parametrize("other", ["openspiel:kuhn_poker", "connect-four"])
def test_a_table_that_does_not_name_its_game_is_judged_by_its_states(tmp_path, name, other):
    run = shutil.copytree(OLD / name, tmp_path / name)
    assert sparring.exploit("kuhn", run).nash_conv > 0
    with pytest.raises(SparringError, match="knows no state"):
        sparring.play(other, run, episodes=2)


@pytest.mark.parametrize(
    ("game", "agents", "message"),
    [
        ("kuhn", {"player_0": {KING: {"bet": 1}, KING.replace("king", "Queen"): {"bet": 1}}}, "1 of 2.*card: queen'"),
        ("kuhn", {"player_1": {KING: {"bet": 1}}}, "for player_1"),
        ("kuhn", {"player0": {KING: {"bet": 1}}}, "Did you mean 'player_0'"),
        (Nim, {"*": {"5 left": {"1": 1}, "6 lefft": {"2": 1}}}, "nearest is '6 left'"),
    ],
)
def test_a_misspelt_entry_is_refused(tmp_path, game, agents, message):
    with pytest.raises(SparringError, match=message):
        sparring.play(game, written(tmp_path, agents), episodes=2)


def test_an_entry_for_a_state_that_random_play_does_not_meet_is_kept(tmp_path):
    game = sparring.load_game("connect-four")
    state = game.start(0)
    table = {"*": {state.view("player_0").observation: {"3": 1}}}
    for move in "0011224455":
        state.step({state.to_act()[0]: move})
    table["*"][state.view("player_0").observation] = {"3": 1}
    assert sparring.play(game, written(tmp_path, table), episodes=2).steps["action"][0] == "3"
