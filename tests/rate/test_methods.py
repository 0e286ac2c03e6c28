"""Closed forms, plain loops and properties."""

import random
from itertools import combinations, permutations
from math import log, log10

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit

import sparring
from sparring import SparringError
from sparring.core import registry
from sparring.rate import fit
from tests.rate.inputs import lines, matches, order, random_matches, square, table, values, votes

ELO = 400 / log(10)
BATCH = [name for name in registry.names("rating") if name != "elo-online"]
CYCLE = ["abc"] * 3 + ["bca"] * 2 + ["cab"] * 2  # the margins are a-b 3, b-c 3 and c-a 1


def gap(rows, method=None, **settings):
    first, second = values(matches(rows), method, **settings)
    return first - second


def test_two_agents():
    won, lost, drawn = ("A", "B", 1), ("A", "B", 0), ("A", "B", 0.5)
    assert gap([won, won, lost], l2=0) == pytest.approx(400 * log10(2))
    assert gap([won, drawn], l2=0) == pytest.approx(190.849, abs=1e-3)
    assert gap([won] * 3, "elo-batch", smoothing=0.5) == pytest.approx(400 * log10(7))
    assert values(matches([won, won, lost]), "elo-online", k=32)[0] == pytest.approx(1011.747, abs=1e-3)
    assert values(matches([lost, won, won]), "elo-online", k=32)[0] == pytest.approx(1017.334, abs=1e-3)
    rated = sparring.rate(matches([won] * 4 + [lost] + [drawn] * 6), "davidson")
    assert (rated.ratings["A"] - rated.ratings["B"], rated.details["nu"]) == pytest.approx(
        (ELO * log(4), 6 / (2 * 4**0.5))
    )


def test_the_prior_is_the_stated_one():
    theta = gap([("A", "B", 1)] * 3) / ELO / 2
    assert 3 * expit(-2 * theta) == pytest.approx(2 * 0.01 * theta)


@pytest.mark.parametrize("dense", [500, 0], ids=["factorised", "conjugate gradients"])
def test_the_fit_with_seats_is_the_peak_that_a_plain_optimiser_finds(dense, monkeypatch):
    monkeypatch.setattr(fit, "_DENSE", dense)
    rows = random_matches(0)

    def loss(x):
        chances = [(expit(x[a] - x[b] + x[5]), s) for a, b, s in rows]
        return 0.3 * x @ x - sum(s * log(p) + (1 - s) * log(1 - p) for p, s in chances)

    peak, rated = minimize(loss, np.zeros(6)).x, sparring.rate(matches(rows), settings={"l2": 0.3, "first_seat": True})
    assert_allclose(
        [*(rated.ratings[str(x)] - 1000 for x in range(5)), rated.details["first_seat"]], ELO * peak, atol=0.01
    )


def test_lopsided_data_converges():
    rows = matches([(x, x + 1, s) for x in range(30) for s in (1, 0)], count=[10**6, 1] * 30)
    assert_allclose(-np.diff(values(rows, l2=0)), 2400)


def test_davidson_without_draws_is_bradley_terry_and_falls_back_on_a_prior():
    rows = matches(random_matches(1, draws=0))
    assert_allclose(values(rows, "davidson"), values(rows, l2=0))
    for scores in ([1, 1], [1, 0.5], [0.5, 0.5]):
        assert "prior l2=0.01" in sparring.rate(matches([("A", "B", s) for s in scores]), "davidson").unit


def test_uneven_seats_are_modelled_by_default():
    """The agents are equal, and the first seat wins three games in four."""
    rows = matches([("A", "B", s) for s in (1, 1, 1, 0) * 30] + [("B", "A", s) for s in (1, 1, 1, 0) * 10])
    plain, modelled = sparring.rate(rows, settings={"first_seat": False}), sparring.rate(rows, settings={"l2": 0})
    assert plain.ratings["A"] - plain.ratings["B"] > 80
    assert any("not shared evenly" in note for note in plain.notes)
    assert modelled.ratings == pytest.approx({"A": 1000, "B": 1000})
    assert modelled.details["first_seat"] == pytest.approx(400 * log10(3))
    assert plain.first_seat.low < 400 * log10(3) < plain.first_seat.high


