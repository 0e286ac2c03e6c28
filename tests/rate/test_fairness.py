"""No rating, interval or verdict gains from a missing result, a cut-off game, a seat or the rest of the field."""

from math import log10

import numpy as np
import pytest
from scipy.special import ndtr

import sparring
from sparring import SparringError
from tests.rate.inputs import lines, matches, random_matches, results


def games(a, b, wins=0, losses=0, missing=0):
    """With the seats shared evenly."""
    scores = [1] * wins + [0] * losses + [None] * missing
    return [(a, b, x) if n % 2 else (b, a, x if x is None else 1 - x) for n, x in enumerate(scores)]


@pytest.mark.parametrize("method", ["bradley-terry", "davidson", "mean"])
def test_an_interval_reaches_from_all_missing_games_lost_to_all_won(method):
    rest = games("B", "C", 20, 20) + games("A", "C", 24, 16)
    holed, lost, won, without = (
        lines(matches(rest + games("A", "B", *counts)), method)[0]
        for counts in [(30, 10, 40), (30, 50), (70, 10), (30, 10)]
    )
    assert holed.rating == pytest.approx(without.rating)
    assert (holed.low, holed.high) == pytest.approx((lost.low, won.high))


@pytest.mark.parametrize("method", ["bradley-terry", "mean", "copeland"])
def test_a_verdict_holds_only_if_it_would_with_the_missing_games_lost(method):
    def verdict(missing):
        return sparring.rate(matches(games("A", "B", 40, 10, missing)), method).ranking[0].above_next

    assert [verdict(0), verdict(4), verdict(24)] == [True, True, False]


def test_missing_games_between_others_count_too():
    """A is known only through B, so it falls with B."""
    chain = games("A", "B", 50, 50) + games("C", "D", 50, 50)
    holed, lost = (lines(matches(chain + games("B", "C", *x)), anchor="D")[0] for x in [(10, 10, 60), (10, 70)])
    assert holed.low == pytest.approx(lost.low)


def test_a_field_too_large_for_a_fit_each_is_widened_too():
    rows = random_matches(0, 40, 4000)
    plain = lines(matches(rows))
    holed = lines(matches(rows + [(0, other, None) for other in range(1, 40)] * 2))
    lost = lines(matches(rows + [(0, other, 0) for other in range(1, 40)] * 2), first_seat=False)
    assert holed[0].low == pytest.approx(lost[0].low, abs=0.15 * (plain[0].low - lost[0].low))


def test_an_outcome_that_the_user_skips_is_no_missing_result():
    rows = [("A", "B", "win"), ("B", "A", "loss")] * 10 + [("A", "B", "friendly"), ("B", "A", "friendly")] * 20
    assert sparring.rate(matches(rows), outcomes={"friendly": "skip"}).ranking[0].above_next


@pytest.mark.parametrize("method", ["bradley-terry", "mean"])
def test_failed_tasks_are_allowed_for(method):
    def rated(score_on_the_rest, **more):
        rows = [{"agent": "A", "task": x, "score": 1 if x < 21 else score_on_the_rest} for x in range(40)]
        rows = [row | more if row["task"] >= 21 else row for row in rows]
        rows += [{"agent": "B", "task": x, "score": x % 2} for x in range(40)]
        episodes = [row | {"episode": n, "policy": row["agent"], "agent": "x"} for n, row in enumerate(rows)]
        return [lines(x, method)[0] for x in (rows, [row | {"return": row["score"]} for row in episodes])]

    for holed, lost in zip(rated(None, failed=True), rated(0), strict=True):
        assert (holed.low, holed.above_next) == (pytest.approx(lost.low), False)


def test_a_game_that_is_cut_off_undecided_is_no_draw():
    def trailing(ending, outcome):
        episodes = [{"weak": 1, "strong": -1}] * 5 + [{"strong": 1, "weak": -1}] * 15 + [ending] * 20
        rows = results(*episodes, outcome=["finished"] * 20 + [outcome] * 20, scoring=["win-loss"] * 40)
        return lines(rows, first_seat=False, l2=0)[0]

    stalled, lost = trailing({"weak": 0, "strong": 0}, "truncated"), trailing({"weak": -1, "strong": 1}, "finished")
    assert stalled.rating == pytest.approx(1000 - 200 * log10(15 / 5))
    assert stalled.low <= lost.low + 1e-6
    assert trailing({"weak": -1, "strong": 1}, "truncated") == lost  # the game has scored it as it stood
    with pytest.raises(SparringError, match="cut off before anybody won"):
        sparring.arena("tic-tac-toe", "random", "random", budget=4, max_turns=3)


