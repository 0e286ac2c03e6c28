"""Plain loops, worked examples and reductions for the turn-level estimators."""

from math import exp, log, sqrt
from statistics import fmean, pstdev

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparring import SparringError, Steps
from sparring.credit.chain import Chain
from tests.credit.tables import advantages, columns_of, like, random_rows, with_returns
from tests.helpers import make_steps

POOL, LINE = ("group", "agent"), ("group", "episode", "agent")


def mean(rows, column="G"):
    return fmean(row[column] for row in rows)


def history(rows, row, back, *columns):
    return [[other[c] for c in columns] for other in like(rows, row, *LINE)[max(0, row["t"] - back) : row["t"] + 1]]


def mars(rows, row):
    return row["G"] - mean(like(rows, row, "game", "agent"))


def state_baseline(rows, row):
    others = [other for other in rows if other not in like(rows, row, "group", "episode")]
    return row["G"] - mean(like(others, row, "game", "agent", "observation") or like(others, row, "game", "agent"))


def position_baseline(rows, row):
    return row["G"] - mean(like(rows, row, *POOL, "t"))


def gigpo(rows, row):
    return row["R"] - mean(like(rows, row, *POOL), "R") + row["G"] - mean(like(rows, row, *POOL, "observation"))


def hgpo(rows, row):
    terms = {}
    for h in range(min(2, row["t"]) + 1):
        seen = history(rows, row, h, "observation")
        returns = [other["G"] for other in like(rows, row, *POOL) if history(rows, other, h, "observation") == seen]
        if abs(row["G"] - fmean(returns)) > 1e-9:
            terms[h + 2] = (row["G"] - fmean(returns)) / (pstdev(returns) + 1e-6)
    return sum(weight * term for weight, term in terms.items()) / (sum(terms) + 1e-6)


def gae(rows, row, value=lambda row: row["value"]):
    rest = like(rows, row, *LINE)[row["t"] :]
    values = [*map(value, rest), 0]
    return sum((0.9 * 0.8) ** k * (r["reward"] + 0.9 * values[k + 1] - values[k]) for k, r in enumerate(rest))


