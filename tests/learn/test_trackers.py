import json
import sys

import pytest

import sparring
from sparring import SparringError

RECIPE = {"game": "kuhn", "policy": "trainable-table", "episodes": 8, "updates": 3, "evaluate": {"every": 2}}


def logged(history, key):
    return [(row["update"], pytest.approx(row[key])) for row in history if key in row]


def in_tensorboard(run, key):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(key)]


def in_wandb(run):
    """The rows of each start of the offline run, by its id."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows = {}
    for path in sorted(run.glob("wandb/**/offline-run-*/*.wandb")):
        log = path.read_bytes()[7:]  # a LevelDB log, short enough for one block, in which no record is split
        while log:
            end = 7 + int.from_bytes(log[4:6], "little")
            record, log = Record.FromString(log[7:end]), log[end:]
            if row := {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}:
                rows.setdefault(path.stem, []).append(row)
    return rows


def test_tensorboard_shows_each_row_once_though_it_joins_late_and_the_run_is_killed(tmp_path):
    def crash(row, updates):
        if row["update"] == 5:  # which is logged, but not saved
            raise MemoryError

    sparring.train(RECIPE, out=tmp_path)
    with pytest.raises(MemoryError):
        sparring.train(resume=tmp_path, settings={"track": "tensorboard", "updates": 7}, progress=crash)
    history = sparring.train(resume=tmp_path).history
    assert len(history) == 8
    for key in ("exploitability", "loss", "return/player_0"):
        assert in_tensorboard(tmp_path, key) == logged(history, key)


def test_wandb_gets_every_row_in_one_run(tmp_path, monkeypatch):
    folders = dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb  # only now, as it reads them

    try:
        sparring.train(RECIPE | {"track": "wandb"}, out=tmp_path / "run")
        history = sparring.train(resume=tmp_path / "run", settings={"updates": 5}).history
    finally:
        wandb.teardown()
    [rows] = in_wandb(tmp_path / "run").values()
    assert [(row["update"], row["loss"]) for row in rows if "loss" in row] == logged(history, "loss")


def test_a_missing_tracker_is_named_before_anything_is_replaced(tmp_path, monkeypatch):
    history = sparring.train(RECIPE, out=tmp_path).history
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SparringError, match=r"pip install '.\[wandb\]'"):
        sparring.train(RECIPE | {"track": "wandb"}, out=tmp_path, force=True)
    assert sparring.train(resume=tmp_path).history == history
