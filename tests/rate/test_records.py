"""Any pair's record: its counts against a plain loop, and its interval against known ones."""

import json
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

import sparring
from sparring import SparringError
from sparring.stats import wilson
from tests.helpers import cli_here
from tests.rate import battles


def games(a, b, *winners, **columns):
    return [{"a": a, "b": b, "winner": winner, **columns} for winner in winners]


def ends(record):
    return record.low, record.high


def binomial(wins, total):
    return pytest.approx(tuple(stats.binomtest(wins, total).proportion_ci(method="wilson")))


@pytest.mark.parametrize("source", [battles.generated, battles.real])
def test_every_pair_among_59_agents(source):
    rated, expected = sparring.rate(rows := source()), battles.counted(rows)
    assert len(rated.ranking) == 59
    assert 0 < len(expected) < 59 * 58
    for pair in permutations(rated.ratings, 2):
        record = rated.record(*pair)
        assert (record and (record.wins, record.draws, record.losses)) == expected.get(pair)
        if record:
            assert record.score == pytest.approx((record.wins + record.draws / 2) / sum(expected[pair]))
            assert 0 <= record.low <= record.score <= record.high <= 1


def test_independent_games_get_wilsons_interval_from_either_side():
    rated = sparring.rate(games("ann", "bob", "a", count=30) + games("bob", "ann", "a", count=10))
    assert ends(rated.record("ann", "bob")) == binomial(30, 40)
    assert ends(rated.record("bob", "ann")) == binomial(10, 40)
    assert rated.head_to_head["bob"]["ann"] == rated.record("bob", "ann")


def test_the_games_of_a_task_are_one_piece_of_evidence():
    wins = [4, 4, 0, 3, 4, 1, 4, 2, 4, 4, 0, 4]
    rows = [row for task, won in enumerate(wins) for row in games("x", "y", *"a" * won, *"b" * (4 - won), task=task)]
    record, expected = sparring.rate(rows).record("x", "y"), wilson([won / 4 for won in wins], 4)
    assert (record.games, record.tasks) == (48, 12)
    assert ends(record) == pytest.approx((expected.low, expected.high))
    sweep = [row for task in range(5) for row in games("x", "y", "a", task=task, count=100)]
    assert ends(sparring.rate(sweep).record("x", "y")) == binomial(5, 5)


@pytest.mark.parametrize("tasks", [5, 20])
def test_the_interval_covers_on_tasks_of_unequal_size_that_favour_one_side(tasks):
    draw, pairs, rows = np.random.default_rng(0), 400, []
    for pair in range(pairs):
        for task in range(tasks):
            size = draw.integers(1, 30)
            won = draw.binomial(size, draw.beta(1.4, 0.6))  # 0.7 on average
            rows.append({"a": f"x{pair}", "b": f"y{pair}", "wins": won, "losses": size - won, "task": task})
    rated = sparring.rate(rows, "elo-online")
    records = [rated.record(f"x{pair}", f"y{pair}") for pair in range(pairs)]
    assert 0.92 < np.mean([record.low <= 0.7 <= record.high for record in records]) < 0.995


def test_weights_add_no_games():
    def weighted(scale):
        return sparring.rate(games("x", "y", *"aaaaaabb", weight=scale)).record("x", "y")

    assert (weighted(100.5).wins, weighted(100.5).losses) == (603, 201)
    assert ends(weighted(100.5)) == binomial(6, 8)
    assert ends(weighted(0.01)) == binomial(6, 8)


def test_margins_count_by_their_sign_and_share_by_their_size():
    record = sparring.rate([{"a": "x", "b": "y", "payoff": margin} for margin in [2, 2, 2, 0, -18]]).record("x", "y")
    assert (record.wins, record.draws, record.losses, record.score) == (3, 1, 1, pytest.approx(6 / 24))


def test_an_arena_of_poker_counts_hands_and_gets_students_interval_over_deals():
    found = sparring.arena("kuhn", "random", "cfr", budget=200)
    own = found.results.split("policy")["random"]
    record, returns = found.record("random", "cfr"), own["return"]
    assert (record.wins, record.draws, record.losses) == ((returns > 0).sum(), 0, (returns < 0).sum())
    deals = [0.5 + part["return"].mean() / 4 for part in own.split("seed").values()]
    assert ends(record) == pytest.approx(tuple(stats.ttest_1samp(deals, 0).confidence_interval()))