def gagpo(rows, row):
    pool = like(rows, row, *POOL)
    raw = [gae(rows, other, lambda r: mean(like(pool, r, "observation"))) for other in pool]
    return (raw[pool.index(row)] - fmean(raw)) / (max(pstdev(raw), 1e-6) + 1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("loop", [mars, state_baseline, position_baseline, gigpo, hgpo, gae, gagpo])
def test_fast_code_matches_a_plain_loop(loop, seed):
    rows = random_rows(seed)
    for row, extra in zip(rows, np.random.default_rng(seed).choice([0, 0, 1, -2.5], len(rows)), strict=True):
        row["reward"] += extra
    spec = {"kind": loop.__name__.replace("_", "-"), "gamma": 0.9} | ({"lam": 0.8} if loop in (gae, gagpo) else {})
    assert_allclose(advantages(spec, rows), [loop(rows, row) for row in with_returns(rows, 0.9)], atol=1e-7)


@pytest.mark.parametrize("turns", [[4, 2, 9, -1], [0.4, 0.2, 0.9, -0.1], [4 << 50, 2 << 50, 9 << 50, -1]])
def test_turns_of_any_kind_give_the_order(turns):
    steps = Steps({"episode": [0] * 4, "turn": turns, "reward": [10, 100, 1, 1000]})
    assert advantages("reinforce", steps) == [11, 111, 1, 1111]


def test_a_very_long_trajectory():
    sums = Chain(np.zeros(10**5, np.int64), np.arange(10**5)).sums(np.ones(10**5), 0.9999)
    assert_allclose(sums, (1 - 0.9999 ** np.arange(10**5, 0, -1)) / 0.0001)


@pytest.mark.parametrize(
    ("flags", "bootstrap", "expected"),
    [
        ({}, "next", [0.4, 0.4]),
        ({"truncated": [False, True]}, "next", [2.02, 2.2]),
        ({"truncated": [False, True]}, "last", [0.886, 0.94]),
        ({"truncated": [False, True]}, "zero", [0.4, 0.4]),
        ({"truncated": [False, True], "terminated": [False, True]}, "next", [0.4, 0.4]),
    ],
)
def test_truncation_is_not_termination(flags, bootstrap, expected):
    steps = Steps({"episode": [0, 0], "reward": [0, 1], "value": [0.5, 0.6], "next_value": [None, 2], **flags})
    result = columns_of(f"gae(gamma=0.9, bootstrap={bootstrap})", steps)
    assert_allclose(result["advantage"], expected)
    assert_allclose(result["value_target"], np.add(expected, [0.5, 0.6]))


def test_nothing_is_assumed_about_a_truncated_episode():
    with pytest.raises(SparringError, match="bootstrap=last or bootstrap=zero"):
        advantages("gae", make_steps([[1]], value=[0], truncated=[True]))


def test_day_baseline_standardises_whole_returns_by_day_over_agents_and_groups():
    steps = make_steps([[0], [4, -1], [1, 2], [0, 6]], agent="abab", group=[0, 0, 1, 1])  # returns 0, 3, 3 and 6
    first, second = 3 / 4.5**0.5, 1 / 2**0.5
    assert_allclose(advantages("day-baseline", steps), [-first, 0, -second, 0, -second, first, 2 * second], atol=1e-6)
    assert_allclose(advantages("day-baseline", make_steps([[0]] * 16 + [[1]])), [-0.25] * 16 + [3], atol=1e-6)


def test_going_on_is_credited_from_returns():
    assert_allclose(advantages("position-baseline", make_steps([[0], [0, 1], [0, 1]])), [-2 / 3, 1 / 3, 0, 1 / 3, 0])


def test_centring_takes_the_pay_out_of_going_on():
    steps = Steps({"episode": [0, 1, 1], "reward": [0, 3, 0], "action": ["stop", "go", "stop"]})
    assert_allclose(advantages("position-baseline(center=true)", steps), [0, 0, 0])
    assert advantages("position-baseline(center=true, stop_action=0)", steps.with_columns({"action": [0, 1, 0]})) == [
        0,
        0,
        0,
    ]
    assert_allclose(advantages("position-baseline(center=true, mean=1, std=2)", steps), [-0.5, 0.5, 0])


def test_released_mars_charges_for_each_further_turn():
    # Both episodes return 1. The centred rewards -2/3, 1/3, 1/3 sum to -1/3, 1/3, 1/3, and are then whitened.
    assert_allclose(advantages("mars-released", make_steps([[0, 1], [1]])), np.array([-2, 1, 1]) / sqrt(3), atol=1e-6)


def test_similar_texts_share_a_cluster():
    steps = make_steps([[1], [0], [5]], observation=["a red door.", "a red door!", "the garden"])
    assert_allclose(advantages("gigpo(similarity=0.9)", steps), [-1 + 0.5, -2 - 0.5, 3])


@pytest.mark.parametrize(
    ("variant", "step"),
    [("q", [1 / 6, 1 / 6, -1 / 3]), ("diff-peer", [1, 0, -1 / 2]), ("none", [2 / 3, -1 / 3, -1 / 3])],
)
def test_bipace_in_one_cluster(variant, step):
    steps = make_steps([[1], [0], [0]], action="aab", embedding=[[1, 0], [9, 1], [2, -0.1]])
    assert_allclose(advantages(f"bipace(radius=0.1, variant={variant})", steps), np.add(step, [2 / 3, -1 / 3, -1 / 3]))


def test_a_centroid_moves_with_its_members():
    # The radius is 25.8 degrees. The third point is 34 from the first, but 24 from the centroid of the two.
    angles = np.radians([0, 20, 34, 60])
    steps = make_steps([[0]] * 4, action="aaaa", embedding=np.column_stack([np.cos(angles), np.sin(angles)]).tolist())
    assert columns_of("bipace(radius=0.1)", steps)["cluster_size"] == [3, 3, 3, 1]


@pytest.mark.parametrize("spread", [1, 0.01])
def test_bipace_finds_clusters_however_alike_all_embeddings_are(spread):
    angles = spread * np.array([0, 0.02, 0.5, 0.52, 1, 0, 0])
    embedding = np.column_stack([np.cos(angles), np.sin(angles)]).tolist()
    steps = make_steps([[0]] * 7, group="gggggHH", action="a" * 7, embedding=embedding)
    assert columns_of("bipace", steps)["cluster_size"] == [2, 2, 2, 2, 1, 2, 2]


def test_reductions_to_gigpo():
    rows = random_rows(0)
    one_hot = [row | {"embedding": [float(row["observation"] == x) for x in "uvw"]} for row in rows]
    assert_allclose(advantages("bipace(radius=0, variant=none)", one_hot), advantages("gigpo", rows), atol=1e-12)
    assert_allclose(advantages("bipace", rows), advantages("bipace(radius=0)", one_hot), atol=1e-12)
    episode = advantages("gigpo(step_weight=0)", rows)
    step = np.subtract(advantages("gigpo", rows), episode)
    assert_allclose(advantages("hgpo(history=0, scale=none)", rows), step, atol=1e-5)
    assert_allclose(advantages("gagpo(lam=1, scale=none)", rows), step, atol=1e-12)
    plain = "gigpo(step_weight=0, episode_stats=episodes, scale=group)"
    assert_allclose(advantages(plain, rows), advantages("grpo", rows), atol=1e-12)


def test_where_no_observation_repeats():
    rows = [row | {"observation": str(index)} for index, row in enumerate(random_rows(0))]
    assert_allclose(advantages("gagpo", rows), 0)
    assert_allclose(advantages("salt", rows), advantages("grpo", rows))


@pytest.mark.parametrize(("history", "third"), [(1, 0), (2, 1)])
def test_salt_averages_the_steps_that_episodes_share(history, third):
    table = {"episode": [0] * 4 + [1] * 4, "observation": [*"abcd", *"abcd"], "action": [*"xxxx", *"xyxx"]}
    got = advantages(f"salt(estimator=rloo, history={history})", Steps(table | {"reward": [0, 0, 0, 1, 0, 0, 0, 0]}))
    assert got == [0, 1, 1, third, 0, -1, -1, -third]


def test_hae_with_two_segments():
    table = {"episode": [0] * 3, "reward": [1, 2, 4], "switch": [True, False, True], "value": [1, 1, 1]}
    got = columns_of("hae(lam_high=0.5)", Steps(table | {"value_high": [5, 9, 3], "value_switch": [2, 2, 2]}))
    assert (got["advantage"], got["switch_advantage"]) == ([5, 4, 3], [4, 3, 2])
    assert got["subgoal_advantage"] == [1.5, 0, 1]


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("outcome", [1, 1, 1, -1, -2, 0]),
        ("group", [1, 2, 1, 0, -2, -2]),
        ("batch", [1, 2, 1, 0, -2, -2]),
        ("none", [3, 4, 3, 2, 0, 0]),
    ],
)
def test_blockwise(baseline, expected):
    assert advantages(f"blockwise:{baseline}", make_steps([[3, 4], [3, 2], [0, 0]], stratum=[1, 1, 0])) == expected


