"""The result of every public function has a short repr, a notebook view and a frame, and draws its known values."""

import contextlib
import io
from collections.abc import Callable
from math import nan
from typing import NamedTuple
from xml.etree import ElementTree

import matplotlib.figure
import numpy as np
import pytest

import sparring
from sparring import Results, SparringError, Steps
from sparring.learn.exporting import Exported
from tests.arena.test_population import Bidding, Three

RETURNS = {"a": [1, 2, 6], "b": [0, 2, 4]}
LOG = [{"episode": n, "agent": agent, "reward": x} for agent, own in RETURNS.items() for n, x in enumerate(own)]
SCORES = [{"model": x["agent"], "task": x["episode"], "score": x["reward"]} for x in LOG]
SHORT = {"updates": 2, "episodes": 8, "group_size": 4}
UNIFORM = 11 / 24  # the exploitability of uniform play in Kuhn poker


class Case(NamedTuple):
    """A call, one column of its frame by the name in the first, and what its chart shows by name."""

    call: Callable
    column: str
    values: dict
    drawn: dict | None
    chart: str | None = None


class Overpaid(Bidding):
    """Breaks a contract, as it pays a reward that is no number."""

    def __init__(self):
        super().__init__(edge=nan)


def one(view):
    return "1"


def compare():
    vary = {"learner.learning_rate": [0.1]}
    return sparring.compare("kuhn-table", vary=vary, seeds=1, settings=SHORT, out="c", metric="exploitability")


CASES = {
    "play": Case(
        lambda: sparring.play(Bidding(), Three(), one, episodes=2),
        "return",
        {"first": 2},
        {"first": [2], "second": [-2]},
    ),
    "credit": Case(
        lambda: sparring.credit(LOG[:3], method="dr-grpo"), "advantage", {0: -2, 2: 3}, {"0, a": [-2], "2, a": [3]}
    ),
    "audit": Case(
        lambda: sparring.audit("kuhn", "rloo", batches=40),
        "advantage_error",
        {"oracle": 0},
        {"oracle": [0]},
        "advantage_error",
    ),
    "audit staleness": Case(
        lambda: sparring.audit("kuhn", staleness=2), "scale", {"full-ratio": 1}, {"full-ratio": [1]}, "scale"
    ),
    "exploit": Case(
        lambda: sparring.exploit("kuhn", "random"), "gain", {"player_0": 3 / 8}, {"player_0": [1 / 8, 1 / 2]}
    ),
    "train": Case(
        lambda: sparring.train("kuhn-table", out="run", settings=SHORT),
        "exploitability",
        {0: UNIFORM},
        {"run": [0, UNIFORM]},
    ),
    "compare": Case(compare, "learner.learning_rate", {"learning_rate=0.1": 0.1}, {"learning_rate=0.1": [0, UNIFORM]}),
    "probe": Case(
        lambda: sparring.probe("ipd", "bot:tit-for-tat"),
        "own",
        {"itself": 3, "always-defect": 0.9},
        {"always-defect": [0.9, 1.4]},
    ),
    "population": Case(
        lambda: sparring.population(Bidding(), Three(), episodes=2), "return", {"five": -2}, {"five": [-2], "zero": [3]}
    ),
    "eval": Case(
        lambda: sparring.eval(Bidding(), Three(), opponent=one, tasks=2),
        "return",
        {"Three": 2},
        {"Three": [2]},
    ),
    "rate": Case(lambda: sparring.rate(SCORES, method="mean"), "rating", {1: 3, 2: 2}, {"a": [3], "b": [2]}),
    "arena": Case(
        lambda: sparring.arena(Bidding(), Three(), one, budget=4, out="a"),
        "mean_return",
        {1: 2},
        {"Three": [nan, 1], "one": [0, nan]},
        "head_to_head",
    ),
    "crossplay": Case(
        lambda: sparring.crossplay(Bidding(), Three(), one, tasks=2),
        "return",
        {"Three": 2},
        {"Three": [0, 2], "one": [-2, 0]},
    ),
    "check": Case(lambda: sparring.check(Overpaid()), "kind", {"reward": "reward"}, None),
    "export": Case(lambda: Exported("model", 7, True, "base", None), "update", {"model": 7}, None),  # without a model
    "report": Case(lambda: sparring.report(LOG), "kind", {"report.html": "log"}, None),
    "Steps": Case(lambda: Steps(LOG), "reward", {2: 4}, {"a": [3], "b": [2]}),
    "Results": Case(
        lambda: Results([row | {"return": row["reward"]} for row in LOG]), "return", {2: 4}, {"a": [3], "b": [2]}
    ),
}


