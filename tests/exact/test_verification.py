"""An exact answer is exact, or refused."""

import re

import pytest

import sparring
from sparring import SparringError, load_game
from sparring.exact import enumeration
from sparring.exact.graph import BrokenGame, GameGraph, NotEnumerable
from tests.exact import slips
from tests.exact.slips import Bluff, Memory
from tests.helpers import cli_here

HERE = r" \(slips.py, line \d+\)"
SLIPS = {
    "key lacks a view": (Bluff(slips.KeyForgetsAView), rf"same key\(\){HERE}.* different views"),
    "key lacks the future": (Bluff(slips.KeyForgetsTheFuture), rf"same key\(\){HERE}.* different futures"),
    "key lacks a far future": (Memory("key", waits=30), r"key\(\)"),
    "key is no value": (Bluff(slips.KeyIsNoValue), "Build it from values"),
    "leak": (Bluff(slips.InformationLeaks), r"information_key\(\) knows more than b has seen"),
    "coarse": (Bluff(slips.InformationLacksAView), rf"same information_key\(\){HERE}.* different views"),
    "sum": (Bluff(slips.NotNormalised), rf"successors\(\){HERE} sum to 2, not 1"),
    "order": (Bluff(slips.OtherOrder), r"gave \(a OtherOrder, a Outcome, 1\).*\(probability, state, outcome\)"),
    "luck": (Bluff(slips.OtherLuck), r"probability 0.5, but with step\(\) it came up"),
    "nearly the luck": (Bluff(slips.NearlyTheLuck), r"probability 0.(333|667), but with step\(\) it came up"),
    "a move twice": (Bluff(slips.ListsAMoveTwice), rf"view\(\){HERE} lists the actions"),
    "lacks an outcome": (Bluff(slips.LacksAnOutcome), rf"which successors\(\){HERE} does not list"),
    "pay": (Bluff(slips.PaysOtherwise), rf"step\(\){HERE}.* paid {{'a': 3.0, 'b': -3.0}}, but successors"),
    "stranger": (Bluff(slips.PaysAStranger), "paid 'c' 1"),
    "in place": (Bluff(slips.MovesItself), "changed a state"),
    "crash": (Bluff(slips.Crashes), rf"raised KeyError: 'coin'{HERE}"),
    "starts' sum": (slips.StartsNotNormalised(), rf"starts\(\){HERE} sum to 2, not 1"),
    "starts' luck": (slips.StartsOtherLuck(), r"probability 0.[37], but with start\(\) it came up"),
    "lacks a start": (slips.StartsLackOne(), rf"\('tails', \(\), None\), which starts\(\){HERE} does not list"),
}


def test_a_sound_game_has_the_values_worked_out_by_hand():
    """With heads `a` gets 1 or 1.5, and with tails -1 or -0.5. `b` folds to heads shown, and else calls."""
    found = sparring.exploit(Bluff(), "random")
    assert found.values["a"] == pytest.approx(0.25)
    assert found.gains == pytest.approx({"a": 0.25, "b": 0.25 + 0.25 * (0.25 * -1 + 0.75 * -2 + 2)})
    assert not sparring.check(Bluff(), episodes=2).problems


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named(slip):
    game, message = SLIPS[slip]
    with pytest.raises(BrokenGame, match=message):
        sparring.exploit(game, "random")


def test_every_command_that_enumerates_refuses_a_broken_game(tmp_path):
    game, message = SLIPS["leak"]
    [problem] = sparring.check(game, episodes=2).problems
    assert problem.kind == "enumeration"
    assert re.search(message, problem.message)
    with pytest.raises(BrokenGame, match=message):
        sparring.audit(game, "grpo", batches=3)
    done = cli_here(
        "train", "kuhn-table", "--set", f"game={slips.__file__}:StartsNotNormalised", "-o", tmp_path / "run"
    )
    assert (done.returncode, "sum to 2, not 1" in done.stderr, (tmp_path / "run").exists()) == (2, True, False)


def test_only_a_best_response_needs_recall():
    assert sparring.exploit(Memory(), "random").nash_conv == pytest.approx(0.5)
    with pytest.raises(BrokenGame, match=r"information_key\(\) forgets something that matters"):
        sparring.exploit(Memory("information_key"), "random")
    assert sparring.audit(Memory("information_key"), "grpo", batches=3).zero_gradient == ["a"]
    with pytest.raises(NotEnumerable, match="its players forget"):
        sparring.exploit("openspiel:liars_dice_ir(dice_sides=3,recall_length=1)", "random")


def test_a_slip_in_an_action_that_random_play_never_reaches_is_found():
    class Corridor(Memory):
        """Only 40 times `heads` in a row gets to the end, where `step` pays more than `successors` says."""

        def starts(self):
            return [(1, Corridor(waits=40, coin="heads"))]

        def start(self, seed):
            return self.starts()[0][1]

        def step(self, actions, prize=2):
            self.turn = self.turn + 1 if actions["a"] == "heads" else 99
            return sparring.Outcome(rewards={"a": prize * (self.turn == 41)}, terminated=not self.to_act())

        def successors(self, actions):
            return [(1, after := Corridor(None, 40, "heads", self.turn), after.step(actions, prize=1))]

    with pytest.raises(BrokenGame, match=r"From the key \(40, 'heads'\)"):
        sparring.exploit(Corridor(), "random")


def test_a_game_that_does_not_list_its_chance_outcomes_is_only_not_enumerable():
    class Secretive(Bluff):
        def starts(self):
            raise SparringError("It does not say.")

    with pytest.raises(NotEnumerable, match="does not say"):
        GameGraph(Secretive())


@pytest.mark.parametrize(
    "name",
    ["kuhn", "maze(turns=4)", "stopping", "shop", "ipd(rounds=3)"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("leduc", "tic-tac-toe")],
)
def test_our_own_games_pass_what_they_are_spared(name, monkeypatch):
    monkeypatch.setattr(enumeration, "is_ours", lambda thing: False)
    assert GameGraph(load_game(name)).states > 2
