import pytest

from sparring.report.charts import curves, reading
from sparring.report.metrics import metric_charts
from sparring.stats import Figure


@pytest.mark.parametrize("updates", [201, 240, 399, 400])
def test_a_long_curve_is_as_smooth_at_its_end_as_at_its_start(updates):
    zigzag = {update: Figure(update % 2) for update in range(updates)}
    [line] = curves("Return", {"zigzag": zigzag}).lines
    assert {text for _, _, text in line.readings} == {"0.5"}
    assert len(line.readings) <= 200
    assert line.readings[-1][1] == str(updates - 1)


def test_only_an_even_interval_is_written_with_a_plus_and_minus():
    assert reading(Figure(0.5, 0.25, 0.75)) == "0.5 ± 0.25"
    assert reading(Figure(1, 0.91, 1)) == "1 [0.91, 1]"


@pytest.mark.parametrize(
    ("logged", "expected"),
    [({"stderr": 4.0}, "20 ± 7.8"), ({"stderr": 4.0, "low": 15.0, "high": 30.0}, "20 [15, 30]")],
    ids=["by release 0.1.0", "with its interval"],
)
def test_an_evaluation_return_has_a_band(logged, expected):
    row = {f"vs_self/{name}": value for name, value in (logged | {"return": 20.0}).items()}
    [chart] = metric_charts([row | {"update": update} for update in range(2)])
    [line] = chart.lines
    assert len(line.band.split()) == 4
    assert [text for _, _, text in line.readings] == [expected] * 2


def test_a_lone_player_has_one_line_for_evaluation_and_one_for_training():
    names = ["eval/return", "eval/return/a", "eval/game/hits", "return", "return/a", "game/hits", "decisions", "loss"]
    charts = metric_charts([dict.fromkeys(names, 1.0) | {"update": update} for update in range(2)])
    titles = ["Return in evaluation", "Return in training", "hits in training"]
    assert [(chart.title, len(chart.lines)) for chart in charts] == [(title, 1) for title in titles]
