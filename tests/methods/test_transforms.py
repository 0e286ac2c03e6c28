"""Reward transforms: the step itself, `novelty` and `primal-dual`."""

import json
from dataclasses import dataclass
from math import log

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparring
from sparring import Outcome, Request, SparringError, Steps, View
from sparring.games.classic.solo import SoloState
from sparring.learn import RewardTransform
from sparring.learn.transforms.novelty import Novelty
from sparring.learn.transforms.primal_dual import PrimalDual
from tests.helpers import run_contents
from tests.networks.toys import Arms, assert_resumes_exactly, recipe

PPO = {"kind": "ppo", "epochs": 1}
QUIET = {"evaluate": {"every": 0}, "updates": 3, "episodes": 4}
TABLE = QUIET | {"game": "lock(length=3)", "policy": "trainable-table"}
WAYS_TO_PLAY = {
    "graph": TABLE,
    "runner": TABLE | {"graph": False},
    "vector": recipe("two-step", PPO, steps_every=1) | QUIET,
    "segments": recipe("mini-gems(ticks=5)", PPO, segment=2, steps_every=1) | QUIET,
}
BONUSES = {  # of two episodes that reach (a, b, a) and (a, c)
    "global": [1, 1, 0.7071, 0.5774, 1],
    "episodic": [1, 1, 0, 1, 1],
    "product": [1, 1, 0, 0.5774, 1],
    "elliptical": [10, 10, 0.9091, 10, 10],
}
OWN = """
from sparring.learn import RewardTransform, configurable

@configurable
class Raise(RewardTransform):
    step: float = 1.0

    def rewards(self, steps):
        self.state["level"] = self.metrics["level"] = self.state.get("level", 0) + self.step
        return steps["reward"] + self.state["level"]
"""


def stored(run):
    return Steps.joined([Steps.read(path) for path in sorted(run.path.glob("steps/*"))])


def walk(episode, states, *, text=True, end="truncated"):
    """The rows of an episode that sees these states in turn."""
    name = "observation" if text else "features"
    seen = [*states] if text else [[float(state == other) for other in "sabc"] for state in states]
    rows = [{"episode": episode, "reward": 0.0, name: x} for x in seen[:-1]]
    rows[-1] |= {f"next_{name}": seen[-1]} | ({end: True} if end else {})
    return rows


@pytest.mark.parametrize("bonus", BONUSES)
def test_the_bonuses_of_two_episodes(bonus):
    for text in {False, bonus != "elliptical"}:
        steps = Steps(walk(0, "saba", text=text) + walk(1, "sac", text=text))
        assert_allclose(Novelty(bonus=bonus).rewards(steps), BONUSES[bonus], atol=5e-5)


@pytest.mark.parametrize("bonus", BONUSES)
def test_an_episode_that_is_cut_goes_on_in_the_next_batch_even_after_a_save(bonus):
    before, after = Novelty(bonus=bonus), Novelty(bonus=bonus)
    first = before.rewards(Steps(walk(0, "sab", text=False, end=None)))
    after.state = json.loads(json.dumps(before.state))
    rest = after.rewards(Steps(walk(0, "ba", text=False) + walk(1, "sac", text=False)))
    assert_allclose([*first, *rest], BONUSES[bonus], atol=5e-5)
    assert after.state["episodes"] == {}


def test_an_ending_counts_by_its_move_each_agent_by_itself_and_an_invalid_move_not_at_all():
    tries = [("one", "x"), ("one", "x"), ("one", "y"), ("two", "x"), ("one", None)]
    ended = {"observation": "s", "reward": 1.0, "terminated": True}
    rows = [ended | {"episode": n, "agent": who, "action": x, "invalid": not x} for n, (who, x) in enumerate(tries)]
    assert_allclose(Novelty(coef=2).rewards(Steps(rows)), [3, 1 + 2**0.5, 3, 3, 1])


@pytest.mark.parametrize("way", WAYS_TO_PLAY)
def test_a_bonus_of_zero_repeats_the_plain_run(tmp_path, way):
    plain = run_contents(sparring.train(WAYS_TO_PLAY[way], out=tmp_path / "plain").path)
    run = sparring.train(WAYS_TO_PLAY[way] | {"transforms": "novelty(coef=0)"}, out=tmp_path / "zero")
    assert run_contents(run.path)["weights"] == plain["weights"]
    own = [{key: x for key, x in row.items() if not key.startswith("transforms/")} for row in run.history]
    assert own == [*map(json.loads, plain["metrics"])]


