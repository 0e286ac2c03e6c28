"""Confidence intervals, and what the data cannot support."""

from dataclasses import replace
from math import log

import numpy as np
import pytest
from scipy.special import expit

import sparring
from sparring import SparringError
from sparring.rate import fit
from sparring.rate.data import Evidence, Matches
from sparring.rate.methods.bradley_terry import BradleyTerry
from sparring.rate.methods.davidson import Davidson
from tests.rate.inputs import lines, matches, random_matches, table

ELO = 400 / log(10)


def said(rated, words):
    return any(words in note for note in rated.notes)


@pytest.mark.parametrize("dense", [500, 0])
def test_the_plain_sandwich_against_a_plain_loop(dense, monkeypatch):
    monkeypatch.setattr(fit, "_DENSE", dense)
    rows = random_matches(4)
    found = lines(matches(rows), l2=0)
    bread, meat = 1e-5 * len(rows) * np.eye(5), np.zeros((5, 5))
    for a, b, score in rows:
        x, p = np.eye(5)[a] - np.eye(5)[b], expit((found[a].rating - found[b].rating) / ELO)
        bread, meat = bread + p * (1 - p) * np.outer(x, x), meat + (score - p) ** 2 * np.outer(x, x)
    variance = np.diag(np.linalg.inv(bread) @ meat @ np.linalg.inv(bread))
    assert [line.high - line.rating for line in found] == pytest.approx(1.959964 * ELO * np.sqrt(variance))


def test_with_two_agents_clusters_give_students_interval_over_tasks():
    shares = np.array([0.3, 0.5, 0.7, 0.4, 0.6])
    rows = matches(
        [("A", "B", 1), ("A", "B", 0)] * 5, task=np.repeat(range(5), 2), count=np.c_[shares, 1 - shares].ravel() * 1e5
    )
    half = (
        2.776445 * shares.std(ddof=1) / 5**0.5
    )  # of the share; the log-odds move four times as fast, and each takes half
    assert lines(rows)[0].high - 1000 == pytest.approx(2 * ELO * half, rel=1e-3)
    assert lines(rows, cluster=False)[0].high - 1000 < 1


@pytest.mark.parametrize(("method", "tasks"), [(BradleyTerry(), 0), (BradleyTerry(), 12), (Davidson(), 0)])
def test_intervals_cover_equal_agents(method, tasks):
    """Each task favours some agents, and none is better over all tasks."""
    draw, hits, naive = np.random.default_rng(0), [], []
    for _ in range(150):
        a, task = draw.integers(8, size=360), np.arange(360) % (tasks or 1)
        b, local = (a + draw.integers(1, 8, size=360)) % 8, draw.normal(size=(tasks or 1, 8)) * bool(tasks)
        score = np.where(draw.random(360) < 0.2, 0.5, draw.random(360) < expit(local[task, a] - local[task, b]))
        played = Matches(8, a, b, score, np.ones(360), task if tasks else None)
        for seen, rows in [(hits, played), *([(naive, replace(played, cluster=None))] if tasks else [])]:
            found = method(Evidence(kind="matches", names=list("abcdefgh"), played=rows))
            seen += list(np.abs(found.values - 1000) <= found.uncertainty().half_widths(np.arange(8)))
    assert 0.93 <= np.mean(hits) <= 0.97
    assert not naive or np.mean(naive) < 0.9


def test_an_unbeaten_agent_is_finite_marked_and_uncertain():
    rated = sparring.rate(matches([("A", "B", 1)] * 3 + [("B", "C", 1), ("C", "B", 1)] * 20))
    assert (rated.unbeaten, rated.winless) == (["A"], [])
    assert np.isfinite([(line.low, line.high) for line in rated.ranking]).all()
    assert [(line.name, line.above_next) for line in rated.ranking][:2] in ([("A", False), (x, False)] for x in "BC")
    assert sparring.rate(matches([("A", "B", 1)] * 12)).ranking[0].above_next
    pairs = [("A", "B", 0.5), ("C", "D", 0.5), ("A", "C", 1), ("B", "D", 1)]
    assert said(sparring.rate(matches(pairs)), "As a group, A, B never dropped a point")


def test_a_few_equal_results_prove_little():
    assert lines(matches([("A", "B", 0.5)] * 3))[0].high > 1050
    assert lines(matches([("A", "B", 1)]))[0].low < 1000
    on_one_task = matches([("A", "B", 1), ("B", "A", 1), ("C", "B", 1), ("B", "C", 1)], task=[0, 1, 0, 0])
    assert lines(on_one_task)[2].low is None


