"""Logs as pandas writes them."""

import pandas as pd
import pytest

import sparring
from sparring import SparringError
from sparring.games import Box
from tests.networks.toys import recipe

LOG = pd.DataFrame({"day": [1, 1, 2], "x": [0.5, 1.5, 2.5], "y": [3, 4, 5], "dial": [0.25, -1, 2], "gain": [0, 1, 0]})
COLUMNS = {"episode": "day", "features": "x,y", "action": "dial", "reward": "gain"}
WRITERS = {"csv": "to_csv", "json": "to_json", "parquet": "to_parquet"}


def train(tmp_path, log, suffix="csv", **columns):
    path = tmp_path / f"log.{suffix}"
    getattr(log, WRITERS[suffix])(path, **({"orient": "records"} if suffix == "json" else {}))
    table = recipe(None, "iql(gradient_steps=1)", data=str(path), updates=1)
    return sparring.train(table, out=tmp_path / "run", columns=COLUMNS | columns)


@pytest.mark.parametrize("suffix", WRITERS)
def test_single_numbers_with_fractions_are_continuous_actions(tmp_path, suffix):
    assert train(tmp_path, LOG, suffix).policy.layout.box == Box([-1], [2])


def test_whole_numbers_are_listed_actions(tmp_path):
    assert train(tmp_path, LOG, action="y").policy.layout.actions == ("3", "4", "5")


def test_several_columns_make_one_list():
    columns = COLUMNS | {"next_features": "later,"}
    rows = sparring.Steps.read(LOG.assign(later=[None, 7, None]), columns).rows()
    assert [row["features"] for row in rows] == [[0.5, 3], [1.5, 4], [2.5, 5]]
    assert [row["next_features"] for row in rows] == [None, [7], None]


@pytest.mark.parametrize(
    ("y", "features", "message"),
    [
        ([3, None, 5], "x,y", "Row 2 has a value in 'features' that is not a finite number"),
        ([3, 4, "five"], "x,y", "Row 3 has the y 'five'"),
        ([3, 4, 5], "x,z", "column 'z'"),
    ],
)
def test_a_feature_that_is_not_there_is_named(tmp_path, y, features, message):
    with pytest.raises(SparringError, match=message):
        train(tmp_path, LOG.assign(y=y), features=features)
