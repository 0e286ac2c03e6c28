"""`eval --by` and `eval --greedy`."""

import json
import random
from fractions import Fraction
from math import comb

import pytest
from scipy.stats import binomtest
from typer.testing import CliRunner

import sparring
from sparring import SparringError
from sparring.arena.slices import expected_answer
from sparring.cli.app import app
from sparring.games import Outcome, View
from sparring.policies import Decision


def quiz(rows, **settings):
    """A row's `gets` is what any reply earns. With None its episode is missing data."""

    def reward(reply, gets):
        if gets is None:
            raise sparring.Outage("The judge is down.")
        return gets

    return sparring.Task([{"prompt": f"Q{n}"} | row for n, row in enumerate(rows)], reward, **settings)


def rows_of(**returns):
    return [{"topic": topic, "gets": x} for topic, own in returns.items() for x in own]


def reply(view):
    return "a reply"


def sliced(rows, by="topic"):
    return sparring.eval(quiz(rows), reply, by=by).slices


def test_a_slice_has_the_figure_that_its_tasks_would_have_alone():
    slices = sliced(rows_of(sums=[1] * 9 + [0], shapes=[0] * 9 + [1], words=[1] * 10))
    assert [(x.value, x.tasks, x.stands_out) for x in slices] == [
        ("shapes", 10, True),
        ("sums", 10, False),
        ("words", 10, False),
    ]
    wilson = binomtest(1, 10).proportion_ci(method="wilson")
    figure = slices[0].mean_return
    assert (figure.mean, figure.low, figure.high, slices[0].others) == pytest.approx((0.1, *wilson, 0.95))


def test_a_single_task_is_never_the_weakest_and_two_are_weaker_than_it_only_by_their_interval():
    slices = sliced(rows_of(lone=[0], pair=[0, 0], large=[0, 0, 1] * 20, good=[0, 1] * 10))
    assert [x.value for x in slices] == ["large", "pair", "good", "lone"]
    assert not any(x.stands_out for x in slices)


@pytest.mark.parametrize("passes", range(2, 7))
def test_it_stands_out_just_where_the_exact_chance_is_small_enough(passes):
    chance = Fraction(1, comb(3 + passes, 3))  # that the three failures are the slice's three tasks
    weak, _ = sliced(rows_of(bad=[0] * 3, good=[1] * passes))
    assert (weak.value, weak.stands_out) == ("bad", chance <= Fraction(5, 100) / 2)


def test_a_small_slice_far_below_noisy_returns_stands_out():
    rng = random.Random(0)
    rows = rows_of(**{f"t{n}": [rng.gauss(-9 * (n == 7), 1) for _ in range(4)] for n in range(40)})
    assert [x.value for x in sliced(rows) if x.stands_out] == ["t7"]


def test_pure_noise_seldom_stands_out():
    rng = random.Random(0)
    noise = [rows_of(**{f"t{n}": [int(rng.random() < 0.6) for _ in range(8)] for n in range(6)}) for _ in range(60)]
    assert sum(sliced(rows)[0].stands_out for rows in noise) <= 7  # at 5%, more has a chance of 1 in 100


def test_an_outage_is_no_weakness():
    slices = {x.value: x for x in sliced(rows_of(down=[None] * 19 + [0], dark=[None] * 3, good=[1] * 20))}
    assert not any(x.stands_out for x in slices.values())
    assert (slices["down"].mean_return.high > 0.95, slices["dark"].mean_return) == (True, None)


def test_fields_may_be_nested_lists_missing_or_in_another_case():
    rows = [{"Tags": ["a", "b"], "info": {"level": 1}}, {"Tags": ["a"], "info": {"level": 1}}, {"info": {}}]
    slices = sliced([row | {"gets": 1} for row in rows], ["tags", "info.level"])
    counts = {"Tags = a": 2, "Tags = b": 1, "Tags = (none)": 1, "info.level = 1": 2, "info.level = (none)": 1}
    assert {x.name: x.tasks for x in slices} == counts


def test_a_misspelt_field_is_refused_before_a_policy_or_a_tool_is_touched(tmp_path):
    touched = []

    class Sandbox:
        def __init__(self):
            touched.append("tool")

        def run(self) -> str:
            """Run it."""
            return ""

    task = quiz(rows_of(sums=[1, 0]), tools=[Sandbox])
    touched.clear()
    with pytest.raises(SparringError, match=r"'topik'. Did you mean 'topic'"):
        sparring.eval(task, touched.append, by="topik", out=tmp_path / "steps.csv")
    assert (touched, [*tmp_path.iterdir()]) == ([], [])
    with pytest.raises(SparringError, match=r"There are none.*task_fields"):
        sparring.eval("kuhn", "random", by="card")


class Doors:
    """The right door pays, but never at night."""

    agents = ("player_0",)

    def start(self, seed):
        return DoorsState(seed % 2)


class DoorsState:
    def __init__(self, night):
        self.task_fields = {"night": bool(night)}

    def to_act(self):
        return ["player_0"]

    def view(self, agent):
        return View(observation="Pick.", actions=["left", "right"])

    def step(self, actions):
        won = actions["player_0"] == "right" and not self.task_fields["night"]
        return Outcome(rewards={"player_0": float(won)}, terminated=True)


class Leaning:
    def probabilities(self, requests):
        return [[0.4, 0.6] for _ in requests]

    def act(self, requests):
        return [Decision("left" if request.seed % 5 < 2 else "right") for request in requests]


def test_any_game_may_give_fields_and_greedy_plays_the_likeliest_action():
    found = sparring.eval(Doors(), Leaning(), "random", by="night", greedy=True)
    assert {x.value: x.mean_return.mean for x in found.slices if x.policy == "Leaning"} == {"true": 0, "false": 1}
    assert set(found.steps.take(found.steps["policy"] == "random")["action"]) == {"left", "right"}
    assert found.notes == ["random has no likeliest action, and played as it always does."]
    assert "left" in sparring.eval(Doors(), Leaning()).steps["action"]


def test_the_terminal_json_and_a_frame_have_the_slices():
    command = ["eval", "phantom(hops=[1,2])", "bot:solver", "bot:guesser", "--tasks", "12", "--by", "hops"]
    slices = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["slices"]
    assert [x["policy"] for x in slices] == ["bot:guesser"] * 2 + ["bot:solver"] * 2
    assert sum(x["tasks"] for x in slices) == 24
    text = CliRunner().invoke(app, command).stdout
    assert "By hops, weakest first" in text
    assert "No slice stands out" in text
    found = sparring.eval(quiz(rows_of(bad=[0] * 6, good=[1] * 6)), reply, by="topic")
    assert found.to_pandas()[["tasks", "return"]].to_numpy().tolist() == [[12, 0.5], [6, 0], [6, 1]]
    assert "weakest='topic = bad'" in repr(found)
    assert [label.get_text() for label in found.plot("by topic").axes[0].get_yticklabels()] == ["bad", "good"]


@pytest.mark.parametrize("name", ["answer", "gold", "gts"])
def test_the_expected_answer_goes_by_a_whole_name(name):
    assert expected_answer({"answer_type": "number", name: "7"}) == "7"
