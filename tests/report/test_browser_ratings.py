"""The pages of a rating, an arena and a cross-play matrix, in a browser."""

import json
from itertools import permutations
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

import sparring
from tests.arena.test_crossplay import Meet, inn, mill
from tests.helpers import ROOT, cli_here
from tests.rate import battles
from tests.rate.test_records import games
from tests.report.browsing import BLUE, IN_A_BROWSER, MARKUP, ORANGE, assert_to_scale, colours, on_both_screens, texts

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
    assert colours(page, f"{cells}[class*=shade]") == [BLUE, ORANGE, BLUE, ORANGE]


def test_an_arena(show, tmp_path):
    sparring.arena("tic-tac-toe", "random", "mcts:5", "mcts:50", budget=24, out=tmp_path / "arena")
    page = show(tmp_path / "arena")
    assert texts(page, "nav a") == ["Ranking", "Head to head", "Episodes"]
    assert texts(page, "#ranking [scope=row]") == [line.name for line in sparring.rate(tmp_path / "arena").ranking]
    page.select_option("[name=policy]", "mcts:50")
    assert texts(page, "#count") == ["16 of 24"]  # it is in two of the three pairs


def picked(page):
    return page.input_value("[name=first]"), page.input_value("[name=second]")


def pick(page, first, second):
    page.select_option("[name=first]", first)
    page.select_option("[name=second]", second)


# Browsers allow only so many changes of the address in a second, so this draws each pair without writing it there.
EVERY_PAIR = """pairs => pairs.map(([first, second]) => {
    address.get = (name) => ({ first, second })[name] ?? "";
    address.changed();
    const card = document.querySelector("#record");
    return [[...card.querySelectorAll("dd")].map(x => x.textContent), card.querySelector("p").textContent];
})"""


@on_both_screens
@pytest.mark.parametrize("source", [battles.generated, battles.real])
def test_the_record_of_every_pair_among_59_agents(show, source):
    rated, expected = sparring.rate(rows := source()), battles.counted(rows)
    page, pairs = show(rated), list(permutations(rated.ratings, 2))
    assert len(pairs) == 59 * 58
    for pair, (figures, sentence) in zip(pairs, page.evaluate(EVERY_PAIR, pairs), strict=True):
        if pair not in expected:
            assert (figures, sentence) == ([], f"{pair[0]} and {pair[1]} never met in a game with a result.")
            continue
        (wins, draws, losses), record = expected[pair], rated.record(*pair)
        assert figures[:3] == [str(wins), str(draws), str(losses)]
        shown = [float(x.strip("%")) / 100 for x in (figures[3], *figures[4].split(" to "))]
        assert shown == pytest.approx([(wins + draws / 2) / (wins + draws + losses), record.low, record.high], abs=6e-4)


@on_both_screens
def test_the_map_names_its_columns_and_a_cell_picks_its_pair(show, screen):
    rated, expected = sparring.rate(rows := battles.generated()), battles.counted(rows)
    page, names = show(rated), list(rated.ratings)
    assert page.locator(".map [scope=col]").evaluate_all("all => all.map(one => one.title)") == names
    assert len(set(texts(page, ".map [scope=col]"))) == 59
    row, column = next((57, column) for column in range(50, 57) if (names[57], names[column]) in expected)
    line = page.locator(".map tr").nth(row + 1)
    getattr(line.locator("td").nth(column), "tap" if screen == "phone" else "click")()
    assert picked(page) == (names[row], names[column])
    assert texts(page, "#record dd")[:3] == [*map(str, expected[names[row], names[column]])]
    expect(page.locator("#record")).to_be_in_viewport(ratio=1)
    for name in (line.locator("th"), page.locator(".map [scope=col]").nth(column)):  # far from where they began
        expect(name).to_be_in_viewport(ratio=0.9)