@pytest.mark.parametrize("row", [{"score": 0.65, "count": 40}, {"wins": 26.5, "losses": 13.5}])
def test_sums_of_points_give_no_counts(row):
    record = sparring.rate([{"a": "x", "b": "y", **row}]).record("x", "y")
    assert (record.games, record.wins, record.draws, record.losses) == (40, None, None, None)
    assert ends(record) == pytest.approx((0.5, 0.78), abs=0.015)


def test_missing_results_may_have_gone_either_way_for_every_pair():
    names = "pqrst"
    rows = [row for a, b in permutations(names, 2) if a < b for row in games(a, b, *"aaaaaabb", "failed", "failed")]
    rated = sparring.rate(rows)
    for a, b in permutations(names, 2):
        record, won = rated.record(a, b), 6 if a < b else 2
        assert (record.wins, record.games) == (won, 8)
        assert ends(record) == pytest.approx((binomial(won, 10).expected[0], binomial(won + 2, 10).expected[1]))


def test_a_payoff_table_has_each_sides_own_payoff():
    rated = sparring.rate([{"agent": "x", "x": 0, "y": 3}, {"agent": "y", "x": -1, "y": 0}])
    assert [(record.score, record.games) for record in map(rated.record, "xy", "yx")] == [(3, None), (-1, None)]
    assert rated.expected_score("x", "y") is None


def test_the_ratings_speak_for_a_pair_that_never_met():
    rows = games("x", "y", *"aaab") + games("y", "z", *"aaab") + games("u", "v", *"ab")
    rated = sparring.rate(rows, settings={"l2": 0, "first_seat": False})
    assert rated.record("x", "z") is None
    implied = rated.expected_score("x", "z")
    assert implied.low < implied.mean == pytest.approx(0.9) and implied.high > 0.9  # odds of 3 times 3  # noqa: PT018
    assert rated.expected_score("x", "u") is None
    drawn = sparring.rate(games("x", "y", *"aaaaab", *["draw"] * 4), "davidson")
    assert drawn.expected_score("x", "y").mean == pytest.approx(0.7)


def test_past_the_limit_the_best_agents_keep_their_records(tmp_path):
    rows = [row for a, b in permutations("pqrst", 2) if a < b for row in games(a, b, *"aab") + games(b, a, *"bba")]
    rated = sparring.rate(rows, max_pairs=5)  # three agents have 3 pairs, and four have 6
    assert rated.record("r", "p").losses == 4
    with pytest.raises(SparringError, match=r"first 3 agents only.*max_pairs"):
        rated.record("p", "s")
    with pytest.raises(SparringError, match="Unknown agent 'w'"):
        rated.record("p", "w")


def test_saved_records_that_do_not_fit_are_refused(tmp_path):
    (tmp_path / "games.jsonl").write_text("\n".join(map(json.dumps, games("x", "y", *"aab"))))
    saved = json.loads(cli_here("rate", "games.jsonl", "--json", cwd=tmp_path).stdout)
    assert saved["records"]["figures"]["wins"] == [2]
    saved["records"]["first"] = []
    (tmp_path / "rating.json").write_text(json.dumps(saved))
    with pytest.raises(SparringError, match="damaged rating"):
        sparring.report(tmp_path / "rating.json")


def test_a_page_of_thousands_of_agents_is_bounded(tmp_path):
    a, b = np.random.default_rng(0).integers(3000, size=(2, 70_000))
    rows = [{"a": f"{x:0300}", "b": f"{y:0300}", "winner": "a"} for x, y in zip(a, b, strict=True)]
    page = sparring.report(sparring.rate(rows, "elo-online", max_pairs=10**6), out=tmp_path / "page.html").path
    assert page.stat().st_size < 4_000_000
    assert "The page has the records among the first 2," in page.read_text()


def test_a_ranking_as_a_frame_and_as_figures():
    rated = sparring.rate(games("x", "y", *"aaab") + games("y", "x", *"bbba"))
    assert rated.to_pandas()[["name", "games"]].to_numpy().tolist() == [["x", 8], ["y", 8]]
    assert repr(rated).startswith("Rated(method='bradley-terry', agents=2, ratings={'x': 1095")
    assert [label.get_text() for label in rated.plot().axes[0].get_yticklabels()] == ["x", "y"]
    assert rated.plot("head_to_head").axes[0].images[0].get_array().tolist() == [[None, 0.75], [0.25, None]]
