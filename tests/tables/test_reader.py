"""Files as people save them read the same as clean ones, or give a message."""

import json
import math

import pyarrow as pa
import pytest

from sparring import SparringError, Steps
from sparring.tables import io
from sparring.tables.importers import read_log

CSV = 'episode,turn,action,reward,failed\n007,0,"a, é",0.5,false\n007,1,4,-1.25,false\n7,0,04,1500,true\n'
SEMICOLONS = "episode;turn;action;reward;failed\n007;0;a, é;0,5;false\n007;1;4;-1,25;false\n7;0;04;1500;true\n"
ROWS = [
    {"episode": "007", "turn": 0, "action": "a, é", "reward": 0.5, "failed": False},
    {"episode": "007", "turn": 1, "action": "4", "reward": -1.25, "failed": False},
    {"episode": "7", "turn": 0, "action": "04", "reward": 1500, "failed": True},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}

SAME = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "windows.CSV": CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "thousands.csv": "sep=;\n" + SEMICOLONS.replace("1500", "1.500,0"),
    "typeset.csv": SEMICOLONS.replace("1500", "1\N{NO-BREAK SPACE}500").replace("-", "\N{MINUS SIGN}"),
    "header.csv": CSV.replace("episode,turn", " Episode ,TURN"),
    "title.csv": "Run 3,,,,\nGame,kuhn\n\n" + CSV.replace("\n7,", "\n,,,,\n  \n7,") + "\n\n",
    "spaced.csv": CSV.replace(",", ", ").replace("a,  é", "a, é"),
    "trailing.csv": CSV.replace("\n", ",\n"),
    "flags.csv": CSV.replace("false", "No", 1).replace("false", "0").replace("true", " YES"),
    "padded-id.csv": CSV.replace("007,1", "007 ,1"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "lines.jsonl": LINES.replace("\n", "\r\n \n"),
    "lines.json": LINES,
    "as-text.jsonl": LINES.replace("0.5", '"0.5"').replace("true", '"yes"').replace("reward", "Reward"),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"run": 3, "steps": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(column)) for name, column in COLUMNS.items()}),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_rows(saved, name):
    assert Steps.read(saved(name, SAME[name])).rows() == ROWS


