"""`population`, on games whose answers can be worked out by hand."""

import json
from dataclasses import astuple

import numpy as np
import pytest
from typer.testing import CliRunner

import sparring
from sparring import Decision, Outcome, SparringError, View
from sparring.arena.populations import Cells
from sparring.cli.app import app


class Bidding:
    """Both name a number, and the lower pays the difference. The first seat also wins `edge`."""

    agents = ("first", "second")

    def __init__(self, edge=0):
        self.edge, self.bot_splits = edge, {"weak": ["zero", "one"]}
        self.bots = {"zero": lambda view: "0", "one": lambda view: "1", "five": lambda view: "5"}

    def start(self, seed):
        return Bids(self.edge)


class Bids:
    def __init__(self, edge):
        self.edge, self.movers = edge, Bidding.agents

    def to_act(self):
        return self.movers

    def view(self, agent):
        return View(observation="Bid.", actions=list("012345"))

    def step(self, actions):
        self.movers, won = (), int(actions["first"]) - int(actions["second"]) + self.edge
        return Outcome(rewards={"first": won, "second": -won}, terminated=True)


class Three:
    """Bids 3, but is down in some episodes. They are numbered lap by lap, over five, one and zero."""

    def __init__(self, *down):
        self.down = down

    def act(self, requests):
        return [Decision(None, error="Down.") if r.episode in self.down else Decision("3") for r in requests]


def headlines(found):
    return tuple(round(figure.mean, 9) for figure in (found.mean_return, found.exploitability, found.aggregate))


def cells(**returns):
    return Cells({bot: [("seat", x) for x in own] for bot, own in returns.items()})


def test_the_three_figures_follow_their_definitions():
    found = sparring.population(Bidding(), Three(), episodes=4)
    assert {bot: figure.mean for bot, figure in found.against.items()} == {"zero": 3, "one": 2, "five": -2}
    assert (*headlines(found), found.naive_exploitability, found.worst_bot) == (1, 2, -1, 2, "five")
    assert headlines(sparring.population(Bidding(), Three(), split="weak")) == (2.5, -2, 4.5)  # not clipped at 0


def test_each_seat_counts_equally_and_an_outage_is_missing_data():
    assert headlines(sparring.population(Bidding(edge=10), Three(), episodes=5)) == (1, 2, -1)
    found = sparring.population(Bidding(edge=10), Three(0), episodes=6)
    assert (*headlines(found), found.against["five"].samples) == (1, 2, -1, 5)
    assert (found.outcomes, found.failures) == ({"failed": 1, "finished": 17}, {"Down.": 1})


def test_too_few_episodes_are_said_to_be_so():
    found = sparring.population(Bidding(), Three(0, 3), episodes=2)
    assert (list(found.against), found.mean_return.mean) == (["zero", "one"], 2.5)
    assert "against five" in found.notes[0]
    found = sparring.population(Bidding(), Three(), episodes=1)
    assert (headlines(found), found.aggregate.low, found.mean_return.low) == ((1, 2, -1), None, None)
    assert "naive" in found.notes[0]
    with pytest.raises(SparringError, match=r"Every episode failed.*Down"):
        sparring.population(Bidding(), Three(*range(6)), episodes=2)


def test_the_worst_bot_is_chosen_on_one_half_and_scored_on_the_other():
    found = cells(a=[-8, 2, -4, 0], b=[3, -5, 5, -1])  # the halves are -6 and 1 for a, and 4 and -3 for b
    assert (found.mean().mean, found.exploitability().mean, found.aggregate().mean) == (-1, -2.5, 1.5)


def test_with_one_bot_every_interval_is_students():
    found = cells(only=[0.4, 0.5, 0.6])
    assert astuple(found.against()["only"])[:4] == pytest.approx((0.5, 0.5 - 0.2484, 0.5 + 0.2484, 3), abs=1e-4)
    assert astuple(found.exploitability())[:4] == pytest.approx((-0.5, -0.5 - 0.2484, -0.5 + 0.2484, 3), abs=1e-4)
    assert astuple(found.aggregate())[:4] == pytest.approx((1, 1 - 0.4968, 1 + 0.4968, 3), abs=1e-4)


@pytest.mark.parametrize("worst", [0, -60], ids=["all bots alike", "one stands out"])
def test_noise_does_not_raise_the_exploitability_and_the_intervals_cover(worst):
    draw, truth = np.random.default_rng(0), np.array([worst, *[0] * 11])
    samples = draw.normal(truth[:, None], 25, (150, 12, 10))
    trials = [cells(**{str(bot): own for bot, own in enumerate(sample.tolist())}) for sample in samples]
    expected = {Cells.mean: truth.mean(), Cells.exploitability: -worst, Cells.aggregate: truth.mean() + worst}
    for method, true in expected.items():
        figures = list(map(method, trials))
        assert np.mean([figure.mean for figure in figures]) == pytest.approx(true, abs=2.5)  # the naive one is 13 off
        assert np.mean([figure.low < true < figure.high for figure in figures]) > 0.9
        assert np.mean([figure.high - figure.low for figure in figures]) < 55


def test_a_split_a_batch_size_or_the_path_changes_no_episode():
    def played(policy="q-learner", **settings):
        return sparring.population("rrps(rounds=12)", policy, episodes=2, **settings).against

    class Wrapped:
        def act(self, requests):
            return sparring.load_policy("q-learner").act(requests)

    test = played(split="test")
    assert test.items() < played().items()
    assert test == played(Wrapped(), split="test", at_once=3) != played(split="test", seed=1)


def test_a_language_model_can_enter(tiny):
    found = sparring.population("rrps(rounds=3)", f"hf:{tiny()}", episodes=2, split="test")
    assert (found.outcomes, found.invalid_rate) == ({"finished": 20}, 0)
    assert found.usage["input_tokens"] > 0


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        ("kuhn", {}, "kuhn has no population"),
        ("phantom", {}, "two players"),
        ("rrps", {"split": "tests"}, "Did you mean 'test'"),
        ("rrps", {"episodes": 0}, "episodes must be 1 or more"),
        ("rrps", {"retries": -1}, "retries"),
        ("rrps(recall=0)", {}, "recall"),
    ],
)
def test_bad_input_is_refused(game, settings, message):
    with pytest.raises(SparringError, match=message):
        sparring.population(game, "random", **settings)


def test_the_command():
    command = ["population", "rrps(rounds=9)", "bot:rockbot", "--episodes", "2", "--split", "train"]
    printed = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    means = {bot: figure["mean"] for bot, figure in printed["against"].items()}
    assert (len(means), means["rockbot"], means["rotatebot"], means["copybot"]) == (33, 0, 0, -9)
    assert printed["return"] == pytest.approx(np.mean([*means.values()]))
    assert (printed["exploitability"], printed["aggregate"]) == (9, printed["return"] - 9)
    assert printed["intervals"]["return"][0] < printed["return"] < printed["intervals"]["return"][1]
    assert "exploitability  9.000" in CliRunner().invoke(app, command).stdout
