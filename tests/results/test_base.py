"""What a result gets from its base, on one that is made by hand."""

import subprocess
import sys
from dataclasses import dataclass, field
from xml.etree import ElementTree

import matplotlib
import matplotlib.figure
import numpy as np
import pytest
from matplotlib._pylab_helpers import Gcf

from sparring import SparringError
from sparring.results import Curves, HeatMap, Intervals, Result, Scatter, columns_of
from sparring.stats import Figure

AWKWARD = ["_hidden", r"$\nonsense$", "$5 or $6", r"a\$b", "<b>&amp;"]
CHARTS = ["intervals", "curves", "map", "scatter"]


@dataclass(frozen=True)
class Scored(Result):
    game: str
    scores: dict[str, Figure]
    notes: list[str] = field(default_factory=list)

    def _rows(self):
        return [{"name": name, **columns_of(score, "score")} for name, score in self.scores.items()]

    def _charts(self):
        words, scores = {"title": self.game, "x_label": self.game, "y_label": self.game}, self.scores
        cells = {a: {b: scores[a].mean - scores[b].mean for b in scores if a != b} for a in scores}
        return {
            "intervals": Intervals(**words, series={self.game: scores}, reference=0),
            "curves": Curves(**words, lines={name: {0: Figure(0, -1, 1), 5: own} for name, own in scores.items()}),
            "map": HeatMap(**words, legend=self.game, cells=cells, centre=0),
            "scatter": Scatter(**words, points={name: (own, Figure(7, 6, 9)) for name, own in scores.items()}),
        }


SCORED = Scored("kuhn", {"a": Figure(1, 0.5, 2), "b": Figure(3)})


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_a_dataclass_keeps_the_short_repr():
    assert repr(SCORED) == "Scored(game='kuhn')"


def test_the_frame_has_a_row_for_each_figure():
    frame = SCORED.to_pandas()
    assert [*frame] == ["name", "score", "score_low", "score_high"]
    np.testing.assert_array_equal(frame.drop(columns="name"), [[1, 0.5, 2], [3, np.nan, np.nan]])


def test_the_notebook_view_is_escaped_and_bounded():
    scores = {f"<script>{n}</script>" + "x" * 5000: Figure(n) for n in range(1000)}
    view = Scored("<img src=x>" * 1000, scores, ["<i>" * 1000] * 100)._repr_html_()
    root = ElementTree.fromstring(view)
    assert {element.tag for element in root.iter()} == {"div", "p", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert root.find(".//td").text.startswith("<script>0</script>")
    assert "20 of 1,000 rows" in view
    assert len(view) < 20_000


def test_intervals_stand_at_their_figures_from_the_top_down():
    [ax] = SCORED.plot().axes
    assert ax.lines[0].get_xydata().tolist() == [[1, 0], [3, 1]]
    assert [bar.tolist() for bar in ax.collections[0].get_segments() if len(bar)] == [[[0.5, 0], [2, 0]]]
    assert texts(ax.get_yticklabels()) == ["a", "b"]
    assert ax.yaxis_inverted()


def test_a_curve_has_its_band():
    [ax] = SCORED.plot("curves").axes
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0, 0], [5, 1]], [[0, 0], [5, 3]]]
    assert {*map(tuple, ax.collections[0].get_paths()[0].vertices)} == {(0, -1), (0, 1), (5, 0.5), (5, 2)}


def test_a_map_has_its_columns_in_the_order_of_its_rows():
    ax, _ = SCORED.plot("map").axes
    assert ax.images[0].get_array().tolist() == [[None, -2], [2, None]]
    assert texts(ax.get_xticklabels()) == texts(ax.get_yticklabels()) == ["a", "b"]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {(1, 0): "-2.00", (0, 1): "2.00"}
    assert ax.images[0].norm(0) == 0.5


def test_a_scatter_has_bars_both_ways():
    [ax] = SCORED.plot("scatter").axes
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 7]], [[3, 7]]]
    assert [bars.get_segments()[0].tolist() for bars in ax.collections[:2]] == [[[0.5, 7], [2, 7]], [[1, 6], [1, 9]]]


@pytest.mark.parametrize("chart", CHARTS)
def test_names_are_drawn_as_they_are_written(chart, tmp_path):
    figure = Scored(r"_$\title$", {name: Figure(n) for n, name in enumerate(AWKWARD)}).plot(chart)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "chart.svg")
    drawn = [element.text for element in ElementTree.parse(tmp_path / "chart.svg").findall(".//{*}text")]
    assert {*AWKWARD} <= {*drawn}
    assert drawn.count(r"_$\title$") == (4 if chart in ("intervals", "map") else 3)


@pytest.mark.parametrize("chart", CHARTS)
def test_plotting_leaves_matplotlib_as_it_was(chart):
    before = dict.copy(matplotlib.rcParams), Gcf.get_all_fig_managers()
    assert SCORED.plot(chart)._repr_png_().startswith(b"\x89PNG")
    assert (dict.copy(matplotlib.rcParams), Gcf.get_all_fig_managers()) == before


def test_two_results_share_the_callers_axes_and_their_legend():
    ax = matplotlib.figure.Figure().add_subplot()
    assert SCORED.plot("curves", ax=ax) is ax
    Scored("kuhn", {"_c": Figure(2)}).plot("curves", ax=ax)
    assert texts(ax.get_legend().get_texts()) == ["a", "b", "_c"]
    assert len({line.get_color() for line in ax.lines}) == 3


def test_intervals_on_shared_axes_keep_their_own_names():
    ax = SCORED.plot().axes[0]
    Scored("maze", {"c": Figure(2)}).plot(ax=ax)
    assert texts(ax.get_yticklabels()) == ["a", "b", "c"]
    assert ax.lines[-2].get_xydata().tolist() == [[2, 2]]


def test_a_wrong_chart_is_named():
    with pytest.raises(SparringError, match=r"Unknown chart 'curve'\. Did you mean 'curves'"):
        SCORED.plot("curve")
    with pytest.raises(SparringError, match=r"not Axes\. For axes: plot\(ax="):
        SCORED.plot(matplotlib.figure.Figure().add_subplot())


@pytest.mark.slow
def test_without_the_extra_a_result_shows_itself_and_names_what_to_install():
    program = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("pandas", "matplotlib"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
import sparring

played = sparring.play("kuhn", "random", episodes=2)
print("<table>" in played._repr_html_(), "<table>" in played.steps._repr_html_())
for method in (played.to_pandas, played.steps.to_pandas, played.plot):
    try:
        method()
    except sparring.SparringError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    advice = "from the extra sparring[plots]. In the checkout, run: pip install '.[plots]'"
    assert printed.splitlines() == [
        "True True",
        *(f"This needs {x}, {advice}" for x in ("pandas", "pandas", "matplotlib")),
    ]
