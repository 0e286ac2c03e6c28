"""The pages of a rating and of an arena, in a browser."""

import numpy as np

import sparring
from tests.report.browsing import BLUE, IN_A_BROWSER, ORANGE, assert_to_scale, colours, texts

pytestmark = IN_A_BROWSER


def test_a_rating(show):
    wins = {("ann", "bob"): 30, ("bob", "ann"): 10, ("bob", "cy"): 18, ("cy", "bob"): 2}
    rated = sparring.rate([{"a": a, "b": b, "winner": a} for (a, b), count in wins.items() for _ in range(count)])
    page = show(rated)
    assert texts(page, "#ranking [scope=row]") == ["ann", "bob", "cy"]
    ends = "all => all.map(one => [one.x1.baseVal.value, one.x2.baseVal.value])"
    bars = page.locator("#ranking .interval").evaluate_all(ends)
    assert_to_scale(np.ravel(bars), [end for line in rated.ranking for end in (line.low, line.high)])
    cells = ".map tr:not(:first-child) td"
    assert texts(page, cells) == ["", "75%40 games", "", "25%40 games", "", "90%20 games", "", "10%20 games", ""]
    assert colours(page, f"{cells}[title]") == [BLUE, ORANGE, BLUE, ORANGE]


def test_an_arena(show, tmp_path):
    sparring.arena("tic-tac-toe", "random", "mcts:5", "mcts:50", budget=24, out=tmp_path / "arena")
    page = show(tmp_path / "arena")
    assert texts(page, "nav a") == ["Ranking", "Head to head", "Episodes"]
    assert texts(page, "#ranking [scope=row]") == [line.name for line in sparring.rate(tmp_path / "arena").ranking]
    page.select_option("[name=policy]", "mcts:50")
    assert texts(page, "#count") == ["16 of 24"]  # it is in two of the three pairs
