import json
import weakref
from collections import Counter
from itertools import product
from math import prod

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import sparring
from sparring import Decision, Outage, Outcome, SparringError, Steps, View
from sparring.cli.app import app
from sparring.policies.base import Trainable
from sparring.policies.baselines import Uniform
from sparring.stats import paired, pass_hat, student, wilson


class Quiz:
    """An action is the return that it earns, and the view names the task."""

    agents = ("solver",)

    def __init__(self, task_count=4, split="train"):
        self.task_count, self.split = task_count, split

    def start(self, seed):
        return Question(f"{self.split} {seed % self.task_count}")


class SplitQuiz(Quiz):
    splits = ("train", "test")

    def for_split(self, name):
        return SplitQuiz(3 if name == "test" else 4, name)


class Question:
    def __init__(self, task):
        self.task, self.movers = task, ["solver"]

    def to_act(self):
        return self.movers

    def view(self, agent):
        return View(observation=self.task)

    def step(self, actions):
        self.movers, move = [], actions["solver"]
        if move == "cut":
            return Outcome(truncated=True)
        return Outcome(rewards={"solver": float(move)}, terminated=True, metrics={"double": 2 * float(move)})

    def forfeit(self, agents):
        return Outcome(terminated=True)


class Answers:
    """Gives the listed actions for each task in turn. "down" is an outage."""

    def __init__(self, name, *moves):
        self.name, self.moves = name, [iter(own) for own in moves]

    def act(self, requests):
        moves = [next(self.moves[int(request.view.observation.split()[1])]) for request in requests]
        usage = {"input_tokens": 10, "output_tokens": 1, "cost": 0.5}
        return [
            Decision(move if move is None else str(move), columns=usage, error="Down." if move == "down" else None)
            for move in moves
        ]


def bounds(figure):
    return pytest.approx((figure.low, figure.high), abs=1e-4)


def test_a_worked_example():
    policy = Answers("p", [1, 1, 1], [1, 1, 0], [1, "down", 0], [None, "cut", 0])
    [score] = sparring.eval(Quiz(), policy, repeats=3).policies
    assert score.mean_return.mean == pytest.approx((1 + 2 / 3 + 1 / 2 + 0) / 4)
    assert [figure.mean for figure in score.pass_k.values()] == pytest.approx([13 / 24, (1 + 1 / 3) / 4, 1 / 3])
    assert [figure.samples for figure in score.pass_k.values()] == [4, 4, 3]
    assert score.outcomes == {"finished": 9, "forfeit": 1, "truncated": 1, "failed": 1}
    assert (score.failures, score.invalid_rate, score.metrics) == ({"Down.": 1}, 1 / 11, {"double": 12 / 9})
    assert score.usage == {"input_tokens": 120, "output_tokens": 12, "cost": 6.0}


def test_the_intervals_of_the_textbook():
    [perfect] = sparring.eval(Quiz(10), lambda view: "1").policies
    assert (0.7225, 1) == bounds(perfect.mean_return) == (perfect.pass_k[1].low, perfect.pass_k[1].high)
    [graded] = sparring.eval(Quiz(3), Answers("p", [0.3, 0.5], [0.5, 0.5], [0.2, 1]), repeats=2, pass_at=0.5).policies
    assert bounds(graded.mean_return) == (0.5 - 0.2484, 0.5 + 0.2484)  # three tasks, not six episodes
    assert graded.pass_k[2].mean == pytest.approx(1 / 3)
    assert sparring.eval(Quiz(1), Answers("p", [0, 1]), repeats=2).policies[0].mean_return.low is None
    assert student([0.3] * 5).low is None


@pytest.mark.parametrize("passes", [0, 3, 12])
@pytest.mark.parametrize("repeats", [1, 5])
def test_repeats_that_always_agree_add_nothing_to_wilsons_interval(passes, repeats):
    expected = stats.binomtest(passes, 12).proportion_ci(method="wilson")
    assert tuple(expected) == bounds(wilson([1] * passes + [0] * (12 - passes), repeats))


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_hat_is_unbiased(k):
    mean = sum(prod(0.3 if x else 0.7 for x in xs) * pass_hat(sum(xs), 4, k) for xs in product((0, 1), repeat=4))
    assert mean == pytest.approx(0.3**k)