@pytest.mark.parametrize("method", ["bradley-terry", "bradley-terry(l2=0)", "elo-batch", "borda", "kemeny", "mean"])
def test_disconnected_groups_get_no_order(method):
    rows = [("A", "B", s) for s in (1, 1, 1, 0)] + [(a, b, s) for a, b in ("CD", "DE", "CE") for s in (1, 1, 0)]
    rated = sparring.rate(matches(rows), method)
    assert [(x.name, x.component, x.rank) for x in rated.ranking] == [
        ("C", 0, 1),
        ("D", 0, 2),
        ("E", 0, 3),
        ("A", 1, 1),
        ("B", 1, 2),
    ]
    assert rated.ranking[2].above_next is None
    assert said(rated, "2 disconnected groups")


def test_another_group_changes_no_rating_or_interval():
    rows = random_matches(5)
    for line, same in zip(lines(matches(rows)), lines(matches([*rows, (8, 9, 1), (8, 9, 0)])), strict=False):
        assert vars(line) == pytest.approx(vars(same))


def test_a_cycle_is_shown_and_chance_is_not_taken_for_one():
    cycle = [("A", "B", 1), ("B", "C", 1), ("C", "A", 1)]
    rated = sparring.rate(matches(cycle * 10))
    assert rated.ratings == pytest.approx(dict.fromkeys("ABC", 1000))
    assert ([line.rank for line in rated.ranking], rated.cycles) == ([1, 1, 1], [["A", "B", "C"]])
    assert said(rated, "A beats B beats C beats A")
    assert not sparring.rate(matches(cycle)).cycles
    assert said(sparring.rate(matches(cycle)), "may be chance")
    assert not sparring.rate(
        matches([(a, b, n % 2) for n, (a, b, _) in enumerate(random_matches(0, 40, 20_000))])
    ).cycles


def test_a_seat_advantage_is_reported_only_where_it_shows():
    first_wins = sparring.rate(matches([("A", "B", 1), ("B", "A", 1)] * 10))
    assert first_wins.ratings == pytest.approx({"A": 1000, "B": 1000})
    assert said(first_wins, "First-seat advantage: it took 100.0%")
    assert not said(sparring.rate(matches([(a, b, s) for a, b in ("AB", "BA") for s in (0, 1)] * 10)), "seat")
    assert said(sparring.rate(matches([("A", "B", 1)] * 30)), "seats were never swapped")


def test_an_anchor():
    rows = matches([("m(k=1)", "B", s) for s in (1, 1, 0) * 20])
    free = sparring.rate(rows, settings={"l2": 0}).ranking[0]
    top, anchor = sparring.rate(rows, settings={"l2": 0}, anchor="B=0").ranking
    assert (top.rating, anchor.rating, anchor.low, anchor.high) == pytest.approx((120.412, 0, 0, 0), abs=1e-3)
    assert top.high - top.rating == pytest.approx(2 * (free.high - free.rating))
    assert sparring.rate(rows, anchor="m(k=1)").ratings["m(k=1)"] == pytest.approx(1000)
    for anchor, method, message in [("b", None, "Did you mean 'B'"), ("B=x", None, "a number"), ("B", "borda", "Elo")]:
        with pytest.raises(SparringError, match=message):
            sparring.rate(rows, method, anchor=anchor)


@pytest.mark.parametrize("method", ["bradley-terry", "copeland", "mean"])
def test_neighbours(method):
    rated = sparring.rate(table([[9] * 21, [1, 2] * 10 + [2], [2, 1] * 10 + [1]]), method)
    assert [line.above_next for line in rated.ranking] == [True, False, None]
    assert said(rated, "cannot be told apart: p1 and p2.")


def test_neighbours_whose_own_games_are_clear():
    """B does as well as A overall, by beating C more often."""
    rows = matches([(*pair, s) for pair in ("AB", "AC", "BC") for s in (1, 0)], count=[70, 30, 55, 45, 95, 5])
    assert said(sparring.rate(rows), "Head to head, though, A clearly beat B.")
    lower = sparring.rate(rows | {"count": [700, 300, 510, 490, 999, 1]})
    assert (lower.ranking[0].name, lower.ranking[0].above_next, said(lower, "A clearly beat B")) == ("B", True, True)


def test_agreement_between_halves():
    assert sparring.rate(table([[3] * 6, [2] * 6, [1] * 6])).split_half == pytest.approx(1)
    assert sparring.rate(table([[3, 1], [2, 2], [1, 3]]), "mean").split_half == pytest.approx(-1)
    assert sparring.rate(table([[3, 3], [2, 1], [1, 2]]), "borda").split_half == pytest.approx(1 / 3)
    assert sparring.rate(matches(random_matches(0))).split_half is None


def test_limits_are_named_and_a_mean_needs_no_matches():
    scores = table(np.arange(12).reshape(4, 3))
    for limit, message in [({"max_agents": 3}, "--max-agents"), ({"max_matches": 17}, "--max-matches")]:
        with pytest.raises(SparringError, match=message):
            sparring.rate(scores, **limit)
    assert sparring.rate(scores, "mean", max_matches=17).ratings == {"p3": 10, "p2": 7, "p1": 4, "p0": 1}
