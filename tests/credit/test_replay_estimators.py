"""The estimators that go with replay: r3, signed and digirl."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.credit.tables import advantages, columns_of
from tests.helpers import make_steps

ENTROPIES = [[2, 0, 0, 0, 0], [1.5, 1, 0.5, 0, 0], [1, 1, 1, 1, 1]]


def replies(entropies, returns=None, **columns):
    """One reply in each episode. By default each has failed, and was cut at the token limit."""
    size = len(entropies)
    columns = {"finish_reason": ["length"] * size, "entropy": [*map(sum, entropies)], **columns}
    lists = [[*map(float, each)] for each in entropies]
    return make_steps([[x] for x in returns or [0] * size], token_entropies=lists, **columns)


def z(returns):
    return (np.array(returns) - np.mean(returns)) / (np.std(returns, ddof=1) + 1e-6)


class TestR3:
    WITH_A_SUCCESS = replies([*ENTROPIES, [9]], [0, 0, 0, 1], replayed=[False] * 3 + [True])

    def test_ranked_failures_beside_a_replayed_success(self):
        assert_allclose(advantages("r3", self.WITH_A_SUCCESS), [0.1464, -0.4392, -1.0247, 1.3175], atol=1e-4)
        assert_allclose(advantages("r3(r_max=0)", self.WITH_A_SUCCESS), [-0.5, -0.5, -0.5, 1.5], atol=1e-4)
        assert_allclose(advantages("r3(r_max=0, alpha=2)", self.WITH_A_SUCCESS), [-0.25] * 3 + [0.75], atol=1e-4)
        assert advantages("grpo", replies(ENTROPIES)) == [0, 0, 0]

    def test_a_fresh_success_leaves_the_failures_unranked(self):
        assert_allclose(advantages("r3", self.WITH_A_SUCCESS.without("replayed")), [-0.5] * 3 + [1.5], atol=1e-4)

    def test_only_truncated_episodes_are_ranked_and_a_lone_one_earns_nothing(self):
        assert_allclose(
            advantages("r3", replies(ENTROPIES, finish_reason=["stop", "length", "length"])), z([0, 0.5, 0])
        )
        assert advantages("r3", replies(ENTROPIES, finish_reason=["length", "stop", "stop"])) == [0, 0, 0]

    def test_without_tokens_a_decision_is_a_position(self):
        rows = [
            {"episode": episode, "reward": 0, "entropy": float(x), "truncated": turn == 4}
            for episode, own in enumerate(ENTROPIES)
            for turn, x in enumerate(own)
        ]
        assert_allclose(advantages("r3", rows)[::5], z([0.5, 0.25, 0]))

    @pytest.mark.parametrize("seed", range(5))
    def test_against_a_plain_loop(self, seed):
        draw = random.Random(seed)
        entropies = [[draw.choice([0, 0, 1, 2, 4]) for _ in range(draw.randint(1, 12))] for _ in range(7)]
        tops = [sorted(own)[-max(1, math.floor(0.25 * len(own))) :] for own in entropies]
        pairs = [(np.mean(top), np.mean(own)) for top, own in zip(tops, entropies, strict=True)]
        scores = [sum(p < peak and o > overall for p, o in pairs) for peak, overall in pairs]
        by_place = sorted(scores, reverse=True)
        earned = [np.mean([0.5 * (1 - j / 6) for j in range(7) if by_place[j] == score]) for score in scores]
        assert_allclose(advantages("r3(top=0.25)", replies(entropies)), z(earned), atol=1e-9)


@pytest.mark.parametrize(
    ("returns", "expected"),
    [([0, 1, 0, 1], [-1, 1, 0, 1]), ([1, 0, 0], [1, 0, 0]), ([0, 0], [0, 0]), ([1, 1], [1, 1])],
)
def test_signed_takes_one_failure_only_beside_two_successes(returns, expected):
    found = columns_of("signed", make_steps([[x] for x in returns]))
    assert found["advantage"] == expected
    assert found["token_mask"] == [[x != 0] for x in expected]


def test_signed_never_clones_an_invalid_action():
    rows = [{"episode": 0, "reward": 0, "invalid": True}, {"episode": 0, "reward": 1, "invalid": False}]
    assert advantages("signed", rows) == [0, 1]


class TestDigiRL:
    @staticmethod
    def success(values):
        return [{"episode": 0, "reward": float(t == len(values) - 1), "value": x} for t, x in enumerate(values)]

    def test_the_idle_step_and_the_mistake_are_dropped(self):
        rows = self.success([0.5, 0.5, 0.2, 0.6, 0.6, 0.9])
        found = columns_of("digirl", rows)
        assert (found["advantage"], found["value_target"]) == ([0, 0, 1, 1, 1, 1], [1] * 6)
        for step, score in enumerate([-0.01875, -0.2875, 0.475, 0.2, 0.75, 2.05]):
            passes = [advantages(f"digirl(margin={0.05 + score + x})", rows)[step] for x in (-1e-4, 1e-4)]
            assert passes == [1, 0]

    def test_with_a_constant_value_the_last_five_steps_pass(self):
        assert advantages("digirl", self.success([0.4] * 8)) == [0] * 3 + [1] * 5

    def test_the_success_on_the_harder_task_comes_first(self):
        steps = make_steps([[1], [1], *[[0]] * 8], value=[0.2, 0.9, *[0.2, 0.9] * 4])
        assert advantages("digirl", steps) == [1] + [0] * 9
        assert advantages("digirl(curriculum=false)", steps) == [1, 1] + [0] * 8
