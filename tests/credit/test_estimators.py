import random
from statistics import fmean

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparring import SparringError, Steps, catalogue
from sparring.credit import GRPO, MARS, RoleBaseline, StateBaseline
from sparring.credit.estimator import estimate, groups_without_signal
from tests.helpers import make_steps, reference_cases

CENTRED = GRPO(scale="none")
VECTORS = {"mars": MARS, "grpo": GRPO, "grpo-trl": GRPO, "role-baseline": RoleBaseline}


def advantages(estimator, steps):
    return estimator(steps)["advantage"]


def random_rows(seed):
    draw = random.Random(seed)
    return [
        {
            "game": f"game{group % 2}",
            "group": group,
            "episode": episode,
            "agent": draw.choice("ab"),
            "turn": turn,
            "observation": draw.choice("uvwxyz"),
            "reward": draw.choice([0, 0, 1, -2.5]),
        }
        for group in range(3)
        for episode in range(draw.randint(1, 4))
        for turn in range(draw.randint(1, 6))
    ]


@pytest.mark.parametrize("name", VECTORS)
def test_reference_vectors(name):
    for case in reference_cases(f"credit/{name}"):
        assert_allclose(advantages(VECTORS[name](**case["params"]), Steps(case["steps"])), case["expected"], atol=1e-5)


def test_worked_examples():
    steps = make_steps([[0, 0, 4], [2], [0]])  # returns 4, 2, 0: mean 2, std 2
    assert_allclose(advantages(GRPO(), steps), [1, 1, 1, 0, -1], atol=1e-5)
    assert_allclose(advantages(MARS(gamma=0.5), steps), np.array([1, 2, 4, 2, 0]) - 1.8)
    assert_allclose(advantages(RoleBaseline(decay=0.5, gamma=0.5), steps), [1, 2, 4, 0, -2])


@pytest.mark.parametrize("seed", range(20))
def test_mars_and_state_baseline_match_a_plain_loop(seed):
    rows = random_rows(seed)

    def like(row, *keys):
        return [other for other in rows if all(other[key] == row[key] for key in keys)]

    for row in rows:
        later = [other["reward"] for other in like(row, "group", "episode", "agent") if other["turn"] >= row["turn"]]
        row["G"] = sum(0.9**t * reward for t, reward in enumerate(later))

    def elsewhere(row, *keys):
        return [other["G"] for other in like(row, *keys) if other not in like(row, "group", "episode")]

    mars = [row["G"] - fmean(other["G"] for other in like(row, "game", "agent")) for row in rows]
    pools = [elsewhere(row, "game", "agent", "observation") or elsewhere(row, "game", "agent") or [0] for row in rows]
    assert_allclose(advantages(MARS(gamma=0.9), Steps(rows)), mars, atol=1e-12)
    state = [row["G"] - fmean(pool) for row, pool in zip(rows, pools, strict=True)]
    assert_allclose(advantages(StateBaseline(gamma=0.9), Steps(rows)), state, atol=1e-12)


@pytest.mark.parametrize("estimator", [MARS(), GRPO(), StateBaseline()], ids=repr)
class TestProperties:
    @pytest.mark.parametrize("seed", range(5))
    def test_row_order_does_not_matter(self, estimator, seed):
        steps = Steps(random_rows(seed))
        order = np.random.default_rng(seed).permutation(len(steps))
        assert_allclose(advantages(estimator, steps.take(order)), advantages(estimator, steps)[order], atol=1e-9)

    @pytest.mark.parametrize("rewards", [[1] * 3, np.full(7, 0.7, np.float32), [0.1] * 3])
    def test_equal_returns_give_exactly_0(self, estimator, rewards):
        steps = Steps({"episode": range(len(rewards)), "reward": rewards, "observation": ["x"] * len(rewards)})
        assert not advantages(estimator, steps).any()

    @pytest.mark.parametrize("column", ["agent", "policy", "game"])
    def test_seats_policies_and_games_are_never_pooled(self, estimator, column):
        assert not advantages(estimator, make_steps([[1], [-1]] * 2, observation="xxxx", **{column: "abab"})).any()

    def test_a_failed_episode_is_missing_data(self, estimator):
        sound = make_steps([[1], [0]], observation="xx")
        broken = make_steps([[1], [0], [None]], observation="xxx", failed=[False, False, True])
        assert_allclose(advantages(estimator, broken), [*advantages(estimator, sound), 0])


def test_groups_are_compared_within_and_episodes_count_once():
    assert_allclose(advantages(CENTRED, make_steps([[11], [0], [10], [1]], group="baba")), [0.5, -0.5, -0.5, 0.5])
    assert_allclose(advantages(CENTRED, make_steps([[1], [0, 0, 0]])), [0.5, -0.5, -0.5, -0.5])


def test_a_group_of_one_gets_0_and_is_counted():
    steps = make_steps([[3], [1], [0]], group="abb")
    assert groups_without_signal(estimate(GRPO(), steps)) == 1
    assert advantages(GRPO(singleton="raw"), steps)[0] == pytest.approx(3, abs=1e-5)


def test_role_baseline_carries_over_between_calls_and_saves():
    first, restored = RoleBaseline(decay=0.5), RoleBaseline(decay=0.5)
    first(make_steps([[4], [-4]], agent="ab"))
    restored.load_state_dict(first.state_dict())
    assert_allclose(advantages(restored, make_steps([[0], [0]], agent="ba")), [2, -2])


def test_errors_name_their_cause():
    with pytest.raises(SparringError, match="no column 'observation'"):
        StateBaseline()(make_steps([[1]]))
    with pytest.raises(SparringError, match="finite number for each row"):
        estimate(lambda steps: {"advantage": [0.0]}, make_steps([[1], [2]]))
    with pytest.raises(SparringError, match="gamma: input should be less than or equal to 1"):
        catalogue.build("estimator", "mars(gamma=2)")
