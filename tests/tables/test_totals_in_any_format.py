"""A spreadsheet's total stays in whatever is made from it, and ids that look alike are pointed out."""

import io

import pandas as pd
import pytest

import sparring
from sparring.games.tasks.rows import read_rows

FORMS = {
    "frame": lambda frame, path: frame,
    "categories": lambda frame, path: frame.astype({frame.columns[0]: "category"}),
    "records": lambda frame, path: frame.to_dict("records"),
    "parquet": lambda frame, path: frame.to_parquet(file := path / "x.parquet") or file,
    "json": lambda frame, path: frame.to_json(file := path / "x.json") or file,
    "jsonl": lambda frame, path: frame.to_json(file := path / "x.jsonl", orient="records", lines=True) or file,
}


@pytest.fixture(params=FORMS)
def saved(request, tmp_path):
    return lambda rows: FORMS[request.param](pd.read_csv(io.StringIO(rows.replace("|", "\n"))), tmp_path)


def advantages(source):
    return sparring.credit(source, "grpo(scale=none)").steps["advantage"].tolist()


def test_a_total_is_no_episode(saved, caplog):
    assert advantages(saved("episode,reward|a,1|b,0|c,2|Total,3")) == [0, -1, 1]
    assert "Row 4 ('Total') is a summary" in caplog.text


def test_a_total_that_pandas_added_is_no_episode():
    frame = pd.DataFrame({"episode": [4, 5, 6], "reward": [1.0, 0.0, 2.0]})
    frame.loc["Total"] = frame.sum()
    assert advantages(frame) == [0, -1, 1]


def test_a_total_is_no_match(saved):
    rated = sparring.rate(saved("a,b,wins_a,wins_b|x,y,3,1|y,z,2,2|All,All,5,3"))
    assert {line.name for line in rated.ranking} == {"x", "y", "z"}


def test_a_total_is_no_task(saved):
    rows = read_rows(saved("prompt,answer|1 + 1,2|2 + 3,5|Total,7"), "prompt", ())
    assert [(row["prompt"], row["answer"]) for row in rows] == [("1 + 1", 2), ("2 + 3", 5)]


def test_a_row_that_is_only_named_like_a_summary_stays(saved):
    assert advantages(saved("episode,reward|a,1|b,0|sum,2")) == [0, -1, 1]
    assert advantages(saved("episode,agent,reward|0,Ann,1|0,Max,0|1,Ann,0|1,Max,1")) == [0.5, -0.5, -0.5, 0.5]


def test_a_last_observation_is_no_total(saved):
    assert advantages(saved("episode,observation,action,reward|0,7 and 5,hit,0|1,Total: 21,,1")) == [-0.5, 0.5]


def test_a_row_with_a_list_is_no_summary():
    rows = [{"episode": name, "reward": x, "legal": ["go"]} for name, x in [("a", 1), ("b", 2), ("total", 3)]]
    assert advantages(rows) == [-1, 0, 1]


@pytest.mark.parametrize("column", ["group", "agent", "policy"])
@pytest.mark.parametrize("other", ["My run", "my  run", "my run "])
def test_ids_that_look_alike_are_pointed_out(column, other, tmp_path, caplog):
    rows = [{"episode": 0, "reward": 1, column: "my run"}, {"episode": 1, "reward": 0, column: other}]
    assert any("differ only in case, spacing" in note for note in sparring.credit(rows, "grpo").notes)
    sparring.Steps(rows).write(tmp_path / "steps.parquet")
    sparring.Steps.read(tmp_path / "steps.parquet")
    assert "differ only in case, spacing" in caplog.text
