import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparring import SparringError, Steps

ROWS = [
    {"episode": 0, "reward": 0.5, "action": "4", "response": '=1+1, "é"\nmore', "tokens": [1, 2], "mine": True},
    {"episode": 1, "reward": -1.0, "action": "07", "response": "'-quoted", "tokens": [], "mine": None},
]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_a_table_comes_back_as_it_was_written(tmp_path, suffix):
    path = tmp_path / f"steps.{suffix}"
    Steps(ROWS).write(path)
    with pytest.raises(SparringError, match="--force"):
        Steps(ROWS[:1]).write(path)
    assert Steps.read(path).rows() == ROWS


def test_a_csv_cell_is_not_a_formula(tmp_path):
    Steps(ROWS).write(tmp_path / "steps.csv")
    assert "\"'=1+1" in (tmp_path / "steps.csv").read_text()


def test_parquet_carries_its_version(tmp_path):
    Steps(ROWS).write(path := tmp_path / "steps.parquet")
    assert pq.read_schema(path).metadata[b"sparring.version"] == b"1"
    pq.write_table(pa.Table.from_pylist(ROWS).replace_schema_metadata({"sparring.version": "3"}), path)
    with pytest.raises(SparringError, match="format version 3"):
        Steps.read(path)


def test_ids_number_keys_by_first_appearance():
    tokens = [[9], [1, 2], [12], [1, 2], [], [1], [1, 2]]
    steps = Steps({"episode": list("xbabaab"), "reward": [0] * 7, "tokens": tokens}).take(np.arange(1, 7))
    assert steps.ids("tokens").tolist() == [0, 1, 0, 2, 3, 0]
    assert steps.ids("group", "episode").tolist() == [0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"episode": [0, 1], "reward": [0, float("nan")]}, "Row 2 has the reward nan"),
        ({"episode": [0, 1], "reward": [float("inf"), 0]}, "Row 1 has the reward inf"),
        ({"episode": [0], "reward": ["good"]}, "'reward' must hold numbers"),
        ({"episode": [0], "score": [1]}, "no column 'reward'"),
        ({"episode": [0, 1, 0], "turn": [0, 0, 0], "reward": [0, 0, 0]}, "Rows 1 and 3"),
    ],
)
def test_a_bad_table_names_its_fault(columns, message):
    with pytest.raises(SparringError, match=message):
        Steps(columns)


@pytest.mark.parametrize("seed", range(30))
def test_ids_match_a_dict_however_the_keys_are_spread(seed):
    draw = np.random.default_rng(seed)
    episode = draw.integers(-20, 20, 50) * draw.choice([1, 7, 2**57])
    group = episode // 2 if seed % 2 else draw.integers(0, 30, 50)
    seen = {}
    expected = [seen.setdefault(key, len(seen)) for key in zip(group, episode, strict=True)]
    assert Steps({"group": group, "episode": episode, "reward": [0] * 50}).trajectories().tolist() == expected
