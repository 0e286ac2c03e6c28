import cProfile
import json
from collections import Counter
from math import log10

import numpy as np
import pytest

import sparring
from sparring import Interrupted, SparringError
from sparring.learn.config import PoolSettings
from sparring.learn.sources.pool import CURRENT, Pool
from sparring.rate.methods.base import ELO
from sparring.rate.methods.bradley_terry import strengths
from sparring.runs import Run
from tests.helpers import run_contents
from tests.learn.test_resume import signal_at
from tests.learn.test_roles import TABLE, always_bet, steps_of


def pool_with(mode, results=(), checkpoints=(), **settings):
    """`results` has the current policy's wins and losses against each fixed player."""
    names = [f"fixed:{index}" for index in range(len(results))]
    pool = Pool(PoolSettings(mode=mode, fixed=names, **settings), names)
    for update in checkpoints:
        pool.admit(update)
    for name, (wins, losses) in zip(names, results, strict=True):
        for points in [1] * wins + [0] * losses:
            pool.record(name, points)
    return pool


@pytest.mark.parametrize(("wins", "losses", "gap"), [(2, 1, 120.412), (3.5, 0.5, 338.039), (1.5, 0.5, 190.849)])
def test_bradley_terry_on_two_players(wins, losses, gap):
    assert -ELO * np.diff(strengths(np.array([[0, wins], [losses, 0.0]])))[0] == pytest.approx(gap, abs=1e-3)


def test_bradley_terry_recovers_the_strengths_behind_expected_wins():
    draw = np.random.default_rng(0)
    true, games = np.r_[0, draw.normal(0, 4, 11)], np.triu(draw.integers(1, 1000, (12, 12)), 1)
    wins = (games + games.T) / (1 + np.exp(true - true[:, None]))
    assert strengths(wins) == pytest.approx(true - true.mean(), abs=1e-5)


def test_who_each_mode_draws():
    past, fixed = {"checkpoints": [0, 10, 20, 30], "active": 3}, [(0, 0), (0, 0)]
    assert pool_with("mirror").odds() == {CURRENT: 1}
    assert pool_with("fixed", fixed).odds() == {"fixed:0": 1, "fixed:1": 1}
    assert pool_with("lagged", **past).odds() == {CURRENT: 1, 30: 1, 20: 1}
    assert pool_with("random", fixed, **past).odds() == {CURRENT: 1, 30: 1, 20: 1, "fixed:0": 1, "fixed:1": 1}


def test_the_two_modes_that_go_by_rating():
    results = [(4, 4), (7, 2), (13, 1)]  # with the virtual draw, odds of 1, 3 and 9
    assert pool_with("fixed", results).ratings()["fixed:2"] == pytest.approx(-400 * log10(9))
    assert [*pool_with("match-quality", results).odds().values()] == pytest.approx([1, 0.75, 0.36])
    assert [*pool_with("ts-dist", results).odds().values()] == pytest.approx([1, 2 / 3, 1 / 3])
    assert pool_with("ts-dist", [(7, 2)]).odds() == {"fixed:0": 1}
    drawn = Counter(pool_with("ts-dist", results, share=0.6).draw(range(5000)))
    shares = [drawn[member] / 5000 for member in (CURRENT, "fixed:0", "fixed:1", "fixed:2")]
    assert shares == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=0.025)


def test_a_checkpoint_takes_over_the_games_that_led_to_it_and_the_closest_stay_active():
    pool = pool_with("match-quality", checkpoints=[0], active=2)
    for points in [1] * 7 + [0] * 2:
        pool.record(0, points)
    pool.admit(10)
    assert pool.ratings() == pytest.approx({0: 0, 10: 400 * log10(3), CURRENT: 400 * log10(3)})
    for points in [0] * 40 + [1] * 10:
        pool.record(10, points)
    assert pool.odds().keys() == {0}


def test_a_large_pool_rates_the_current_policy_against_frozen_ratings():
    pool = pool_with("match-quality", checkpoints=range(40))
    for points in [1] * 7 + [0] * 2:  # with the virtual draw, odds of 3
        pool.record(39, points)
    retired = pool.admit(40)
    assert retired == [{"of": 40, "against": 39, "points": 7, "games": 9}]
    for points in [1] * 13 + [0]:  # odds of 9
        pool.record(40, points)
    ratings = pool.ratings()
    assert [ratings[0], ratings[39], ratings[40], ratings[CURRENT]] == pytest.approx(
        [0, 0, 400 * log10(3), 400 * log10(27)], abs=1e-6
    )


def test_frozen_ratings_follow_a_policy_that_keeps_improving():
    """Each game gives its expected points, so only the virtual draws pull the ratings from the truth."""
    pool = pool_with("match-quality", checkpoints=[0])
    for update in range(1, 101):
        for member in pool.odds():
            for _ in range(50):
                pool.record(member, 1 / (1 + 10 ** (10 * (member - update) / 400)))
        pool.admit(update)
    assert pool.ratings()[100] == pytest.approx(1000, rel=0.01)


def test_a_pool_of_400_does_the_work_of_one_of_40():
    pool, calls, stored = pool_with("match-quality", checkpoints=[0], size=30), {}, {}
    for update in range(1, 401):
        with cProfile.Profile() as profile:
            for seed, member in enumerate(pool.draw(range(8 * update, 8 * update + 8))):
                pool.record(member, seed % 2)
            pool.admit(update)
            stored[update] = len(json.dumps(pool.state_dict()))
        calls[update] = sum(entry.callcount for entry in profile.getstats())
    assert calls[400] < 1.2 * calls[40]
    assert stored[400] < 1.2 * stored[40]


