"""What an evaluation's page says, read from its HTML."""

import html
import json
import re

import pytest

import sparring
from sparring import SparringError
from sparring.games import Outcome, View
from sparring.tables import Steps
from tests.report.quiz import cannot_divide, careless, perfect, quiz


@pytest.fixture
def page_of(tmp_path):
    def page_of(source, **settings):
        written = sparring.report(source, out=tmp_path / "page.html", force=True, **settings)
        return written, written.path.read_text().partition("<main>")[2]

    return page_of


def title(text):
    return html.unescape(re.search("<h1>(.*?)</h1>", text)[1])


def scores(text):
    table = re.search(r'<table class="scores".*?</table>', text, re.DOTALL)[0]
    found = re.findall(r'<span data-value="(.*?)"(?: data-low="(.*?)" data-high="(.*?)")?', table)
    return [tuple(float(x) if x else None for x in figure) for figure in found]


class Ambush:
    """Some episodes end before anyone acts, some before the second player does, and some are missing data."""

    agents, scoring, return_bounds = ("first", "second"), "margin", (-9, 9)

    def start(self, seed):
        return AmbushState(seed % 7)


class AmbushState:
    def __init__(self, draw):
        self._draw, self._next = draw, ["first"] if draw else []

    def to_act(self):
        return self._next

    def view(self, agent):
        return View(observation="Go.", actions=["1", "2"])

    def step(self, actions):
        [(agent, action)] = actions.items()
        if self._draw == 1 and action == "1":
            raise sparring.Outage("Down.")
        won, self._next = int(action) * self._draw / 4, ["second"]
        return Outcome(rewards={"first": won, "second": -won}, terminated=agent == "second" or self._draw < 4)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_gives_the_figures_that_eval_gave(page_of, tmp_path, suffix):
    out = tmp_path / f"steps.{suffix}"
    found = sparring.eval(Ambush(), "random", lambda view: "2", tasks=30, repeats=2, pass_at=0.5, out=out)
    assert found.policies[0].outcomes["failed"]
    assert len(set(found.steps["group"])) < 30
    figures = [x for score in found.policies for x in (score.mean_return, score.pass_k[1], score.pass_k[2])]
    written, text = page_of(out)
    assert written.kind == "evaluation"
    assert scores(text) == [pytest.approx((x.mean, x.low, x.high)) for x in figures]


def test_the_page_finds_the_category_and_has_no_warning_of_training(page_of):
    written, text = page_of(sparring.eval(quiz(), careless, cannot_divide, repeats=2))
    assert (title(text), written.warnings) == ("Weakest: category = division", [])
    assert "sheet = 0" in text


def test_even_failures_crown_no_slice(page_of):
    _, text = page_of(sparring.eval(quiz(), careless))
    assert (title(text), "No slice stands out" in text) == ("quiz", True)


def test_by_chooses_the_fields_and_those_of_eval_are_the_default(page_of):
    found = sparring.eval(quiz(), cannot_divide, by="sheet")
    assert "category = " not in page_of(found)[1]
    assert title(page_of(found, by="Category")[1]) == "Weakest: category = division"
    with pytest.raises(SparringError, match="Did you mean 'category'"):
        page_of(found, by="categroy")
    with pytest.raises(SparringError, match="--by slices"):
        page_of([{"a": "x", "b": "y", "winner": "x"}], by="category")


def test_inspects_log_is_an_evaluation(page_of, tmp_path):
    samples = [
        {"id": n, "epoch": 1, "target": "Paris", "metadata": {"language": ["en", "fr", "sw"][n % 3]}}
        | {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]}
        | {"scores": {"match": {"value": "I" if n % 3 == 2 else "C"}}}
        for n in range(18)
    ]
    (tmp_path / "log.json").write_text(json.dumps({"samples": samples}))
    written, text = page_of(tmp_path / "log.json")
    assert (title(text), written.warnings) == ("Weakest: language = sw", [])
    assert scores(text)[0][0] == pytest.approx(2 / 3)


def test_any_log_is_sliced_by_a_column_of_its_own(page_of):
    rows = [{"episode": n, "reward": n % 2, "action": "x", "shift": ["night", "day"][n % 2]} for n in range(20)]
    assert page_of(rows)[0].kind == "log"
    assert title(page_of(rows, by="shift")[1]) == "Weakest: shift = night"


def test_credited_steps_show_their_credit_and_a_damaged_cell_is_named(page_of):
    steps = sparring.eval(quiz(8), perfect, repeats=2).steps
    assert page_of(sparring.credit(steps, "grpo").steps)[0].kind == "log"
    damaged = Steps([row | {"evaluation": "{"} if row["episode"] == 2 else row for row in steps.rows()])
    with pytest.raises(SparringError, match="Row 3 has an 'evaluation'"):
        page_of(damaged)


def test_a_policy_in_two_seats_gets_their_mean(page_of):
    seats = [("left", 1), ("right", 5)]
    rows = [{"episode": n, "agent": x, "policy": "p", "reward": r, "odd": n % 2} for n in range(4) for x, r in seats]
    assert scores(page_of(rows, by="odd")[1])[0][0] == 3


def test_a_log_in_which_every_episode_failed_says_so(page_of):
    rollout = {"prompt": "?", "completion": "!", "reward": 0, "error": "No sandbox."}
    written, text = page_of([rollout | {"example_id": n, "info": {"odd": n % 2}} for n in range(6)])
    assert (written.kind, scores(text)) == ("evaluation", [])
    assert "No sandbox." in written.warnings[0]


def test_steps_that_were_scored_anew_get_the_new_scores(page_of):
    steps = sparring.eval(quiz(8), perfect).steps.with_columns({"stricter": [1, 0, 0, 0] * 2})
    assert scores(page_of(steps, columns={"reward": "stricter"})[1])[0][0] == 0.25
