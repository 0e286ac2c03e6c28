"""The measures of emergence, and the game `group-guess`."""

from collections import Counter
from itertools import combinations, product
from math import log2
from statistics import median

import numpy as np
import pytest

import sparring
from sparring import SparringError, Steps
from sparring.arena import emergence
from sparring.arena.synergy import measures_of, series_of
from sparring.games.social.group_guess import GroupGuessState


def table(episodes):
    """From [episodes, rounds, agents] numbers."""
    episodes = np.asarray(episodes)
    episode, number, agent = np.indices(episodes.shape).reshape(3, -1)
    steps = Steps([{"episode": 0, "reward": 0.0}]).take(np.zeros(episodes.size, int))
    return steps.with_columns({"episode": episode, "round": number, "agent": agent, "action": episodes.ravel()})


def sticky_bits(rng, *shape):
    """Each flips one time in ten."""
    return (rng.integers(2, size=(shape[0], 1, shape[2])) + np.cumsum(rng.random(shape) < 0.1, 1)) % 2


def exactly(transitions, macro, bins):
    now, then = ([[*pair[side], macro(pair[side])] for pair in transitions] for side in (0, 1))
    counts = [*transitions.values()]
    return measures_of(np.repeat(now, counts, 0), np.repeat(then, counts, 0), bins)


def test_the_measures_of_exact_distributions():
    pairs = list(product(product((0, 1), repeat=2), repeat=2))
    flipping = {(now, then): 20_000 for now, then in pairs if sum(now) % 2 != sum(then) % 2}
    assert exactly(flipping, lambda bits: sum(bits) % 2, 2) == pytest.approx([1, 1], abs=1e-3)
    apart = {(now, then): 500 * 9 ** sum(a == b for a, b in zip(now, then, strict=True)) for now, then in pairs}
    assert exactly(apart, sum, 3) == pytest.approx([0.1600, 0.5310], abs=3e-3)


def test_the_arrays_agree_with_a_plain_loop():
    now, then = np.random.default_rng(0).integers(2, size=(2, 30, 5)).tolist()

    def joint(pairs, sources, targets):
        counts = Counter(pairs)
        cells = {cell: counts[cell] + 0.5 for cell in product(sources, targets)}
        return {cell: count / sum(cells.values()) for cell, count in cells.items()}

    def specific(p, target):
        of_target = sum(x for (_, t), x in p.items() if t == target)
        of_source = {s: sum(x for (other, _), x in p.items() if other == s) for s, _ in p}
        return sum(x * log2(x / of_target / of_source[s]) for (s, t), x in p.items() if t == target)

    def information(p):
        return sum(specific(p, target) for target in {t for _, t in p})

    each = [
        information(joint([(a[i], b[4]) for a, b in zip(now, then, strict=True)], (0, 1), (0, 1))) for i in range(5)
    ]
    synergies, two = [], list(product((0, 1), repeat=2))
    for i, j in combinations(range(4), 2):
        p = joint([((a[i], a[j]), (b[i], b[j])) for a, b in zip(now, then, strict=True)], two, two)
        alone = [{(x, t): sum(p[s, t] for s in two if s[side] == x) for x in (0, 1) for t in two} for side in (0, 1)]
        redundancy = sum(min(specific(own, t) for own in alone) for t in two)
        synergies.append(information(p) - sum(map(information, alone)) + redundancy)
    assert measures_of(np.array(now), np.array(then), 2) == pytest.approx([each[4] - sum(each[:4]), median(synergies)])