def test_strata():
    # The best half of s scores 4 and that of t 3, although t has the higher mean.
    columns = {"strategy": "sssttt", "writes_strategy": [1, 0, 0, 1, 0, 0], "off_strategy": [0, 0, 0, 0, 1, 0]}
    z = sqrt(0.5)
    got = advantages("strata", make_steps([[0], [4], [0], [0], [3], [2]], **columns))
    assert_allclose(got, [z, z, -z, -z, z - 0.1, -z], atol=1e-5)


def test_skill_and_luck_add_up_to_the_return_and_average_0():
    rows = with_returns(random_rows(0), 0.9)
    for row in rows:
        row["logprob"] = log(0.3 if row["action"] == "x" else 0.7)
    got = Steps(columns_of("dae(gamma=0.9)", rows)).rows()
    for row in got:
        rest = like(got, row, *LINE)[row["t"] :]
        split = row["fitted_value"] + sum(0.9**k * (r["advantage"] + r["luck"]) for k, r in enumerate(rest))
        assert split == pytest.approx(row["G"])
        state = like(got, row, "game", "agent", "observation")
        assert mean(like(state, row, "action"), "luck") == pytest.approx(0, abs=1e-9)
        skills = {other["action"]: exp(other["logprob"]) * other["advantage"] for other in state}
        assert sum(skills.values()) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("luck", [True, False])
def test_dae_finds_the_true_advantages_off_policy_where_nothing_is_random(luck):
    # The policy goes on with chance 0.25, and then wins 4 with chance 0.5. The table was played otherwise.
    moves = {"stop": (0, 0.75), "go": (0, 0.25), "win": (1, 0.5), "lose": (1, 0.5)}
    rows = [
        {
            "episode": index,
            "action": a,
            "observation": moves[a][0],
            "logprob": log(moves[a][1]),
            "reward": 4 * (a == "win"),
        }
        for index, actions in enumerate([["stop"], ["go", "lose"], *[["go", "win"]] * 5])
        for a in actions
    ]
    assert_allclose(advantages({"kind": "dae", "luck": luck}, rows)[:5], [-0.5, 1.5, -2, 1.5, 2])


def test_plain_dae_is_the_least_squares_fit():
    rows = [row | {"logprob": log(0.5), "game": "g", "agent": "a"} for row in random_rows(0, groups=4)]
    rows = with_returns(rows, 0.9)
    design = np.zeros((len(rows), 6))  # for each observation, V and the advantage of x; that of y is its opposite
    for index, row in enumerate(rows):
        design[index, "uvw".index(row["observation"])] = 1
        for k, later in enumerate(like(rows, row, *LINE)[row["t"] :]):
            design[index, 3 + "uvw".index(later["observation"])] += 0.9**k * (1 if later["action"] == "x" else -1)
    skill = np.linalg.lstsq(design, [row["G"] for row in rows])[0][3:]
    expected = [skill["uvw".index(row["observation"])] * (1 if row["action"] == "x" else -1) for row in rows]
    assert_allclose(advantages("dae(gamma=0.9, luck=false)", rows), expected, atol=1e-8)
