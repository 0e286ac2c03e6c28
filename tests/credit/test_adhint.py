import pytest

import sparring
from sparring import SparringError
from tests.credit.tables import advantages, columns_of, random_rows
from tests.helpers import make_steps


def test_successes_of_the_harder_kind_and_failures_of_the_easier_count_more():
    steps = make_steps([[r] for r in (1, 0, 0, 0, 1, 1, 1, 0)], hinted=[False] * 4 + [True] * 4, forced=[0] * 8)
    expected = [1.1693, *[-0.7483] * 3, *[0.7016] * 3, -1.2472]
    assert advantages("adhint", steps) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("hinted", [False, True])
def test_with_one_kind_it_is_grpo(hinted):
    rows = [row | {"hinted": hinted} for row in random_rows(0)]
    assert advantages("adhint", rows) == pytest.approx(advantages("grpo", rows))


def test_forced_tokens_are_out_of_the_loss_only_where_the_advantage_is_negative():
    rows = [
        {"episode": episode, "reward": reward * turn, "hinted": True, "forced": forced, "tokens": [7, 8, 9]}
        for episode, reward in enumerate((1, 0))
        for turn, forced in enumerate((3, 1))
    ]
    assert columns_of("adhint", rows)["token_mask"] == [[1, 1, 1], [1, 1, 1], [0, 0, 0], [0, 1, 1]]


def test_a_return_outside_0_to_1_has_no_difficulty():
    with pytest.raises(SparringError, match="returns from 0 to 1, but episode 1 has -1"):
        advantages("adhint", make_steps([[1], [-1]], hinted=[False, True], forced=[0, 0]))


def test_the_audit_says_that_its_episodes_have_no_hints():
    assert "hinted" in sparring.audit("lock(length=2)", "adhint", batches=3).not_applicable["adhint"]