@on_both_screens
def test_the_address_holds_the_pair_and_the_search(show):
    odd = f"a&b=c #{MARKUP}"
    page = show(
        sparring.rate(games("ann", odd, *"aaab") + games(odd, "cy", *"aaab"), settings={"l2": 0, "first_seat": False})
    )
    assert picked(page) == ("ann", odd)
    page.select_option("[name=second]", "cy")
    never, implied = texts(page, "#record p")
    assert never == "ann and cy never met in a game with a result."
    assert implied.startswith("The ratings imply 90.0% for ann, or ")  # odds of 3 times 3
    page.go_back()
    expect(page.locator("#record dd").first).to_have_text("3")
    page.go_forward()
    expect(page.locator("[name=second]")).to_have_value("cy")
    page.fill("[name=agents]", "C A&B")
    page.reload()
    assert texts(page, "#ranking [scope=row]:visible") == [odd]
    assert (page.locator(".map [scope=row]:visible").count(), texts(page, "#found")) == (1, ["1 of 3 agents"])
    file = page.url.partition("#")[0]
    page.goto(f"{file}#{urlencode({'first': 'cy', 'second': odd})}")
    expect(page.locator("#record dd")).to_have_text(["1", "0", "3", "25.0%", "4.6% to 69.9%"])  # Wilson's, for 1 in 4
    page.goto(f"{file}#first=bob")
    expect(page.locator("#record")).to_have_text("This ranking has no agent named bob.")


def test_agents_beyond_the_table_and_the_records(show):
    rows = [row for n in range(299) for row in games(f"m{n:03}", f"m{n + 1:03}", *"aab")]
    page = show(sparring.rate(rows, settings={"l2": 0, "first_seat": False}, max_pairs=249))
    page.fill("[name=agents]", "m240")
    assert texts(page, "#further li")[0].startswith("#241 m240: ")
    pick(page, "m249", "m248")
    assert texts(page, "#record dd")[:3] == ["1", "0", "2"]
    pick(page, "m249", "m250")
    assert texts(page, "#record p")[0] == "This page has the records among the first 250 agents only."


def test_a_payoff_table_and_a_rating_that_was_saved_without_counts(show):
    page = show(sparring.rate([{"agent": "x", "x": 0, "y": 3}, {"agent": "y", "x": -1, "y": 0}]))
    pick(page, "y", "x")
    assert texts(page, "#record dd") == ["-1"]
    show(ROOT / "tests/releases/0.1.0/rating.json")
    assert texts(page, "#record dd") == ["4", "50.0%", "none"]


@on_both_screens
def test_a_crossplay_matrix(show, tmp_path):
    page = show(sparring.crossplay(Meet(), inn, mill, tasks=16))
    cells = ["1.00 [0.81, 1.00]", "0.00 [0.00, 0.19]"]  # Wilson's, for 16 in 16
    assert texts(page, ".pairings [class*=shade]") == [*cells, *cells[::-1]]
    assert colours(page, ".pairings [class*=shade]") == [BLUE, ORANGE, ORANGE, BLUE]
    assert texts(page, "nav a") == ["Pairings", "Gap", "Episodes"]
    saved = cli_here("crossplay", "ipd(rounds=1)", "bot:always-cooperate", "bot:always-defect", "--json").stdout
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(saved) | {"game": MARKUP}))
    show(tmp_path / "saved.json")
    assert texts(page, ".pairings [class*=shade]") == [f"{x}.00" for x in (3, 0, 5, 1, 3, 5, 0, 1)]
    assert texts(page, "h1") == [MARKUP]


@on_both_screens
def test_a_link_to_a_pair_leads_to_its_record(show):
    page = show(sparring.rate([game for n in range(40) for game in games(f"m{n}", f"m{n + 1}", *"aab")]))
    file = page.url
    page.goto("about:blank")
    page.goto(f"{file}#first=m3&second=m4")
    expect(page.locator("#record")).to_be_in_viewport()
