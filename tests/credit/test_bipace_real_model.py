import pytest

import sparring
from sparring import Steps
from sparring.credit import maths
from sparring.credit.estimator import pools
from tests.credit.tables import columns_of
from tests.helpers import REAL_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real model")]


def test_the_default_clusters_are_the_cells_of_the_maze(tmp_path):
    settings = {"learner.estimator": "bipace", "updates": 1, "evaluate.every": 0}
    run = sparring.train("maze-lm", out=tmp_path, settings=settings | {"policy.model": REAL_MODEL})
    steps = Steps.read(tmp_path / "steps/000001.parquet")
    same_cell, same_group = (maths.count(pool).tolist() for pool in (pools(steps, "observation"), pools(steps)))
    assert steps["cluster_size"].tolist() == same_cell
    assert all(cell < group for cell, group in zip(same_cell, same_group, strict=True))

    case, states = run.policy.hidden_states(steps, layer=-8)
    embedded = steps.with_columns({"embedding": states[case].tolist()})
    assert columns_of("bipace", embedded)["advantage"] == pytest.approx(columns_of("bipace", steps)["advantage"])
    assert columns_of("bipace(radius=0.1)", embedded)["cluster_size"] == same_group  # the paper's
