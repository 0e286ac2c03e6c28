"""a3 and spae against worked examples, and against plain loops."""

import random
from itertools import combinations
from math import ceil, tanh
from statistics import fmean, median_low

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparring import SparringError
from sparring.credit.turn.a3 import distance
from sparring.credit.turn.spae import step_potential
from tests.credit.tables import advantages, random_rows


def rows_of(episodes, returns, column="action"):
    return [
        {"episode": episode, "turn": turn, column: value, "reward": total * (turn == len(values) - 1)}
        for episode, (values, total) in enumerate(zip(episodes, returns, strict=True))
        for turn, value in enumerate(values)
    ]


SHELL = [("ls", "cat a"), ("ls", "cat b"), ("pwd", "rm c d"), ("pwd", "rm c e")]


def test_a3_gives_the_worked_example():
    rows = rows_of(SHELL, (1, 0, 0, 0))
    assert_allclose(advantages("a3", rows), [1.1, 1.0999, 0.6187, -0.9108, -1.0435, 0, -1.0435, 0], atol=1e-4)
    e, u, w = np.array([[4, 4, 0, 0, 0, 0, 0, 0], [2, 2, -2, -2, 0, 0, 0, 0], [2, 0, 2, 0, -2, 0, -2, 0]])
    assert_allclose(advantages("a3(cluster_weight=3, tree_weight=7, bound=1e6)", rows), e + 3 * u + 7 * w, atol=1e-5)


def plain_distance(first, second):
    above = list(range(len(second) + 1))
    for count, one in enumerate(first, 1):
        line = [count]
        for place, other in enumerate(second):
            line.append(min(line[-1] + 1, above[place + 1] + 1, above[place] + (one != other)))
        above = line
    return above[-1] / max(len(first), len(second), 1)


def test_the_edit_distance_is_the_usual_one():
    draw = random.Random(0)
    for size in [*range(8)] * 30 + [150]:
        first, second = (tuple(draw.choices("abc", k=draw.randint(size // 2, size))) for _ in range(2))
        assert distance(first, second) == plain_distance(first, second)


def merged(members, pairs, least=1):
    """Each member's set, once these pairs have been joined, down to so many sets."""
    sets = {member: frozenset([member]) for member in members}
    for one, other in pairs:
        if len(set(sets.values())) > least:
            sets |= dict.fromkeys(both := sets[one] | sets[other], both)
    return sets


def plain_a3(episodes, returns):
    def z(values):
        middle = median_low(values)
        scale = max(1.4826 * median_low([abs(x - middle) for x in values]), 0.5) + 1e-6
        return [tanh((x - middle) / scale) for x in values]

    def differ(step, one, other):
        return fmean(scope[one] != scope[other] for scope in clusters[step])

    clusters, gains = [], {}
    for step in range(max(map(len, episodes))):
        here = [x for x, actions in enumerate(episodes) if len(actions) > step]
        pairs, clusters = [*combinations(here, 2)], [*clusters, []]
        for scope in (1, 2, 3, None):
            words = {x: " ".join(episodes[x][: step + 1][-scope:] if scope else episodes[x]).split() for x in here}
            near = sorted(pairs, key=lambda pair: plain_distance(words[pair[0]], words[pair[1]]))
            clusters[step].append(merged(here, near, ceil(len(here) / 2)))
        past = [0.84**j for j in range(step)]
        alike = [p for p in pairs if sum(x * differ(j, *p) for j, x in enumerate(past)) <= 0.05 * sum(past)]
        states = merged(here, alike)
        branches = merged(here, [(a, b) for a, b in pairs if states[a] == states[b] and not differ(step, a, b)])
        for x in here:
            k = len(branches[x]) / (len(branches[x]) + 0.1) * (branches[x] != states[x])
            gains[x, step] = k, k * (fmean(returns[y] for y in branches[x]) - fmean(returns[y] for y in states[x]))
    leads = [
        fmean(total - fmean([returns[y] for y in scope[x] - {x}] or [total]) for scope in clusters[0])
        for x, total in enumerate(returns)
    ]
    terms = []
    for x, actions in enumerate(episodes):
        for step in range(len(actions)):
            k, m = sum(0.9**later * np.array(gains[x, step + later]) for later in range(len(actions) - step))
            terms.append([z(returns)[x], z(leads)[x], m * k / (k + 0.1)])
    return 1.1 * np.tanh(terms / (np.abs(terms).mean(0) + 1e-9) @ [1, 0.65, 1] / 1.1)


@pytest.mark.parametrize("seed", range(8))
def test_a3_is_its_plain_loop(seed):
    draw = random.Random(seed)
    actions = ["ls", "ls a", "cat a", "cat a b"][: 2 + seed % 3]
    episodes = [draw.choices(actions, k=draw.randint(1, 9)) for _ in range(draw.randint(3, 9))]
    returns = [draw.randint(0, 5) for _ in episodes]
    assert_allclose(advantages("a3", rows_of(episodes, returns)), plain_a3(episodes, returns), atol=1e-6)


def test_a3_compares_the_users_own_signatures(tmp_path):
    (tmp_path / "mine.py").write_text("def parts(action):\n    return action.split('/')\n")
    episodes = [[action.replace(" ", "/") for action in SHELL[x]] for x in (0, 2, 1, 3)]
    own = advantages(f"a3(signature={tmp_path}/mine.py:parts)", rows_of(episodes, (1, 0, 0, 0)))
    assert_allclose(own, [1.1, 1.0999, -1.0435, 0, 0.6187, -0.9108, -1.0435, 0], atol=1e-4)
    with pytest.raises(SparringError, match="prats"):
        advantages(f"a3(signature={tmp_path}/mine.py:prats)", rows_of(episodes, (1, 0, 0, 0)))


def test_the_potential_is_highest_when_sure_and_right():
    assert step_potential(np.array([1, 0, 0, 0.5]), np.array([1, 1, 0, 0.5])).tolist() == [1, -1, 0, 0.125]


def test_spae_credits_the_step_that_found_the_answer_and_each_later_one_less():
    raw = np.array([0.4254, 1.0787, 0.2674, 0.2093, -0.5746, -0.7804])
    rows = rows_of([(0, 0.95, 0.95, 0.95), (0, -0.5)], (1, 0), "potential")
    assert_allclose(advantages("spae", rows), (raw - raw.mean()) / raw.std(ddof=1), atol=2e-4)


def test_without_its_two_terms_spae_is_reinforce_pp_with_a_baseline():
    rows = random_rows(0)
    assert_allclose(advantages("spae(alpha=0, xi=0)", rows), advantages("reinforce-pp-baseline", rows), atol=1e-9)