def test_voting_rules_on_a_cycle():
    assert_allclose(values(votes(CYCLE), "borda"), [8, 7, 6])
    assert_allclose(values(votes(CYCLE), "copeland"), [1, 1, 1])
    assert_allclose(values(votes(CYCLE), "maximal-lottery"), np.array([3, 1, 3]) / 7)
    assert order(votes(CYCLE), "ranked-pairs") == order(votes(CYCLE), "kemeny") == ["a", "b", "c"]
    assert_allclose(values({"ranking": ["a = b > c"]}, "borda"), [1.5, 1.5, 0])


@pytest.mark.parametrize("seed", range(8))
def test_kemeny_against_every_order(seed):
    draw = random.Random(seed)
    ballots = [draw.sample("abcdef", draw.randint(3, 6)) for _ in range(5)] + [list("abcdef")]
    preferred = [pair for ballot in ballots for pair in combinations(ballot, 2)]
    best = max(permutations("abcdef"), key=lambda x: sum(x.index(a) < x.index(b) for a, b in preferred))
    assert order(votes(ballots), "kemeny") == list(best)


def test_kemeny_counts_only_agents_that_are_bound_together():
    names = [f"p{x:02}" for x in range(40)]
    assert order(votes([names, names, names[::-1]]), "kemeny") == names
    with pytest.raises(SparringError, match="40 agents at once, and its limit is 20"):
        order(votes([names, names[::-1]]), "kemeny")


@pytest.mark.parametrize(
    "method", ["copeland", "kemeny", "ranked-pairs", "maximal-lottery", "soft-condorcet(learning_rate=1)"]
)
def test_a_condorcet_winner_comes_first_where_borda_disagrees(method):
    ballots = votes(["abc"] * 3 + ["bca"] * 2)
    assert (order(ballots, method)[0], order(ballots, "borda")[0]) == ("a", "b")


def test_soft_condorcet_against_a_plain_loop():
    ratings = dict.fromkeys("abc", 0.0)
    for _ in range(20):
        steps = dict.fromkeys("abc", 0.0)
        for a, b in (pair for ballot in CYCLE for pair in combinations(ballot, 2)):
            z = expit((ratings[a] - ratings[b]) / 2)
            steps[a] += z * (1 - z) / 2 / 7
            steps[b] -= z * (1 - z) / 2 / 7
        ratings = {x: min(max(ratings[x] + steps[x], -0.5), 0.5) for x in ratings}
    settings = {"learning_rate": 1, "temperature": 2, "iterations": 20, "lower": -0.5, "upper": 0.5}
    assert_allclose(values(votes(CYCLE), "soft-condorcet", **settings), [*ratings.values()], atol=1e-12)
    z = expit(0.5)
    assert gap([("A", "B", 1), ("A", "B", 0)], "soft-condorcet", online=True, learning_rate=1) == pytest.approx(
        0.5 - 2 * z * (1 - z)
    )


def test_nash_averaging_splits_a_clones_share_and_changes_no_rating():
    rps = np.array([[0, -1, 1, 1], [1, 0, -1, -1], [-1, 1, 0, 0], [-1, 1, 0, 0]])
    assert_allclose([*sparring.rate(square(rps)).details["nash"].values()], [1 / 3, 1 / 3, 1 / 6, 1 / 6], atol=1e-7)
    for seed in range(6):
        half = np.random.default_rng(seed).normal(size=(7, 7))
        payoff, twice = half - half.T, [*range(7), 0, 3]
        ratings = values(square(payoff))
        assert ratings.max() == 0
        assert_allclose(values(square(payoff[np.ix_(twice, twice)])), ratings[twice], atol=1e-6)
        assert_allclose(
            values(table(half[:, twice]), "nash-averaging-tasks"),
            values(table(half), "nash-averaging-tasks"),
            atol=1e-6,
        )


def test_of_several_equilibria_the_most_even_is_taken():
    """p0 and p1 tie. p2 beats p0 by 3 and loses to p1 by 1, so p0 can have at most a quarter."""
    nash = sparring.rate(square([[0, 0, -3], [0, 0, 1], [3, -1, 0]])).details["nash"]
    assert nash == pytest.approx({"p0": 0.25, "p1": 0.75, "p2": 0}, abs=1e-7)


