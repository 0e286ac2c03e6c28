import json

import numpy as np
import pytest
from safetensors.numpy import load

from tests.helpers import run_contents

TABLE = {"game": "kuhn", "policy": "trainable-table", "updates": 4, "episodes": 32, "group_size": 2, "graph": False}


def model_recipe(model, **policy):
    learner = {"estimator": "state-baseline", "learning_rate": 0.01, "invalid_penalty": 1}
    policy = {"kind": "hf", "model": str(model), "layers": 1, "max_new_tokens": 6, **policy}
    return TABLE | {"updates": 3, "episodes": 16, "policy": policy, "learner": learner, "evaluate": {"every": 0}}


def assert_rows_alike(ours, theirs):
    """The same actions and tokens, and the same numbers up to rounding."""
    assert len(ours) == len(theirs) > 0
    for our, their in zip(ours, theirs, strict=True):
        assert our.keys() == their.keys()
        for name, value in our.items():
            rounded = np.asarray(value).dtype.kind == "f"
            assert their[name] == (pytest.approx(value, abs=1e-4) if rounded else value), name


def assert_runs_alike(one, other):
    ours, theirs = run_contents(one), run_contents(other)
    assert_rows_alike(*([json.loads(line) for line in run["metrics"]] for run in (ours, theirs)))
    assert ours["steps"].keys() == theirs["steps"].keys()
    for name, rows in ours["steps"].items():
        assert_rows_alike(rows, theirs["steps"][name])
    assert ours["weights"].keys() == theirs["weights"].keys()
    for file in (name for name in ours["weights"] if "optimizer" not in name):
        other_weights = load(theirs["weights"][file])
        for name, weight in load(ours["weights"][file]).items():
            np.testing.assert_allclose(other_weights[name], weight, atol=1e-4)
