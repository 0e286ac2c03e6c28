"""Worked examples and reductions for the episode-level estimators."""

from math import exp, sqrt

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparring.core import registry
from sparring.credit.estimator import estimate, groups_without_signal
from tests.credit.tables import advantages, random_rows, with_returns
from tests.helpers import make_steps

SPREAD = [[0, 0, 4], [2], [0]]  # returns 4, 2, 0: mean 2, std 2
ONE_IN_FOUR = [[1], [0], [0], [0]]  # mean 0.25, std 0.5


@pytest.mark.parametrize(
    ("spec", "episodes", "columns", "expected"),
    [
        ("reinforce(gamma=0.5)", SPREAD, {}, [1, 2, 4, 2, 0]),
        ("reinforce-pp", [[1, 1], [0]], {}, [1, 0, -1]),
        ("grpo", SPREAD, {}, [1, 1, 1, 0, -1]),
        ("grpo", [[100], [0]], {}, [sqrt(0.5), -sqrt(0.5)]),
        ("grpo(scale=batch)", [[0], [2], [4], [6]], {"group": "aabb"}, np.array([-1, 1, -1, 1]) / sqrt(20 / 3)),
        ("grpo(singleton=raw)", [[3]], {}, [3]),
        ("dr-grpo", [[11], [0], [10], [1]], {"group": "baba"}, [0.5, -0.5, -0.5, 0.5]),
        ("dr-grpo", [[1], [0, 0, 0]], {}, [0.5, -0.5, -0.5, -0.5]),
        ("reinforce-pp-baseline", [[1], [0, 0, 0]], {}, [1.5, -0.5, -0.5, -0.5]),
        ("rloo", ONE_IN_FOUR, {}, [1, -1 / 3, -1 / 3, -1 / 3]),
        ("opo", [[1], [0, 0, 0]], {}, [0.75, -0.25, -0.25, -0.25]),
        ("opo", [[1], [0]], {"tokens": [[7] * 3, [7]]}, [0.25, -0.75]),
        ("grpo-passk", SPREAD, {}, [1, 1, 1, 0, 0]),
        ("grpo-passk", [[1], [1], [0]], {}, [0, 0, 0]),
        ("remax", [[1, 2]], {"greedy_return": [0.5]}, [2.5, 1.5]),
        ("qae", ONE_IN_FOUR, {}, [2, 0, 0, 0]),
        ("qae", [[1], [1], [1], [0]], {}, [0, 0, 0, -2]),
        ("qae(interpolation=linear)", [[0]] * 3 + [[1]] * 5, {}, np.array([-0.8] * 3 + [0.2] * 5) / sqrt(15 / 56)),
        ("canon(alpha=0.5)", [[0, 4], [1]], {}, [1, 1, -1]),
        ("canon(metric=entropy, alpha=0.5)", [[4], [1]], {"entropy": [0.1, 0.9]}, [1, -1]),
        ("mapo", ONE_IN_FOUR, {}, [1.874995, *[-0.624998] * 3]),
        ("aapo", [[1], [1], [1]], {"ref_return": [0, 0.9, 2]}, [0.28, 0.1, -0.2]),
        ("a-grae", ONE_IN_FOUR, {}, np.array([0.75 / 4, *[-0.25] * 3]) * (0.5 + sqrt(0.75))),
        ("adora", [[1], [0, 0]], {}, np.array([0.1, -0.1, -0.1]) * sqrt(0.5)),
        ("adora", [[0, 1], [0]], {}, np.array([1, 1, -1]) * sqrt(0.5)),
        ("rapo", [[1], [0], [1], [1]], {"group": "aabb"}, [2, -2, 0, 0]),
        ("public-baseline", [[3], [1]], {"agent": "ab"}, [1, -1]),
        ("public-baseline(teams={a=1, c=1})", [[3], [9], [1]], {"agent": "abc"}, [1, 0, -1]),
        ("role-baseline(decay=0.5, gamma=0.5)", SPREAD, {}, [1, 2, 4, 0, -2]),
        ("staged", ONE_IN_FOUR, {"prefix": "aabb"}, [0.625, -0.375, -0.125, -0.125]),
        ("staged(baseline=optimistic)", ONE_IN_FOUR, {"prefix": "aabb"}, [0.5, -0.5, 0, 0]),
        ("staged(baseline=pessimistic)", ONE_IN_FOUR, {"prefix": "abbb"}, [0.375, *[-0.125] * 3]),
        ("capo", ONE_IN_FOUR, {"progress": [0.19] * 4}, [1.5, 0, 0, 0]),
        ("capo(estimator=rloo)", [[1], [0]], {"progress": [0.2] * 2}, [1, -1]),
    ],
)
def test_worked_examples(spec, episodes, columns, expected):
    assert_allclose(advantages(spec, make_steps(episodes, **columns)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "simpler"),
    [
        ("aapo", "grpo(eps=1e-4)"),
        ("adora(weight=1)", "grpo"),
        ("staged", "dr-grpo"),
        ("public-baseline(teams={a=1, b=2})", "dr-grpo"),
    ],
)
def test_reductions(spec, simpler):
    rows = [row | {"ref_return": row["R"], "prefix": "same"} for row in with_returns(random_rows(0))]
    assert_allclose(advantages(spec, rows), advantages(simpler, rows), atol=1e-9)


def test_reductions_in_an_even_group():
    steps = make_steps([[0, 1], [0], [0, 0, 1], [0]])
    assert_allclose(advantages("canon(mu=0.5)", steps), advantages("dr-grpo", steps))
    assert_allclose(advantages("mapo", steps), advantages("grpo", steps))
    assert_allclose(advantages("ha-dw(weight=1)", steps), advantages("grpo", steps))


def test_a_group_of_one_gets_0_and_is_counted():
    steps = make_steps([[3], [1], [0]], group="abb")
    assert groups_without_signal(estimate(registry.build("estimator", "grpo"), steps)) == 1


def carried_over(spec, *earlier):
    first, restored = registry.build("estimator", spec), registry.build("estimator", spec)
    for steps in earlier:
        first(steps)
    restored.load_state_dict(first.state_dict())
    return restored


@pytest.mark.parametrize("spec", ["role-baseline(decay=0.5)", "capo(estimator=role-baseline(decay=0.5))"])
def test_role_baseline_carries_over_between_calls_and_saves(spec):
    restored = carried_over(spec, make_steps([[4], [-4]], agent="ab", progress=[1, 1]))
    assert_allclose(advantages(restored, make_steps([[0], [0]], agent="ba", progress=[1, 1])), [2, -2])


def test_the_anchor_of_ha_dw_is_the_mean_of_the_last_batches():
    restored = carried_over("ha-dw(window=2)", *(make_steps([[x], [x]]) for x in (0, 1, 0.5)))
    expected = [1.3 * 1.5 * exp(0.5), *[-1.3 * 0.5 * exp(-0.5)] * 3]  # the task is 0.5 harder than the anchor
    assert_allclose(advantages(restored, make_steps(ONE_IN_FOUR)), expected, atol=1e-5)
