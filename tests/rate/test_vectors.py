"""Expected values from other projects' code, and known answers on published tables."""

import csv
from math import log

import pytest
from numpy.testing import assert_allclose

import sparring
from tests.helpers import reference_cases, reference_file
from tests.rate.inputs import lines, matches, order, square, table, values, votes

ELO = 400 / log(10)


def cases(name):
    for case in reference_cases(f"rating/{name}"):
        [(shape, given)] = [item for item in case["input"].items() if item[0] != "n"]
        source = {"matches": matches, "votes": votes, "payoff": square, "scores": table}[shape](given)
        yield source, case["params"], case["expected"]


@pytest.mark.parametrize("name", ["bradley-terry", "bradley-terry-ridge"])
def test_bradley_terry(name):
    for source, settings, expected in cases(name):
        assert_allclose((values(source, **settings) - 1000) / ELO, expected, atol=1e-6)


def test_intervals():
    for source, settings, expected in cases("bradley-terry-intervals"):
        found = [(line.rating, line.low, line.high) for line in lines(source, l2=0, **settings)]
        assert_allclose(
            found, list(zip(expected["rating"], expected["lower"], expected["upper"], strict=True)), atol=1e-3
        )


def test_davidson():
    for source, _, expected in cases("davidson"):
        assert_allclose((values(source, "davidson") - 1000) / ELO, expected["theta"], atol=1e-6)
        assert sparring.rate(source, "davidson").details["nu"] == pytest.approx(expected["nu"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("elo-online", 1e-6),
        ("elo-batch", 1e-4),
        ("borda", 0),
        ("copeland", 0),
        ("maximal-lottery", 1e-6),
        ("soft-condorcet", 1e-4),
    ],
)
def test_ratings(name, tolerance):
    for source, settings, expected in cases(name):
        assert_allclose(values(source, name, **settings), expected, atol=tolerance)


def test_orders():
    for source, _, expected in cases("kemeny"):
        assert order(source, "kemeny") == [*map(str, expected["ranking"])]
        assert sparring.rate(source, "kemeny").details["agreement"] == expected["agreement"]
    for source, _, expected in cases("ranked-pairs"):
        assert order(source, "ranked-pairs") == [*map(str, expected)]


@pytest.mark.parametrize("name", ["nash-averaging", "nash-averaging-tasks"])
def test_nash_averaging(name):
    for source, _, expected in cases(name):
        assert_allclose(values(source, name), expected.pop("rating"), atol=1e-4)
        for key, numbers in expected.items():
            assert_allclose([*sparring.rate(source, name).details[key].values()], numbers, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "kemeny", "tied", "rating"),
    [
        (
            "agent57",
            "r2d2(bandit) muzero r2d2 agent57 r2d2(retrace) ngu human random",
            "agent57 muzero ngu r2d2(bandit)",
            0.371,
        ),
        (
            "rainbow",
            "rainbow distrib-dqn prior-ddqn a3c dueling-ddqn ddqn noisy-dqn dqn",
            "a3c distrib-dqn dueling-ddqn rainbow",
            0.389,
        ),
    ],
)
def test_atari(file, kemeny, tied, rating):
    path = reference_file(f"rating/data/atari-{file}.csv")
    assert order(path, "kemeny") == kemeny.split()
    first = [line for line in sparring.rate(path, "nash-averaging-tasks").ranking if line.rank == 1]
    assert {line.name: line.rating for line in first} == pytest.approx(dict.fromkeys(tied.split(), rating), abs=5e-4)


def test_crowd_judgements():
    rated = sparring.rate(reference_file("rating/data/llmfao-matches.csv"), settings={"l2": 0, "first_seat": False})
    expected = {"GPT 4": 1172.13, "Platypus-2 Instruct (70B)": 1112.45, "command": 1110.17, "Dolly v2 (3B)": 845.66}
    assert [(x.name, round(x.rating, 2)) for x in [*rated.ranking[:3], rated.ranking[-1]]] == [*expected.items()]
    assert "clustered by task (13)" in rated.format


def test_the_table_of_bots():
    path = reference_file("rating/data/rrps-crosstable.csv")
    with reference_file("rating/data/rrps-bots.csv").open() as file:
        published = {row["agent"]: float(row["population_return"]) for row in csv.DictReader(file)}
    assert sparring.rate(path, "mean").ratings == pytest.approx(published, abs=1e-3)
    assert sparring.rate(path).details["nash"]["randbot"] == pytest.approx(0.89, abs=0.005)


@pytest.mark.parametrize(
    ("file", "agents", "games", "points"),
    [("llm-tictactoe-results", 6, 150, 96 + 15 / 2), ("llmfao-judge-battles", 59, 2139, 1352 + 194 / 2)],
)
def test_real_logs_need_no_flags_and_show_their_first_seat(file, agents, games, points):
    rated = sparring.rate(reference_file(f"logs/{file}.csv"))
    assert (len(rated.ranking), sum(line.games for line in rated.ranking)) == (agents, 2 * games)
    assert rated.first_seat.share == pytest.approx(points / games)
    assert rated.first_seat.low > 0
    assert any(note.startswith("First-seat advantage") for note in rated.notes)


def test_a_log_of_actions_counts_each_game_once():
    rated = sparring.rate(reference_file("logs/llm-tictactoe-moves.csv"))
    assert sum(line.games for line in rated.ranking) == 2 * 38
