"""Programs and folders from every release still work."""

import json
import shutil
from pathlib import Path

import pytest

import sparring
from tests.helpers import run_contents
from tests.releases.record import resumed
from tests.releases.surface import breaks, surface, takes

HERE = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in HERE.glob("*/surface.json"))
RUNS = sorted((path.parts[-3], path.name) for path in HERE.glob("*/runs/*"))
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    if "release" in request.fixturenames:
        monkeypatch.chdir(shutil.copytree(HERE / request.getfixturevalue("release"), tmp_path / "moved"))


def test_this_release_is_recorded():
    assert sparring.__version__ in RELEASES, "run: python -m tests.releases.record"


@each_release
def test_no_program_breaks(release):
    assert [*breaks(json.loads(Path("surface.json").read_text()), surface())] == []


def test_a_break_would_be_seen_and_an_addition_is_none():
    old = {"f": takes(in_order="ab", by_name="abc", required="a")}
    assert [*breaks(old, {"f": takes(in_order="abd", by_name="abcd"), "g": {}})] == []
    assert [*breaks(old, {})] == ["f is gone"]
    changed = {"f": takes(in_order="ba", by_name="ab", required="ab")}
    assert [*breaks(old, changed)] == ["f no longer starts with ['a', 'b']", "f lost c", "f now needs b"]


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_opens_and_goes_on_as_its_own_release_did(release, name):
    run = Path("runs", name)
    before, expected = run_contents(run), json.loads(Path("resumed.json").read_text())[name]
    assert Path(sparring.report(run, out="page.html").path).is_file()
    metrics = resumed(run)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert run_contents(run)["metrics"][: len(before["metrics"])] == before["metrics"]


@each_release
def test_a_checkpoint_plays_as_it_was_judged(release):
    last = json.loads(Path("runs/table/metrics.jsonl").read_text().splitlines()[-1])
    assert sparring.exploit("kuhn", "runs/table").exploitability == pytest.approx(last["exploitability"])


@each_release
def test_a_comparison_takes_another_seed(release):
    [first] = Path("comparison/runs").glob("*/seed-0")
    before = run_contents(first)
    sparring.compare(resume="comparison", seeds=2)
    assert run_contents(first) == before
    assert len(run_contents(first.with_name("seed-1"))["metrics"]) == len(before["metrics"])


@each_release
def test_an_arena_takes_another_policy(release):
    before = [row for path in sorted(Path("arena/results").iterdir()) for row in sparring.Results.read(path).rows()]
    arena = sparring.arena(resume="arena", add=["mcts:3"], budget=12)
    assert {line.name for line in arena.ranking} == {"random", "mcts:2", "mcts:3"}
    assert [row["return"] for row in arena.results.rows()[: len(before)]] == [row["return"] for row in before]


@each_release
@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_a_step_table_is_read_whole(release, suffix):
    written = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
    read = sparring.Steps.read(f"steps.{suffix}").rows()
    for column in ("agent", "observation", "legal", "action", "reward", "terminated"):
        assert [row[column] for row in read] == [row[column] for row in written]


@each_release
@pytest.mark.parametrize("kind", ["audit", "rating"])
def test_a_saved_result_is_reported(release, kind):
    assert sparring.report(f"{kind}.json").kind == kind
