from collections import Counter
from itertools import combinations, islice, permutations

import numpy as np
import pytest

from benchmarks.simulated_arena import World, mallows, plackett_luce, top_k_error, trial
from sparring.arena.schedulers import Tally
from sparring.core import registry
from sparring.rate.data import Evidence, Matches
from tests.helpers import reference_file


@pytest.mark.parametrize(
    ("ranking", "k", "error"),
    [
        ("0123", 2, 0),
        ("1023", 1, 1),
        ("0321", 1, 0),
        ("3210", 4, 1),
        ("1023", 4, 1 / 6),
        ("1023", 2, 1 / 3),
        ("0213", 2, 1 / 3),
    ],
)
def test_the_error(ranking, k, error):
    assert top_k_error(np.array([*map(int, ranking)]), np.arange(4), k) == pytest.approx(error)


def test_the_samplers_follow_their_formulas():
    draw, orders = np.random.default_rng(0), list(permutations(range(3)))
    odds = np.array([0.4 ** sum(a > b for a, b in combinations(order, 2)) for order in orders])
    w = np.array([4.0, 2.0, 1.0])
    luce = [w[a] / w.sum() * w[b] / (w[b] + w[c]) for a, b, c in orders]
    for rankings, chances in [
        (mallows(0.4, draw, 3, 20_000), odds / odds.sum()),
        (plackett_luce(np.log(w), draw, 20_000), luce),
    ]:
        seen = Counter(map(tuple, rankings.tolist()))
        assert [seen[order] / 20_000 for order in orders] == pytest.approx(chances, abs=0.01)
    rankings = mallows(0.6, draw)
    assert (np.argsort(-World.of_rankings(rankings, draw).means.T) == rankings).all()
    copied = World.of_rankings(mallows(0, draw), draw).shuffled(draw)
    assert (np.argsort(-copied.means.T) == copied.truth).all()


def test_on_atari_averaging_settles_at_its_known_error():
    world = World.of_table(reference_file("rating/data/atari-agent57.csv"))
    *_, rounds = trial(world, registry.build("schedule", "uniform"), [60_000], 0)
    means = np.bincount(rounds.agents.ravel(), rounds.scores.ravel()) / np.bincount(rounds.agents.ravel())
    for scores in (means, world.means.mean(1)):
        assert [top_k_error(np.argsort(-scores), world.truth, k) for k in (3, 8)] == pytest.approx([5 / 21, 2 / 28])


def first_choices(schedule, wins, count):
    names = list("abcdef"[: len(wins)])
    rows = [(a, b) for (a, b), times in np.ndenumerate(wins) for _ in range(times)]
    played = Matches(len(wins), *np.array(rows).T, np.ones(len(rows)), np.ones(len(rows)))
    tally = Tally.of(Evidence(kind="matches", names=names, played=played), names, wins + wins.T)
    return list(islice(registry.build("schedule", schedule)(tally, 0), count))


def test_active_plays_the_pair_that_is_in_doubt():
    wins = np.array([[0, 20, 36, 36], [20, 0, 36, 36], [4, 4, 0, 20], [4, 4, 20, 0]])
    assert set(first_choices("active(top=1)", wins, 10)) == {(0, 1)}
    wins[0, 1], wins[1, 0] = 32, 8
    assert set(first_choices("active(top=3)", wins, 10)) == {(2, 3)}


def test_active_leaves_no_agent_below_half_its_share():
    world = World.of_rankings(mallows(0.3, draw := np.random.default_rng(0)), draw)
    for rounds in trial(world, registry.build("schedule", "active(top=1)"), [400], 0):
        played = np.bincount(rounds.agents.ravel(), minlength=8)
        assert played.min() >= played.mean() / 2 - 2
    assert played.max() > 2 * played.mean()


def test_ucb_plays_the_best_or_the_least_known():
    wins = np.array([[0, 30, 1], [10, 0, 1], [0, 0, 0]])
    assert first_choices("ucb(exploration=0)", wins, 1) == [(0, 1)]
    assert first_choices("ucb", wins, 1) == [(2, 0)]


def test_active_is_ahead_of_uniform_on_the_same_worlds():
    errors = {"active": [], "uniform": []}
    for seed in range(24):
        draw = np.random.default_rng(seed)
        world = World.of_rankings(mallows(0.3, draw), draw).shuffled(draw)
        for name, found in errors.items():
            *_, rounds = trial(world, registry.build("schedule", name), [250], seed)
            ratings = registry.build("rating", "bradley-terry")(rounds.evidence).values
            found.append(top_k_error(np.argsort(-ratings), world.truth, 3))
    assert np.mean(errors["active"]) < np.mean(errors["uniform"]) / 2
