"""Nothing of the user's is lost in an arena's folder, and no change to what it stands on goes unnoticed."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sparring
from sparring import Outage, SparringError

GAME = "from sparring.games.classic.poker import Kuhn\n\n\nclass Mine(Kuhn):\n    pass\n"
BOLD = "def play(view):\n    return 'bet'\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    Path("game.py").write_text(GAME)
    Path("player.py").write_text(BOLD)
    return folder


def start(*policies, game="kuhn", **options):
    return sparring.arena(game, "random", "random", *policies, **{"budget": 12, "out": "arenas/x"} | options)


def resume(budget=24, **options):
    return sparring.arena(resume="arenas/x", budget=budget, **options)


def contents():
    return {path: path.read_bytes() for path in Path("arenas").rglob("*") if path.is_file()}


def train(seed=0, **settings):
    settings = {"updates": 1, "episodes": 16, "evaluate.every": 0} | settings
    sparring.train("kuhn-table", out="run", seed=seed, force=True, settings=settings)


def has_retired(found, name):
    return any(note.startswith(f"{name} has changed or is gone") for note in found.notes)


def test_force_deletes_only_what_we_wrote():
    start(budget=200)
    mine = [Path("arenas/x", name) for name in ("notes.txt", "results/000001.bak", "steps/best.parquet")]
    for file in mine:
        file.write_text("mine")
    assert start(budget=4, force=True).games == 4
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert sparring.rate("arenas/x").ranking[0].games == 4


def test_force_keeps_the_old_arena_until_the_new_one_works():
    def dead(view):
        raise Outage("No answer.")

    def interrupted(view):
        raise KeyboardInterrupt

    start()
    before = contents()
    for policy, error in [(dead, SparringError), (interrupted, sparring.Interrupted)]:
        with pytest.raises(error, match="is as it was"):
            sparring.arena("kuhn", "random", policy, budget=8, out="arenas/x", force=True)
        assert contents() == before


def test_force_never_deletes_an_input():
    start()
    Path("player.py").write_text(f"PAST = 'arenas/x/results/000000.parquet'\n{BOLD}")
    before = contents()
    with pytest.raises(SparringError, match="which --force would delete"):
        start("player.py:play", force=True)
    assert contents() == before


@pytest.mark.parametrize("lost", ["results", "results/000000.parquet", "results/000003.parquet"])
def test_a_resume_with_lost_results_refuses_and_changes_nothing(lost):
    start(budget=200)
    Path("arenas/x", lost).rename("elsewhere")
    before = contents()
    for command in (lambda: resume(400), lambda: sparring.rate("arenas/x")):
        with pytest.raises(SparringError, match="has lost a file"):
            command()
    assert contents() == before


@pytest.mark.parametrize("knows_its_place", [True, False], ids=["", "as the first release wrote it"])
def test_a_moved_project_resumes(project, monkeypatch, knows_its_place):
    train()
    start("player.py:play", "run", game="game.py:Mine")
    if not knows_its_place:
        manifest = json.loads((file := Path("arenas/x/arena.json")).read_text())
        file.write_text(json.dumps({key: x for key, x in manifest.items() if key not in ("location", "batches")}))
    monkeypatch.chdir(project.rename(project.with_name("renamed")).parent)
    assert [line.games for line in sparring.arena(resume="renamed/arenas/x", budget=24).ranking] == [12] * 4


def test_a_copied_project_stands_on_its_own_files(project, monkeypatch):
    start(game="game.py:Mine")
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    Path("game.py").write_text(GAME.replace("pass", "rules = 'Other.'"))
    with pytest.raises(SparringError, match="have changed"):
        resume()


def test_an_arena_that_has_moved_alone_finds_its_files(project):
    start("player.py:play")
    elsewhere = Path("arenas/x").rename(project.with_name("archive"))
    assert [line.games for line in sparring.arena(resume=elsewhere, budget=24).ranking] == [16] * 3


@pytest.mark.parametrize("spec", ["run", "run@1", "best-of-n(base=run@1, scorer=majority, n=2)"])
@pytest.mark.parametrize("change", [lambda: train(seed=1), lambda: shutil.rmtree("run/checkpoints/000001")])
def test_a_run_that_was_replaced_or_thinned_plays_no_more(spec, change):
    train()
    start(spec)
    assert not has_retired(resume(18), spec)
    change()
    found = resume()
    assert (has_retired(found, spec), {line.name: line.games for line in found.ranking}[spec]) == (True, 12)


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("def play(view):\n    return open('move.txt').read()", "move.txt"),
        ("def play(view):\n    return globals()['ru' + 'le']()\n\n\ndef rule():\n    return 'bet'", "player.py"),
        ("import far_moves\n\n\ndef play(view):\n    return far_moves.MOVE", "library/far_moves.py"),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_edit_to_what_the_code_uses_is_noticed(monkeypatch, code, file):
    Path("library").mkdir()
    for name, text in {"player.py": code, "move.txt": "bet", "library/far_moves.py": "MOVE = 'bet'"}.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend("library")
    monkeypatch.delitem(sys.modules, "far_moves", raising=False)
    start("player.py:play")
    assert not has_retired(resume(18), "player.py:play")
    Path(file).write_text(Path(file).read_text().replace("bet", "pass"))
    found = resume(30, add=["player.py:play"])
    assert (has_retired(found, "player.py:play"), "player.py:play #2" in found.ratings) == (True, True)


def test_an_object_whose_file_was_edited_is_another_entrant():
    def prompted(view):
        return Path("move.txt").read_text()

    Path("move.txt").write_text("bet")
    start(prompted)
    assert "prompted #2" not in resume(18, add=[prompted]).ratings
    Path("move.txt").write_text("pass")
    assert "prompted #2" in resume(30, add=[prompted]).ratings


def test_a_file_that_a_player_writes_is_no_edit():
    Path("moves.log").write_text("")
    logging = "def play(view):\n    with open('moves.log', 'a') as log:\n        log.write('.')\n    return 'bet'\n"
    Path("player.py").write_text(logging)
    start("player.py:play")
    assert not has_retired(resume(), "player.py:play")


def test_the_limit_on_spending_is_kept_for_a_resume():
    def limit():
        return json.loads(Path("arenas/x/arena.json").read_text())["max_cost"]

    start(max_cost=0.5)
    assert (resume(18).games, limit()) == (18, 0.5)
    assert (resume(max_cost=2).games, limit()) == (24, 2)
