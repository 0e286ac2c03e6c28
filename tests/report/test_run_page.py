"""What a run's page says of its comparison, and which situations of its strategy it shows."""

import json
import re
import shutil
from unittest.mock import patch

import pytest

import sparring
from sparring.report import strategy
from sparring.runs import Run

SHORT = {"updates": 1, "episodes": 8, "group_size": 4}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    vary, out = {"learner.estimator": ["grpo"]}, tmp_path_factory.mktemp("comparison") / "grid"
    return sparring.compare("kuhn-table", vary=vary, seeds=1, seed=5, settings=SHORT, out=out)


@pytest.fixture
def run(compared, tmp_path):
    """In a copy of the comparison, as after a move."""
    return shutil.copytree(compared.path, tmp_path / "a b") / compared.variants[0].runs[0].relative_to(compared.path)


def title_and_link(page):
    text = page.read_text("utf-8")
    return re.search("<h1>(.*)</h1>", text)[1], re.findall('class="back"><a href="(.*?)"', text)


def test_a_comparisons_run_is_named_and_linked_wherever_its_page_is_written(run, tmp_path):
    assert title_and_link(run / "report.html") == ("estimator=grpo, seed 5", ["../../../report.html"])
    assert title_and_link(sparring.report(run).path) == ("estimator=grpo, seed 5", ["../../../report.html"])
    (tmp_path / "latest").symlink_to(run)
    elsewhere = sparring.report(tmp_path / "latest", out=tmp_path / "pages/run.html").path
    assert title_and_link(elsewhere) == ("estimator=grpo, seed 5", ["../a%20b/report.html"])


def test_a_run_that_is_not_of_the_grid_keeps_its_folders_name(run, tmp_path):
    for copy in (run.with_name("seed-9"), tmp_path / "alone"):
        assert title_and_link(sparring.report(shutil.copytree(run, copy)).path) == (copy.name, [])


def test_a_damaged_comparison_does_not_cost_a_run_its_page(run):
    (run.parents[2] / "comparison.json").write_text('{"format": "sparring-comparison", ')
    assert title_and_link(sparring.report(run).path) == ("seed-5", [])


def cards(run, passes):
    """Those of player_0, if it passes with the chance that this function gives. By card, and whether it faces a bet."""
    saved = json.loads(Run(run).checkpoint().strategies.read_text())
    saved["games"]["kuhn"] = {
        "player_0": {
            seen: dict(zip(own, (passes(seen), 1 - passes(seen)), strict=True))
            for seen, own in saved["games"]["kuhn"]["player_0"].items()
        }
    }
    with patch.object(strategy, "read_json", return_value=saved):  # a changed file would count as damaged
        [section] = strategy.strategy_section(Run(run), [sparring.load_game("kuhn")])
    return {(row["observation"].split()[-1], "opponent bet" in row["observation"]): row for row in section["rows"]}


def test_a_departure_is_the_reach_against_the_equilibrium_times_the_probability_moved(run):
    """In every equilibrium, the second player bets after a check: always with a king, never with a queen, and a third
    of the time with a jack. The first then folds a jack, and calls with a king."""
    found = cards(run, lambda seen: 0.5)
    for card, bet in {"jack": (0 + 1) / 2, "king": (1 / 3 + 0) / 2}.items():
        row, reach = found[card, True], 1 / 3 * 0.5 * bet
        assert [row["reach"], row["distance"], row["departure"]] == pytest.approx([reach, 0.5, reach / 2], abs=2e-3)


def test_what_is_never_reached_comes_last_however_wrong(run):
    found = cards(run, lambda seen: 0.0)  # it always bets, and would call with a jack
    assert (found["jack", True]["distance"], found["jack", True]["departure"]) == pytest.approx((1, 0), abs=2e-3)
    assert [faces_bet for _, faces_bet in found] == [False] * 3 + [True] * 3
    assert next(iter(found)) == ("queen", False)  # with which no equilibrium bets


def test_a_late_situation_is_shown_if_it_departs_most(run, monkeypatch):
    solved = {row["observation"]: row["solved"] for row in cards(run, lambda seen: 0.5).values()}
    monkeypatch.setattr(strategy, "_CARDS", 1)

    def calls_with_a_jack(seen):
        return 0.0 if "opponent bet" in seen and "jack" in seen else next(iter(solved[seen].values()))

    assert [*cards(run, calls_with_a_jack)] == [("jack", True)]


def test_without_an_equilibrium_the_earliest_situations_come_first(run):
    [section] = strategy.strategy_section(Run(run), [])
    assert not section["solved"]
    assert [(row["agent"], "opponent bet" in row["observation"]) for row in section["rows"][:3]] == [
        ("player_0", False)
    ] * 3


def test_a_runs_link_leads_to_a_page_while_the_comparison_goes_on(tmp_path):
    pages = {}

    def look(row, total):
        page = tmp_path / "grid/report.html"
        pages[row["seed"]] = page.read_text("utf-8") if page.exists() else ""

    vary = {"learner.estimator": ["grpo"]}
    sparring.compare("kuhn-table", vary=vary, seeds=2, seed=0, settings=SHORT, out=tmp_path / "grid", progress=look)
    assert "comparison, unfinished" in pages[1]
    assert ", unfinished" not in (tmp_path / "grid/report.html").read_text("utf-8")


def test_only_our_own_enumerable_games_are_loaded_again():
    games = ["kuhn", {"kind": "ipd"}, "tests.report.quiz:Signs", "phantom", {"kind": "task", "reward": "no.py:f"}]
    assert [game.name for game in strategy.solvable_games({"game": games})] == ["kuhn", "ipd"]


def test_estimators_for_groups_are_not_offered_where_training_had_none(tmp_path):
    settings = SHORT | {"group_size": 1, "evaluate.opponents": ["random"], "evaluate.episodes": 4}
    page = (sparring.train("kuhn-table", out=tmp_path / "run", settings=settings).path / "report.html").read_text(
        "utf-8"
    )
    assert [f'"name":"{name}"' in page for name in ("recorded", "mars", "grpo")] == [True, True, False]