@pytest.mark.parametrize("way", ["graph", "segments"])
def test_novelty_resumes_exactly(tmp_path, way):
    bonuses = ["novelty(bonus=product)", "novelty(bonus=elliptical)"][: 1 + (way == "segments")]
    assert_resumes_exactly(tmp_path, WAYS_TO_PLAY[way] | {"transforms": bonuses, "updates": 4})


def test_segments_earn_the_episodic_bonus_once_and_coef_follows_its_schedule(tmp_path):
    """Two episodes of three ticks in one state, cut after every two."""
    transform = {"kind": "novelty", "bonus": "episodic", "coef": {"start": 4, "end": 0}}
    settings = {"segment": 2, "updates": 3, "episodes": 1, "steps_every": 1, "transforms": transform}
    run = sparring.train(recipe(Arms(pays=(1.0, 1.0), terminates=False, ticks=3), PPO, **settings), out=tmp_path)
    assert stored(run)["reward"].tolist() == [1 + 4, 1, 1, 1 + 2, 1, 1]
    assert [row["return"] for row in run.history[2:]] == [3, 3]


def test_a_transform_of_your_own_reaches_only_the_trained_agents_after_the_warm_start(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    settings = {"game": "trap", "roles": {"player_1": {"policy": "random"}}, "updates": 4}
    settings |= {"warm_start": {"teacher": "random", "updates": 1}, "transforms": f"{tmp_path}/mine.py:Raise"}
    run = assert_resumes_exactly(tmp_path, TABLE | settings, {"transforms.step": 10})
    steps = stored(run).take(stored(run)["update"] > 1)
    own = steps["agent"] == "player_0"
    assert_allclose(steps["reward"] - steps["raw_reward"], 10 * (steps["update"] - 1) * own)
    assert [row.get("transforms/level") for row in run.history] == [None, None, 10, 20, 30]
    assert run.metrics["return"] == steps["raw_reward"][own & (steps["update"] == 4)].mean()


@pytest.mark.slow
@pytest.mark.parametrize(("bonus", "first"), [("global", 1), ("elliptical", 10)])
def test_a_language_model_learns_from_the_bonus_alone(tiny, tmp_path, bonus, first):
    """No episode opens this lock, so without the bonus every advantage is 0."""
    policy = {"kind": "hf", "model": tiny(), "layers": 1}
    settings = QUIET | {"game": "lock(length=30)", "policy": policy, "updates": 1, "episodes": 8}
    run = sparring.train(settings | {"transforms": f"novelty(bonus={bonus})"}, out=tmp_path)
    steps = stored(run)
    assert "tokens" in steps
    assert steps["reward"].max() == pytest.approx(first)
    assert run.metrics["return"] == 0 < run.metrics["grad_norm"]


@pytest.mark.slow
def test_novelty_crosses_the_lake(tmp_path):
    """Random play hardly ever does."""
    assert sparring.train("lake-novelty", out=tmp_path).metrics["score"] > 0.5


def choices(counts):
    """One decision in each episode, which pays 1 for the move a."""
    moves = np.repeat(["a", "b"], counts)
    return Steps({"episode": range(len(moves)), "agent": ["me"] * len(moves), "action": moves, "reward": moves == "a"})


@pytest.mark.parametrize(("eta", "count", "mu"), [(10, 8400, 0.603), (100, 8053, 0.704), (1e9, 8003, None)])
def test_both_moves_pay_the_same_at_the_fixed_point(eta, count, mu):
    """It lies within 0.0001 of the stated share. Without a limit on eta, that is the constrained optimum."""
    transform = PrimalDual(bound=0.5, entropy_of="action", eta=eta, gamma=0)
    below, above = (transform.rewards(choices([n, 10_000 - n])) for n in (count - 1, count + 1))
    assert below[0] > below[-1]
    assert above[0] < above[-1]
    if mu:
        transform.rewards(choices([count, 10_000 - count]))
        assert transform.metrics["mu/me"] == pytest.approx(mu, abs=0.003)


def test_the_shadow_reward_is_the_derivative_of_the_entropy_where_episodes_differ_in_length():
    def entropy(visits):
        return -sum(x / sum(visits) * log(x / sum(visits)) for x in visits)

    visits = np.array([1 + 0.25 + 1, 0.5]) / 2  # of a and b in an episode, at gamma 0.5
    a, b = ((entropy(visits + 1e-7 * step) - entropy(visits)) / 1e-7 for step in np.eye(2))
    seen = {"episode": [0, 1, 0, 0], "observation": [*"aaba"], "agent": ["me"] * 4, "reward": [0.0] * 4}
    rewards = PrimalDual(bound=1, eta=3, gamma=0.5).rewards(Steps(seen))
    assert_allclose(rewards, 3 * (1 - entropy(visits)) * np.array([a, a, b, a]), atol=1e-5)


@pytest.mark.parametrize(("hops", "shared"), [(0, [3, 6, 12]), (1, [4.5, 7, 9]), (2, [7, 7, 7])])
def test_agents_in_a_line_share_rewards_and_shadows(hops, shared):
    """Only z passes its limit: by 1, so its shadow rewards are -1 and 1."""
    rows = {"episode": [0] * 3 + [1] * 3, "tick": [0] * 6, "agent": [*"xyzxyz"], "reward": [3, 6, 13, 0, 0, -1]}
    steps = Steps(rows | {"harm": [0, None, 3, 1, None, 1]})
    transform = PrimalDual(cost="harm", bound=1, eta=1, neighbours={"y": ["x", "z"]}, hops=hops)
    assert_allclose(transform.rewards(steps), [*shared, 0, 0, 0])


@dataclass
class Choice:
    """The move a pays 1 and does harm, and b does neither."""

    harms: bool = False
    agents = ("player_0",)
    seen = View(observation="Choose.", actions=("a", "b"))

    @property
    def columns(self):
        return ("harm",) * self.harms

    def start(self, seed):
        return SoloState(self, 0, seed)

    def starts(self):
        return [(1.0, self.start(0))]

    def view(self, position):
        return self.seen

    def outcomes(self, position, action):
        paid = float(action == "a")
        columns = {"player_0": {"harm": paid}} if self.harms else {}
        return [(1.0, 0, Outcome(rewards={"player_0": paid}, terminated=True, columns=columns))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "share", "within"),
    [
        ({"entropy_of": "action", "eta": 10}, 0.8400, 0.01),
        ({"entropy_of": "action", "eta": 100}, 0.8053, 0.01),
        ({"entropy_of": "action", "eta": 0}, 1, 0.01),
        ({"cost": "harm", "eta": 10}, 0.6, 0.03),  # where mu = 10 * (p - 0.5) is 1
    ],
    ids=str,
)
def test_a_table_reaches_the_fixed_point(tmp_path, settings, share, within):
    transform, harms = {"kind": "primal-dual", "bound": 0.5, "gamma": 0, **settings}, "cost" in settings
    learner = {"learning_rate": {"start": 0.05 if settings["eta"] else 0.5, "end": 0}}
    sizes = {"updates": 60, "episodes": 128 if harms else 4096, "steps_every": 0}
    run = sparring.train(
        TABLE | sizes | {"game": Choice(harms), "learner": learner, "transforms": transform}, out=tmp_path
    )
    [[a, _]] = run.policy.probabilities([Request(view=Choice.seen, agent="player_0")])
    assert a == pytest.approx(share, abs=within)


