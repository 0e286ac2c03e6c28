"""Rejection sampling: which episodes `best-of-group` keeps, and that training on them is cloning."""

from math import ceil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Steps
from sparring.runs import Run
from tests.credit.tables import advantages, columns_of, random_rows, with_returns
from tests.helpers import make_steps

RETURNS, GROUPS = [[0.9], [1.16], [0.44], [0.3], [0.3], [0], [0.6]], "aaabbcc"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("best-of-group", [0, 1, 0, 1, 0, 0, 1]),
        ("best-of-group(keep=0.5)", [0, 1, 0, 0, 0, 0, 1]),
        ("best-of-group(keep=0.1)", [0, 1, 0, 0, 0, 0, 0]),
        ("best-of-group(min_return=0.6)", [0, 1, 0, 0, 0, 0, 1]),
        ("best-of-group(min_return=2)", [0] * 7),
        ("rejection-sampling", [0, 1, 0, 0, 0, 0, 0]),
    ],
)
def test_the_three_filters(spec, expected):
    columns = columns_of(spec, make_steps(RETURNS, group=GROUPS))
    assert columns["advantage"] == expected
    assert columns["token_mask"] == [[bool(kept)] for kept in expected]


def test_rounding_loses_no_success_and_adds_no_group_and_an_invalid_action_is_not_kept():
    assert advantages("rejection-sampling", make_steps([[0.1] * 10])) == [1] * 10
    assert sum(advantages("best-of-group(keep=0.28)", make_steps([[x] for x in range(25)], group=range(25)))) == 7
    retried = Steps({"episode": [0, 0, 1], "reward": [0, 1, 0], "invalid": [True, False, False]})
    assert advantages("best-of-group", retried) == [0, 1, 0]


@pytest.mark.parametrize("seed", range(8))
def test_against_a_plain_loop(seed):
    rows, kept = with_returns(random_rows(seed, groups=7)), set()
    for game, agent in {(row["game"], row["agent"]) for row in rows}:
        own = [row for row in rows if (row["game"], row["agent"]) == (game, agent)]
        ranked = sorted({(-row["R"], row["episode"], row["group"]) for row in own})
        bests = [x for x in ranked if x == next(y for y in ranked if y[2] == x[2])]
        kept |= {(group, episode, agent) for loss, episode, group in bests[: ceil(0.6 * len(bests))] if -loss >= 1}
    expected = [[(row["group"], row["episode"], row["agent"]) in kept] * len(row["tokens"]) for row in rows]
    assert columns_of("best-of-group(keep=0.6, min_return=1)", rows)["token_mask"] == expected


def test_the_loss_and_the_gradient_are_those_of_cloning_what_is_kept(tmp_path):
    settings = {"updates": 1, "evaluate.every": 0}
    sampled = sparring.train("rejection-sampling", out=tmp_path / "sampled", settings=settings)
    steps = Steps.read(Run(sampled.path).step_files()[0])
    kept = steps.take(steps["advantage"] == 1)
    assert 0 < len(np.unique(kept["episode"])) == kept["reward"].sum() <= 8
    clone = {"kind": "clone", "gradient_steps": 1, "batch_size": 0}
    recipe = {"game": "maze", "policy": "trainable-table", "data": kept, "learner": clone}
    cloned = sparring.train(recipe, out=tmp_path / "cloned", settings=settings)
    assert_allclose(*([run.metrics[name] for name in ("loss", "grad_norm")] for run in (sampled, cloned)))