def test_shifts_undo_a_parity_that_flips_and_leave_independent_bits():
    rng = np.random.default_rng(0)
    fresh = rng.integers(2, size=20_000)  # so that the added halves weigh little, and two shifts are seldom the same
    bits = np.stack([fresh, (fresh + np.arange(len(fresh))) % 2], 1)
    found = emergence(table([bits]), macro=lambda numbers: numbers.sum(1) % 2, draws=19)
    for measure in (found.practical, found.capacity):
        assert (measure.value, measure.shifted.bits, measure.shifted.p_value) == pytest.approx((1, 1, 0.05), abs=0.02)
    found = emergence(table(sticky_bits(rng, 1, 8000, 2)), bins=3, draws=19)
    assert (found.practical.value, found.capacity.value) == pytest.approx((0.16, 0.531), abs=0.05)
    assert (found.practical.shifted.bits, found.capacity.shifted.bits) == pytest.approx((0, 0), abs=0.03)
    assert found.capacity.shuffled.p_value == 0.05  # each bit has a past of its own
    assert found.to_pandas()["value"].tolist() == [found.practical.value, found.capacity.value]


@pytest.mark.slow
def test_short_episodes_of_independent_agents_raise_few_false_alarms():
    rng = np.random.default_rng(0)
    found = [emergence(table(sticky_bits(rng, 30, 20, 6)), draws=19, seed=seed) for seed in range(60)]
    for name in ("practical", "capacity"):
        assert np.mean([getattr(own, name).shifted.p_value <= 0.05 for own in found]) <= 0.12


def test_only_successive_rounds_in_which_all_named_a_number_count():
    steps = sparring.play("commons(rounds=8, newcomer_after=2)", "bot:always-cooperate", episodes=3).steps
    assert series_of(steps).numbers.tolist() == [[10] * 5] * 3 * 6  # without the talk
    steps = steps.take((steps["round"] != 4) | (steps["episode"] != 0))
    found = emergence(steps.take(np.arange(len(steps))[::-1]), draws=2)
    assert (found.agents, found.episodes, found.transitions) == (5, 3, 3 + 5 + 5)


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        ("kuhn", {}, "no column 'round'"),
        ("ipd", {}, "each name one number"),
        ("group-guess(rounds=3)", {}, "10 pairs"),
        ("group-guess", {"bins": 1}, "2 or more"),
        ("group-guess", {"macro": lambda numbers: numbers}, "one number for each round"),
    ],
)
def test_what_it_cannot_measure_is_refused(game, settings, message):
    with pytest.raises(SparringError, match=message):
        emergence(sparring.play(game, "random", episodes=2).steps, **settings)


def test_reports_show_it_where_it_applies(tmp_path):
    def page(source):
        return sparring.report(source, out=tmp_path / "page.html", force=True).path.read_text()

    game = "group-guess(players=3, rounds=8)"
    played = sparring.play(game, "random", episodes=3)
    assert f'data-value="{emergence(played.steps).capacity.shifted.bits}"' in page(played)
    assert page(sparring.eval(game, "random", "bot:bisector", tasks=3)).count(">Capacity</th>") == 2
    assert "Emergent coordination" not in page(sparring.play("ipd", "random", episodes=3))


@pytest.mark.slow
def test_a_runs_page_has_its_first_and_last_batch(tmp_path):
    recipe = {"game": "group-guess(players=2)", "policy": "trainable-table", "updates": 2, "episodes": 2}
    sparring.train(recipe | {"steps_every": 1, "evaluate": {"every": 0}}, out=tmp_path)
    assert (tmp_path / "report.html").read_text().count(">Capacity</th>") == 2


def test_bisectors_move_as_one_so_they_meet_only_multiples_of_their_number():
    game = sparring.load_game("group-guess(players=3, highest=10, rounds=6)")
    for target in range(31):
        state = GroupGuessState(game, target)
        while agents := state.to_act():
            outcome = state.step({agent: game.bots["bisector"](state.view(agent)) for agent in agents})
        assert outcome.rewards == dict.fromkeys(game.agents, float(target % 3 == 0))
        assert outcome.metrics["final_gap"] < 3
    assert state.view("player_0").observation.startswith(
        "Round 1: you named 5, and the sum was too low.\nRound 2: you named 8"
    )
