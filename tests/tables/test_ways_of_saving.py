"""One table, saved in the ordinary ways, is the same to `credit` and to a task."""

import csv
import io
import itertools
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparring
from sparring import SparringError, Steps, Task
from sparring.games.classic.solo import AGENT
from sparring.tables.importers import read_log
from tests.helpers import cli_here

CENTRED = "grpo(scale=none)"
LOG = [
    ["group", "episode", "action", "reward"],
    ["add", "1", "4, or so", "1.5"],
    ["add", "2", "5; no", "0.25"],
    ["sum", "3", "b|a", "-0.5"],
    ["sum", "4", "total", "0.75"],
]
TASKS = [["prompt", "answer"], ["Half of 1, please; now", "0.5"], ["Total", "12.25"], ["Two | one", "2"]]
TITLES = [[], [["Run 3, March; all tasks"], []], [["Exported by", "Ann"], ["Game", "kuhn"], []], [["Results", ""]]]
LOG_TOTALS = [[], [["Total", "", "", "2.0"]], [[], ["GRAND TOTAL:", "10", "", "2"], ["Average", "", "", "0.5"]]]
TASK_TOTALS = [[], [["total", "14.75"]], [[], ["Mean (3 rows)", "4.92"], [], ["Source: our own"]]]
MARKS = [(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ",")]


def ways(path, table, totals):
    """Writes each in turn."""
    for (separator, mark), title, total, case in itertools.product(MARKS, TITLES, totals, (str.lower, str.upper)):
        rows = [*title, [*map(case, table[0])], *table[1:], *total]
        text = io.StringIO()
        marked = [[re.sub(r"^(-?\d+)\.(\d+)$", rf"\1{mark}\2", cell) for cell in row] for row in rows]
        csv.writer(text, delimiter=separator).writerows(marked)
        path.write_text(text.getvalue(), newline="")
        yield text.getvalue()


def rows_of(data):
    seen = []
    task = Task(data, lambda row: seen.append(row) or 0)
    for seed in range(task.task_count):
        task.start(seed).step({AGENT: ""})
    return seen


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_credit_is_the_same_however_the_file_was_saved(tmp_path):
    for text in ways(path := tmp_path / "log.csv", LOG, LOG_TOTALS):
        steps = sparring.credit(path, CENTRED).steps
        assert steps["advantage"].tolist() == [0.625, -0.625, -0.625, 0.625], text
        assert steps["action"].tolist() == [row[2] for row in LOG[1:]], text


def test_a_tasks_rows_are_the_same_however_the_file_was_saved(tmp_path):
    for text in ways(path := tmp_path / "tasks.csv", TASKS, TASK_TOTALS):
        assert [[*row.values()] for row in rows_of(path)] == TASKS[1:], text


@pytest.mark.parametrize(
    ("text", "first_cells"),
    [
        ("model;math;code\nA;81,5;62,25\nB;45,0;70,5\nC;66,75;5,5\n", ["A", "B", "C"]),
        ("LLM;acc, %;size, B\nA;81,5;62,25\nB;45,0;70,5\n", ["A", "B"]),
        ("model,math,code,law\nash,80,70\nbirch,60,50,40\ncedar,30", ["ash", "birch", "cedar"]),
        ('pid,obs,reward\n0,"a | b | c\nd | e | f\ng | h | i",1\n', [0]),
        ("name,x\na,1\nname,x\nb,2\n", ["a", "b"]),
        ("name,x\nTotal,3\na,1\nb,2\n", ["a", "b"]),
        ("name,x\na,1\na,2\na Total,3\nb,4\nb,4\nSubtotal,8\nc,1\nc,1\nc,1\nSumme,14\n", list("aabbccc")),
        ("name,x\na,50%\nb,25%\nAverage,37.5%\n", ["a", "b"]),
        ("name,says\na,hi\nb,ho\nTotal\n", ["a", "b"]),
        ("name,says\na,hi\nb,ho\nTotal,2\n", ["a", "b"]),
        ("name,says,x\na,hi,1\nb,ho,2\nTotal,ha,3\n", ["a", "b", "Total"]),
        ("name,x\na,1\nb,2\nTotal,7\n", ["a", "b", "Total"]),
        ("name,x\na,1\nb,2\nsum,3\nsum,0\n", ["a", "b", "sum", "sum"]),
        ("name,x\na,1\nb,2\nSum 1 2,3\n", ["a", "b", "Sum 1 2"]),
        ("name,says,x\na,hi,1\nsum,ho,2\nb,ha,2\nsum,,3\n", ["a", "sum", "b", "sum"]),
        ("name,says\na,hi\nCount these,\nb,x\nc,y\nd,z\n", ["a", "Count these", "b", "c", "d"]),
        ("name,says,x\na,hi,1\na,ho,2\nTotal,,3\nb,x,1\nb,y,1\nb,z,1\nTotal,,3\n", list("aabbb")),
        ('id,reward,says\n0,1,"one\nepisode;turn\ntwo"\n', [0]),
        ("name,x\na,1\nb,\n\nc,\n", ["a", "b", "c"]),
    ],
)
def test_which_rows_a_table_has(saved, text, first_cells):
    assert read_log(saved(text)).column(0).to_pylist() == first_cells


def test_cells_that_were_left_off_are_missing(saved):
    assert read_log(saved("m,x,y\na,1\nb,2,3\n")).to_pydict() == {"m": ["a", "b"], "x": [1, 2], "y": [None, 3]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,x,y\na,1,1\nb,2,2\nTotal,,9\n", r"Line 4 \('Total'\) looks like a summary"),
        ("prompt,answer\nfirst line\nsecond line,4\n", "line 2 has 1.*line break"),
        ("LLM,math\nA,81,5\nB,45,0\n", "line 2 has 3"),
        (",2023,2024\nA,81,5,3\nB,45,0,2\n", "line 2 has 4"),
    ],
)
def test_a_doubtful_row_is_named(saved, text, message):
    with pytest.raises(SparringError, match=message):
        read_log(saved(text))