def test_the_intervals_cover_when_repeats_are_correlated():
    """Each task has its own chance, from Beta(1/2, 1/2): its mean is 1/2, E p² = 3/8 and E p⁴ = 35/128."""
    luck, hits, trials = np.random.default_rng(0), Counter(), 1000
    for _ in range(trials):
        chances = luck.beta(0.5, 0.5, 30)
        passes, worse = luck.binomial(4, chances), luck.binomial(4, chances**2)
        figures = {
            "mean": (wilson(passes / 4, 4), 1 / 2),
            "pass^4": (wilson([pass_hat(count, 4, 4) for count in passes], 4), 35 / 128),
            "difference": (paired((passes - worse) / 4, 4, (0, 1)), 1 / 8),
            "graded": (student(chances + luck.normal(size=(4, 30)).mean(0) / 4), 1 / 2),
            "by episode": (wilson([float(i < count) for count in passes for i in range(4)], 1), 1 / 2),
        }
        hits.update(name for name, (figure, truth) in figures.items() if figure.low <= truth <= figure.high)
    assert hits.pop("by episode") / trials < 0.85  # so the correlation is strong enough to matter
    assert {name: count / trials for name, count in hits.items()} == pytest.approx(
        dict.fromkeys(hits, 0.955), abs=0.025
    )
    assert len(hits) == 4


def test_differences_are_paired_over_the_tasks():
    ours, theirs = [10.5, 21.0, 30.7, 40.9], [10, 20, 30, 40]
    found = sparring.eval(Quiz(4), Answers("low", *zip(theirs)), Answers("high", *zip(ours)))
    [pair] = found.differences
    assert tuple(stats.ttest_rel(theirs, ours).confidence_interval()) == bounds(pair.difference)
    assert (pair.difference.samples, pair.better, pair.verdict) == (4, "high", "high is better than low.")
    assert found.policies[0].mean_return.high > found.policies[1].mean_return.low


@pytest.mark.parametrize(
    ("ours", "theirs", "better"),
    [
        ([1] * 3, [0] * 3, None),
        ([1] * 100, [0] * 4 + [1] * 96, None),  # McNemar's exact p is 0.125
        ([1] * 100, [0] * 8 + [1] * 92, "a"),  # and here 0.008
        ([2.5] * 5, [2] * 5, None),
        ([2.5] * 6, [2] * 6, "a"),
        ([1, 0], [1, 0], None),
        ([1, "down"], ["down", 1], None),
    ],
)
def test_a_few_disagreements_prove_nothing(ours, theirs, better):
    found = sparring.eval(Quiz(len(ours)), Answers("a", *zip(ours)), Answers("b", *zip(theirs)))
    assert found.differences[0].better == better


def test_each_held_out_task_is_played_once_in_each_repeat():
    found = sparring.eval(SplitQuiz(), lambda view: "1", lambda view: "0", repeats=2)
    assert (found.split, found.tasks, found.notes) == ("test", 3, [])
    played = Counter(zip(found.results["evaluated"], found.results["task"], strict=True))
    assert played == dict.fromkeys(product(["<lambda>", "<lambda> #2"], ["test 0", "test 1", "test 2"]), 2)
    assert len(set(sparring.eval(SplitQuiz(), lambda view: "1", split="train", tasks=2).results["task"])) == 2
    assert "no test split" in sparring.eval(Quiz(), lambda view: "1").notes[0]


def test_policies_share_their_seeds_and_they_are_not_those_of_play():
    together, alone = sparring.eval("leduc", "mcts:2", "random", tasks=8), sparring.eval("leduc", "random", tasks=8)
    assert together.policies[1] == alone.policies[0]
    first, second = together.results.split("evaluated").values()
    assert first["seed"].tolist() == second["seed"].tolist()
    assert not set(first["seed"]) & set(sparring.play("leduc", "random", episodes=8).results["seed"])