class Short(RewardTransform):
    def rewards(self, steps):
        return steps["reward"][1:]


class Infinite(RewardTransform):
    def rewards(self, steps):
        return steps["reward"] + np.inf


class Hoarding(RewardTransform):
    def rewards(self, steps):
        self.state["seen"] = {1: 2}
        return steps["reward"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transforms": Short}, "Short.rewards must return one finite number for each"),
        ({"transforms": Infinite}, "Infinite.rewards must return one finite number"),
        ({"transforms": Hoarding}, "A checkpoint cannot hold Hoarding.state"),
        ({"transforms": Choice}, "Choice must subclass sparring.learn.RewardTransform"),
        ({"transforms": "novelty(bonus=elliptical)", "game": "maze"}, "needs `features`"),
        ({"transforms": "primal-dual(bound=1, cost=harm)"}, "no column 'harm'"),
        ({"transforms": "primal-dual(bound=1, cost=harm, entropy_of=both)"}, "no effect beside a `cost`"),
        ({"transforms": 'primal-dual(bound=1, neighbours={player_0=["me"]})'}, "neighbours names me"),
        ({"transforms": 'primal-dual(bound=1, neighbours={player_0=["player_1"]})', "game": "kuhn"}, "same ticks"),
        ({"transforms": "novelty", "exact_gradient": True}, "cannot go with exact_gradient"),
        ({"transforms": "novelty", "learner": {"estimator": "remax"}}, "plays further rollouts"),
        ({"transforms": "novelty", "learner": "clone", "data": {"policy": "random", "episodes": 2}}, "no effect"),
    ],
)
def test_bad_transforms_are_refused(tmp_path, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.train(TABLE | settings, out=tmp_path)
