"""One budget for a job with a folder, across its runs, resumes and kills, by the server's own books."""

import subprocess
import threading

import pytest

import sparring
from sparring import SparringError
from sparring.policies.api.budget import Ledger
from tests.api.faulty import Books, first_move
from tests.helpers import SPARRING

STOPPED = "Stopped at max_cost"


def settings(spec, **more):
    return {"roles.player_1.policy": spec, "updates": 1, "episodes": 32, "evaluate.episodes": 4, **more}


def start(job, spec, folder, max_cost, **options):
    if job == "train":
        return sparring.train("kuhn-table", out=folder, settings=settings(spec, max_cost=max_cost), **options)
    if job == "compare":
        small = settings(spec, max_cost=max_cost, episodes=16)
        vary = {"learner.estimator": ["mars"]}
        return sparring.compare("kuhn-table", vary=vary, seeds=2, out=folder, settings=small, **options)
    return sparring.arena("kuhn", spec, "random", budget=48, out=folder, max_cost=max_cost, **options)


def resume(job, folder, max_cost=None):
    if job == "train":
        return sparring.train(resume=folder, settings={} if max_cost is None else {"max_cost": max_cost})
    return getattr(sparring, job)(resume=folder, max_cost=max_cost)


@pytest.mark.parametrize(("job", "reasoning"), [("train", 290), ("compare", 90), ("arena", 90)])
def test_a_job_keeps_to_its_limit_across_resumes(server, tmp_path, job, reasoning):
    books = Books(server, reasoning, faults=0.15)
    with pytest.raises(SparringError, match=STOPPED):
        start(job, books.spec(), tmp_path / "job", 0.25)
    assert 0.1 < books.billed <= 0.25
    for given, limit in [(None, 0.25), (0.25, 0.25), (0.33, 0.33), (None, 0.33)]:
        with pytest.raises(SparringError, match=f"{STOPPED} {limit},"):
            resume(job, tmp_path / "job", given)
        assert books.billed <= limit
    assert books.billed > 0.25


@pytest.mark.parametrize("job", ["train", "compare", "arena"])
def test_a_resume_pays_for_no_reply_twice_and_a_forced_start_asks_and_counts_anew(server, tmp_path, job):
    books = Books(server, faults=0)
    spec = books.spec(timeout=60, output_allowance=0)
    with pytest.raises(SparringError, match=STOPPED):
        start(job, spec, tmp_path / "job", 0.2)
    resume(job, tmp_path / "job", 99)
    broken, billed = len(server.bodies), books.billed
    start(job, spec, tmp_path / "job", 1.3 * billed, force=True)
    assert len(server.bodies) == 2 * broken


@pytest.mark.parametrize("job", ["train", "compare", "arena"])
def test_a_forced_start_that_stops_early_keeps_its_count_and_its_replies(server, tmp_path, job):
    books, folder = Books(server, faults=0), tmp_path / "job"
    spec = books.spec(timeout=60, output_allowance=0)
    start(job, spec, folder, 99)
    whole, billed, ledger = len(server.bodies), books.billed, (folder / "api-usage/spent.json").read_bytes()
    for _ in range(2):
        with pytest.raises(SparringError, match=f"{STOPPED}.*is as it was"):
            start(job, spec, folder, 0.06, force=True)
        assert 0 < books.billed - billed <= 0.06
    assert (folder / "api-usage/spent.json").read_bytes() == ledger
    start(job, spec, folder, 99, force=True)
    assert len(server.bodies) == 2 * whole
    assert Ledger(folder / "api-usage").spent == pytest.approx(books.billed - billed)
    assert not (folder / "api-usage/next").exists()


@pytest.mark.slow
def test_requests_in_flight_at_a_kill_stay_counted(server, tmp_path):
    """Each could cost 2, so 4 of them leave no room for another."""
    spec, all_sent = f"api:small@{server.url}(input_price=0, output_price=1e5, max_tokens=20", threading.Event()
    server.otherwise = lambda body: (len(server.bodies) == 4 and all_sent.set()) or server.hang()
    command = [
        *SPARRING,
        "arena",
        "kuhn",
        f"{spec}, output_allowance=0)",
        "random",
        "--max-cost=9",
        "--budget=20",
        "-o",
        tmp_path / "a",
    ]
    with subprocess.Popen(command) as process:
        try:
            assert all_sent.wait(60)
        finally:
            process.kill()
    server.otherwise = first_move
    with pytest.raises(SparringError, match=r"after spending 8 \(of which 8 is the worst case"):
        sparring.arena(resume=tmp_path / "a")
    assert len(server.bodies) == 4


def test_making_a_recipes_data_and_training_share_the_limit(server, tmp_path):
    books = Books(server, faults=0)
    given = {"data.policy": books.spec(timeout=60), "data.episodes": 50, "max_cost": 0.1}
    for _ in range(2):
        with pytest.raises(SparringError, match=STOPPED):
            sparring.train("kuhn-clone", out=tmp_path / "run", settings=given)
    assert 0.05 < books.billed <= 0.1


def test_a_mistyped_setting_costs_nothing(server, tmp_path):
    with pytest.raises(SparringError, match="rate"):
        sparring.train("kuhn-clone", out=tmp_path, settings={"data.policy": server.policy(), "learner.rate": 1})
    assert not server.bodies