def test_a_policy_takes_each_seat_in_turn():
    """Whoever always bets in Kuhn takes the ante of one who always passes, from either seat."""
    found = sparring.eval("kuhn", lambda view: "bet", opponent=lambda view: "pass", tasks=5, repeats=2)
    own = found.results.split("policy")["<lambda>"]
    assert Counter(own["agent"]) == {"player_0": 10, "player_1": 10}
    assert (found.policies[0].mean_return.mean, found.policies[0].pass_k[2].mean) == (1, 1)


def test_a_task_that_lacks_a_seat_is_left_out():
    def fragile(view):
        if view.observation.endswith("none. Your card: king"):
            raise Outage("Down.")
        return "bet"

    [score] = sparring.eval("kuhn", fragile, tasks=12).policies
    assert 0 < score.outcomes["failed"] == 12 - score.mean_return.samples


def test_a_policy_takes_all_seats_of_a_team_unless_it_is_given_a_partner():
    assert set(sparring.eval("mini-hanabi", "random", tasks=2).results["policy"]) == {"random"}
    assert len(sparring.eval("mini-hanabi", "random", opponent="random", tasks=2).results) == 2 * 2 * 2


def test_only_one_model_is_in_memory_at_a_time():
    alive, most = weakref.WeakSet(), []

    def made(self):
        self.cycle = self
        alive.add(self)
        most.append(len(alive))

    abilities = {name: made for name in vars(Trainable) if not name.startswith("_")}
    model = type("Model", (Uniform,), abilities | {"__init__": made})
    sparring.eval("kuhn", model, model, model, tasks=2)
    assert max(most) == 1


@pytest.mark.parametrize(
    ("more", "settings", "message"),
    [
        (["randon"], {}, "Did you mean 'random'"),
        (["bot:nobody"], {}, "Unknown bot"),
        ([], {"split": "tests"}, "Did you mean 'test'"),
        ([], {"tasks": 4}, "has 3 such tasks"),
        ([], {"tasks": 0}, "tasks must be"),
        ([], {"repeats": 0}, "repeats"),
        ([], {"pass_at": float("nan")}, "pass_at"),
        ([], {"opponent": "random"}, "has one player, so leave out `opponent`"),
        ([], {"out": "steps.txt"}, "txt"),
    ],
)
def test_bad_input_is_found_before_anything_is_played(more, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.eval(SplitQuiz(), lambda view: pytest.fail("It played."), *more, **settings)


def down(view):
    raise Outage("The server is down.")


def test_a_policy_that_is_down_costs_no_other_its_figures():
    found = sparring.eval("kuhn", "random", down, tasks=3)
    assert ([score.policy for score in found.policies], list(found.unscored)) == (["random"], ["down"])
    assert "The server is down" in found.unscored["down"]
    with pytest.raises(SparringError, match="The server is down"):
        sparring.eval("kuhn", down, down, tasks=3)


def test_the_command(tmp_path):
    command = ["eval", "phantom", "bot:solver", "bot:guesser", "--tasks", "8", "--repeats", "3"]
    done = CliRunner().invoke(app, [*command, "--json", "-o", str(tmp_path / "steps.parquet")])
    printed = json.loads(done.stdout)
    assert (done.exit_code, printed["split"], printed["differences"][0]["better"]) == (0, "test", "bot:solver")
    assert printed["policies"][0]["pass_k"]["3"]["mean"] == 1
    steps = Steps.read(tmp_path / "steps.parquet")
    assert (len(set(steps["episode"])), len(set(steps["group"]))) == (48, 8)
    assert "bot:solver is better than bot:guesser." in CliRunner().invoke(app, command).stdout
    assert CliRunner().invoke(app, ["eval", "kuhn", "random", f"{__file__}:down", "--tasks", "2"]).exit_code == 1