def test_verdicts_are_corrected_for_the_number_of_pairs():
    """61 to 39 has p = 0.028: enough for one pair, and not for each of three."""
    assert 0.05 / 3 < 2 * ndtr(-22 / 100**0.5) < 0.05
    for method in ("bradley-terry", "copeland"):
        assert sparring.rate(matches(games("A", "B", 61, 39)), method).ranking[0].above_next
        three = [row for a, b in ("AB", "CD", "EF") for row in games(a, b, 61, 39)]
        assert not any(line.above_next for line in sparring.rate(matches(three), method).ranking)


def test_pairs_listed_in_one_order_have_no_seats():
    totals = {"a": [*"AAB"], "b": [*"BCC"], "wins_a": [900, 900, 900], "wins_b": [100, 100, 100]}
    rated = sparring.rate(totals)
    assert ([*rated.ratings], rated.first_seat, rated.ranking[0].above_next) == ([*"ABC"], None, True)


def margins(rows):
    return dict(zip(("a", "b", "payoff"), map(list, zip(*rows, strict=True)), strict=True))


def test_a_pairs_margins_do_not_depend_on_the_rest_of_the_file():
    pair = [("A", "B", 6), ("B", "A", 2), ("A", "B", 0), ("B", "A", -2)]
    for rows in (pair, [*pair, ("C", "A", 500), ("C", "B", -90)]):
        in_episodes = results(*({a: x / 2, b: -x / 2} for a, b, x in rows), scoring=["margin"] * len(rows))
        for source in (margins(rows), in_episodes):
            assert sparring.rate(source).head_to_head["A"]["B"].score == pytest.approx(8 / 10)


def test_a_heavier_loss_never_raises_a_rating():
    def share(loss):
        return sparring.rate(margins([("A", "B", -2)] * 9 + [("A", "B", 3), ("A", "B", -loss)])).ratings["A"]

    assert (np.diff([share(loss) for loss in (-1, 0, 1, 2, 10, 1000)]) < 0).all()


def test_means_and_equilibria_take_margins_as_they_are():
    rows = margins([("rock", "scissors", 20), ("scissors", "paper", 10), ("paper", "rock", 10)])
    assert sparring.rate(rows, "mean").ratings == {"rock": 5, "paper": 0, "scissors": -5}
    nash = sparring.rate(rows, "nash-averaging").details["nash"]
    assert nash == pytest.approx({"rock": 0.25, "paper": 0.5, "scissors": 0.25}, abs=1e-3)


def test_a_games_margins_are_scaled_by_its_own_bounds():
    def once(view):
        return "raise" if "raise" in view.actions and "raise" not in view.observation else "call"

    def folder(view):
        return "fold" if "fold" in view.actions else "call"

    def raiser(view):
        return "raise" if "raise" in view.actions else "call"

    # The folder always loses its ante, a margin of 2, and Leduc's returns run from -13 to 13.
    for others, budget in [((), 20), ((raiser, "random"), 120)]:
        found = sparring.arena("leduc", once, folder, *others, budget=budget)
        assert found.head_to_head["once"]["folder"].score == pytest.approx(0.5 + 2 / 26 / 2)
    assert sparring.arena("leduc", once, folder, budget=20).ranking[0].above_next


def test_in_steps_a_forfeit_on_the_first_action_counts(tmp_path):
    def shy(view):
        return "bet" if "king" in view.observation else "no move"

    played = sparring.play("kuhn", shy, "random", episodes=30, out=tmp_path / "steps.csv")
    for source in (played, tmp_path / "steps.csv"):
        assert sparring.rate(source, "mean").ratings["shy"] == pytest.approx(played.returns["player_0"])
        assert [line.games for line in sparring.rate(source).ranking] == [30, 30]
