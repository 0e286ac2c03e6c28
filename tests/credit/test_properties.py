"""One suite, over the whole catalogue."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import SparringError, Steps
from sparring.core import registry
from sparring.credit.estimator import compares_within_groups, estimate, groups_without_signal
from sparring.credit.invariances import check_invariances
from tests.credit.tables import EVERY, advantages, columns_of, random_rows
from tests.helpers import make_steps

VARIANTS = [
    *(f"{name}(gamma=1)" for name in ("gigpo", "hgpo", "bipace", "gagpo", "turn-gae")),
    "gigpo(gamma=1, scale=group)",
    "canon(metric=entropy, mu=0.3)",
    "qae(interpolation=linear)",
    "grpo(scale=batch)",
    "dae(luck=false)",
    "capo(estimator=ktae)",
    "progress-advantage(aggregate=max)",
]


@pytest.mark.parametrize("spec", EVERY + VARIANTS)
class TestEveryEstimator:
    def test_its_claims_hold(self, spec):
        estimator = registry.build("estimator", spec)
        for seed in range(4):
            found = check_invariances(estimator, Steps(random_rows(seed)))
            assert found.keys() == set(estimator.invariances)
            for claim, (size, _) in found.items():
                assert size <= {"row-order": 1e-7, "shifted-rewards": 1e-6, "constant-groups": 0}[claim]

    def test_it_gives_a_signal_and_keeps_the_table(self, spec):
        steps = Steps(rows := random_rows(0))
        result = estimate(registry.build("estimator", spec), steps)
        assert groups_without_signal(result) < 3
        assert steps.rows() == result.arrow.select(steps.arrow.column_names).to_pylist() == rows

    def test_a_failed_episode_is_missing_data(self, spec):
        rows = random_rows(1)
        outage = [
            rows[0] | {"episode": 99, "reward": 5, "value": None},
            rows[1] | {"episode": 99, "reward": None, "failed": True},
        ]
        sound, broken = columns_of(spec, rows), columns_of(spec, outage + rows)
        assert_allclose(broken["advantage"], [0, 0, *sound["advantage"]], atol=1e-9)
        if "token_advantages" in sound:
            assert broken["token_advantages"] == [[0] * len(r["tokens"]) for r in outage] + sound["token_advantages"]
        assert advantages(spec, outage) == [0, 0]

    def test_policies_are_never_pooled(self, spec):
        first, second = ([row | {"policy": str(seed)} for row in random_rows(seed)] for seed in (2, 3))
        second = [row | {"episode": row["episode"] + 50} for row in second]
        assert_allclose(advantages(spec, first + second), advantages(spec, first) + advantages(spec, second), atol=1e-7)

    def test_a_missing_column_is_named(self, spec):
        steps = Steps(random_rows(0))
        for column in registry.build("estimator", spec).needs:
            with pytest.raises(
                SparringError, match=f"no column '{column}'.*It comes from (you|`train`|`play` and `train`)"
            ):
                advantages(spec, steps.without(column))

    def test_it_says_so_if_groups_of_one_give_it_no_signal(self, spec):
        rows = [row | {"group": row["episode"]} for row in random_rows(0, groups=1) if row["turn"] == 0]
        rows = [row | {"reward": row["episode"] % 2, "observation": "u"} for row in rows]
        try:
            signal = any(advantages(spec, rows))
        except SparringError:
            signal = False
        grows_its_own_group = spec == "spo-tree"
        assert signal or grows_its_own_group or compares_within_groups(registry.build("estimator", spec))

    def test_one_row_is_finite_or_refused(self, spec):
        if spec in ("grpo-passk", "mapo"):
            with pytest.raises(SparringError, match="episode 0 is alone"):
                advantages(spec, random_rows(0)[:1])
        else:
            assert np.isfinite(advantages(spec, random_rows(0)[:1]))


@pytest.mark.parametrize(
    ("spec", "claim"),
    [("role-baseline", "row-order"), ("reinforce", "constant-groups"), ("mars(gamma=0.5)", "shifted-rewards")],
)
def test_a_false_claim_is_caught(spec, claim):
    class Boastful:
        invariances = (claim,)

        def __call__(self, steps):
            return registry.build("estimator", spec)(steps)

    assert not check_invariances(Boastful(), Steps(random_rows(0)))[claim].holds


@pytest.mark.parametrize(("error", "holds"), [(2e-16, True), (3e-7, True), (1e-3, False)])
def test_rounding_breaks_no_claim(error, holds):
    class Inexact:
        invariances = ("constant-groups",)

        def __call__(self, steps):
            return {"advantage": registry.build("estimator", "rloo")(steps)["advantage"] + error}

    assert check_invariances(Inexact(), Steps(random_rows(0))) == {"constant-groups": (error, holds)}


@pytest.mark.parametrize("spec", ["grpo", "gigpo(scale=group)", "hgpo(episode_level=true)", "gagpo", "bipace", "salt"])
@pytest.mark.parametrize("reward", [0.7, 10, 10.1])
def test_rounding_in_identical_float32_episodes_is_no_signal(spec, reward):
    rewards = np.tile(np.array([0] * 5 + [reward], np.float32), 8)
    table = {"episode": np.arange(48) // 6, "reward": rewards, "observation": [*"abcdef"] * 8, "action": ["x"] * 48}
    assert not any(advantages(spec, Steps(table)))


@pytest.mark.parametrize("spec", ["grpo", "mars", "state-baseline", "gigpo", "qae", "position-baseline", "dae"])
@pytest.mark.parametrize("column", ["agent", "game"])
def test_agents_and_games_are_never_pooled(spec, column):
    steps = make_steps([[1], [-1]] * 2, observation="xxxx", action="pqpq", logprob=[-1] * 4, **{column: "abab"})
    assert not any(advantages(spec, steps))


@pytest.mark.parametrize(
    ("spec", "change", "message"),
    [
        ("gae", {"value": float("nan")}, "Row 3 has nan as its value"),
        ("gigpo", {"observation": None}, "Row 3 has nothing as its observation"),
        ("token-gae", {"token_values": [0.5, None]}, r"Row 3 has \[0.5, None\] as its token_values"),
        ("token-gae", {"token_values": []}, "no token to carry its reward"),
        ("spo-chain", {"branch_values": [0.0] * 9}, "branch_values and token_logprobs differ in length"),
        ("mapo", {"reward": -3}, "returns of 0 or more, but episode 0 has -"),
        ("a-grae", {"reward": 2}, "returns from 0 to 1"),
        ("public-baseline(teams={x=1})", {}, "Unknown agent in teams: 'x'"),
        ("salt(estimator=ktae)", {}, "cannot wrap a token-level"),
        ("salt(estimator=spo-tree)", {}, "cannot wrap a token-level"),
        ("mars(gamma=2)", {}, "gamma: input should be less than or equal to 1"),
        ("dr-grpo:raw", {}, "only by name"),
    ],
)
def test_errors_name_their_cause(spec, change, message):
    rows = random_rows(0)
    rows[2] |= change
    with pytest.raises(SparringError, match=message):
        advantages(spec, rows)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"advantage": [0.0]}, r"finite number for each row. It has the shape \(1,\), for 2 rows"),
        ({"advantage": [0, np.nan]}, "NaN or infinite in 1 of 2 rows"),
        ([0, 0], "a list without that key"),
        ({"advantage": [0, 0], "mine": [1]}, "'mine' without one"),
    ],
)
def test_the_result_of_a_users_estimator_is_checked(result, message):
    with pytest.raises(SparringError, match=message):
        estimate(lambda steps: result, make_steps([[1], [2]]))


def test_needs_without_their_comma_are_not_read_letter_by_letter():
    class Slip:
        needs = "group"

        def __call__(self, steps):
            return {"advantage": steps["reward"]}

    for command in (lambda: sparring.audit("kuhn", Slip()), lambda: estimate(Slip(), make_steps([[1], [2]]))):
        with pytest.raises(SparringError, match=r'Slip.needs must be a tuple, with a comma: \("group",\)'):
            command()


def test_observations_may_be_objects():
    steps = make_steps([[1], [0], [0]], observation=[{"room": 1}, {"room": 1}, {"room": 2}])
    assert advantages("hgpo(scale=none)", steps) == pytest.approx([0.5, -0.5, 0], abs=1e-5)