BAD = [
    ("nan.csv", CSV.replace("-1.25", "NaN"), "Row 2 has the reward nan"),
    ("nan.jsonl", LINES.replace("-1.25", "NaN"), "Row 2 has the reward nan"),
    ("gap.csv", CSV.replace("-1.25", "n/a"), "Row 2 has no reward"),
    ("word.csv", SEMICOLONS.replace("-1,25", "#DIV/0!"), "Row 2 has the reward '#DIV/0!'"),
    ("list.jsonl", '{"episode": 0, "reward": [1]}', "'reward' must hold numbers"),
    ("flag.csv", CSV.replace("true", "maybe"), "Row 3 has 'maybe' in the column 'failed'"),
    ("twice.csv", CSV.replace("007,1", "007,0"), "Rows 1 and 2 have the same episode, agent and turn"),
    ("merged.csv", CSV.replace("007,1", ",1"), "Row 2 has no episode"),
    ("score.csv", CSV.replace("reward", "Score"), "no column 'reward'.*--column reward=Score"),
    ("two.csv", CSV.replace("turn", "reward"), "two columns named 'reward'"),
    ("alike.csv", CSV.replace("turn", "REWARD").replace("reward", "Reward"), "'REWARD' and 'Reward'"),
    ("point.csv", "episode;reward\n0;1\n1;1.250\n", "Row 2 has the reward '1.250', which could be 1.25 or 1250"),
    ("comma.csv", 'episode,reward\n0,"1,250"\n', "could be 1250 or 1.25"),
    ("both.csv", "episode;reward\n0;0,5\n1;0,5\n2;0.5\n", "Row 3 .* same decimal mark"),
    ("wide.csv", "episode,reward\n0,1\n1,0,5\n", "line 3 has 3"),
    ("cut.csv", CSV[:-9], "line 4 has 4.*cut off"),
    ("cut-quote.csv", 'episode,reward,action\n0,1,a\n1,1,"two\nli', "line 3 .*cut off"),
    ("cut.jsonl", LINES[:-9], "cut off: it ends on line 3"),
    ("cut.json", json.dumps(ROWS, indent=1)[:-2], "cut off: it ends on line 22"),
    ("cut-letter.csv", CSV.encode().partition(b"\xa9")[0], "cut off on line 2"),
    ("cut.parquet", b"PAR1\x15\x04\x15\x10", "cut off"),
    ("broken.jsonl", LINES.replace("false}", "false", 1), "starts on line 1"),
    ("key.jsonl", LINES + '{"reward": 0, "reward": 1}', "line 4 .*'reward' twice"),
    ("deep.json", "[" * 100_000, "over 40 levels of nesting"),
    ("scalars.json", "[1, 2]", "Row 1 is not an object"),
    ("lists.json", json.dumps({"train": ROWS, "test": ROWS[:1]}), "'train' or 'test'"),
    ("latin.csv", CSV.encode("cp1252"), "line 2, is not UTF-8"),
    ("empty.csv", "\n", "empty"),
    ("book.xlsx", "", "Cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[0] for case in BAD])
def test_a_bad_file_names_itself_and_its_fault(saved, name, content, message):
    with pytest.raises(SparringError, match=f"{name}.*{message}|{message}.*{name}"):
        Steps.read(saved(name, content))


def test_other_columns_show_the_decimal_mark(saved):
    assert Steps.read(saved("a.csv", "episode;reward;value\n0;1,250;0,5\n"))["reward"] == [1.25]
    assert Steps.read(saved("b.csv", "episode;reward;value\n0;1.250;0.5\n"))["reward"] == [1.25]


def test_unknown_columns_change_type_only_when_nothing_is_lost(saved):
    kept = {
        "Zip Code": ["01", "2"],
        "version": ["1.1", "1.10"],
        "square": ["1,2", "0,1"],
        "day": ["2024-01-02", "2024-01-03"],
        "hash": ["1" * 20, "2"],
        "answer": ["no", "NA"],
        "round": ["final", "2"],
    }
    typed = {"n": ["1", "-2"], "x": ["1e-3", ""], "ok": ["TRUE", "false"], "list": ["[1]", "[]"]}
    columns = kept | typed
    text = "\n".join(",".join(f'"{cell}"' for cell in row) for row in [columns, *zip(*columns.values(), strict=True)])
    expected = kept | {"n": [1, -2], "x": [0.001, None], "ok": [True, False], "list": [[1], []]}
    assert read_log(saved("a.csv", text)).to_pydict() == expected


def test_a_table_without_any_of_our_names_is_found_below_its_title(saved):
    path = saved("votes.csv", "Votes, first round\n\n;left;right;margin\n0;a;b;0,5\n")
    assert read_log(path).to_pylist() == [{"column_1": 0, "left": "a", "right": "b", "margin": 0.5}]


def test_json_that_arrow_cannot_type_is_kept(saved):
    path = saved("a.jsonl", '{"a": 1, "b": {}, "c": "\\ud83d"}\n{"a": ["x"], "d": 100000000000000000000}')
    expected = {"a": [1, ["x"]], "b": [{}, None], "c": ["?", None], "d": [None, "100000000000000000000"]}
    assert read_log(path).to_pydict() == expected


def test_mapped_columns_are_copied_from_the_cells_as_written(saved):
    path = saved("a.csv", "Run Id,move,won,reward\n1.10,4,yes,9\n1.2,5,no,9\n")
    rows = Steps.read(path, {"episode": "run id", "action": "move", "reward": "won"}).rows()
    ours = {"episode": "1.10", "action": "4", "reward": 1, "original_reward": 9, "won": "yes"}
    assert ours.items() <= rows[0].items()


def test_a_mapping_takes_fields_sums_and_row_numbers():
    rows = [{"a": 1, "info": {"b": 4.0}}, {"a": 2, "info": {"b": math.nan}}, {"a": None, "info": None}]
    table = read_log(rows, {"episode": "row_number", "reward": "a + -0.5*info.b"})
    assert table.select(["episode", "reward"]).to_pydict() == {"episode": [1, 2, 3], "reward": [-1, 2, None]}
    with pytest.raises(SparringError, match=r"--column reward=info.c.*Did you mean 'info.b'"):
        read_log(rows, {"reward": "info.c"})


def test_a_bad_cell_is_an_error_only_in_a_column_that_is_needed(saved):
    path = saved("a.csv", "episode,reward,Embedding\n0,1,[1]\n1,1,[1 2]\n")
    assert read_log(path)["embedding"].to_pylist() == ["[1]", "[1 2]"]
    with pytest.raises(SparringError, match=r"Row 2 has '\[1 2\]' in the column 'embedding'"):
        read_log(path, needs=["embedding"])


def test_string_views_and_categories_can_be_sliced():
    table = pa.table(
        {"episode": pa.array(["a", "b"], pa.string_view()), "reward": pa.array(["1", "2"]).dictionary_encode()}
    )
    assert Steps(read_log(table)).take([1]).rows() == [{"episode": "b", "reward": 2}]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "json", "csv", "tsv"])
def test_awkward_values_come_back_as_they_were_written(tmp_path, suffix):
    columns = {
        "episode": ["1", "2", "3"],
        "agent": [0, 1, 0],
        "reward": [1.234, -2.0, 1.0],
        "observation": ["", " a\r\nb\t", None],
        "action": [[1e-05, 1.0], [-0.5], None],
        "response": ["x" * 200_000, "'", '"'],
        "token_advantages": [[0.5], None, []],
        "branch_values": [[None, 1.0], [None], None],
        "messages": [[{"role": "user", "content": "=é"}], [], None],
        "own list": [[1.5], None, []],
        "digits": ["1", "2", None],
        "square": ["1,2", "0,1", "2,2"],
        "like json": ["[4]", "[5]", "[6]"],
        "Reward": ["true", "false", "true"],
        "day": ["2024-01-02", "2024-01-02 10:00:00", None],
        "nothing": [None, None, None],
    }
    Steps(columns).write(path := tmp_path / f"steps.{suffix}")
    assert Steps.read(path).arrow.to_pydict() == columns


@pytest.mark.parametrize("prompt", [[], ["Why?"], ["Be brief.", "Why?"]])
def test_a_single_preference_pair_is_one_row(prompt, tmp_path):
    pair = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    pair |= {"prompt": [{"role": "user", "content": text} for text in prompt]} if prompt else {}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair) + "\n")
    assert io.load(tmp_path / "pairs.jsonl").table.to_pylist() == [pair]


def test_a_flag_that_holds_lists_is_refused_by_name():
    with pytest.raises(SparringError, match=r"in the column 'trained'\. Write true or false"):
        Steps({"episode": [0], "reward": [1.0], "trained": [[1, 0]]}).flag("trained")