def test_a_large_pool_of_format_1_opens_whole_and_freezes_at_its_next_checkpoint():
    games = [{"of": update, "against": update - 1, "points": 7.0, "games": 9} for update in range(1, 41)]
    pool = pool_with("lagged")
    pool.load_state_dict({"version": 1, "checkpoints": [*range(41)], "games": games})
    assert pool.admit(41) == games
    assert pool.ratings()[41] == pytest.approx(40 * 400 * log10(3))


def test_a_large_pool_keeps_every_game_once_across_a_crash(tmp_path, monkeypatch):
    """The crash comes when the games of update 6 are in the log, and its checkpoint is not yet written."""
    monkeypatch.setattr("sparring.learn.sources.pool.FITTED_TOGETHER", 3)
    pool = {"mode": "match-quality", "every": 1, "fixed": ["random"]}
    recipe = TABLE | {"pool": pool, "updates": 8, "episodes": 8, "evaluate": {"every": 0}}
    whole, write = sparring.train(recipe, out=tmp_path / "whole"), Run.write_checkpoint

    def crash_at_6(run, update):
        if update == 6:
            raise MemoryError
        return write(run, update)

    monkeypatch.setattr(Run, "write_checkpoint", crash_at_6)
    with pytest.raises(MemoryError):
        sparring.train(recipe, out=tmp_path / "crashed")
    monkeypatch.setattr(Run, "write_checkpoint", write)
    run = Run(sparring.train(resume=tmp_path / "crashed").path)
    assert run_contents(run.path) == run_contents(whole.path)
    assert (run.path / "pool-games.jsonl").read_text() == (whole.path / "pool-games.jsonl").read_text()
    assert run.checkpoint().read_pool()["games"] == []
    assert sum(row["games"] for row in run.pool_games(run.checkpoint())) == 8 * 8
    assert sum(row["games"] for row in run.pool_games(run.checkpoint("5"))) == 5 * 8
    (whole.path / "pool-games.jsonl").unlink()
    with pytest.raises(sparring.SparringError, match=r"pool-games\.jsonl is missing"):
        sparring.rate(whole.path)
    sparring.train(recipe | {"updates": 1}, out=run.path, force=True)
    assert not (run.path / "pool-games.jsonl").exists()


@pytest.mark.parametrize("model", [False, True], ids=["table", "language model"])
def test_a_run_with_a_pool_resumes_exactly(tiny, tmp_path, model):
    pool = {"mode": "match-quality", "every": 2, "active": 3, "fixed": ["random", "cfr:20"]}
    recipe = TABLE | {"pool": pool, "updates": 7, "group_size": 2, "episodes": 24}
    if model:
        recipe |= {"policy": f"hf:{tiny('wide-llama')}(layers=1)", "learner": {"learning_rate": 0.01}}
    whole = sparring.train(recipe, out=tmp_path / "whole")
    with pytest.raises(Interrupted):
        sparring.train(recipe, out=tmp_path / "stopped", progress=signal_at(4))
    resumed = sparring.train(resume=(tmp_path / "stopped").rename(tmp_path / "moved"))
    assert run_contents(resumed.path) == run_contents(whole.path)
    saved = [json.loads(Run(run.path).checkpoint().pool.read_text()) for run in (whole, resumed)]
    assert saved[0] == saved[1]
    assert saved[0]["checkpoints"] == [0, 2, 4, 6]
    assert sum(row["games"] for row in saved[0]["games"]) == 7 * 24

    rows = [row for index in range(7) for row in steps_of(whole, index).rows()]
    assert {row["policy"] for row in rows} >= {"learner", "learner@0", "learner@2", "fixed:0", "fixed:1"}
    assert all(row["trained"] == (row["policy"] == "learner") for row in rows)
    assert all(row["trained"] == (int(row["agent"][-1]) == row["group"] % 2) for row in rows)
    old = sparring.load_policy(f"{whole.path}@2")
    rules = sparring.load_game("kuhn").rules
    for row in (row for row in rows if row["policy"] == "learner@2"):
        view = sparring.View(observation=row["observation"], actions=row["legal"], rules=rules)
        [chances] = old.probabilities([sparring.Request(view=view, agent=row["agent"])])
        assert np.exp(row["logprob"]) == pytest.approx(chances[row["legal"].index(row["action"])], abs=1e-5)


def test_in_poker_the_rating_follows_chips_and_not_hands(tmp_path):
    """Always betting wins more hands than an equilibrium does, and loses chips."""
    warm = {"teacher": always_bet, "updates": 20}
    recipe = TABLE | {"pool": {"mode": "fixed", "fixed": ["cfr"]}, "warm_start": warm, "updates": 21, "episodes": 600}
    trained = sparring.train(recipe | {"evaluate": {"every": 0}, "steps_every": 0}, out=tmp_path)
    steps = steps_of(trained)
    chips = steps["reward"][steps["trained"] & steps["terminated"]]
    assert np.sign(chips).mean() > 0 > chips.mean()
    points = 0.5 + (chips / 4 + 0.5).sum()
    assert trained.metrics["pool/rating"] == pytest.approx(400 * log10(points / (601 - points)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pool": {"mode": "fixed"}}, "needs players"),
        ({"pool": {"mode": "lagged", "fixed": ["random"]}}, "never draws"),
        ({"pool": {"evry": 3}}, "Did you mean 'pool.every'"),
        ({"pool": {}, "game": "maze"}, "two agents or more"),
        ({"pool": {}, "roles": {"player_0": {}}}, "several roles are trained"),
    ],
)
def test_bad_settings(tmp_path, changes, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(TABLE | changes, out=tmp_path)
