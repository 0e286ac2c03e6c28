import pytest

from sparring.report.charts import Span, curves, reading


@pytest.mark.parametrize("updates", [201, 240, 399, 400])
def test_a_long_curve_is_as_smooth_at_its_end_as_at_its_start(updates):
    zigzag = {update: Span(update % 2) for update in range(updates)}
    [line] = curves("Return", {"zigzag": zigzag}).lines
    assert {text for _, _, text in line.readings} == {"0.5"}
    assert len(line.readings) <= 200
    assert line.readings[-1][1] == str(updates - 1)


def test_only_an_even_interval_is_written_with_a_plus_and_minus():
    assert reading(Span(0.5, 0.25, 0.75)) == "0.5 ± 0.25"
    assert reading(Span(1, 0.91, 1)) == "1 [0.91, 1]"