def test_nash_averaging_on_tasks_drops_a_constant_one():
    assert_allclose(values(table([[10, 0, 5], [0, 1, 5], [4, 0.4, 5]]), "nash-averaging-tasks"), [0.5, 0.5, 0.4])


def test_means_and_their_intervals():
    scores = table([[0.4, 0.5, 0.6], [0, 1, 5]])
    second, first = sparring.rate(scores, "mean", higher=["*"]).ranking
    assert (first.rating, first.high - first.rating, second.rating) == pytest.approx((0.5, 0.2484, 2), abs=1e-4)
    normalized = sparring.rate(scores, "mean", settings={"normalize": True}, higher=["*"]).ranking
    assert [(line.name, line.rating) for line in normalized] == [
        (second.name, pytest.approx(2 / 3)),
        (first.name, pytest.approx(1 / 3)),
    ]
    winner, _ = lines(matches([("A", "B", 1)] * 10), "mean")
    assert (winner.low, winner.high) == pytest.approx((0.7225, 1), abs=1e-4)
    assert lines(table([[1.5], [2]]), "mean")[0].low is None


@pytest.mark.parametrize("method", BATCH)
def test_the_order_of_the_rows_plays_no_part(method):
    rows = [{"a": a, "b": b, "score": s, "task": n % 4} for n, (a, b, s) in enumerate(random_matches(2, count=200))]
    settings = {"iterations": 20} if method == "soft-condorcet" else {}
    rated, again = (sparring.rate(x, method, settings=settings) for x in (rows, random.Random(0).sample(rows, 200)))
    for line, same in zip(rated.ranking, again.ranking, strict=True):
        assert vars(line) == pytest.approx(vars(same), abs=1e-9)
    assert (rated.notes, rated.format) == (again.notes, again.format)


@pytest.mark.parametrize("method", registry.names("rating"))
def test_a_count_is_that_many_rows(method):
    rows, counts = random_matches(3, agents=3, count=40), [1, 3] * 20
    tasks = {"task": [0, 0, 1, 1] * 10} if "tasks" in method else {}
    repeated = matches(np.repeat(rows, counts, axis=0), **{key: np.repeat(x, counts) for key, x in tasks.items()})
    for line, same in zip(lines(matches(rows, count=counts, **tasks), method), lines(repeated, method), strict=True):
        assert vars(line) == pytest.approx(vars(same))


@pytest.mark.parametrize(
    ("source", "method", "message"),
    [
        (matches([("A", "B", 1)]), "bradley-terry(l2=0)", "A never dropped a point"),
        (matches([("A", "B", 1), ("A", "B", 0)]), "bradley-terry(l2=0, first_seat=true)", "seats were never swapped"),
        (matches([("A", "B", 1), ("B", "A", 1)]), "bradley-terry(l2=0, first_seat=true)", "one seat never lost"),
        (matches([("A", "B", 1), ("A", "B", 0.5)]), "davidson(l2=0)", "no finite rating"),
        (matches([("A", "B", 0.7)]), "davidson", "these are margins"),
        (matches([("A", "B", 1), ("B", "C", 1)]), "nash-averaging", "'A' never met 'C'"),
        (matches([("A", "B", 1)]), "nash-averaging-tasks", "--column task=NAME"),
        (table([[1, np.nan], [2, 3]]), "nash-averaging-tasks", "'p0' has none on 't1'"),
        (table([[1, 2], [2, 3]]), "bradley-terry(first_seat=true)", "who went first"),
        (table([[1, 2], [2, 3]]), "bradley-terry(cluster=false)", "not independent"),
        (square([[0, 1], [-1, 0]]), "bradley-terry", "how many games"),
        (votes(["ab"]), "mean", "Use borda"),
        (votes(["ab"]), "kemmeny", "Did you mean 'kemeny'"),
        (votes(["ab"]), "bradley-terry(l2=-1)", "l2"),
    ],
)
def test_what_a_method_cannot_do_is_refused(source, method, message):
    with pytest.raises(SparringError, match=message):
        sparring.rate(source, method)