def drawn(ax):
    """By name: the places of a row's points, the cells of a map's row, or the first point of a line."""
    rows = [label.get_text() for label in ax.get_yticklabels()]
    if ax.images:
        return dict(zip(rows, ax.images[0].get_array().filled(nan).tolist(), strict=True))
    if ax.yaxis_inverted():
        points = [point for line in ax.lines if line.get_marker() != "None" for point in line.get_xydata()]
        return {name: [x for x, y in points if round(y) == row] for row, name in enumerate(rows)}
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    return {name: line.get_xydata()[0].tolist() for name, line in zip(names, ax.lines, strict=True)}


@pytest.fixture(scope="module", params=CASES)
def made(request, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("result")):
        return CASES[request.param], CASES[request.param].call()


def test_it_is_short_in_words(made):
    _, result = made
    assert repr(result).startswith(f"{type(result).__name__}(")
    assert len(repr(result)) < 300
    assert "\n" not in repr(result)
    view = ElementTree.fromstring(result._repr_html_())
    assert view.find(".//code").text == repr(result)
    assert len(view.findall(".//tbody/tr")) == min(len(result.to_pandas()), 20)


def test_its_frame_has_the_known_values(made):
    case, result = made
    frame = result.to_pandas()
    found = {str(name): value for name, value in zip(frame.iloc[:, 0], frame[case.column], strict=True)}
    assert {name: found[str(name)] for name in case.values} == pytest.approx(case.values)


def test_its_chart_shows_the_known_values(made):
    case, result = made
    if case.drawn is None:
        with pytest.raises(SparringError, match="has nothing to draw"):
            result.plot()
        return
    figure = result.plot(case.chart)
    assert isinstance(figure, matplotlib.figure.Figure)
    figure.savefig(io.BytesIO(), format="svg")
    found = drawn(figure.axes[0])
    for name, values in case.drawn.items():
        assert found[name] == pytest.approx(values, abs=1e-6, nan_ok=True)


def test_each_of_its_charts_says_what_it_shows(made):
    _, result = made
    for chart in [*result._charts()][:6]:
        ax, *colour_bar = result.plot(chart).axes
        legend = colour_bar[0].get_ylabel() if colour_bar else ax.get_legend().get_texts()[0].get_text()
        assert all([ax.get_title(), ax.get_xlabel(), ax.get_ylabel(), legend])


def test_a_mean_return_has_students_interval():
    [bars] = Steps(LOG).plot().axes[0].collections
    margins = 4.302653 * np.sqrt([7, 4]) / np.sqrt(3)  # with 2 degrees of freedom
    ends = np.array(bars.get_segments())[:, :, 0]
    assert ends == pytest.approx(np.array([[3], [2]]) + np.outer(margins, [-1, 1]))


def test_a_map_of_steps_is_in_order_of_play():
    steps = Steps({"episode": [7, 7, 8], "turn": [1, 0, 0], "reward": [5, 3, -1]})
    np.testing.assert_equal(drawn(steps.plot("reward").axes[0]), {"7": [3, 5], "8": [-1, nan]})


def test_an_audit_sets_bias_against_noise():
    audited = sparring.audit("kuhn", "grpo", batches=40)
    assert drawn(audited.plot("bias-noise").axes[0])["grpo"] == [audited["grpo"].noise, audited["grpo"].bias]


def test_a_run_draws_the_interval_that_it_logged(tmp_path):
    history = [{"update": n, "loss": 9, "eval/return": n, "eval/low": n - 1, "eval/high": n + 2} for n in (0, 4)]
    trained = sparring.learn.Trained(tmp_path, history, None)
    [band] = trained.plot().axes[0].collections
    assert {*map(tuple, band.get_paths()[0].vertices)} == {(0, -1), (0, 2), (4, 3), (4, 6)}
    assert trained.plot("loss").axes[0].lines[0].get_xydata().tolist() == [[0, 9], [4, 9]]


def test_a_failed_episode_is_in_no_plotted_mean():
    steps = Steps({"episode": [0, 1, 2], "reward": [1, 3, None], "failed": [False, False, True]})
    assert drawn(steps.plot().axes[0]) == {"all": [2]}


def test_a_table_without_rows_still_shows_itself():
    steps = Steps(LOG).slice(0, 0)
    assert "0 rows" in steps._repr_html_()
    assert [*steps.to_pandas()] == ["episode", "agent", "reward"]
    with pytest.raises(SparringError, match="has nothing to draw"):
        steps.plot()


def test_values_of_mixed_shapes_reach_the_frame_as_they_are(tmp_path):
    (tmp_path / "log.jsonl").write_text(
        '{"episode":0,"reward":1,"own":[1,"a"]}\n{"episode":1,"reward":1,"own":{"b":2}}\n'
    )
    assert Steps.read(tmp_path / "log.jsonl").to_pandas()["own"].tolist() == [[1, "a"], {"b": 2}]
