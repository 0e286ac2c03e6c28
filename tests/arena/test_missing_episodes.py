"""Intervals and verdicts hold however the failed episodes would have ended, and however many pairs there are."""

import json

import numpy as np
import pytest
from scipy import stats

import sparring
from sparring import Outage
from sparring.runs.comparison import _verdicts
from sparring.stats import Figure, holm, p_value
from tests.arena.test_eval import Answers, Quiz
from tests.helpers import cli_here
from tests.play.test_outages import Flaky


def wilson(passes, tries):
    return stats.binomtest(passes, tries).proportion_ci(method="wilson")


def policy(name, returns):
    return Answers(name, *zip(returns))


def test_an_interval_reaches_from_all_missing_lost_to_all_won():
    found = sparring.eval(Quiz(40), policy("a", [1] * 18 + [0] * 3 + ["down"] * 19))
    [score] = found.policies
    for figure in (score.mean_return, score.pass_k[1], found.results.return_interval()):
        assert (figure.mean, figure.low, figure.high) == pytest.approx(
            (18 / 21, wilson(18, 40).low, wilson(37, 40).high)
        )


def test_a_verdict_must_hold_for_the_missing_episodes_too():
    ours = [1] * 20
    assert sparring.eval(Quiz(20), policy("a", ours), policy("b", [0] * 19 + ["down"])).differences[0].better == "a"
    patchy, steady = policy("a", ours + ["down"] * 20), policy("b", [0] * 20 + ours)
    [pair] = sparring.eval(Quiz(40), patchy, steady).differences
    assert (pair.difference.mean, pair.better) == (1, None)
    assert pair.difference.low < 0


def test_plays_summary_has_the_same_interval():
    done = cli_here("play", "tests.play.test_outages:Flaky(moves=[win, down])", "random", "--episodes=40", "--json")
    found = json.loads(done.stdout)
    assert found["intervals"]["a"] == pytest.approx([wilson(found["outcomes"]["finished"], 40).low, 1])


def test_a_population_allows_for_a_bot_that_was_never_finished():
    def patchy(view):
        if "Paper" in view.observation or "paper" in view.observation:
            raise Outage
        return view.actions[0]

    found = sparring.population("rrps(rounds=3)", patchy, episodes=2)
    missing = found.outcomes["failed"] / sum(found.outcomes.values())
    assert missing > 0.2
    worst = found.results.split("policy")["patchy"]["return"].astype(float)
    assert found.mean_return.low < np.nan_to_num(worst, nan=-3).mean() < found.mean_return.mean
    assert found.exploitability.high >= 3


def test_the_score_that_picks_the_best_checkpoint_counts_failed_episodes_as_lost(tmp_path):
    settings = {"game": Flaky(["win", "down"]), "updates": 1, "episodes": 8, "evaluate.episodes": 40}
    first = sparring.train("kuhn-table", out=tmp_path, settings=settings).history[0]
    won = 40 - first["eval/failed_episodes"]
    assert (first["eval/return"], first["score"]) == (1, won / 40)
    assert (first["eval/low"], first["eval/high"]) == pytest.approx((wilson(won, 40).low, 1))


def test_holm_steps_down_and_stops_at_the_first_miss():
    assert holm([0.01, 0.04, 0.03, 0.005]) == [True, False, False, True]  # 0.03 is over 0.05 / 2
    assert holm([0.02, 0.04]) == [True, True]
    assert holm([]) == []


def test_p_values_are_students():
    values = [0.3, -0.1, 0.5, 0.4]
    assert p_value(values) == pytest.approx(stats.ttest_1samp(values, 0).pvalue)


def test_verdicts_allow_for_the_number_of_pairs():
    gaps = [0.3, -0.1, 0.5, 0.4, 0.6, 0.2]
    assert 0.05 / 2 < stats.ttest_1samp(gaps, 0).pvalue < 0.05

    def better(*others):
        policies = [policy("a", gaps), *(policy(name, [0] * 6) for name in others)]
        return [pair.better for pair in sparring.eval(Quiz(6), *policies).differences]

    assert better("b") == ["a"]
    assert better("b", "c") == [None] * 3
    assert _verdicts([Figure.of(gaps)], "higher") == ["better"]
    assert _verdicts([Figure.of(gaps)] * 2, "higher") == ["within noise"] * 2
