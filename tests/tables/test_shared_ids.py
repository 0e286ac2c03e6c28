"""A training task and a test task may have the same id, and are two tasks all the same."""

import sparring
from sparring import Results, Steps
from sparring.report.episodes import Episodes

TASKS = [("train", "0"), ("train", "1"), ("test", "0"), ("test", "1")]


def rows_of(*played):
    """Each is a policy, the place of its task, and its return."""
    return [
        dict(zip(("split", "task"), TASKS[task], strict=True))
        | {"episode": number, "agent": "a", "policy": policy, "return": won, "reward": won, "outcome": "finished"}
        for number, (policy, task, won) in enumerate(played)
    ]


def table(kind, rows):
    return kind({name: [row[name] for row in rows] for name in rows[0]})


def test_an_interval_counts_both():
    rows = rows_of(*(("p", task, 0.1 * task) for task in range(4)))
    assert table(Results, rows).return_interval().samples == 4


def test_the_viewer_takes_neither_for_a_try_of_the_other():
    rows = rows_of(("p", 0, 1.0), ("p", 2, 0.0), ("p", 0, 0.0))
    assert Episodes(table(Steps, rows)).tries(0).tolist() == [2]


def test_a_rating_compares_policies_on_each():
    rows = rows_of(*((name, task, float((task < 3) == (name == "p"))) for name in "pq" for task in range(4)))
    record = sparring.rate(table(Results, rows)).record("p", "q")
    assert (record.wins, record.draws, record.losses) == (3, 0, 1)