def test_the_user_is_told_what_became_of_a_row_called_total(saved):
    def told(total):
        path = saved(f"episode,reward\na,1\nb,2\nTotal,{total}\n")
        return cli_here("credit", path, "--method", "grpo").stderr

    assert "Line 4 ('Total') is a summary" in told(3)
    assert "Line 4 ('Total') does not sum up" in told(7)


def test_commas_in_a_tasks_fields_are_changed_only_where_they_are_the_decimal_mark(saved, caplog):
    assert rows_of(saved('prompt,gold\na,"1,234"\nb,7\n'))[0]["gold"] == "1,234"
    assert not caplog.text
    assert rows_of(saved('prompt,gold\na,"1,2"\n'))[0]["gold"] == "1,2"
    assert [row["gold"] for row in rows_of(saved("prompt;gold\na;0,5\nb;Paris\n"))] == ["0,5", "Paris"]
    assert caplog.text.count("'gold' keeps its commas") == 2
    with pytest.raises(SparringError, match=r"could be 1250 or 1\.25"):
        rows_of(saved("prompt;gold\na;1,250\n"))


def test_a_logs_own_columns_are_found_in_any_case_and_its_text_stays_text(saved):
    steps = Steps.read(saved("Task ID,PROMPT,Completion,Reward\n7,a,4.50,1\n7,b,1e3,0\n"))
    assert (steps["group"].tolist(), steps["response"].tolist()) == ([7, 7], ["4.50", "1e3"])


@pytest.mark.parametrize("slip", ["CAFÉ", " café", "café.", "cafe\N{COMBINING ACUTE ACCENT}"])
def test_ids_that_differ_by_a_slip_are_pointed_out(slip):
    rows = [{"group": name, "episode": 0, "reward": 0} for name in ("café", "tea", slip)]
    assert f"group 'café' and the group {slip!r}" in sparring.credit(rows, CENTRED).notes[0]


def test_no_name_or_cell_is_written_as_a_formula(tmp_path):
    columns = {"episode": [0, 1], "reward": [1, -1], "=1+1": ["=2+2", " =3+3"], "@n": [1, 2]}
    Steps(columns).write(path := tmp_path / "out.csv")
    cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith(("=", "@"))]
    assert Steps.read(path).arrow.to_pydict() == columns


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_nested_field_is_found_whatever_its_neighbours_hold(tmp_path, suffix):
    infos = [{"score": 1.0, "answer": 7}, {"score": 0, "answer": "4b"}]
    frame, path = pd.DataFrame({"episode": [0, 1], "info": infos}), tmp_path / f"log.{suffix}"
    frame.to_csv(path) if suffix == "csv" else frame.to_json(path, orient="records", lines=True)
    for source in (path, frame):
        steps = sparring.credit(source, CENTRED, columns={"reward": "info.score"}).steps
        assert (steps["advantage"].tolist(), steps["info"].tolist()) == ([0.5, -0.5], infos)


def test_a_frames_fields_reach_the_reward_as_they_are():
    golds, metas = [7, "4b", [1, 2], 10**22, "007", True], [{"a": 1}, {"b": [1, "x"]}, "none", None, {}, {"a": 2.0}]
    rows = [{"prompt": "q", "gold": gold, "meta": meta} for gold, meta in zip(golds, metas, strict=True)]
    frame = pd.DataFrame(rows)
    assert json.dumps(rows_of(frame)) == json.dumps(rows_of(frame.to_dict("list"))) == json.dumps(rows)


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number, reward in ((10, 0.5), (9, 1)):
        table = pa.table({"episode": [number], "prompt": [f"q{number}"], "reward": [reward]})
        pq.write_table(table, folder / f"train-{number}.parquet")
    (folder / "README.md").write_text("Ours.")
    return folder


def test_shards_are_one_table_as_a_folder_a_pattern_or_a_list(shards):
    files = [shards / "train-9.parquet", shards / "train-10.parquet"]
    for source in (shards, f"{shards}/*.parquet", files, [*map(str, files)]):
        assert sparring.credit(source, CENTRED).steps["advantage"].tolist() == [0.25, -0.25]
        assert [row["prompt"] for row in rows_of(source)] == ["q9", "q10"]
    assert "Episodes: 2" in cli_here("credit", *files, "--method", "grpo").stdout


def test_shards_that_may_not_belong_together_are_refused(shards):
    with pytest.raises(SparringError, match="No file of a table matches"):
        rows_of(f"{shards}/valid*.parquet")
    with pytest.raises(SparringError, match=r"absent\.parquet: No such file"):
        rows_of(["absent.parquet"])
    with pytest.raises(SparringError, match="named twice"):
        rows_of([shards, shards / "train-9.parquet"])
    (shards / "test-9.parquet").write_bytes((shards / "train-9.parquet").read_bytes())
    with pytest.raises(SparringError, match="differ in format or split"):
        rows_of(shards)
    with pytest.raises(SparringError, match="episode 9 is in both"):
        sparring.credit(f"{shards}/*.parquet", CENTRED)


def test_prompts_that_end_in_a_files_name_are_prompts():
    prompts = ["Fix package.json", "Sum up a/b.csv"]
    assert [row["prompt"] for row in rows_of(prompts)] == prompts
