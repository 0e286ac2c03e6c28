"""What `report` takes, where it writes, and what it must leave alone."""

import json
import logging
import re
import shutil

import pandas as pd
import pytest

import sparring
from sparring import SparringError
from sparring.runs import Run
from tests.helpers import cli_here, make_steps, reference_file

QUICK = {"updates": 3, "episodes": 16, "evaluate.every": 1}
MATCHES = "a,b,winner\n" + "ann,bob,ann\n" * 3 + "ann,bob,bob\n"
OWN_CODE = """
from pathlib import Path
from sparring.credit import GRPO
from sparring.games.classic.poker import Kuhn
from sparring.policies import Decision

Path(__file__).with_name("ran").touch()

class Game(Kuhn): ...
class Estimator(GRPO): ...
class Policy:
    def act(self, requests):
        return [Decision("bet") for _ in requests]
"""


def text_of(source, out, **options):
    return sparring.report(source, out=out / "page.html", force=True, **options).path.read_text("utf-8")


def viewed(page):
    return json.loads(re.findall(r'<script type="application/json">(.*?)</script>', page)[-1])["episodes"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return sparring.train("kuhn-table", out=tmp_path_factory.mktemp("run"), settings=QUICK).path


def test_a_finished_run_gets_the_page_that_training_wrote(run):
    written = (run / "report.html").read_bytes()
    printed = json.loads(cli_here("report", run, "--json").stdout)
    assert printed == {"path": str(run / "report.html"), "kind": "run", "warnings": []}
    assert (run / "report.html").read_bytes() == written
    assert Run(run).finished(3)


def test_a_live_run_is_shown_and_not_taken_for_finished(tmp_path):
    seen = []

    def look(row, updates):
        page = sparring.report(tmp_path).path.read_text("utf-8")
        seen.append(("run, unfinished" in page, Run(tmp_path).finished(3)))

    sparring.train("kuhn-table", out=tmp_path, settings=QUICK, progress=look)
    assert seen == [(True, False)] * 4
    assert Run(tmp_path).finished(3)
    assert "unfinished" not in (tmp_path / "report.html").read_text("utf-8")


def test_a_live_comparison_pairs_only_the_seeds_that_all_have_finished(tmp_path):
    seen = []

    def look(row, updates):
        if row["update"] == 1:
            page = text_of(tmp_path / "grid", tmp_path)
            seen.append(re.findall(r"<dt>(?:Seeds|Runs).*?<dd>(\d)", page) + re.findall(r"<h2>(Results)", page))

    vary, settings = {"learner.estimator": ["grpo", "mars"]}, QUICK | {"updates": 1}
    sparring.compare("kuhn-table", vary=vary, seeds=2, settings=settings, out=tmp_path / "grid", progress=look)
    assert seen == [["0", "0"], ["0", "1"], ["1", "2", "Results"], ["1", "3", "Results"]]


def test_no_code_that_a_folder_names_is_run(tmp_path):
    (own := tmp_path / "own.py").write_text(OWN_CODE)
    settings = QUICK | {"game": f"{own}:Game", "learner.estimator": f"{own}:Estimator", "updates": 1}
    sparring.compare("kuhn-table", vary={"group_size": [2]}, seeds=1, settings=settings, out=tmp_path / "grid")
    sparring.arena(f"{own}:Game", f"{own}:Policy", "random", budget=4, out=tmp_path / "arena")
    shutil.copy(own, unseen := tmp_path / "unseen.py")  # which this process has not imported yet
    for path in [*tmp_path.glob("**/*.json"), *tmp_path.glob("**/config.toml")]:
        if path.name != "comparison.json":  # it is sealed by a digest
            path.write_text(path.read_text().replace(own.name, unseen.name))
    (tmp_path / "ran").unlink()
    [folder] = tmp_path.glob("grid/runs/*/seed-0")
    kinds = [sparring.report(path).kind for path in (folder, tmp_path / "grid", tmp_path / "arena")]
    assert (kinds, (tmp_path / "ran").exists()) == (["run", "comparison", "arena"], False)
    sparring.load_game(Run(folder).config()["game"])
    assert (tmp_path / "ran").exists()


def test_damage_costs_one_part_of_the_page(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    Run(copy).step_files()[-1].write_bytes(b"PAR1")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"update": 4, "lo')
    [warning] = sparring.report(copy).warnings
    assert re.match(r"A part of this page is missing.*000003.parquet", warning)
    assert re.findall("<h2>(.*)</h2>", (copy / "report.html").read_text("utf-8"))[:2] == ["Curves", "Strategy"]
    (copy / "metrics.jsonl").write_text('{"loss": 1}\n')
    with pytest.raises(SparringError, match="names no update"):
        sparring.report(copy)


def test_a_run_outlives_a_report_that_cannot_be_written(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sparring"), "filters", [])
    block = lambda row, updates: (tmp_path / "report.html" / "taken").mkdir(parents=True, exist_ok=True)  # noqa: E731
    assert sparring.train("kuhn-table", out=tmp_path, settings=QUICK, progress=block).metrics["update"] == 3
    assert f"Try again with: sparring report {tmp_path}" in caplog.text


def test_a_file_gets_a_page_beside_it_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "log.csv").write_text("run,score\n1,0.5\n2,1\n")
    command = ["report", "log.csv", "--column", "episode=run", "--column", "reward=score"]
    assert cli_here(*command, cwd=tmp_path).stdout.splitlines() == ["Report: log.html"]
    (tmp_path / "log.html").write_text("mine")
    refused = cli_here(*command, cwd=tmp_path)
    assert (refused.returncode, "--force" in refused.stderr, (tmp_path / "log.html").read_text()) == (2, True, "mine")
    assert cli_here(*command, "--force", cwd=tmp_path).returncode == 0
    assert "0.750" in (tmp_path / "log.html").read_text("utf-8")


def test_a_saved_rating_keeps_its_method(tmp_path):
    (tmp_path / "games.csv").write_text(MATCHES)
    saved = cli_here("rate", tmp_path / "games.csv", "--method", "copeland", "--json").stdout
    (tmp_path / "rated.json").write_text(saved, "utf-16")  # as PowerShell saves it
    assert "Rated by copeland" in text_of(tmp_path / "rated.json", tmp_path)
    assert "Rated by bradley-terry" in text_of(tmp_path / "games.csv", tmp_path)


def test_frames_and_results_are_taken_too(tmp_path):
    sources = [
        (pd.DataFrame({"episode": [0, 1], "reward": [0, 1], "path": "a", "ranking": 1}), "log"),
        (sparring.play("kuhn", "random", episodes=2), "log"),
        (sparring.eval("kuhn", "random", "mcts:2", tasks=2, opponent="random"), "evaluation"),
        (sparring.arena("kuhn", "random", "mcts:2", budget=4), "rating"),
        (sparring.audit("kuhn", "grpo", episodes=8, batches=4), "audit"),
    ]
    for source, kind in sources:
        assert sparring.report(source, out=tmp_path / "page.html", force=True).kind == kind


@pytest.mark.parametrize(
    ("name", "episodes", "turns"), [("tau-bench-airline.json", 16, 126), ("verifiers-wordle.jsonl", 15, 85)]
)
def test_other_tools_logs(tmp_path, name, episodes, turns):
    shown = viewed(text_of(reference_file(f"logs/{name}"), tmp_path))
    assert (len(shown), sum(len(episode["turns"]) for episode in shown)) == (episodes, turns)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("absent.csv", None, {}, "There is no file or folder"),
        (".", None, {}, "holds no run, comparison or arena"),
        ("log.csv", "episode,reward\n", {}, "log.csv.*no rows"),
        ("log.csv", "episode,reward\n1,lots\n", {}, "log.csv.*lots"),
        ("log.csv", "obs,act,reward\na,b,1\n", {}, "no column 'episode'"),
        ("notes.csv", "who,what\na,b\n", {}, "--column episode=NAME"),
        ("games.csv", MATCHES, {"out": "games.csv", "force": True}, "ends in .html"),
        ("saved.json", '{"sparring": "audit", "version": 1}', {}, "damaged audit: game"),
        ("saved.json", '{"sparring": "rating", "version": 2}', {}, "version"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, monkeypatch, name, content, options, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(SparringError, match=message):
        sparring.report(name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content] * bool(content)


def test_long_texts_and_episodes_cannot_swell_a_page(tmp_path):
    """Each "<" takes six bytes there."""
    rows = [{"episode": row // 250, "reward": 1, "response": f"{'<' * 5000}{row}"} for row in range(2500)]
    page = text_of(rows, tmp_path)
    assert len(page.encode()) < 10_000_000
    assert all(note in page for note in ("of 10 episodes", "first and last 100 turns", "Long texts are cut"))
    first = viewed(page)[0]
    assert first["turns"][-1]["reply"]["text"].endswith(str(int(first["episode"]) * 250 + 249))


def test_a_sample_follows_the_seed_and_keeps_the_whole_tables_advantages(tmp_path):
    steps = make_steps([[number] for number in range(401)])
    pages = [text_of(steps, tmp_path, seed=seed) for seed in (0, 0, 1)]
    assert pages[0] == pages[1] != pages[2]
    shown = {int(episode["episode"]): episode["advantages"][1] for episode in viewed(pages[0])}
    assert len(shown) == 300
    assert shown == {x: [pytest.approx((x - 200) * 401 / 400, rel=1e-5)] for x in shown}  # by RLOO


@pytest.mark.parametrize(
    ("move", "looping", "muted"), [("get a", 2, []), ("get a", 8, ["loop"]), ("call", 2, ["loop"])]
)
def test_loops_do_not_count_where_they_are_normal_play(tmp_path, move, looping, muted):
    steps = make_steps([[0] * (3 if number < looping else 1) for number in range(10)], action=[move] * 10)
    assert f'"muted":{json.dumps(muted)}' in text_of(steps, tmp_path)


def test_a_group_counts_once_in_an_interval(tmp_path):
    """The groups' means are 1, 2 and 6, with a standard error of sqrt(7/3). Student's factor is 4.3027."""
    steps = make_steps([[0], [2], [2], [2], [5], [7]], group=[0, 0, 1, 1, 2, 2])
    assert '3.000 <span class="note margin">± 6.572</span>' in text_of(steps, tmp_path)


def test_every_message_of_a_chat_is_on_the_page(tmp_path):
    said = [("system", "RULES"), ("user", "ASKED"), ("assistant", "TRIED"), ("system", "WARNED"), ("user", "AGAIN")]
    said += [("assistant", "DONE"), ("user", "LAST WORD")]
    chat = {"messages": [{"role": role, "content": text} for role, text in said], "reward": 1}
    [episode] = viewed(text_of([chat], tmp_path))
    assert [text for _, text in said if text not in json.dumps(episode["turns"])] == []


def test_a_page_gives_the_interval_that_eval_gives(tmp_path):
    page = text_of(make_steps([[1]] * 39), tmp_path)
    assert '1.000 <span class="note margin">[0.910, 1.000]</span>' in page  # Wilson's: 39 / (39 + 1.96 ** 2)


def test_the_headline_counts_the_tasks_that_were_not_passed(tmp_path):
    page = text_of(make_steps([[1]] * 3 + [[0]] * 9), tmp_path)
    facts = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert facts == {"Episodes": "12", "Groups": "1", "Turns": "12", "Passed": "3", "Not passed": "9"}
